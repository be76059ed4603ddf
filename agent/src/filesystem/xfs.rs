//! XFS. The agent never repairs it, and always grows it online.

use std::ops::RangeInclusive;

use uuid::Uuid;

use super::debris::{DebrisKind, DebrisPiece};
use super::driver::{Driver, Family, MkfsRequest, Superblock, UnfinishedFormatEvidence};
use super::scan::Backup;
use super::{CRC32C, Error, Filesystem, MIB, MountedFilesystem, field};
use crate::sys::direct::is_zero;
use crate::sys::fs::XfsGeometry;
use crate::sys::{self, Failure, IoContext};
use crate::tool::Tool;

pub const XFS: Filesystem = Filesystem(&Xfs);

const FAMILY: Family = Family { name: "xfs", repair_program: "xfs_repair" };

/// The kernel leaves out a last allocation group that is smaller.
const MIN_GROUP_BLOCKS: u64 = 64;

/// What a new allocation group's headers take, with room to spare.
const GROUP_HEADER_BYTES: u64 = 64 << 10;

/// The magic number of each structure that mkfs.xfs writes, and where that has the UUID.
const STRUCTURES: [(&[u8], usize); 11] = [
    // The headers of an allocation group.
    (b"XFSB", 32),
    (b"XAGF", 64),
    (b"XAGI", 296),
    (b"XAFL", 8),
    // The roots of its B+trees.
    (b"AB3B", 32),
    (b"AB3C", 32),
    (b"IAB3", 32),
    (b"FIB3", 32),
    (b"R3FC", 32),
    // An inode, and the header of a log record.
    (b"IN", 160),
    (b"\xFE\xED\xBA\xBE", 304),
];

struct Xfs;

impl Driver for Xfs {
    fn name(&self) -> &'static str {
        "xfs"
    }

    fn display_name(&self) -> &'static str {
        "XFS"
    }

    fn family(&self) -> Family {
        FAMILY
    }

    /// A clone has the same UUID as its source.
    fn own_mount_options(&self, _is_preallocated: bool) -> &'static [&'static str] {
        &["nouuid"]
    }

    fn parse_primary(&self, head: &[u8]) -> Option<Superblock> {
        let XfsSuperblock { uuid, in_progress, .. } =
            XfsSuperblock::parse(head).filter(|it| it.checksum_ok)?;
        Some(Superblock { family: FAMILY, uuid, in_progress, ..Superblock::default() })
    }

    fn parse_backup(&self, bytes: &[u8], offset: u64) -> Option<Backup> {
        let filesystem = Some((FAMILY, XfsSuperblock::parse(bytes)?.uuid));
        let advice = "check it with xfs_repair".into();
        Some(Backup { offset, name: "an XFS backup superblock", advice, filesystem })
    }

    /// Where the second allocation group starts, for each number of groups that mkfs.xfs tends to
    /// pick.
    fn backup_offsets(&self, size: u64) -> Vec<u64> {
        let largest_group = (1 << 40) - 4096;
        let by_count = [2, 4, 8, 16, 32].map(|groups| (size / 4096).div_ceil(groups) * 4096);
        // One made at a whole number of GiB has a group at some multiple of 256 MiB, however it grew.
        let round = (1..=64).map(|index| index * 256 * MIB);
        by_count.into_iter().chain([largest_group]).chain(round).collect()
    }

    fn mkfs(&self) -> Tool {
        Tool { name: "mkfs.xfs", package: "xfsprogs", version_arguments: &["-V"] }
    }

    fn minimum_size(&self) -> u64 {
        300 * MIB
    }

    /// Every XFS can have project quotas.
    fn optional_format_options(&self) -> &'static [&'static str] {
        &["prjquota"]
    }

    fn inode_sizes(&self, block_size: u64) -> RangeInclusive<u64> {
        512..=(block_size / 2).min(2048)
    }

    /// Features are pinned to what Linux 5.14 mounts, each for the versions of mkfs.xfs that know
    /// its name.
    fn mkfs_arguments(&self, request: MkfsRequest<'_>) -> Vec<String> {
        let MkfsRequest { uuid, options, version, .. } = request;
        let modern = u8::from(!options.legacy_xfs);
        let settings = [
            ((0, 0), "-m", format!("crc=1,finobt=1,rmapbt=0,reflink={modern},uuid={uuid}")),
            ((5, 10), "-m", format!("bigtime={modern},inobtcount={modern}")),
            ((5, 19), "-i", "nrext64=0".into()),
            ((6, 10), "-i", "exchange=0".into()),
            ((6, 10), "-n", "parent=0".into()),
            ((6, 13), "-m", "metadir=0".into()),
        ];
        let known = settings.into_iter().filter(|(since, ..)| version >= *since);
        let sizes = [("-b", options.block_size), ("-i", options.inode_size)];
        let sizes =
            sizes.into_iter().filter_map(|(flag, size)| Some((flag, format!("size={}", size?))));
        let pairs = known.map(|(_, flag, value)| (flag, value)).chain(sizes);
        let fixed = ["-f", "-K", "-q"].map(str::to_owned);
        fixed.into_iter().chain(pairs.flat_map(|(flag, value)| [flag.to_owned(), value])).collect()
    }

    /// The smallest sector.
    fn debris_unit(&self) -> usize {
        512
    }

    fn classify_debris(&self, piece: DebrisPiece<'_>, uuid: Uuid) -> Option<DebrisKind> {
        let DebrisPiece { bytes: sector, block, .. } = piece;
        // A free list fills a sector, which may be as large as the block.
        let is_rest_of_free_list = sector.iter().all(|&byte| byte == 0xFF)
            && block.starts_with(b"XAFL")
            && has_uuid(block, uuid);
        let is_debris =
            has_uuid(sector, uuid) || is_rest_of_free_list || is_body_of_first_log_record(sector);
        is_debris.then_some(DebrisKind::Distinctive)
    }

    fn is_unfinished_format(&self, found: &UnfinishedFormatEvidence<'_>, uuid: Uuid) -> bool {
        match found.primary.filter(|primary| primary.family == FAMILY) {
            Some(primary) => {
                primary.uuid == uuid && found.signatures.iter().all(|it| it.name == "xfs")
            }
            // After a power cut, any of mkfs's writes may be missing. Unlike a disk, an image is
            // read whole, so a filesystem that has been used shows by its log and its files.
            None => found.signatures.is_empty() && found.all_data_was_read,
        }
    }

    fn fills_device(&self, mounted: &MountedFilesystem<'_>) -> Result<bool, Failure> {
        Ok(possible_growth(mounted)?.is_none())
    }

    fn bytes_written_by_growth(
        &self,
        mounted: &MountedFilesystem<'_>,
        _: bool,
    ) -> Result<u64, Failure> {
        Ok(possible_growth(mounted)?.map_or(0, |(geometry, blocks)| {
            let groups = (blocks - geometry.data_blocks).div_ceil(geometry.group_blocks.into());
            groups * GROUP_HEADER_BYTES
        }))
    }

    fn grow_online(&self, mounted: &MountedFilesystem<'_>) -> Result<(), Error> {
        let Some((geometry, blocks)) = possible_growth(mounted)? else { return Ok(()) };
        let grown = sys::fs::xfs_grow(mounted.mount.dir(), &geometry, blocks);
        // A full XFS lacks the few blocks that growing takes.
        mounted.verify_growth(grown, &[libc::ENOSPC], || self.fills_device(mounted))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct XfsSuperblock {
    uuid: Uuid,
    /// mkfs.xfs clears this as its last step, though only in the primary.
    in_progress: bool,
    checksum_ok: bool,
}

impl XfsSuperblock {
    /// `None` unless `bytes` starts with something that can only be a superblock.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let head = bytes.get(..512)?;
        let short = |at| u16::from_be_bytes(field(head, at));
        let (block_size, sector_size) = (u32::from_be_bytes(field(head, 4)), short(102));
        if !head.starts_with(b"XFSB") || !block_size.is_power_of_two() || sector_size < 512 {
            return None;
        }
        // The checksum covers a whole sector, with its own place read as zeros.
        let matches = |sector: &[u8]| {
            let checksum = CRC32C.checksum(&[&sector[..224], &[0; 4], &sector[228..]].concat());
            checksum.to_le_bytes() == field(sector, 224)
        };
        let has_checksum = short(100) & 0xF >= 5;
        Some(Self {
            uuid: Uuid::from_bytes(field(head, 32)),
            in_progress: head[126] != 0,
            checksum_ok: !has_checksum || bytes.get(..sector_size.into()).is_some_and(matches),
        })
    }
}

/// The present geometry, and the blocks that it should have, if that is more than it has.
fn possible_growth(mounted: &MountedFilesystem<'_>) -> Result<Option<(XfsGeometry, u64)>, Failure> {
    let node = &mounted.device.node;
    let geometry = sys::fs::xfs_geometry(mounted.mount.dir())
        .doing(format_args!("read the size of the filesystem on {node}"))?;
    let device_blocks = mounted.device_size / u64::from(geometry.block_size);
    let blocks = blocks_to_fill(geometry.data_blocks, geometry.group_blocks.into(), device_blocks);
    Ok(blocks.map(|blocks| (geometry, blocks)))
}

/// The blocks that a filesystem should have on a device of `device_blocks`, if more than it has.
fn blocks_to_fill(blocks: u64, group_blocks: u64, device_blocks: u64) -> Option<u64> {
    let tail = device_blocks.checked_rem(group_blocks)?;
    let usable = if tail < MIN_GROUP_BLOCKS { device_blocks - tail } else { device_blocks };
    (usable > blocks).then_some(usable)
}

fn has_uuid(structure: &[u8], uuid: Uuid) -> bool {
    STRUCTURES.iter().any(|&(magic, at)| {
        structure.starts_with(magic) && structure.get(at..at + 16) == Some(uuid.as_bytes())
    })
}

/// Each of its sectors starts with the cycle, which is 1. The first goes on with an unmount record.
fn is_body_of_first_log_record(sector: &[u8]) -> bool {
    // The length, the client and the flags.
    let unmount = [0, 0, 0, 8, 0xAA, 0x20];
    let Some(rest) = sector.strip_prefix(&[0, 0, 0, 1]) else { return false };
    is_zero(rest) || rest.starts_with(&unmount) && is_zero(&rest[16..])
}

#[cfg(test)]
#[path = "xfs_tests.rs"]
mod tests;
