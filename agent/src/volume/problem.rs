//! What can be wrong with a volume, as a fixed reason for programs and a message for people.

use std::time::Duration;

use super::Staged;
use crate::backing::Fault;
use crate::filesystem::Condition;

/// Ordered by severity, the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Lost,
    DeviceGone,
    InTwoPools,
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
    LimitsNotEnforced,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lost => "volume_lost",
            Self::InTwoPools => "in_two_pools",
            Self::DeviceGone => "disk_gone",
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
            Self::LimitsNotEnforced => "limits_not_enforced",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

const RESTAGE: &str = "Stop the workload, so that it is unstaged, and start it again";

impl Problem {
    /// If not, it is a warning: the volume works, but needs attention.
    pub fn is_error(&self) -> bool {
        self.reason <= Reason::Unresponsive
    }

    pub fn device_gone(staged: &Staged) -> Self {
        let message = format!("its device {} has gone. {RESTAGE}", staged.storage().last_seen());
        Self { reason: Reason::DeviceGone, message }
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

    pub fn check_failed(error: &super::Error) -> Self {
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

    pub fn writes_failed() -> Self {
        let message = "writes to it have failed since it was staged, so data that was not synced \
             may be wrong or missing. The kernel's log says why, such as a full pool. Remove the \
             cause and check the data; this clears when the workload is stopped";
        Self { reason: Reason::WritesFailed, message: message.into() }
    }

    pub fn damaged_record(error: impl ToString) -> Self {
        Self { reason: Reason::RecordDamaged, message: error.to_string() }
    }

    pub fn of_filesystem(condition: Condition) -> Option<Self> {
        let (reason, what) = match condition {
            Condition::Healthy => return None,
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

impl From<Fault> for Problem {
    fn from(fault: Fault) -> Self {
        let (reason, message) = match fault {
            Fault::PoolUnavailable(message) => (Reason::PoolUnavailable, message),
            Fault::RecordDamaged(message) => (Reason::RecordDamaged, message),
            Fault::DataMissing(message) => (Reason::ImageMissing, message),
            Fault::Lost(message) => (Reason::Lost, message),
            Fault::InTwoPools(message) => (Reason::InTwoPools, message),
            Fault::PoolFull(message) => (Reason::PoolFull, message),
            Fault::PoolNearlyFull(message) => (Reason::PoolNearlyFull, message),
        };
        Self { reason, message }
    }
}
