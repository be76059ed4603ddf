//! XFS: the superblock, its growth, and the arguments of mkfs.xfs.

pub mod debris;

use uuid::Uuid;

use super::{CRC32C, FormatOptions, field};

#[rustfmt::skip]
pub const MOUNT_OPTIONS: &[&str] = &[
    "discard", "nodiscard", "nouuid", "allocsize=", "attr2", "inode32", "inode64", "largeio",
    "nolargeio", "logbufs=", "logbsize=", "filestreams", "grpid", "bsdgroups", "nogrpid",
    "sysvgroups", "noalign", "sunit=", "swidth=", "swalloc", "wsync", "quota", "noquota", "uquota",
    "usrquota", "uqnoenforce", "qnoenforce", "gquota", "grpquota", "gqnoenforce", "pquota",
    "prjquota", "pqnoenforce",
];

/// The kernel leaves out a last allocation group that is smaller.
const MIN_GROUP_BLOCKS: u64 = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub uuid: Uuid,
    /// mkfs.xfs clears this as its last step, though only in the primary.
    pub in_progress: bool,
    pub checksum_ok: bool,
}

impl Superblock {
    /// `None` unless `bytes` starts with something that can only be a superblock.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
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

/// The blocks that a filesystem should have on a device with room for `room`, if more than it has.
pub fn growth(blocks: u64, group_blocks: u64, room: u64) -> Option<u64> {
    let tail = room.checked_rem(group_blocks)?;
    let usable = if tail < MIN_GROUP_BLOCKS { room - tail } else { room };
    (usable > blocks).then_some(usable)
}

/// Where the second allocation group starts, for each number of groups that mkfs.xfs tends to pick.
pub fn backup_offsets(size: u64) -> impl Iterator<Item = u64> {
    let largest_group = (1 << 40) - 4096;
    let by_count = [2, 4, 8, 16, 32].map(|groups| (size / 4096).div_ceil(groups) * 4096);
    by_count.into_iter().chain([largest_group])
}

/// All but the device. Features are pinned to what Linux 5.14 mounts, each for the versions of
/// mkfs.xfs that know its name.
pub fn mkfs_arguments(uuid: Uuid, options: &FormatOptions, version: (u32, u32)) -> Vec<String> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_group_that_the_kernel_would_drop_is_not_growth() {
        assert_eq!(growth(4000, 1000, 4063), None);
        assert_eq!(growth(4000, 1000, 4064), Some(4064));
        assert_eq!(growth(3900, 1000, 4063), Some(4000));
        assert_eq!(growth(4000, 0, 9000), None);
    }

    #[test]
    fn features_are_pinned_for_old_and_new_tools() {
        let line =
            |version| mkfs_arguments(Uuid::nil(), &FormatOptions::default(), version).join(" ");
        assert!(line((5, 0)).contains("rmapbt=0") && !line((5, 0)).contains("bigtime"));
        assert!(line((5, 18)).contains("bigtime=1") && !line((5, 18)).contains("nrext64"));
        assert!(line((6, 1)).ends_with("-i nrext64=0"));
        assert!(line((6, 18)).ends_with("-i nrext64=0 -i exchange=0 -n parent=0 -m metadir=0"));
    }
}
