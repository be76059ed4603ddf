//! Block devices: what sysfs says of them, which disk is which, and when that changes.

mod block;
pub mod crypt;
mod disk;
mod inventory;
pub mod loops;
pub mod mapper;
mod node;
mod nvme;
pub mod nvme_stats;
mod stats;
mod watcher;

use std::path::PathBuf;

pub use block::BlockDevice;
pub use disk::{Disk, DiskKind};
pub use inventory::{Inventory, Listing, matches_pattern};
pub use node::{DeviceInstance, DeviceNode, DeviceNumber};
pub use stats::DeviceStats;

use crate::sys::Failure;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no disk with this id is attached. Attach it, or link it in {link_dir}; blockctl devices \
         shows the ids{}",
        unreadable.as_ref().map(|why| format!(". It may be this: {why}")).unwrap_or_default()
    )]
    Absent { link_dir: PathBuf, unreadable: Option<Ineligible> },
    #[error("{disk} has no partition {partition}. Name one that it has, or 0 for the whole disk")]
    NoPartition { disk: DeviceNode, partition: u32 },
    #[error("{0} went away")]
    Vanished(DeviceNode),
    #[error("{0}")]
    Ineligible(#[from] Ineligible),
    #[error(transparent)]
    System(#[from] Failure),
}

impl Error {
    /// Whether a uevent or a new link could put it right.
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent { .. } | Self::NoPartition { .. } | Self::Vanished(_))
    }
}

/// Why a disk that is there cannot be a volume.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Ineligible {
    #[error("the id is ambiguous: {0} and {1} both have it. Detach one, or remove the wrong link")]
    Ambiguous(DeviceNode, DeviceNode),
    #[error(
        "{0} is not eligible: it is not an EBS volume, and is neither linked nor allowed. Add its \
         id to devices.allow in the agent's config"
    )]
    NotAllowed(DeviceNode),
    #[error("{0} belongs to the pool {1}. Create a volume in that pool instead")]
    InPool(DeviceNode, String),
    #[error("{0} has no serial number or WWID. Link it in devices.link_dir to give it an id")]
    Anonymous(DeviceNode),
    #[error("the identity of {0} cannot be read ({1}). Check the kernel's log")]
    Unreadable(DeviceNode, String),
    #[error("the link {link} {problem}. Make it again as root, leading to a whole disk")]
    BadLink { link: PathBuf, problem: String },
}
