//! How far an ext filesystem can grow. The kernel's ioctl trusts its caller to have made the checks
//! that resize2fs makes: given more than 2^32 blocks without `64bit`, it destroys the superblock.

use super::superblock::ExtSuperblock;
use crate::filesystem::Limit;

impl ExtSuperblock {
    /// The blocks that it should have on a device of `size` bytes, if that is more than it has.
    pub fn blocks_to_fill(&self, size: u64) -> Option<u64> {
        let blocks = self.usable_blocks(self.device_blocks(size).min(self.max_blocks().0));
        (blocks > self.blocks).then_some(blocks)
    }

    /// What keeps it from filling a device of `size` bytes.
    pub fn limit(&self, size: u64) -> Option<Limit> {
        let (max_blocks, cause) = self.max_blocks();
        let max_blocks = max_blocks.max(self.blocks);
        // 2^32 - 1 blocks count as filling a device of 2^32.
        let is_short = self.usable_blocks(self.device_blocks(size)) > max_blocks.saturating_add(1);
        is_short.then(|| Limit { bytes: max_blocks.saturating_mul(self.block_size), cause })
    }

    /// The next size to give resize2fs on the way to filling `size` bytes.
    ///
    /// Once the blocks reserved for group descriptors run out, resize2fs moves whatever follows
    /// them. It fails halfway if it has to move an indirect block beyond the filesystem's old end,
    /// as it does in a small or full one. So a first step adds all the room that needs no move.
    pub fn next_offline_size(&self, size: u64) -> Option<u64> {
        let (blocks, unmoved) = (self.blocks_to_fill(size)?, self.max_blocks_without_moves());
        Some(if unmoved > self.blocks { blocks.min(unmoved) } else { blocks })
    }

    /// How much more must be free for what resize2fs moves, in a step to `blocks`, to surely fit.
    pub fn bytes_lacking_to_reach(&self, blocks: u64) -> u64 {
        if blocks <= self.max_blocks_without_moves() {
            return 0;
        }
        let added =
            self.descriptor_blocks(blocks).saturating_sub(self.descriptor_blocks(self.blocks));
        let backups = self.backup_count(self.groups(self.blocks));
        // The last flex group is filled up with new groups' tables before anything is moved.
        let tables =
            backups.saturating_add(self.flex_groups).saturating_mul(self.inode_table_blocks + 2);
        let needed = tables.saturating_add(backups.saturating_mul(added));
        needed.saturating_sub(self.free_blocks).saturating_mul(self.block_size)
    }

    /// Roughly what a growth to `blocks` writes. The kernel zeroes even lazy inode tables, soon after.
    pub fn bytes_written_to_reach(&self, blocks: u64, zeros_take_space: bool) -> u64 {
        let groups = self.groups(blocks);
        let each = if self.lazy_inode_tables && !zeros_take_space {
            2
        } else {
            2 + self.inode_table_blocks
        };
        let descriptors = self.descriptor_blocks(blocks).saturating_mul(self.backup_count(groups));
        let added = groups.saturating_sub(self.groups(self.blocks)).saturating_mul(each);
        added.saturating_add(descriptors).saturating_mul(self.block_size)
    }

    /// resize2fs refuses such a filesystem unless it is forced, as its support is not well tested.
    pub fn is_bigalloc(&self) -> bool {
        self.cluster_blocks > 1
    }

    /// The kernel takes either of these for corruption when it is asked to grow the filesystem, and
    /// may then make it read-only.
    pub fn has_conflicting_features(&self) -> bool {
        if self.resize_inode { self.meta_bg } else { self.reserved_table_blocks > 0 }
    }

    fn max_blocks(&self) -> (u64, &'static str) {
        let descriptor_groups =
            self.group_blocks.saturating_sub(self.first_block) * self.descriptors_per_block();
        let limits = [
            (
                self.has_unknown_features,
                self.blocks,
                "it has a feature that this release does not know",
            ),
            (!self.is_64bit, u32::MAX.into(), "it lacks the 64bit feature"),
            (
                !self.meta_bg,
                self.blocks_in_groups(descriptor_groups),
                "its group descriptors must fit in one block group",
            ),
        ];
        let inode_groups = u64::from(u32::MAX) / self.group_inodes.max(1);
        let by_inodes = (self.blocks_in_groups(inode_groups), "it can have 2^32 inodes at most");
        let applying = limits
            .into_iter()
            .filter_map(|(applies, blocks, cause)| applies.then_some((blocks, cause)));
        applying.fold(by_inodes, Ord::min)
    }

    fn max_blocks_without_moves(&self) -> u64 {
        if self.meta_bg {
            return u64::MAX;
        }
        let tables = self.descriptor_blocks(self.blocks).saturating_add(self.reserved_table_blocks);
        self.blocks_in_groups(tables.saturating_mul(self.descriptors_per_block()))
    }

    /// A device's size in blocks, rounded down to pages as resize2fs does.
    fn device_blocks(&self, size: u64) -> u64 {
        (size - size % rustix::param::page_size() as u64) / self.block_size
    }

    /// Leaves out part of a cluster, and a last group that is too small for its own metadata.
    fn usable_blocks(&self, blocks: u64) -> u64 {
        let blocks = blocks - blocks % self.cluster_blocks;
        let in_groups = blocks.saturating_sub(self.first_block);
        let (last, tail) = (in_groups / self.group_blocks, in_groups % self.group_blocks);
        let backup = 1 + self.descriptor_blocks(blocks) + self.reserved_table_blocks;
        let overhead = 2 + self.inode_table_blocks + if self.has_backup(last) { backup } else { 0 };
        if tail < overhead + self.cluster_blocks.max(50) { blocks - tail } else { blocks }
    }

    fn groups(&self, blocks: u64) -> u64 {
        blocks.saturating_sub(self.first_block).div_ceil(self.group_blocks)
    }

    fn blocks_in_groups(&self, groups: u64) -> u64 {
        groups.saturating_mul(self.group_blocks).saturating_add(self.first_block)
    }

    /// How many group descriptors a block holds.
    fn descriptors_per_block(&self) -> u64 {
        (self.block_size / self.descriptor_size.max(32)).max(1)
    }

    fn descriptor_blocks(&self, blocks: u64) -> u64 {
        self.groups(blocks).div_ceil(self.descriptors_per_block())
    }

    fn has_backup(&self, group: u64) -> bool {
        let is_power_of = |base: u64| base.pow(group.max(1).ilog(base)) == group.max(1);
        self.sparse_super2 || !self.sparse_super || [3, 5, 7].into_iter().any(is_power_of)
    }

    /// At most this many of the first `groups` groups have a copy of the descriptors.
    fn backup_count(&self, groups: u64) -> u64 {
        let powers = [3, 5, 7].map(|base| u64::from(groups.max(1).ilog(base)));
        if self.sparse_super { 2 + powers.iter().sum::<u64>() } else { groups }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filesystem::MIB;

    const GIB: u64 = 1 << 30;
    const TIB: u64 = 1 << 40;

    /// 1 GiB, as we make it.
    fn ext4() -> ExtSuperblock {
        ExtSuperblock {
            block_size: 4096,
            blocks: 8 * 32768,
            free_blocks: 7 * 32768,
            sparse_super: true,
            is_64bit: true,
            group_blocks: 32768,
            group_inodes: 8192,
            flex_groups: 16,
            cluster_blocks: 1,
            inode_table_blocks: 512,
            descriptor_size: 64,
            ..ExtSuperblock::default()
        }
    }

    #[test]
    fn a_last_group_too_small_for_its_metadata_is_not_growth() {
        let cases = [
            (512, None),
            (1024, None),
            (1026, None),
            (1027, Some(1027 * 256)),
            (2048, Some(2048 * 256)),
        ];
        for (mebibytes, blocks) in cases {
            assert_eq!(ext4().blocks_to_fill(mebibytes * MIB), blocks, "{mebibytes}");
        }
    }

    #[test]
    fn growth_stops_at_each_limit_that_resize2fs_knows() {
        let narrow = ExtSuperblock { is_64bit: false, descriptor_size: 32, ..ext4() };
        let few_inodes = ExtSuperblock { group_inodes: 32, ..ext4() };
        let small_blocks = ExtSuperblock {
            block_size: 1024,
            first_block: 1,
            group_blocks: 8192,
            ..few_inodes.clone()
        };
        let cases = [
            (narrow.clone(), 16 * TIB, Some((1 << 32) - 1), None),
            (narrow.clone(), 16_400 * GIB, Some((1 << 32) - 1), Some("64bit")),
            (ExtSuperblock { blocks: (1 << 32) - 1, ..narrow }, 17 * TIB, None, Some("64bit")),
            (ext4(), 17 * TIB, Some(17 << 28), None),
            (ext4(), 65 * TIB, Some(524_287 * 32768), Some("inodes")),
            (few_inodes.clone(), 300 * TIB, Some(256 << 28), Some("descriptors")),
            (ExtSuperblock { meta_bg: true, ..few_inodes }, 300 * TIB, Some(300 << 28), None),
            (small_blocks, 2 * TIB, Some(8191 * 16 * 8192 + 1), Some("descriptors")),
            (
                ExtSuperblock { has_unknown_features: true, ..ext4() },
                2 * GIB,
                None,
                Some("feature"),
            ),
            (ExtSuperblock { has_unknown_features: true, ..ext4() }, GIB, None, None),
        ];
        for (superblock, size, blocks, cause) in cases {
            assert_eq!(superblock.blocks_to_fill(size), blocks, "{size} {superblock:?}");
            let limit = superblock.limit(size).map(|limit| limit.cause);
            assert_eq!(limit.is_some(), cause.is_some(), "{size} {superblock:?}");
            assert!(
                limit.zip(cause).is_none_or(|(limit, cause)| limit.contains(cause)),
                "{limit:?}"
            );
        }
    }

    #[test]
    fn an_offline_growth_takes_the_room_that_needs_no_move_first() {
        let small = ExtSuperblock {
            blocks: 16384,
            free_blocks: 14319,
            reserved_table_blocks: 7,
            inode_table_blocks: 1024,
            ..ext4()
        };
        assert_eq!(small.next_offline_size(60 * GIB), Some(60 << 18));
        assert_eq!(small.next_offline_size(65 * GIB), Some(64 << 18));
        let has_room =
            |it: &ExtSuperblock, gibibytes: u64| it.bytes_lacking_to_reach(gibibytes << 18) == 0;
        assert!(has_room(&small, 64) && !has_room(&small, 65));

        let grown = ExtSuperblock {
            blocks: 64 << 18,
            free_blocks: 60 << 18,
            reserved_table_blocks: 0,
            ..small
        };
        assert_eq!(grown.next_offline_size(65 * GIB), Some(65 << 18));
        assert!(has_room(&grown, 65));
        assert!(!has_room(&ExtSuperblock { free_blocks: 1000, ..grown }, 65));
    }
}
