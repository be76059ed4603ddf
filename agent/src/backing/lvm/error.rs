//! The errors that only a pool of logical volumes has.

use blockagent_proto::size::Size;

use crate::backing::Error;

#[derive(Debug, thiserror::Error)]
pub enum Exhausted {
    #[error(
        "the pool has room for {}, and this needs {}. Ask for less, add a disk, or delete volumes or \
         snapshots that are no longer needed", Size(*available), Size(*needed)
    )]
    NoRoom { needed: u64, available: u64 },
    #[error(
        "the pool has room for {} now, and this needs {}. Another {} is being zeroed, and is free \
         after that, so try again later", Size(*available), Size(*needed), Size(*zeroing)
    )]
    StillZeroing { needed: u64, available: u64, zeroing: u64 },
    #[error(
        "the volume group {0} has no room in its metadata for another volume. Delete volumes or \
         snapshots that are no longer needed"
    )]
    MetadataFull(String),
    #[error(
        "the volume group {0} is read-only or exported. vgs shows which, and vgimport undoes an export"
    )]
    ReadOnly(String),
}

#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error(
        "someone has taken an LVM snapshot of it, which would be removed with it. lvs shows that. Once \
         it is no longer needed, remove it with lvremove"
    )]
    HasLvmSnapshot,
    #[error("a restore is reading it. Try again once that has finished")]
    BeingRead,
    #[error(
        "the volume group has a logical volume of this name that lacks the tag blockagent, so it was \
         left alone. Rename that, or use another name"
    )]
    NotOurs,
    #[error(
        "its logical volume has {size} bytes, but was made with {made}. Someone has reduced it. \
         Restore it from a backup"
    )]
    Reduced { size: u64, made: u64 },
}

impl From<Exhausted> for Error {
    fn from(error: Exhausted) -> Self {
        Self::ResourceExhausted(error.into())
    }
}

impl From<Refused> for Error {
    fn from(error: Refused) -> Self {
        Self::FailedPrecondition(error.into())
    }
}
