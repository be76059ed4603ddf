//! The interface that each filesystem implements. Nothing else knows one filesystem from another.

use std::io;
use std::ops::RangeInclusive;

use uuid::Uuid;

use super::debris::{DebrisKind, DebrisPiece};
use super::direct_file::DirectFile;
use super::scan::{Backup, Journal, Scan};
use super::signature::Signature;
use super::{Error, FormatOptions, MountedFilesystem, UnmountedDevice};
use crate::device::DeviceInstance;
use crate::mount::MountOptions;
use crate::sys::Failure;
use crate::tool::Tool;

pub trait Driver: Sync {
    // Naming it.

    /// As the kernel and libblkid call it. Records and the config use this too.
    fn name(&self) -> &'static str;

    /// As a sentence spells it.
    fn display_name(&self) -> &'static str {
        self.name()
    }

    fn family(&self) -> Family;

    // Mounting it.

    /// libblkid's names for the other filesystems that its kernel driver mounts.
    fn also_mounts(&self) -> &'static [&'static str] {
        &[]
    }

    /// The options that the agent adds to every mount.
    fn own_mount_options(&self, is_preallocated: bool) -> &'static [&'static str];

    /// The cause and the cure, if they are known, after the kernel has refused a mount. It gives
    /// its own reasons only in its log.
    fn explain_refused_mount(
        &self,
        _device: &UnmountedDevice<'_>,
        _options: &MountOptions,
    ) -> Option<&'static str> {
        None
    }

    /// How many errors the mounted filesystem has recorded.
    fn error_count(&self, _device: &DeviceInstance) -> u64 {
        0
    }

    /// Whether it has stopped writes after an error, though its mount is still marked writable.
    fn has_stopped_writes(&self, _device: &DeviceInstance) -> bool {
        false
    }

    // Recognising it.

    /// `head` is the device's first 32 KiB. `None` unless the superblock's checksum holds.
    fn parse_primary(&self, head: &[u8]) -> Option<Superblock>;

    /// `bytes` start at `offset` on the device, and run to the end of that 4 KiB block.
    fn parse_backup(&self, bytes: &[u8], offset: u64) -> Option<Backup>;

    /// Where backup superblocks are likely to be on a device of `size` bytes.
    fn backup_offsets(&self, size: u64) -> Vec<u64>;

    // Formatting it.

    fn mkfs(&self) -> Tool;

    fn minimum_size(&self) -> u64;

    /// Which of `bytes_per_inode`, `inode_count`, `bigalloc`, `cluster_size`, `encryption` and
    /// `prjquota` apply.
    fn optional_format_options(&self) -> &'static [&'static str] {
        &[]
    }

    fn inode_sizes(&self, block_size: u64) -> RangeInclusive<u64>;

    /// All the arguments but the device.
    fn mkfs_arguments(&self, request: MkfsRequest<'_>) -> Vec<String>;

    // Recognising what an interrupted mkfs has left.

    /// Every structure that mkfs writes starts on a multiple of this many bytes.
    fn debris_unit(&self) -> usize;

    /// `None` unless the mkfs that was given `uuid` would write this piece.
    fn classify_debris(&self, piece: DebrisPiece<'_>, uuid: Uuid) -> Option<DebrisKind>;

    /// Whether there is a journal, and whether it has been used. `first_backup` is the offset of the
    /// first backup superblock that was found.
    fn journal_state(
        &self,
        _device: &DirectFile,
        _first_backup: Option<u64>,
    ) -> io::Result<Journal> {
        Ok(Journal::Missing)
    }

    /// Whether the signatures and superblocks are only those of the mkfs that was given `uuid`,
    /// and show that it never finished. The verdict checks the other blocks.
    fn is_unfinished_format(&self, found: &UnfinishedFormatEvidence<'_>, uuid: Uuid) -> bool;

    // Growing it while it is mounted.

    /// Whether no more than an unusable tail of the device is left over.
    fn fills_device(&self, mounted: &MountedFilesystem<'_>) -> Result<bool, Failure>;

    /// Roughly how many bytes [`Self::grow_online`] would write. Zeros take space if they are encrypted.
    fn bytes_written_by_growth(
        &self,
        mounted: &MountedFilesystem<'_>,
        zeros_take_space: bool,
    ) -> Result<u64, Failure>;

    /// Grows it as far as it can go, and fails if that is short of the device's end.
    /// [`Error::NotOnline`] makes a stage try to grow it offline.
    fn grow_online(&self, mounted: &MountedFilesystem<'_>) -> Result<(), Error>;

    // Repairing and growing it while it is not mounted. The defaults suit a filesystem that the
    // agent never repairs, and that always grows online.

    /// The programs that the methods below run. The first is its fsck.
    fn offline_tools(&self) -> &'static [Tool] {
        &[]
    }

    /// Repairs what is safe to repair unattended.
    fn repair(&self, _device: &UnmountedDevice<'_>) -> Result<(), Error> {
        Ok(())
    }

    /// Fails if [`Self::grow_offline`] would fail or do harm. Writes nothing.
    fn check_can_grow_offline(&self, _device: &UnmountedDevice<'_>) -> Result<(), Error> {
        Ok(())
    }

    /// As [`Self::grow_online`]. The caller runs [`Self::repair`] just before, and again after.
    fn grow_offline(&self, device: &UnmountedDevice<'_>) -> Result<(), Error> {
        Err(Error::DidNotGrow(device.device.node.clone(), "it has no tool for that".into()))
    }
}

/// Filesystems that share a superblock format, as ext3 and ext4 do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Family {
    pub name: &'static str,
    /// What an operator is told to run on a damaged one.
    pub repair_program: &'static str,
}

/// What the agent needs from a primary superblock, whichever filesystem wrote it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Superblock {
    pub family: Family,
    pub uuid: Uuid,
    /// mkfs has not finished it.
    pub in_progress: bool,
    /// Its fsck should run before a mount: it records errors, or it has no journal and was not
    /// unmounted cleanly.
    pub has_errors: bool,
    /// Its fsck would have a journal to replay.
    pub needs_replay: bool,
    /// A checksum that changes whenever its fsck writes to the filesystem.
    pub fingerprint: u32,
}

#[derive(Clone, Copy)]
pub struct MkfsRequest<'a> {
    pub uuid: Uuid,
    pub options: &'a FormatOptions,
    pub device_size: u64,
    pub sector_size: u64,
    /// The program's major and minor version.
    pub version: (u32, u32),
    /// The whole device is known to read as zeros.
    pub is_zeroed: bool,
}

/// What is on a device that has no finished filesystem, but on which a format was begun.
pub struct UnfinishedFormatEvidence<'a> {
    pub signatures: &'a [&'a Signature],
    /// A primary superblock that is still marked as in progress.
    pub primary: Option<Superblock>,
    pub scan: &'a Scan,
    /// The volume is an image, so every extent was read, and not only the samples.
    pub all_data_was_read: bool,
}
