//! The interface of a backing that creates its own volumes and snapshots.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::{Backing, Error, PoolEntry, Record, Space};
use crate::check::Check;
use crate::device::{BlockDevice, DeviceNode};
use crate::id::VolumeId;
use crate::sys::{Failure, IoContext, extents};

/// [`Draft::estimate_copy_time`] copies this much at most.
pub const COPY_SAMPLE_BYTES: u64 = 64 << 20;

pub trait Pool: Backing {
    // The pool as a whole.

    /// Where the pool is, as the config names it.
    fn location(&self) -> String;

    /// Fails unless the storage is there and is this node's pool.
    fn check_present(&self) -> Result<(), Error>;

    /// Takes whatever is at the pool's location for the pool. Returns what the operator should
    /// know before agreeing to that, which is nothing if the pool is present.
    fn accept_replacement(&self, dry_run: bool) -> Result<Vec<String>, Error>;

    /// Periodic upkeep, called every few seconds while the pool is present.
    fn maintain(&self) -> Result<(), Error>;

    fn space(&self) -> Result<Space, Error>;

    /// As [`Self::space`], but leaves `provisioned`, `taken_by_others` and the counts at zero.
    fn space_without_volume_sums(&self) -> Result<Space, Failure>;

    fn features(&self) -> Result<Features, Error>;

    /// The doctor's checks of what the pool needs from the node. They must not touch the pool.
    fn prerequisite_checks(&self) -> Vec<Check>;

    /// The doctor's checks of a pool that is present.
    fn checks(&self, mount_roots: &[PathBuf]) -> Result<Vec<Check>, Error>;

    // Its volumes and snapshots.

    /// The ids of all of them, in order, as last read. Never hangs.
    fn ids(&self) -> Vec<VolumeId>;

    /// Reads the entry. `None` only if the pool is present and has no such volume or snapshot.
    fn entry(&self, id: &VolumeId) -> Result<Option<PoolEntry>, Error>;

    /// Opens a volume or snapshot to copy it. A snapshot may be deleted meanwhile, which must do
    /// the copy no harm.
    fn open_source(&self, id: &VolumeId) -> Result<Option<Source>, Error>;

    /// The device through which the source may still be written to, if there is one.
    fn source_device(
        &self,
        source: &Source,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<BlockDevice>, Failure>;

    /// Begins a volume or snapshot. `source` is what will be copied into it, if anything.
    fn create(
        &self,
        id: &VolumeId,
        record: Record,
        source: Option<&Source>,
    ) -> Result<Box<dyn Draft + '_>, Error>;

    /// For a repeated create: fails unless the first one's result is intact and durable.
    fn confirm_created(&self, id: &VolumeId, entry: &PoolEntry) -> Result<(), Error>;

    /// Returns whether there was anything to delete.
    fn delete(&self, id: &VolumeId) -> Result<bool, Error>;
}

/// A volume or snapshot that is being created. Unless it is committed, it leaves nothing behind.
pub trait Draft {
    /// Whether the copy shares its source's blocks, and so takes one atomic step.
    fn shares_blocks(&self) -> bool;

    /// Asks `may_continue` between chunks, and fails with [`Error::CopyStopped`] if it says no.
    fn copy_from(
        &self,
        source: &Source,
        progress: &Progress,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error>;

    /// How long [`Self::copy_from`] would take, judged by copying a little of the data.
    fn estimate_copy_time(&self, source: &Source) -> Result<Duration, Error>;

    /// Returns once the volume or snapshot durably exists.
    fn commit(self: Box<Self>) -> Result<PoolEntry, Error>;
}

/// A volume or snapshot that is open to be copied.
pub struct Source {
    pub id: VolumeId,
    pub entry: PoolEntry,
    /// Its data, read-only.
    pub file: File,
}

impl Source {
    /// Its size without the holes.
    pub fn data_bytes(&self) -> Result<u64, Failure> {
        extents::data_bytes(&self.file).doing("find the data in an image")
    }

    pub fn modified(&self) -> Result<SystemTime, Failure> {
        self.file.metadata().and_then(|it| it.modified()).doing("examine an image")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub reflink: bool,
    pub direct_io: bool,
    /// The sector size that a new volume gets.
    pub sector_size: u32,
}

/// How far a copy has come.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// The bytes copied so far, and the bytes in all.
    pub fn get(&self) -> (u64, u64) {
        let total = self.total.load(Relaxed);
        (self.done.load(Relaxed).min(total), total)
    }

    pub(super) fn set_total(&self, bytes: u64) {
        self.total.store(bytes, Relaxed);
    }

    pub(super) fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }
}
