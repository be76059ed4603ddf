//! Why a pool's volume group is unavailable, and what an operator can do about it.

use crate::backing::Unavailable;
use crate::device::DeviceNode;
use crate::tool::Unusable;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Cause {
    #[error("the agent is still looking for its disks")]
    Starting,
    #[error("{}", .0.problem)]
    NoTool(Unusable),
    #[error("it has no disks yet")]
    NoDisks,
    #[error("LVM finds no volume group named {0}")]
    NoSuchGroup(String),
    #[error("all of its disks are missing or blank: {0}")]
    AllDisksLost(String),
    #[error("some of its disks are missing or blank: {0}")]
    SomeDisksLost(String),
    #[error("its own volume group is missing, and the one that is there, {0}, is another")]
    OtherGroup(String),
    #[error("the disks hold several pools of this name, in the volume groups {0}")]
    SeveralGroups(String),
    #[error("{0} and {1} have the same LVM label, so it is not known which is its disk")]
    TwinDisks(DeviceNode, DeviceNode),
    #[error("its volume group {group} was not made for a pool of type {wanted}")]
    OtherType { group: String, wanted: &'static str },
    #[error("{0}")]
    BadRecord(String),
    #[error("its disks or LVM do not answer")]
    Hung,
    #[error("{0}")]
    Failed(String),
}

impl Cause {
    pub fn explain(&self, pool: &str) -> Unavailable {
        let accept = format!("run blockctl accept-pool {pool}");
        let fix = match self {
            Self::Starting => "Try again".into(),
            Self::NoTool(unusable) => format!("{}, which needs no restart", unusable.fix()),
            Self::NoDisks => "Attach an empty disk that matches its disks in the agent's config. \
                 blockctl pools says why a disk was not taken"
                .into(),
            Self::NoSuchGroup(_) => {
                "Attach its disks, or correct volume_group in the agent's config".into()
            }
            Self::AllDisksLost(_) => format!(
                "Attach them, which needs no restart. Only if their data is gone for good, \
                 {accept}, which starts an empty pool. For disks that come back blank by design, \
                 set on_loss = \"recreate\""
            ),
            Self::SomeDisksLost(_) => format!(
                "Attach them, which needs no restart. Only if their data is gone for good, \
                 {accept}, which gives up the volumes that were on them"
            ),
            Self::OtherGroup(_) => {
                format!("Attach its own disks. To use the other group instead, {accept}")
            }
            Self::SeveralGroups(_) => {
                "Narrow its disks in the agent's config to those of one".into()
            }
            Self::TwinDisks(..) => "Detach the one that is a copy".into(),
            Self::OtherType { .. } => {
                "Set its type in the agent's config back to what it was".into()
            }
            Self::BadRecord(_) => {
                format!("Otherwise check that all its disks are there, and {accept}")
            }
            Self::Hung | Self::Failed(_) => "Check its disks and the kernel's log".into(),
        };
        let is_hung = matches!(self, Self::Hung | Self::Starting);
        Unavailable { pool: format!("the pool {pool}"), cause: self.to_string(), fix, is_hung }
    }
}
