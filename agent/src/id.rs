//! Ids, and the safe forms that callers' text takes in file names and logs.

use std::fmt::{self, Write};

use blockagent_proto::id;
pub use blockagent_proto::id::digest;
use serde::{Deserialize, Serialize};

/// Names a disk, a pool volume or a snapshot. Its shape tells which.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct VolumeId(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pool,
    Snapshot,
    Disk,
}

impl VolumeId {
    pub fn new(id: impl Into<String>) -> Self {
        Self(id.into())
    }

    /// Derived from the name, so that every retry of a create meets the same queue and folder.
    pub fn for_pool_volume(name: &str) -> Self {
        Self(id::for_pool_volume(name))
    }

    pub fn for_snapshot(name: &str) -> Self {
        Self(id::for_snapshot(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn kind(&self) -> Kind {
        if id::is_pool_volume(&self.0) {
            Kind::Pool
        } else if id::is_snapshot(&self.0) {
            Kind::Snapshot
        } else {
            Kind::Disk
        }
    }

    pub fn is_snapshot(&self) -> bool {
        self.kind() == Kind::Snapshot
    }

    /// Whether the id could be one entry of a folder, as a link's name is.
    pub fn is_file_name(&self) -> bool {
        !matches!(self.as_str(), "" | "." | "..") && !self.0.contains(['/', '\0'])
    }

    /// A file name that is this id's alone: the id itself where that is harmless.
    pub fn file_name(&self) -> String {
        let plain = self.0.bytes().all(|b| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_'));
        if plain && !self.0.is_empty() { self.0.clone() } else { format!("%{}", digest(&self.0)) }
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(&self.0).fmt(f)
    }
}

/// Shows text with its control characters escaped, so that it cannot forge a log line.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_always_gives_the_same_id() {
        assert_eq!(VolumeId::for_pool_volume("abc").as_str(), "pool-ba7816bf8f01cfea4141");
        assert_eq!(VolumeId::for_pool_volume("abc").kind(), Kind::Pool);
        assert_eq!(VolumeId::for_snapshot("abc").kind(), Kind::Snapshot);
        assert_eq!(VolumeId::new("pool-a").kind(), Kind::Disk);
    }

    #[test]
    fn an_id_never_becomes_a_path_or_a_second_log_line() {
        assert_eq!(VolumeId::new("vol-0a1b").file_name(), "vol-0a1b");
        for id in ["..", "../x", "a/b", "", "a\nb", "x.json"] {
            assert_eq!(VolumeId::new(id).file_name(), format!("%{}", digest(id)));
        }
        assert_eq!(VolumeId::new("a\nb\x1b é").to_string(), "a\\nb\\u{1b} é");
    }
}
