//! Where a volume's block device comes from.
//!
//! Each kind of storage is a folder that implements [`Backing`], and also [`Pool`] if it creates
//! its own volumes. [`Backings`] is the one place that picks a volume's backing. `group` is the LVM
//! volume group beneath a pool that has disks, whichever its type.

mod backings;
mod catalog;
mod copy;
pub mod disk;
mod error;
pub mod group;
pub mod host_use;
pub mod images;
pub mod lvm;
mod named_pool;
mod pool;
mod recopy;
mod record;
mod sectors;
mod shared_blocks;
mod size;
mod space;

pub use backings::Backings;
pub use blockagent_proto::DEFAULT_POOL;
pub use catalog::Catalog;
pub use error::{Error, Unavailable};
pub use named_pool::NamedPool;
pub use pool::{
    COPY_SAMPLE_BYTES, Contents, DiskStatus, Draft, Features, Layout, Pool, PoolDisk, PoolType,
    Progress, Source,
};
pub use record::{ObjectName, PoolEntry, Purpose, Record, header_bytes};
pub use sectors::choose_sector_size;
pub use shared_blocks::SharedBlocks;
pub use size::{NewSize, SizeComparison, SizeRange};
pub use space::{Reserve, Space};

use std::fs::File;

use crate::device::{BlockDevice, DeviceNode};
use crate::filesystem::{Evidence, Filesystem, History, Intent};
use crate::id::VolumeId;
use crate::limits::Limits;
use crate::sys::{Failure, IoContext};
use crate::threads::Threads;

/// One kind of storage. Every method blocks, and those that change a volume are called with that
/// volume's lock held. A default does nothing, which suits storage that lacks the feature.
pub trait Backing: Send + Sync {
    // Attaching and releasing.

    /// Whether the agent creates and removes the block device, as it does a loop device. If not,
    /// the device may be the host's, and is checked for that before its first stage.
    fn owns_devices(&self) -> bool;

    /// Whether a volume that is not staged is attached to be copied or wiped, so that a crash may
    /// leave it attached with nobody to unstage it.
    fn attaches_for_own_work(&self) -> bool {
        false
    }

    /// Whether the volume is known to exist. Reads nothing that could hang.
    fn exists(&self, id: &VolumeId) -> bool;

    /// Opens the volume's whole device, and attaches it first if need be.
    fn attach(&self, id: &VolumeId, request: AttachRequest<'_>) -> Result<Attached, Error>;

    /// The volume's whole device, if it has one now. Needs no record. `last_seen` spares a search.
    fn find_attached(
        &self,
        id: &VolumeId,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<DeviceNode>, Failure>;

    /// Whether `node` is the volume's device, or a partition of it.
    fn is_device_of(&self, id: &VolumeId, node: &DeviceNode) -> bool;

    /// Detaches the volume's device, and returns whether it did. Needs no record.
    fn release(&self, _id: &VolumeId, _last_seen: Option<&DeviceNode>) -> Result<bool, Error> {
        Ok(false)
    }

    /// Cancels a release that the kernel has put off until the device's last close.
    fn cancel_deferred_release(
        &self,
        _id: &VolumeId,
        _last_seen: Option<&DeviceNode>,
    ) -> Result<(), Error> {
        Ok(())
    }

    /// Fails if the volume's data is missing, or its record cannot be read.
    fn check_intact(&self, _id: &VolumeId) -> Result<(), Error> {
        Ok(())
    }

    /// Fails if someone writes to the volume's data without going through its device.
    fn check_no_other_writer(&self, _id: &VolumeId) -> Result<(), Error> {
        Ok(())
    }

    // Proving the volume blank, and keeping its history.

    /// Reads what the volume holds, for the verdict on formatting it.
    fn gather_evidence(
        &self,
        _id: &VolumeId,
        device: &BlockDevice,
        history: History,
    ) -> Result<Evidence, Error> {
        Ok(Evidence::of_device(device, &device.file, history)?)
    }

    /// Opens what [`Self::gather_evidence`] reads: the device, or an image that knows where its data is.
    fn open_data(&self, _id: &VolumeId, device: &BlockDevice) -> Result<File, Error> {
        Ok(device.file.try_clone().doing(format_args!("open {}", device.node))?)
    }

    /// Makes it durable that this format is about to start, so that a retry can finish it.
    ///
    /// Keep the intent in [`History::formatting`] only if [`Self::gather_evidence`] reads all of the
    /// volume's data, because the verdict then assumes that it has. Otherwise write a format marker.
    fn record_format_intent(
        &self,
        id: &VolumeId,
        device: &BlockDevice,
        intent: Intent,
    ) -> Result<(), Error>;

    /// Erases the marker, if [`Self::record_format_intent`] writes one to the device itself.
    fn erase_format_marker(&self, _device: &BlockDevice) -> Result<(), Failure> {
        Ok(())
    }

    /// The name of the history file of a volume that is being adopted, with `node` as its top.
    fn history_file(&self, _id: &VolumeId, _node: &DeviceNode) -> Option<String> {
        None
    }

    fn history(&self, key: HistoryKey<'_>) -> Result<History, Error>;

    /// Returns once the changed history is durable.
    fn update_history(
        &self,
        key: HistoryKey<'_>,
        change: &dyn Fn(&mut History),
    ) -> Result<(), Error>;

    /// Erases an unstaged volume and its history. Returns what it held, a phrase for each finding.
    fn wipe(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<Vec<String>, Error>;

    /// Clears an unstaged volume's used flag, and returns whether that was set.
    fn clear_used_flag(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<bool, Error>;

    // I/O limits, which are kept beside the history.

    fn limits(&self, key: HistoryKey<'_>) -> Result<Limits, Error>;

    /// Returns once they are durable.
    fn set_limits(&self, key: HistoryKey<'_>, limits: Limits) -> Result<(), Error>;

    // Growing.

    /// Compares the volume with the size that is asked for. `staged` is its device, if it is staged.
    fn compare_size(
        &self,
        id: &VolumeId,
        staged: Option<&DeviceNode>,
        range: SizeRange,
    ) -> Result<SizeComparison, Error>;

    /// Returns once the storage durably has at least this size. Storage that someone else grows
    /// keeps the default, and has [`Self::compare_size`] report it as short until then.
    fn grow(&self, _id: &VolumeId, _size: NewSize) -> Result<(), Error> {
        Ok(())
    }

    /// Makes the attached device show the size of the storage behind it.
    fn refresh_size(&self, _device: &BlockDevice) -> Result<(), Failure> {
        Ok(())
    }

    /// Records a size that the volume is to get once it is no longer published.
    fn defer_growth(&self, _id: &VolumeId, _size: NewSize) -> Result<(), Error> {
        Ok(())
    }

    /// Lets a filesystem growth that failed be tried once more.
    fn clear_failed_growth(&self, key: HistoryKey<'_>) -> Result<(), Error>;

    // Space. A sparse volume takes space from its pool only as it is written.

    fn is_sparse(&self, _id: &VolumeId) -> bool {
        false
    }

    /// The volume's entry as it is now. Fails, saying why, if a trim would free nothing.
    fn entry_for_trim(&self, id: &VolumeId) -> Result<PoolEntry, Error>;

    /// How many more bytes can be written before writes fail. `None` if the space is guaranteed.
    fn free_bytes(&self, _id: &VolumeId) -> Result<Option<u64>, Failure> {
        Ok(None)
    }

    /// Frees what space it can if a mount may run out. Returns how things stood before that.
    fn make_room_to_mount(&self, _id: &VolumeId) -> FreeSpace {
        FreeSpace::Enough
    }

    /// The error to give in place of an I/O error, if the volume's writes fail for lack of space.
    fn out_of_space_error(&self, _id: &VolumeId) -> Option<Error> {
        None
    }

    /// Allocates again whatever a tool's discards have freed in a preallocated volume.
    fn reallocate(&self, _id: &VolumeId) -> Result<(), Error> {
        Ok(())
    }

    // Reporting. These run without the volume's lock.

    /// The volume's entry, and what is wrong with its storage. May hang.
    fn describe(&self, _id: &VolumeId) -> (Option<PoolEntry>, Vec<Fault>) {
        (None, Vec::new())
    }

    /// The volume's entry as last read. Never hangs.
    fn cached_entry(&self, _id: &VolumeId) -> Option<PoolEntry> {
        None
    }

    /// The size of a volume that exists though it has no entry.
    fn size_without_entry(&self, _id: &VolumeId) -> Option<u64> {
        None
    }

    /// The threads for its volumes' health checks, so that one hung backing cannot take them all.
    fn health_threads(&self) -> &Threads;
}

const MAX_HEALTH_THREADS: usize = 128;

/// How [`Backing::wipe`] and [`Backing::clear_used_flag`] name the used flag among their findings.
pub const USED_FLAG_FINDING: &str = "this node's mark that the volume has been used";

/// Locks a whole device for one volume until the operation ends, or fails if another has it. A
/// backing calls this if two ids can lead to one device.
pub type LockDevice<'a> = &'a dyn Fn(&DeviceNode) -> Result<(), Error>;

#[derive(Clone, Copy)]
pub struct AttachRequest<'a> {
    /// The partition that will be used, or 0 for the whole device.
    pub partition: u32,
    /// The device that the volume had before, which spares a search.
    pub last_seen: Option<&'a DeviceNode>,
    /// Whether work that had to wait for a writable stage, such as a deferred growth, may be done.
    pub may_modify: bool,
    pub lock_device: LockDevice<'a>,
}

pub struct Attached {
    /// The whole device.
    pub device: BlockDevice,
    /// The name of its history file, which the registry keeps for [`HistoryKey::file`].
    pub history_file: Option<String>,
    pub properties: Properties,
    /// The optional work that failed.
    pub warnings: Vec<String>,
}

/// What a stage needs to know about the storage behind a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Properties {
    /// The filesystem that was named when the volume was created.
    pub created_for: Option<Filesystem>,
    pub is_preallocated: bool,
    /// Blocks that were never written may read as random bytes.
    pub noise_is_blank: bool,
    pub encryption: Encryption,
}

impl Properties {
    fn of_pool_volume(record: &Record) -> Self {
        let encryption =
            if record.encrypted { Encryption::Always } else { Encryption::NoNewHeader };
        Self { created_for: record.purpose.filesystem(), encryption, ..Self::default() }
    }
}

/// Who decides whether a volume is encrypted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// Each stage does.
    #[default]
    OnRequest,
    /// It was created encrypted.
    Always,
    /// It was created without room for a header. One that its user has written may be opened.
    NoNewHeader,
}

/// Whether the storage behind a volume has room for the writes of a mount or a repair.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FreeSpace {
    Enough,
    Short,
}

/// Says where a volume's [`History`] is kept.
#[derive(Clone, Copy)]
pub struct HistoryKey<'a> {
    pub id: &'a VolumeId,
    /// The name of its history file in `state_dir`. `None` if the history is in its pool's record.
    pub file: Option<&'a str>,
}

/// What [`Backing::wipe`] and [`Backing::clear_used_flag`] are asked.
#[derive(Clone, Copy)]
pub struct ResetRequest<'a> {
    pub partition: u32,
    /// Only report, and change nothing.
    pub dry_run: bool,
    pub lock_device: LockDevice<'a>,
}

/// Something that is wrong with a volume's storage, with the message for the operator.
#[derive(Debug)]
pub enum Fault {
    PoolUnavailable(String),
    RecordDamaged(String),
    DataMissing(String),
    Lost(String),
    InTwoPools(String),
    PoolFull(String),
    PoolNearlyFull(String),
}
