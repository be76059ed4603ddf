//! The one place where errors become gRPC statuses.
//!
//! Kubelet cleans up after UNAVAILABLE, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED and ABORTED. After any
//! other code it assumes that nothing was left behind, so those are only for work that has stopped.

use tonic::{Code, Status};

use crate::id::{Printable, VolumeId};
use crate::mount::PathError;
use crate::ops::{CallError, queue};
use crate::sys::Failure;
use crate::volume::Error;
use crate::{backing, device, encryption, filesystem, mount, store, tool};

pub fn of(id: &VolumeId, error: &Error) -> Status {
    about(id, code(error), error)
}

pub fn of_call(id: &VolumeId, error: &CallError) -> Status {
    match error {
        CallError::Failed(error) => of(id, error),
        CallError::Queue(error) => about(id, queue_code(error), error),
    }
}

/// For an error that concerns the whole pool, and so names no volume.
pub fn of_pool(error: &backing::Error) -> Status {
    Status::new(backing_code(error), format!("{}.", Printable(&error.to_string())))
}

fn about(id: &VolumeId, code: Code, error: &impl ToString) -> Status {
    Status::new(code, format!("{id}: {}.", Printable(error.to_string().trim_end_matches('.'))))
}

fn code(error: &Error) -> Code {
    use Error::*;
    match error {
        NoSuchSource(_) | NotAt(_) | InvalidVolumePath(_) => Code::NotFound,
        NameTaken(_)
        | AlreadyExists
        | NotOfThisGroup(_)
        | AlreadyStagedDifferently(_)
        | PublishedOtherwise { .. } => Code::AlreadyExists,
        UnlikeSource { .. } | EncryptionUnlikeSource { .. } | SnapshotOfOther { .. } => {
            Code::InvalidArgument
        }
        Abandoned => Code::Aborted,
        SmallerThanSource(_) | LimitBelowMinimum { .. } => Code::OutOfRange,
        TooManyTargets(_) => Code::ResourceExhausted,
        NotGrown { .. } | Stopping | NoAnswer => Code::Unavailable,
        PublishConflictsWithStage(_)
        | StagedElsewhere(_)
        | Unstaged
        | StillPublished(_)
        | SingleWriter(_)
        | InUse(_)
        | NotOurs(_)
        | DeadMount(_)
        | ReadOnlyDevice(_)
        | GrowthInterrupted
        | Unhealthy(_)
        | ReadOnlyGrowth(_)
        | GrowthNeedsUnpublish { .. }
        | PartitionNotGrown(_)
        | GrowthFailedBefore(_)
        | FreezeExpired(_)
        | TooLargeToFreeze { .. }
        | CopyFailedBefore(_)
        | SnapshotOfEarlier { .. }
        | BeingExported
        | NotLive { .. }
        | Torn => Code::FailedPrecondition,
        Filesystem(error) => filesystem_code(error),
        Encryption(error) => encryption_code(error),
        Mount(error) => mount_code(error),
        Backing(error) => backing_code(error),
        Record(error) => record_code(error),
        System(failure) => system_code(failure),
    }
}

fn device_code(error: &device::Error) -> Code {
    use device::Error::*;
    match error {
        Absent { .. } | NoPartition { .. } | Vanished(_) => Code::NotFound,
        Ineligible(_) => Code::FailedPrecondition,
        System(failure) => system_code(failure),
    }
}

fn filesystem_code(error: &filesystem::Error) -> Code {
    use filesystem::Error::*;
    match error {
        Refused { .. }
        | Unreadable { .. }
        | NeedsRepair { .. }
        | NotOnline(_)
        | NeitherOnlineNorOffline(..)
        | AtLimit(_)
        | UnfitToGrow { .. }
        | TooFullToGrow { .. }
        | DidNotGrow(..) => Code::FailedPrecondition,
        TooSmall { .. } => Code::OutOfRange,
        BadOption(..) | UnreadableOptions(_) => Code::InvalidArgument,
        Busy { .. } => Code::Unavailable,
        ToolFailed { .. } => Code::Internal,
        Tool(error) => tool_code(error),
        System(failure) => system_code(failure),
    }
}

fn encryption_code(error: &encryption::Error) -> Code {
    use encryption::Error::*;
    match error {
        NoPassphrase
        | NotOpen
        | WrongPassphrase { .. }
        | HasPlainData { .. }
        | CreatedPlain
        | NotAskedFor(_)
        | OnlyPassphrase
        | HasIntegrity(_)
        | HeaderMayBeLost { .. }
        | DamagedHeader { .. } => Code::FailedPrecondition,
        TooSmall { .. } => Code::OutOfRange,
        Busy => Code::Unavailable,
        ToolFailed { .. } => Code::Internal,
        Tool(error) => tool_code(error),
        System(failure) => system_code(failure),
    }
}

fn tool_code(error: &tool::Error) -> Code {
    use tool::Error::*;
    match error {
        Unusable(_) => Code::FailedPrecondition,
        TooMany | Killed { .. } => Code::Unavailable,
        OutOfMemory { .. } => Code::ResourceExhausted,
        System(failure) => system_code(failure),
    }
}

fn mount_code(error: &mount::Error) -> Code {
    use mount::Error::*;
    match error {
        Path(PathError::System(failure)) | System(failure) => system_code(failure),
        Path(_) | Option(_) => Code::InvalidArgument,
        NotEmpty { .. } | WrongType { .. } | Occupied { .. } | NoDriver(_) | Refused { .. } => {
            Code::FailedPrecondition
        }
        Moved { .. } | Busy { .. } => Code::Unavailable,
    }
}

fn backing_code(error: &backing::Error) -> Code {
    use backing::Error::*;
    match error {
        NoSuchVolume => Code::NotFound,
        // On this code the provisioner has the claim scheduled to another node.
        NoSuchPool { .. }
        | ResourceExhausted(_)
        | NoRoom { .. }
        | Full
        | TooMany(_)
        | ReadOnly
        | TooFullToMount { .. } => Code::ResourceExhausted,
        NoSizeFits(_) | NoExtentsFit { .. } | TooLarge(_) => Code::OutOfRange,
        SectorSize(_) => Code::InvalidArgument,
        Tool(error) => tool_code(error),
        Lost { .. }
        | InTwoPools(..)
        | UsedByHost { .. }
        | UsedUnderOtherId { .. }
        | NotTrimmable(_)
        | FailedPrecondition(_) => Code::FailedPrecondition,
        Loop(device::loops::Error::System(failure)) | System(failure) => system_code(failure),
        Unavailable(_) | CopyStopped | Loop(_) => Code::Unavailable,
        Device(error) => device_code(error),
        Filesystem(error) => filesystem_code(error),
        Record(error) => record_code(error),
    }
}

fn queue_code(error: &queue::Error) -> Code {
    match error {
        queue::Error::Busy { .. } => Code::Aborted,
        queue::Error::StillRunning(_) => Code::DeadlineExceeded,
        queue::Error::Lost(_) => Code::Unavailable,
    }
}

fn record_code(error: &store::Error) -> Code {
    match error {
        store::Error::Corrupt { .. } | store::Error::Newer { .. } => Code::FailedPrecondition,
        store::Error::System(failure) => system_code(failure),
    }
}

fn system_code(failure: &Failure) -> Code {
    match failure.cause.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => {
            Code::ResourceExhausted
        }
        Some(libc::EBUSY | libc::EAGAIN) => Code::Unavailable,
        _ => Code::Internal,
    }
}
