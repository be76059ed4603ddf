//! The crash points in the agent's source, each of which a crash walk must reach.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::data;

pub fn agent_source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../agent/src")
}

pub fn all() -> BTreeSet<String> {
    let mut points = BTreeSet::new();
    for file in data::tree(&agent_source()).iter().filter(|path| path.is_file()) {
        for call in fs::read_to_string(file).unwrap().split("crash::point(").skip(1) {
            let name = call.strip_prefix('"').and_then(|rest| rest.split('"').next());
            points.insert(name.expect("a point's name is spelt out in its call").to_owned());
        }
    }
    points
}

/// Those of one part of the agent, such as `lvm`.
pub fn of(part: &str) -> BTreeSet<String> {
    all().into_iter().filter(|point| point.split('.').next() == Some(part)).collect()
}

/// It is passed only with device-mapper or cgroup v2.
pub fn needs_the_guest(point: &str) -> bool {
    ["lvm.", "luks.", "limits."].iter().any(|prefix| point.starts_with(prefix))
}
