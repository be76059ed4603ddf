//! What can be wrong with a volume, in words for programs and for people.

use std::path::Path;
use std::time::Duration;

use blockagent_proto::size::Size;

use super::Staged;
use crate::backing::images::{self, Space};
use crate::filesystem::Condition;

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    DiskGone,
    PoolUnavailable,
    ImageMissing,
    RecordDamaged,
    FilesystemShutDown,
    FilesystemReadOnly,
    MountGone,
    WritesFailed,
    PoolFull,
    Unresponsive,
    OperationStuck,
    FilesystemErrors,
    PoolNearlyFull,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::DiskGone => "disk_gone",
            Self::PoolUnavailable => "pool_unavailable",
            Self::ImageMissing => "image_missing",
            Self::RecordDamaged => "record_damaged",
            Self::FilesystemShutDown => "filesystem_shut_down",
            Self::FilesystemReadOnly => "filesystem_read_only",
            Self::MountGone => "mount_gone",
            Self::WritesFailed => "writes_failed",
            Self::PoolFull => "pool_full",
            Self::Unresponsive => "unresponsive",
            Self::OperationStuck => "operation_stuck",
            Self::FilesystemErrors => "filesystem_errors",
            Self::PoolNearlyFull => "pool_nearly_full",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

const RESTAGE: &str = "Stop the workload, so that it is unstaged, and start it again";

/// What to do about a pool that is full. `headroom` is the file that holds space back for this.
pub fn way_out_of_a_full_pool(headroom: Option<&Path>) -> String {
    let remove =
        headroom.map(|it| format!("remove {}, which holds space back for this; ", it.display()));
    format!(
        "Stop the workload, and make room in any of these ways: {}run blockctl trim; delete \
         snapshots that are no longer needed; enlarge the pool's filesystem, or move the pool to a \
         larger one. Then blockctl mount the volume, delete what it can spare, and blockctl trim it",
        remove.unwrap_or_default()
    )
}

impl Problem {
    /// Otherwise it is a warning: the volume works, but needs attention.
    pub fn is_error(&self) -> bool {
        self.reason <= Reason::Unresponsive
    }

    pub fn disk_gone(staged: &Staged) -> Self {
        let message = format!("its device {} has gone. {RESTAGE}", staged.device_path().display());
        Self { reason: Reason::DiskGone, message }
    }

    pub fn mount_gone(staged: &Staged) -> Self {
        let path = staged.path.as_ref().map(|path| format!(" at {}", path.display()));
        let message =
            format!("its staging mount{} has gone. Stage it again", path.unwrap_or_default());
        Self { reason: Reason::MountGone, message }
    }

    pub fn unresponsive() -> Self {
        let message =
            "it does not answer, so its I/O may be hung. Check the disk and the kernel's log";
        Self { reason: Reason::Unresponsive, message: message.into() }
    }

    pub fn unexaminable(error: &super::Error) -> Self {
        Self { reason: Reason::Unresponsive, message: format!("it cannot be examined: {error}") }
    }

    pub fn stuck(operation: &str, running: Duration) -> Self {
        let seconds = running.as_secs();
        let message = format!(
            "its {operation} has been running for {seconds} s. Check the disk, and that nobody \
             has left its filesystem frozen. If no backup needs that, fsfreeze -u thaws it"
        );
        Self { reason: Reason::OperationStuck, message }
    }

    pub fn pool_nearly_full(space: &Space) -> Self {
        let spare = Size(space.spare());
        let message = format!(
            "the pool is nearly full, with {spare} left above its reserve. Run blockctl trim, \
             enlarge its filesystem, or delete snapshots that are no longer needed"
        );
        Self { reason: Reason::PoolNearlyFull, message }
    }

    pub fn pool_full(headroom: Option<&Path>) -> Self {
        let message =
            format!("the pool is full, so writes to it fail. {}", way_out_of_a_full_pool(headroom));
        Self { reason: Reason::PoolFull, message }
    }

    pub fn pool_unavailable(error: &images::Error) -> Self {
        Self { reason: Reason::PoolUnavailable, message: error.to_string() }
    }

    pub fn writes_failed() -> Self {
        let message = "writes to it have failed since it was staged, so data that was not synced \
             may be wrong or missing. The kernel's log says why, such as a full pool. Remove the \
             cause and check the data; this clears when the workload is stopped";
        Self { reason: Reason::WritesFailed, message: message.into() }
    }

    pub fn damaged_record(error: impl ToString) -> Self {
        Self { reason: Reason::RecordDamaged, message: error.to_string() }
    }

    pub fn damaged_image(error: &images::Error) -> Self {
        Self { reason: Reason::ImageMissing, message: error.to_string() }
    }

    pub fn of_filesystem(condition: Condition) -> Option<Self> {
        let (reason, what) = match condition {
            Condition::Sound => return None,
            Condition::ShutDown => (Reason::FilesystemShutDown, "has shut down".into()),
            Condition::ForcedReadOnly => {
                (Reason::FilesystemReadOnly, "has been forced read-only".into())
            }
            Condition::Errors(count) => {
                (Reason::FilesystemErrors, format!("has recorded errors ({count})"))
            }
        };
        Some(Self {
            reason,
            message: format!("its filesystem {what}, and the kernel's log says why. {RESTAGE}"),
        })
    }
}
