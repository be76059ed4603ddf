//! What a pool records about each of its volumes and snapshots.

use serde::{Deserialize, Serialize};

use crate::filesystem::{Filesystem, History};
use crate::id::VolumeId;
use crate::store;

/// A volume's or snapshot's record, with the sizes that its storage has now.
#[derive(Clone, Debug)]
pub struct PoolEntry {
    pub record: Record,
    /// Zero if its data is missing.
    pub size: u64,
    /// The space that it takes in the pool.
    pub allocated: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub created_unix_seconds: u64,
    /// The size at creation. Growth changes only the storage, so that it takes one atomic step.
    pub size_bytes: u64,
    /// Never changes, and copies inherit it: a filesystem or partition table inside depends on it.
    pub sector_size: u32,
    pub preallocated: bool,
    pub purpose: Purpose,
    /// The snapshot or volume that it is a copy of, which may be gone.
    pub source: Option<VolumeId>,
    /// The PersistentVolumeClaim that it was created for.
    pub claim: Option<ObjectName>,
    pub history: History,
    /// A size that was refused while the volume was published.
    pub pending_size_bytes: Option<u64>,
}

impl store::Format for Record {
    const VERSION: u32 = 1;
}

/// What a volume was created for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Block,
    Filesystem(Option<Filesystem>),
}

impl Purpose {
    pub fn filesystem(self) -> Option<Filesystem> {
        match self {
            Self::Block => None,
            Self::Filesystem(filesystem) => filesystem,
        }
    }
}

/// A Kubernetes object, as a caller named it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

#[cfg(test)]
#[path = "record_tests.rs"]
mod tests;
