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

/// Only a pool on disks passes it, and those need device-mapper.
pub fn needs_the_guest(point: &str) -> bool {
    point.starts_with("lvm.")
}
