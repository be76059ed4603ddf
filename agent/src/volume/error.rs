//! Why an operation failed, and what to do about it.

use std::path::PathBuf;

use blockagent_proto::size::Size;

use super::Problem;
use crate::device::{self, DeviceNode};
use crate::id::VolumeId;
use crate::mount::{self, OptionError, PathError};
use crate::sys::Failure;
use crate::{backing, encryption, filesystem, store};

const SHORTEN_THE_FREEZE: &str = "Stop the source's workload first, raise pool.freeze_seconds, or \
     keep the pool on XFS with reflink";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its source {0} is not in this node's pool. Name a volume or snapshot that is")]
    NoSuchSource(VolumeId),
    #[error("it is neither staged nor published at {0:?}. Give a path where it is")]
    NotAt(PathBuf),
    #[error("it is not at that path: {0}")]
    InvalidVolumePath(PathError),

    #[error("its source holds {found}, so a copy cannot be {wanted}. Ask for {found}")]
    UnlikeSource { found: filesystem::Filesystem, wanted: filesystem::Filesystem },
    #[error(
        "its source is {}encrypted, and a copy is the same. Use a class {} encrypted: \"true\"",
        if *source_is_encrypted { "" } else { "not " },
        if *source_is_encrypted { "with" } else { "without" }
    )]
    EncryptionUnlikeSource { source_is_encrypted: bool },
    #[error("the name is taken by one with another {0}. Use another name")]
    NameTaken(&'static str),
    #[error(
        "there is a volume of that name already. Use another name, or delete that volume first"
    )]
    AlreadyExists,
    #[error("{0} exists already, and was not taken with the whole of this group. Use another name")]
    NotOfThisGroup(VolumeId),
    #[error("{snapshot} is not a snapshot of {volume}. blockctl snapshots lists each volume's")]
    SnapshotOfOther { snapshot: VolumeId, volume: VolumeId },
    #[error(
        "{snapshot} is of an earlier volume of this name, with another {difference}. Restore it as a \
         new volume instead"
    )]
    SnapshotOfEarlier { snapshot: VolumeId, difference: &'static str },
    #[error("an export is reading it. Try again once that has finished")]
    BeingExported,
    #[error("its caller left before the end, so nothing was changed")]
    Abandoned,
    #[error("it is staged there already, but {0}. Unstage it first")]
    AlreadyStagedDifferently(String),
    #[error("it is published at {target} already, but {difference}. Unpublish it first")]
    PublishedOtherwise { target: PathBuf, difference: &'static str },

    #[error("it cannot be published like this, as it is staged {0}. Stage it again to match")]
    PublishConflictsWithStage(String),
    #[error("it is staged at {0}. Use that path, or unstage it there first")]
    StagedElsewhere(PathBuf),
    #[error("it has been unstaged. Stage it before publishing it")]
    Unstaged,
    #[error("it is still published at {0}. Unpublish it there first")]
    StillPublished(PathBuf),
    #[error("it is published at {0}, and may have a single writer only. Unpublish it there first")]
    SingleWriter(PathBuf),
    #[error("it has {0} targets, which is the limit. Unpublish some")]
    TooManyTargets(usize),
    #[error("it is in use, on {0}. Unpublish and unstage it first, as blockctl unmount does")]
    InUse(String),
    #[error(
        "what is mounted at {0} is not this volume, so it was left alone. Check the id and the path"
    )]
    NotOurs(PathBuf),

    #[error(
        "a mount of its earlier device, now gone, remains at {0}. Unpublish and unstage it first"
    )]
    DeadMount(PathBuf),
    #[error("{0} is a read-only device. Stage it read-only, or make it writable")]
    ReadOnlyDevice(DeviceNode),
    #[error(
        "an offline growth of its filesystem was cut short. Stage it writable, which checks it"
    )]
    GrowthInterrupted,
    #[error("{}", .0.message)]
    Unhealthy(Problem),

    #[error("it would be smaller than its source, which has {0} bytes. Ask for at least that")]
    SmallerThanSource(u64),
    #[error(
        "{filesystem} needs at least {}, which is over the size limit. Raise the limit, or ask for \
         another filesystem", Size(*minimum)
    )]
    LimitBelowMinimum { filesystem: filesystem::Filesystem, minimum: u64 },
    #[error("it cannot grow, as it is {0}. Stage it writable")]
    ReadOnlyGrowth(&'static str),
    #[error(
        "it grows only offline, and is published on the node {node} at {target}. Stopping the \
         workload that uses it lets the resize finish"
    )]
    GrowthNeedsUnpublish { node: String, target: PathBuf },
    #[error(
        "{device} has {} and has not grown to {} yet. Grow the disk where it is provided, or wait for \
         that to finish, and try again", Size(*size), Size(*wanted)
    )]
    NotGrown { device: DeviceNode, size: u64, wanted: u64 },
    #[error(
        "the disk has grown, but the partition {0} does not reach its end. Look up the disk's \
         present name with blockctl devices, grow that with growpart, and try again"
    )]
    PartitionNotGrown(DeviceNode),
    #[error(
        "growing its filesystem to {} has failed before, and is not tried again. The agent's log \
         says why. Lower the claim's request, or remove the cause and run blockctl grow --retry",
        Size(*.0)
    )]
    GrowthFailedBefore(u64),

    #[error(
        "the copy outlasted the {0} s that its source may stay frozen, and was discarded. {SHORTEN_THE_FREEZE}"
    )]
    FreezeExpired(f64),
    #[error(
        "copying {} would take about {needed_seconds:.1} s, and its source may stay frozen for \
         {limit_seconds} s, so it was not begun. {SHORTEN_THE_FREEZE}", Size(*data_bytes)
    )]
    TooLargeToFreeze { data_bytes: u64, needed_seconds: f64, limit_seconds: f64 },
    #[error(
        "{0}. Its source is not frozen again for this request; one with another name tries anew"
    )]
    CopyFailedBefore(String),
    #[error(
        "its source was written to during the copy, which would be torn and was discarded. Pause \
         the writer, or keep the pool on XFS with reflink"
    )]
    Torn,
    #[error("it could not be copied live ({why}). In one pass, {error}")]
    NotLive { why: String, error: Box<Self> },
    #[error("the agent is stopping; try again")]
    Stopping,
    #[error("it does not answer, so its I/O may be hung. Check the disk, and try again")]
    NoAnswer,

    #[error(transparent)]
    Filesystem(#[from] filesystem::Error),
    #[error(transparent)]
    Encryption(#[from] encryption::Error),
    #[error(transparent)]
    Mount(#[from] mount::Error),
    #[error(transparent)]
    Backing(#[from] backing::Error),
    #[error(transparent)]
    Record(#[from] store::Error),
    #[error(transparent)]
    System(#[from] Failure),
}

impl Error {
    /// Whether the call should wait for a device to appear or grow, and then try again.
    pub fn awaits_device(&self) -> bool {
        matches!(self, Self::Backing(backing::Error::Device(error)) if error.is_absent())
            || matches!(self, Self::NotGrown { .. })
    }
}

impl From<device::Error> for Error {
    fn from(error: device::Error) -> Self {
        Self::Backing(error.into())
    }
}

impl From<PathError> for Error {
    fn from(error: PathError) -> Self {
        Self::Mount(error.into())
    }
}

impl From<OptionError> for Error {
    fn from(error: OptionError) -> Self {
        Self::Mount(error.into())
    }
}

impl From<device::loops::Error> for Error {
    fn from(error: device::loops::Error) -> Self {
        Self::Backing(error.into())
    }
}
