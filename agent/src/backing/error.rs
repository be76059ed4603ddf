//! Why a backing refused or failed, and what to do about it.

use blockagent_proto::size::Size;

use super::sectors::SectorSizeError;
use crate::device::{self, DeviceNode};
use crate::id::VolumeId;
use crate::sys::Failure;
use crate::{filesystem, store, tool};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such volume on this node. blockctl volumes lists those that there are")]
    NoSuchVolume,
    #[error(
        "{disk} is in use by the host: {holder}. Check the id. Only if the host no longer needs it, release it there"
    )]
    UsedByHost { disk: DeviceNode, holder: String },
    #[error("{disk} is in use as the volume {other}. Use that id, or unstage it first")]
    UsedUnderOtherId { disk: DeviceNode, other: VolumeId },
    #[error(
        "no size in whole blocks of 4 KiB holds {0} bytes and is within the limit. Raise the limit"
    )]
    NoSizeFits(u64),
    #[error(
        "no size in whole extents of {} holds {needed} bytes and is within the limit. Raise the limit",
        Size(*extent_size)
    )]
    NoExtentsFit { needed: u64, extent_size: u64 },
    #[error(transparent)]
    SectorSize(#[from] SectorSizeError),
    #[error("this node has no pool named {name:?}. Its pools are: {known}")]
    NoSuchPool { name: String, known: String },
    #[error(
        "it was in the pool {pool} and is lost, as the pool no longer has its data. Delete it or its \
         claim, and make a new one"
    )]
    Lost { pool: String },
    #[error(
        "the pools {0} and {1} both have it, so neither's is used. Take one pool out of the agent's \
         config for as long as it takes to clone or delete the other's"
    )]
    InTwoPools(String, String),
    #[error("it is not trimmed, as it is {0}")]
    NotTrimmable(&'static str),
    /// A refusal that only one backing has, and that lasts until a person acts.
    #[error(transparent)]
    FailedPrecondition(Box<dyn std::error::Error + Send + Sync>),

    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error(
        "the pool has room for {}, and this needs {}. Ask for less, enlarge its filesystem, or \
         delete volumes or snapshots that are no longer needed. pool.reserve and pool.overcommit in \
         the agent's config set the limit", Size(*available), Size(*needed)
    )]
    NoRoom { needed: u64, available: u64 },
    #[error(
        "the pool's filesystem is full, down to its reserve. Run blockctl trim, enlarge it, or \
         delete volumes or snapshots that are no longer needed"
    )]
    Full,
    #[error(
        "the pool's filesystem is read-only. See the kernel's log for why, and mount it writable"
    )]
    ReadOnly,
    #[error(
        "the pool has {0} volumes and snapshots, which is the limit. Delete some that are no longer needed"
    )]
    TooMany(usize),
    /// A lack of room that only one type of pool has.
    #[error(transparent)]
    ResourceExhausted(Box<dyn std::error::Error + Send + Sync>),
    #[error("the pool's filesystem cannot hold a file of {}. Ask for less", Size(*.0))]
    TooLarge(u64),
    #[error("it cannot be mounted, as the pool's filesystem is full. Its data is kept. {advice}")]
    TooFullToMount { advice: String },
    #[error("the copy was stopped")]
    CopyStopped,

    #[error(transparent)]
    Device(#[from] device::Error),
    #[error(transparent)]
    Loop(#[from] device::loops::Error),
    #[error(transparent)]
    Filesystem(#[from] filesystem::Error),
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error(transparent)]
    Record(#[from] store::Error),
    #[error(transparent)]
    System(#[from] Failure),
}

/// A pool that is missing, replaced, locked or hung, and so cannot say which volumes it has.
#[derive(Debug, thiserror::Error)]
#[error("{pool} is unavailable: {cause}. {fix}")]
pub struct Unavailable {
    /// See [`super::Pool::title`].
    pub pool: String,
    pub cause: String,
    pub fix: String,
    /// It may only be slow.
    pub is_hung: bool,
}

impl Unavailable {
    pub(super) fn hung(pool: String) -> Self {
        let cause = "its filesystem does not answer".into();
        Self { pool, cause, fix: "Check its disk and the kernel's log".into(), is_hung: true }
    }
}
