//! Says how a valid value was read, where its writer may have expected something else.

use blockagent_proto::size;
use toml::{Table, Value};

/// Other storage systems take overcommit as a percentage, such as 200.
const LIKELY_PERCENTAGE: f64 = 100.0;

type Hint = fn(&str) -> Option<String>;

/// `config` is the text of a valid config.
pub fn find(config: &Table) -> Vec<String> {
    // A failed copy or template leaves an empty file.
    if config.is_empty() {
        return vec!["no key is set, so every setting is its default".into()];
    }
    let named = config.get("pools").and_then(Value::as_table).into_iter().flatten();
    let mut tables: Vec<_> =
        named.map(|(name, pool)| ("pool", format!("pools.{name}"), pool)).collect();
    tables.extend(config.iter().map(|(name, table)| (name.as_str(), name.clone(), table)));
    let keys: [(&str, &str, Hint); 6] = [
        ("pool", "reserve", reserve),
        ("pool", "overcommit", overcommit),
        ("pool", "disks", disks),
        ("pool", "volume_group", volume_group),
        ("trim", "interval", interval),
        ("tools", "memory_limit", size::hint),
    ];
    let mut hints = Vec::new();
    for (kind, key, hint) in keys {
        for (_, path, table) in tables.iter().filter(|(it, ..)| *it == kind) {
            let found = table.get(key).map(texts).into_iter().flatten().filter_map(|it| hint(&it));
            hints.extend(found.map(|hint| format!("{path}.{key}: {hint}")));
        }
    }
    hints.into_iter().chain(extra_mount_options(config)).collect()
}

/// The value as text, or each of a list's.
fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::Integer(number) => vec![number.to_string()],
        Value::Float(number) => vec![number.to_string()],
        Value::Array(list) => list.iter().flat_map(texts).collect(),
        value => Vec::from_iter(value.as_str().map(|text| text.trim().to_owned())),
    }
}

fn volume_group(name: &str) -> Option<String> {
    Some(format!(
        "the agent zeroes the free space of {name:?} beyond the pool's reserve, so vgcfgrestore cannot \
         bring back a volume that you remove from it"
    ))
}

fn disks(pattern: &str) -> Option<String> {
    (pattern.starts_with("vol-") && pattern.contains('*')).then(|| {
        format!(
            "{pattern:?} takes every empty EBS volume that it matches, even one that is attached for \
             a pod. Unless no pod here uses EBS, list the volumes' ids"
        )
    })
}

fn extra_mount_options(config: &Table) -> Option<String> {
    let lists = config.get("filesystem")?.get("extra_mount_options")?.as_table()?;
    lists.values().filter_map(Value::as_array).any(|list| !list.is_empty()).then(|| {
        "filesystem.extra_mount_options: it has no effect, since every mount option that it could \
         allow is allowed. You can remove it"
            .into()
    })
}

fn reserve(text: &str) -> Option<String> {
    let hint = size::hint(text)?;
    Some(match text.parse::<u8>() {
        Ok(percent @ ..100) => format!("{hint}, or {percent}% for a share of the pool"),
        _ => hint,
    })
}

fn overcommit(text: &str) -> Option<String> {
    let times = text.parse::<f64>().ok().filter(|&times| times >= LIKELY_PERCENTAGE)?;
    let ratio = times / 100.0;
    Some(format!(
        "{text} is read as {times} times the pool's capacity. For {times}%, write {ratio}"
    ))
}

/// To systemd, `M` is a month. Here letter case is ignored.
fn interval(text: &str) -> Option<String> {
    let mut units = text.split(|c: char| !c.is_alphabetic());
    units.any(|unit| unit == "M").then(|| {
        format!("the M in {text:?} is read as minutes. Write min for minutes, or 30d for a month")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_may_be_a_mistake_gets_one_hint() {
        let cases = [
            ("pool.reserve = 10", "read as 10 bytes. Write 10G for GiB, or 10% for a share"),
            ("pool.reserve = 10.0", "read as 10 bytes"),
            ("pool.reserve = ' 10 '", "or 10% for"),
            ("pool.reserve = '10GB'", "power of 1000"),
            ("tools.memory_limit = 2_000_000", "read as 2000000 bytes (1.9 MiB)"),
            ("pool.overcommit = 150", "150 times the pool's capacity. For 150%, write 1.5"),
            ("pool.volume_group = 'vg0'", "vgcfgrestore"),
            ("pools.a.overcommit = 150", "For 150%"),
            ("pools.a.disks = ['nvme-*', 'vol-*']", "attached for a pod"),
            ("trim.interval = '1M'", "read as minutes"),
            ("filesystem.extra_mount_options = { xfs = ['dax'] }", "no effect"),
        ];
        for (line, words) in cases {
            let (hints, key) = (find(&line.parse().unwrap()), line.split(' ').next().unwrap());
            assert!(hints.len() == 1 && hints[0].starts_with(key), "{hints:?}");
            assert!(hints[0].contains(words), "{hints:?}");
        }
    }

    #[test]
    fn a_file_that_sets_nothing_gets_one() {
        let hints = find(&"# nothing".parse().unwrap());
        assert_eq!(hints, ["no key is set, so every setting is its default"]);
    }

    #[test]
    fn a_value_that_is_clear_gets_none() {
        let lines = [
            "pool = { reserve = '5%', overcommit = 10, freeze_seconds = 30 }",
            "pool.reserve = 0",
            "filesystem.extra_mount_options.ext4 = []",
            "pool.reserve = '10 B'",
            "tools.memory_limit = '512M'",
            "trim.interval = '30m'",
            "trim.interval = '1 Month'",
        ];
        for line in lines {
            assert_eq!(find(&line.parse().unwrap()), [""; 0], "{line}");
        }
    }
}
