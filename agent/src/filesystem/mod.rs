//! What is on a device, whether it may be formatted, and formatting, repairing and growing it.
//!
//! ```text
//! Evidence ──▶ verdict ──▶ Use ─────────────────┬──▶ plan ──▶ the steps of a stage
//!                 ├──────▶ Format(ProvenEmpty) ─┘
//!                 └──────▶ Refuse(Refusal)
//! ```
//!
//! Each filesystem is a file that implements [`Driver`], and an entry in [`Filesystem::ALL`].

mod debris;
mod direct_file;
mod driver;
mod erase;
mod error;
mod evidence;
mod ext;
mod format;
mod health;
#[cfg(test)]
mod image_tests;
pub mod marker;
mod mounted;
mod options;
pub mod plan;
#[cfg(test)]
mod property_tests;
mod refusal;
#[cfg(test)]
mod sample_evidence;
mod scan;
mod signature;
mod unmounted;
mod verdict;
mod xfs;
mod zfs;

use std::fmt;
use std::hash::{Hash, Hasher};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use uuid::Uuid;

pub use direct_file::{DirectFile, Mask};
pub use erase::{clear_for_header, erase};
pub use error::{BEFORE_A_REPAIR, Error};
pub use evidence::Evidence;
pub use health::{Condition, Usage};
pub use mounted::MountedFilesystem;
pub use options::FormatOptions;
pub use refusal::{FormatBan, OR_WIPE, Refusal};
pub use unmounted::UnmountedDevice;
pub use verdict::{Policy, ProvenEmpty, Verdict, verdict};

use self::driver::{Driver, Superblock};
use self::error::Limit;
use crate::tool::Tool;

const MIB: u64 = 1 << 20;

/// One of the supported filesystems. It is compared, shown and stored by its name.
#[derive(Clone, Copy)]
pub struct Filesystem(&'static dyn Driver);

impl Filesystem {
    /// The first is the default.
    pub const ALL: &[Self] = &[ext::EXT4, ext::EXT3, xfs::XFS];

    /// As the kernel and libblkid call it.
    pub fn name(self) -> &'static str {
        self.0.name()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|filesystem| filesystem.name() == name)
    }

    /// The filesystem that mounts what libblkid or the mount table calls `name`.
    pub fn for_type(name: &str) -> Option<Self> {
        Self::named(name).or_else(|| Self::ALL.iter().copied().find(|it| it.can_mount(name)))
    }

    fn can_mount(self, name: &str) -> bool {
        self.name() == name || self.0.also_mounts().contains(&name)
    }

    /// All their names for a message, with `conjunction` before the last.
    pub fn list_names(conjunction: &str) -> String {
        let mut names: Vec<_> = Self::ALL.iter().map(|it| it.0.display_name()).collect();
        let last = names.pop().unwrap_or_default();
        format!("{} {conjunction} {last}", names.join(", "))
    }

    /// Every program that any filesystem needs, each once.
    pub fn all_tools() -> Vec<Tool> {
        let mut tools: Vec<_> = Self::ALL.iter().map(|it| it.0.mkfs()).collect();
        for tool in Self::ALL.iter().flat_map(|it| it.0.offline_tools()) {
            if !tools.contains(tool) {
                tools.push(*tool);
            }
        }
        tools
    }

    /// The options that the agent adds to every mount.
    pub fn own_mount_options(self, is_preallocated: bool) -> &'static [&'static str] {
        self.0.own_mount_options(is_preallocated)
    }

    /// `None` if the agent never repairs it.
    pub fn fsck(self) -> Option<Tool> {
        self.0.offline_tools().first().copied()
    }

    /// The smallest device that can be formatted with it.
    pub fn minimum_size(self) -> u64 {
        self.0.minimum_size()
    }

    /// Fails if a device of `size` bytes is too small to be formatted with it.
    pub fn check_size(self, size: u64) -> Result<(), Error> {
        match size < self.minimum_size() {
            true => Err(Error::TooSmall { filesystem: self, size }),
            false => Ok(()),
        }
    }
}

impl Default for Filesystem {
    fn default() -> Self {
        Self::ALL[0]
    }
}

impl PartialEq for Filesystem {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Filesystem {}

impl Hash for Filesystem {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for Filesystem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Filesystem {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let unknown = || format!("unknown filesystem {name:?}, expected one of {:?}", Self::ALL);
        Self::named(&name).ok_or_else(|| D::Error::custom(unknown()))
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
    /// The used flag: it has been mounted, or published raw and writable, so it is never formatted.
    pub used: bool,
    /// An offline growth began and fsck has not passed since.
    #[serde(rename = "needs_check")]
    pub growth_unfinished: bool,
    /// The format that was begun. A disk has this in its marker instead, where any node finds it.
    pub formatting: Option<Intent>,
    /// The size of the device when a growth failed, which is not tried again for that size.
    #[serde(rename = "failed_growth", default, skip_serializing_if = "Option::is_none")]
    pub growth_failed_at_size: Option<u64>,
}

/// A fixed-size field of an on-disk structure whose length has been checked.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[at..at + N]);
    field
}

pub static CRC32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
