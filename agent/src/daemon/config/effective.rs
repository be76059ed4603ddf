//! Writes the settings in effect as TOML, in forms that are read back to the same settings.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use blockagent_proto::size::ExactSize;
use serde::Serializer;

use super::{DEFAULT_FILE, Loaded};
use crate::filesystem::Filesystem;

impl Loaded {
    /// What `--check` prints.
    pub fn report(&self) -> Result<String, toml::ser::Error> {
        let source = match &self.file {
            Some(file) => format!("It was read from {file:?}"),
            None => format!("There is no {DEFAULT_FILE}"),
        };
        let settings = toml::to_string(&self.config)?;
        Ok(format!(
            "# The config is valid.\n# {source}.\n\
             # An agent that starts now has these settings, defaults included.\n\n{settings}"
        ))
    }
}

pub fn size<S: Serializer>(bytes: &u64, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&ExactSize(*bytes))
}

pub fn interval<S: Serializer>(interval: &Option<Duration>, out: S) -> Result<S::Ok, S::Error> {
    match interval {
        Some(interval) => out.collect_str(&humantime::format_duration(*interval)),
        None => out.serialize_str("off"),
    }
}

pub fn never_format<S: Serializer>(never: &bool, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(if *never { "never" } else { "if-empty" })
}

pub fn options_by_filesystem<S: Serializer>(
    options: &HashMap<Filesystem, Vec<String>>,
    out: S,
) -> Result<S::Ok, S::Error> {
    let list = |it: &Filesystem| (it.name(), options.get(it).cloned().unwrap_or_default());
    out.collect_map(Filesystem::ALL.iter().map(list).collect::<BTreeMap<_, _>>())
}

pub fn address<S: Serializer>(address: &Option<SocketAddr>, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&address.map(|it| it.to_string()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::config::Config;

    #[test]
    fn the_report_is_read_back_to_the_same_settings() {
        let lines = [
            "",
            include_str!("../../../../systemd/config.toml"),
            "mount_roots = []\nallowed_uids = [1, 2]\nstate_dir = \"/a \\\"b\\\"\\n\"",
            "pool.reserve = 10",
            "pool.reserve = '10GB'",
            "pool.reserve = '0.0001%'",
            "pool = { overcommit = 1.1, freeze_seconds = 0.001 }",
            "pool = { type = 'LVM', disks = 'Instance-Store', on_loss = 'Recreate' }",
            "pools = { Bulk = { dir = '/srv/bulk' }, thin = { disks = ['nvme-*'] } }",
            "pools.fast = { type = 'lvm', volume_group = 'vg0', reserve = '10G' }",
            "tools.memory_limit = '1.3G'",
            "trim.interval = 'off'",
            "trim.interval = '365d 1500ms'",
            "filesystem = { format = 'never', extra_mount_options.xfs = ['a, b=', 'c'] }",
            "metrics = { listen = '', trace_latency = false }",
            "metrics.listen = '[::1]:1'",
        ];
        for line in lines {
            let config = Config::parse(line.as_bytes()).unwrap();
            let loaded = Loaded { config, file: Some("/a\nb".into()), hints: Vec::new() };
            let report = loaded.report().unwrap();
            assert_eq!(Config::parse(report.as_bytes()).unwrap(), loaded.config, "{report}");
        }
    }
}
