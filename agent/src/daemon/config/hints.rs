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
    let keys: [(&str, &str, Hint); 4] = [
        ("pool", "reserve", reserve),
        ("pool", "overcommit", overcommit),
        ("trim", "interval", interval),
        ("tools", "memory_limit", size::hint),
    ];
    let hint = |(table, key, hint): (&str, &str, Hint)| {
        let text = match config.get(table)?.get(key)? {
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            value => value.as_str()?.trim().to_owned(),
        };
        Some(format!("{table}.{key}: {}", hint(&text)?))
    };
    keys.into_iter().filter_map(hint).chain(extra_mount_options(config)).collect()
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
