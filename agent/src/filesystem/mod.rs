//! What is on a device, whether it may be formatted, and formatting, checking and growing it.
//!
//! ```text
//! Evidence::gather ──▶ verdict ──▶ Use(Superblock) ──▶ check, grow
//!                         ├──────▶ Format(ProvenEmpty) ──▶ format
//!                         └──────▶ Refuse(Refusal)
//! ```

mod debris;
mod direct_file;
mod erase;
mod evidence;
mod ext;
mod format;
mod grow;
mod health;
#[cfg(test)]
mod image_tests;
pub mod marker;
mod options;
#[cfg(test)]
mod property_tests;
mod refusal;
mod scan;
mod signature;
mod unmounted;
mod verdict;
mod xfs;

use std::path::PathBuf;
use std::{fmt, io};

use blockagent_proto::size::Size;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use erase::erase;
pub use evidence::{Evidence, Superblock};
pub use grow::{Limit, MountedFilesystem, Obstacle};
pub use health::{Condition, Usage};
pub use options::FormatOptions;
pub use refusal::{FormatBan, Refusal};
pub use unmounted::UnmountedDevice;
pub use verdict::{Policy, ProvenEmpty, Verdict, verdict};

use crate::device::DeviceNode;
use crate::sys::Failure;
use crate::tool::{self, Exit, Tool};

const MIB: u64 = 1 << 20;

/// Kubelet retries for ever, and would mount the volume between two steps of a repair.
const BEFORE_A_REPAIR: &str = "First stop the workload, so that nothing mounts it meanwhile, and \
     take a snapshot or a copy. A disk's /dev name can change, so look it up again with blockctl \
     devices";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not {} {device}: {refusal}", refusal.action())]
    Refused { device: PathBuf, refusal: Box<Refusal> },
    #[error(
        "not formatting or mounting {device}: it cannot be read ({cause}), so what it holds is \
         unknown. Check the disk and the kernel's log, and try again"
    )]
    Unreadable { device: PathBuf, cause: io::Error },
    #[error(
        "{} is too small for {filesystem}, which needs at least {}. Ask for more, or for another \
         filesystem", Size(*size), Size(filesystem.minimum_size())
    )]
    TooSmall { filesystem: Filesystem, size: u64 },
    #[error("the format option {0} {1}")]
    BadOption(&'static str, String),
    #[error("{device} is in use, so {tool} cannot run on it; try again")]
    Busy { device: DeviceNode, tool: Tool },
    #[error("{tool} failed on {device} with status {}: {}", exit.code, exit.output)]
    ToolFailed { tool: Tool, device: PathBuf, exit: Exit },
    #[error(
        "not mounting {device}: its filesystem has errors that e2fsck will not repair unattended \
         ({}). {BEFORE_A_REPAIR}. Then run e2fsck -f on it by hand", exit.output
    )]
    NeedsRepair { device: PathBuf, exit: Exit },
    #[error(
        "the filesystem cannot grow while it is mounted: {0}. It grows offline at its next stage, \
         so stop the workload and start it again"
    )]
    NotOnline(Obstacle),
    #[error(
        "the filesystem cannot grow while it is mounted: {0}. Nor can it grow offline, as {1}. \
         Lower the claim's request, or remove the first cause"
    )]
    NeitherOnlineNorOffline(Obstacle, &'static str),
    #[error(
        "the filesystem cannot grow beyond {}, as {}. Lower the claim's request, or copy the data \
         to a new volume", Size(.0.bytes), .0.cause
    )]
    AtLimit(Limit),
    #[error(
        "the filesystem was not grown, as e2fsck finds errors in it ({}). {BEFORE_A_REPAIR}. Then \
         run e2fsck -f on {device}", exit.output
    )]
    UnfitToGrow { device: PathBuf, exit: Exit },
    #[error(
        "the filesystem is too full for resize2fs to move its tables safely. Free {} in it, and it \
         grows at its next stage", Size(*.0)
    )]
    TooFullToGrow(u64),
    #[error("the filesystem on {0} did not grow: {1}")]
    DidNotGrow(DeviceNode, String),
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error(transparent)]
    System(#[from] Failure),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filesystem {
    #[default]
    Ext4,
    Ext3,
    Xfs,
}

impl Filesystem {
    pub const ALL: [Self; 3] = [Self::Ext4, Self::Ext3, Self::Xfs];

    /// As the kernel and libblkid call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Ext3 => "ext3",
            Self::Xfs => "xfs",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|filesystem| filesystem.name() == name)
    }

    pub fn is_ext(self) -> bool {
        self != Self::Xfs
    }

    /// The built-in list of mount options.
    pub fn allowed_options(self) -> &'static [&'static str] {
        if self.is_ext() { ext::MOUNT_OPTIONS } else { xfs::MOUNT_OPTIONS }
    }

    /// The options that the agent adds to every mount.
    pub fn own_options(self, preallocated: bool) -> &'static [&'static str] {
        match self {
            // A clone has its origin's UUID.
            Self::Xfs => &["nouuid"],
            // The superblock could otherwise ask for a panic. And on a loop device, zeroing the inode
            // tables punches holes in the image.
            _ if preallocated => &["errors=remount-ro", "noinit_itable"],
            _ => &["errors=remount-ro"],
        }
    }

    pub fn check_size(self, size: u64) -> Result<(), Error> {
        if size < self.minimum_size() {
            Err(Error::TooSmall { filesystem: self, size })
        } else {
            Ok(())
        }
    }

    fn minimum_size(self) -> u64 {
        // Below 8 MiB mke2fs silently leaves out the journal.
        if self.is_ext() { 16 * MIB } else { 300 * MIB }
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A format that is about to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    pub filesystem: Filesystem,
    pub uuid: Uuid,
}

/// What a node durably remembers of a volume's contents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// It has been mounted, or published raw and writable, so it is never formatted.
    pub used: bool,
    /// An offline growth began and has not been seen to end well.
    pub needs_check: bool,
    /// Pool volumes only. A disk carries this in its marker, where any node can find it.
    pub formatting: Option<Intent>,
    /// The size of the device when a growth failed, which is not tried again for that size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_growth: Option<u64>,
}

/// A fixed-size field of an on-disk structure whose length has been checked.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[at..at + N]);
    field
}

static CRC32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
