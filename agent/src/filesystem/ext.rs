//! ext4 and ext3. The files in `ext/` hold what is too long for this one, and are private to it.

mod debris;
mod limits;
mod mkfs;
#[cfg(test)]
mod property_tests;
mod resize;
mod superblock;

use std::io;
use std::ops::RangeInclusive;

use uuid::Uuid;

use self::superblock::{ExtSuperblock, SUPERBLOCK_AT};
use super::debris::{DebrisKind, DebrisPiece};
use super::direct_file::DirectFile;
use super::driver::{Driver, Family, MkfsRequest, Superblock, UnfinishedFormatEvidence};
use super::scan::{Backup, Journal};
use super::{Error, Filesystem, MIB, MountedFilesystem, UnmountedDevice};
use crate::crash;
use crate::device::DeviceInstance;
use crate::mount::MountOptions;
use crate::sys::{Failure, read_attribute};
use crate::tool::Tool;

pub const EXT4: Filesystem = Filesystem(&Ext::Ext4);
pub const EXT3: Filesystem = Filesystem(&Ext::Ext3);

const FAMILY: Family = Family { name: "ext", repair_program: "e2fsck" };
const E2FSCK: Tool = e2fsprogs("e2fsck");
/// It has no flag for its version. It prints that before its usage, and then fails.
const RESIZE2FS: Tool = Tool { version_arguments: &[], ..e2fsprogs("resize2fs") };

const NO_PROJECT_FEATURE: &str = "The mount option prjquota needs the project feature, which this \
    filesystem was made without. Remove the option. Or stop the workload, take a snapshot or a \
    copy, and add the feature with tune2fs -O quota,project";
const WRITABLE_WITHOUT_REPLAY: &str = "Its journal needs replay, which the mount options noload \
    and norecovery skip, so it cannot be written. Remove the option, or add ro";
const MAY_LACK_QUOTA_MODULE: &str = "Its log (dmesg) has the cause. The filesystem has quotas, so \
    check first that the node has the kernel module quota_v2";

const fn e2fsprogs(name: &'static str) -> Tool {
    Tool { name, package: "e2fsprogs", version_arguments: &["-V"] }
}

#[derive(PartialEq)]
enum Ext {
    Ext4,
    Ext3,
}

impl Driver for Ext {
    fn name(&self) -> &'static str {
        if *self == Self::Ext4 { "ext4" } else { "ext3" }
    }

    fn family(&self) -> Family {
        FAMILY
    }

    /// libblkid says ext4dev of an ext4 that is marked for testing.
    fn also_mounts(&self) -> &'static [&'static str] {
        if *self == Self::Ext4 { &["ext2", "ext3", "ext4dev"] } else { &[] }
    }

    /// The superblock could otherwise ask for a kernel panic on errors. And zeroing the inode tables
    /// would punch holes in a preallocated image.
    fn own_mount_options(&self, is_preallocated: bool) -> &'static [&'static str] {
        if is_preallocated {
            &["errors=remount-ro", "noinit_itable"]
        } else {
            &["errors=remount-ro"]
        }
    }

    fn explain_refused_mount(
        &self,
        device: &UnmountedDevice<'_>,
        options: &MountOptions,
    ) -> Option<&'static str> {
        let superblock = resize::read_superblock(device).ok()??;
        let skips_journal = options.has("noload") || options.has("norecovery");
        if options.has("prjquota") && !superblock.has_project_ids {
            Some(NO_PROJECT_FEATURE)
        } else if skips_journal && superblock.needs_replay && !options.read_only {
            Some(WRITABLE_WITHOUT_REPLAY)
        } else {
            superblock.has_quota_files.then_some(MAY_LACK_QUOTA_MODULE)
        }
    }

    fn error_count(&self, device: &DeviceInstance) -> u64 {
        let count = read_attribute(format!("/sys/fs/ext4/{}/errors_count", device.name));
        count.ok().and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    fn has_stopped_writes(&self, device: &DeviceInstance) -> bool {
        let options = read_attribute(format!("/proc/fs/ext4/{}/options", device.name));
        options.unwrap_or_default().lines().any(|option| matches!(option, "emergency_ro" | "abort"))
    }

    fn parse_primary(&self, head: &[u8]) -> Option<Superblock> {
        let ExtSuperblock {
            uuid,
            has_errors,
            unclean_without_journal,
            needs_replay,
            fingerprint,
            ..
        } = ExtSuperblock::parse(head.get(SUPERBLOCK_AT..)?).filter(|it| it.checksum_ok)?;
        Some(Superblock {
            family: FAMILY,
            uuid,
            in_progress: false,
            has_errors: has_errors || unclean_without_journal,
            needs_replay,
            fingerprint,
        })
    }

    fn parse_backup(&self, bytes: &[u8], offset: u64) -> Option<Backup> {
        let ExtSuperblock { uuid, block_size, is_ext4, .. } = ExtSuperblock::parse(bytes)?;
        Some(Backup {
            offset,
            name: if is_ext4 { "an ext4 backup superblock" } else { "an ext3 backup superblock" },
            advice: format!("check it with e2fsck -b {} -B {block_size}", offset / block_size),
            filesystem: Some((FAMILY, uuid)),
        })
    }

    /// Those of the first few groups that have one, for each usual block size.
    fn backup_offsets(&self, _size: u64) -> Vec<u64> {
        let offsets = |block: u64| [1, 3, 5, 7, 9].map(|group| group * 8 * block * block);
        [1024, 2048, 4096].into_iter().flat_map(offsets).collect()
    }

    fn mkfs(&self) -> Tool {
        e2fsprogs(if *self == Self::Ext4 { "mkfs.ext4" } else { "mkfs.ext3" })
    }

    /// Below 8 MiB mke2fs silently leaves out the journal.
    fn minimum_size(&self) -> u64 {
        16 * MIB
    }

    fn optional_format_options(&self) -> &'static [&'static str] {
        match self {
            Self::Ext4 => &[
                "bytes_per_inode",
                "inode_count",
                "bigalloc",
                "cluster_size",
                "encryption",
                "prjquota",
            ],
            Self::Ext3 => &["bytes_per_inode", "inode_count"],
        }
    }

    fn inode_sizes(&self, block_size: u64) -> RangeInclusive<u64> {
        128..=block_size
    }

    fn mkfs_arguments(&self, request: MkfsRequest<'_>) -> Vec<String> {
        mkfs::arguments(*self == Self::Ext4, request)
    }

    fn debris_unit(&self) -> usize {
        debris::UNIT
    }

    fn classify_debris(&self, piece: DebrisPiece<'_>, uuid: Uuid) -> Option<DebrisKind> {
        debris::classify(piece.bytes.try_into().ok()?, piece.offset, piece.device_size, uuid)
    }

    fn journal_state(&self, device: &DirectFile, first_backup: Option<u64>) -> io::Result<Journal> {
        match first_backup.map(|offset| ExtSuperblock::read_at(device, offset)).transpose()? {
            Some(Some(backup)) => backup.journal(device),
            _ => superblock::search_for_journal(device),
        }
    }

    /// mke2fs writes the primary superblock last. A marker may be stale, so a filesystem that has
    /// another UUID, or a journal that has been used, belongs to someone else.
    fn is_unfinished_format(&self, found: &UnfinishedFormatEvidence<'_>, uuid: Uuid) -> bool {
        let backups = &found.scan.backups;
        let journal_is_unused = match found.scan.journal {
            Journal::Fresh => true,
            Journal::Missing => backups.is_empty() || found.all_data_was_read,
            Journal::Used => false,
        };
        found.signatures.is_empty()
            && journal_is_unused
            && backups.iter().all(|backup| backup.filesystem == Some((FAMILY, uuid)))
    }

    fn fills_device(&self, mounted: &MountedFilesystem<'_>) -> Result<bool, Failure> {
        let (size, superblock) = (mounted.device_size, resize::live_superblock(mounted)?);
        Ok(superblock.blocks_to_fill(size).is_none() && superblock.limit(size).is_none())
    }

    fn bytes_written_by_growth(
        &self,
        mounted: &MountedFilesystem<'_>,
        zeros_take_space: bool,
    ) -> Result<u64, Failure> {
        let (size, superblock) = (mounted.device_size, resize::live_superblock(mounted)?);
        Ok(superblock
            .blocks_to_fill(size)
            .map_or(0, |it| superblock.bytes_written_to_reach(it, zeros_take_space)))
    }

    fn grow_online(&self, mounted: &MountedFilesystem<'_>) -> Result<(), Error> {
        resize::grow_online(mounted)
    }

    fn offline_tools(&self) -> &'static [Tool] {
        &[E2FSCK, RESIZE2FS]
    }

    fn repair(&self, device: &UnmountedDevice<'_>) -> Result<(), Error> {
        let exit = device.run(&device.program(E2FSCK)?, vec!["-fp".into()], None)?;
        crash::point("check.ran");
        match exit.code {
            // 1 and 2 say that errors were corrected.
            0..=3 => Ok(()),
            code if code & 4 != 0 => Err(device.needs_repair(E2FSCK, exit)),
            _ => Err(device.tool_failed(E2FSCK, exit)),
        }
    }

    fn check_can_grow_offline(&self, device: &UnmountedDevice<'_>) -> Result<(), Error> {
        resize::check_can_grow_offline(device)
    }

    fn grow_offline(&self, device: &UnmountedDevice<'_>) -> Result<(), Error> {
        resize::grow_offline(device)
    }
}
