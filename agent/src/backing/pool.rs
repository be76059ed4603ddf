//! The interface of a backing that creates its own volumes and snapshots.

use std::any::Any;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use super::{Backing, Error, PoolEntry, Record, Space};
use crate::check::Check;
use crate::device::{BlockDevice, DeviceNode};
use crate::id::VolumeId;
use crate::latency::DirtyMap;
use crate::lock;
use crate::sys::{Failure, IoContext, extents};

/// [`Draft::estimate_copy_time`] copies this much at most.
pub const COPY_SAMPLE_BYTES: u64 = 64 << 20;

pub trait Pool: Backing {
    // The pool as a whole.

    /// How a message names it, such as "the pool fast".
    fn title(&self) -> String;

    /// What it is made of. Never hangs.
    fn layout(&self) -> Layout;

    /// Whether every volume has all its space from the start.
    fn is_thick(&self) -> bool;

    /// False if it has never had any storage on this node, and so cannot have a volume even though
    /// it is unavailable. Never hangs for long.
    fn may_have_volumes(&self) -> bool;

    /// Whether the loss of all its storage has been accepted, and it has no new storage yet. It is
    /// then unavailable, and known to have nothing.
    fn has_lost_everything(&self) -> bool;

    /// Fails unless the storage is there and is this node's pool.
    fn check_present(&self) -> Result<(), Error>;

    /// Goes on with the storage that is there now. Returns what the operator should
    /// know before agreeing to that, which is nothing if the pool is present.
    fn accept_replacement(&self, dry_run: bool) -> Result<Vec<String>, Error>;

    /// Periodic upkeep, called every few seconds while the pool is present.
    fn maintain(&self) -> Result<(), Error>;

    fn space(&self) -> Result<Space, Error>;

    /// As [`Self::space`], but leaves `provisioned`, `taken_by_others` and the counts at zero.
    /// `None` for a pool that has no sparse volumes.
    fn space_for_sparse_volumes(&self) -> Result<Option<Space>, Failure>;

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

    /// Opens a volume or snapshot to copy it. A snapshot's delete may come meanwhile, which must do
    /// the copy no harm.
    fn open_source(&self, id: &VolumeId) -> Result<Option<Source>, Error>;

    /// The device through which the source may still be written to, if there is one.
    fn source_device(
        &self,
        source: &Source,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<BlockDevice>, Failure>;

    /// Whether someone may have written to a snapshot since it was taken.
    fn was_altered(&self, snapshot: &Source) -> Result<bool, Failure>;

    /// Begins a volume or snapshot. The pool may raise the record's size, as far as `size_limit`.
    fn create(
        &self,
        id: &VolumeId,
        record: Record,
        size_limit: Option<u64>,
        contents: Contents<'_>,
    ) -> Result<Box<dyn Draft + '_>, Error>;

    /// Begins a copy of `source` that, once committed, takes the place of an unattached volume in
    /// one step. It gets the record and the size in `entry`.
    fn replace(
        &self,
        id: &VolumeId,
        entry: PoolEntry,
        source: &Source,
    ) -> Result<Box<dyn Draft + '_>, Error>;

    /// For a repeated create: fails unless the first one's result is intact and durable.
    fn confirm_created(&self, id: &VolumeId, entry: &PoolEntry) -> Result<(), Error>;

    /// Returns whether there was anything to delete.
    fn delete(&self, id: &VolumeId) -> Result<bool, Error>;
}

/// What will be put in a [`Draft`].
#[derive(Clone, Copy)]
pub enum Contents<'a> {
    Empty,
    /// The source may be in another pool.
    CopyOf(&'a Source),
    /// Another process writes it: this many bytes, as far as is known.
    Imported {
        data_bytes: u64,
    },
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

    /// Whether [`Self::copy_from`] would be over before a writer noticed.
    fn is_copied_at_once(&self, _source: &Source) -> bool {
        false
    }

    /// As [`Self::copy_from`], but never keeps the source's writers waiting for long. What they
    /// write meanwhile may or may not be in the copy.
    fn copy_live(
        &self,
        source: &Source,
        progress: &Progress,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        self.copy_from(source, progress, may_continue)
    }

    /// After [`Self::copy_live`], makes these parts what the source has there now.
    fn copy_again(
        &self,
        source: &Source,
        dirty: &DirtyMap,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error>;

    /// Undoes all copying, so that it can start again.
    fn clear(&self) -> Result<(), Error>;

    /// How long [`Self::copy_from`] would take, judged by copying a little of the data.
    fn estimate_copy_time(&self, source: &Source) -> Result<Duration, Error>;

    /// Its image or its device, for another process to read or write. An empty draft may have none.
    fn lend(&self) -> &File;

    /// Fails unless this many more bytes may be written to it.
    fn check_room(&self, bytes: u64) -> Result<(), Error>;

    /// The record that it will have. Its size and its preallocation must stay as they are.
    fn record_mut(&mut self) -> &mut Record;

    /// Returns once the volume or snapshot durably exists.
    fn commit(self: Box<Self>) -> Result<PoolEntry, Error>;
}

/// A volume or snapshot that is open to be copied.
pub struct Source {
    pub id: VolumeId,
    pub entry: PoolEntry,
    /// Its image or its device, read-only.
    pub file: File,
    /// Undoes what opening it took. It is dropped after the file.
    pub(super) _guard: Option<Box<dyn Any>>,
}

impl Source {
    /// Its size without the holes.
    pub fn data_bytes(&self) -> Result<u64, Failure> {
        let (mut total, mut at) = (0, 0);
        while let Some(extent) = self.next_data(at)? {
            (total, at) = (total + extent.end - extent.start, extent.end);
        }
        Ok(total)
    }

    /// The first stretch of data at or after `from`. A device does not tell where its data is.
    pub(super) fn next_data(&self, from: u64) -> Result<Option<Range<u64>>, Failure> {
        match self.is_device()? {
            true => Ok(Some(from..self.entry.size).filter(|rest| !rest.is_empty())),
            false => extents::next(&self.file, from).doing("find the data in an image"),
        }
    }

    /// `None` for a device, whose node's time says nothing of its data.
    pub fn modified(&self) -> Result<Option<SystemTime>, Failure> {
        let modified =
            self.file.metadata().and_then(|it| it.modified()).doing("examine an image")?;
        Ok((!self.is_device()?).then_some(modified))
    }

    pub fn is_device(&self) -> Result<bool, Failure> {
        Ok(self.file.metadata().doing("examine the source")?.file_type().is_block_device())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PoolType {
    #[default]
    Images,
    Lvm,
}

impl PoolType {
    /// As the config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Images => "images",
            Self::Lvm => "lvm",
        }
    }
}

/// What a pool is made of.
#[derive(Clone, Debug)]
pub struct Layout {
    pub pool_type: PoolType,
    /// The folder of its images.
    pub dir: Option<PathBuf>,
    pub volume_group: Option<String>,
    pub disks: Vec<PoolDisk>,
}

#[derive(Clone, Debug)]
pub struct PoolDisk {
    /// `None` if it has no identity of its own.
    pub id: Option<VolumeId>,
    /// `None` if it is missing.
    pub node: Option<DeviceNode>,
    pub status: DiskStatus,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DiskStatus {
    InUse,
    Missing,
    /// It matches the pool's `disks`, and was left alone for this reason.
    NotTaken(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub reflink: bool,
    pub direct_io: bool,
    /// The sector size with which a volume is fastest.
    pub sector_size: u32,
    /// A volume can have no other.
    pub has_fixed_sector_size: bool,
}

impl Features {
    /// Those that a new volume can have.
    pub fn sector_sizes(self) -> Vec<u32> {
        if self.has_fixed_sector_size { vec![self.sector_size] } else { vec![512, 4096] }
    }
}

/// How far a copy has come.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    last_advance: Mutex<Option<Instant>>,
}

impl Progress {
    /// The bytes copied so far, and the bytes in all.
    pub fn get(&self) -> (u64, u64) {
        let total = self.total.load(Relaxed);
        (self.done.load(Relaxed).min(total), total)
    }

    /// For work that has no count of bytes, and is not stuck.
    pub fn note_activity(&self) {
        *lock(&self.last_advance) = Some(Instant::now());
    }

    pub fn has_advanced_within(&self, time: Duration) -> bool {
        lock(&self.last_advance).is_some_and(|last| last.elapsed() <= time)
    }

    pub(super) fn add_to_total(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    pub(super) fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
        self.note_activity();
    }
}
