use proptest::prelude::*;

use super::superblock::ExtSuperblock;
use crate::filesystem::direct_file::DirectFile;
use crate::filesystem::image_tests::Image;
use crate::filesystem::{CRC32C, MIB};
use crate::property::extreme_bytes;

proptest! {
    #![proptest_config(crate::property::seeded())]

    #[test]
    fn no_ext_superblock_causes_a_panic_or_growth_beyond_its_device(
        mut bytes in extreme_bytes(1024),
        block_log in 0..=6u32,
        size in prop_oneof![0..1u64 << 32, 0..1u64 << 63],
        extents in any::<bool>(),
        len in 0..1024usize,
    ) {
        bytes[0x18..0x1C].copy_from_slice(&block_log.to_le_bytes());
        bytes[0x38..0x3A].copy_from_slice(&0xEF53u16.to_le_bytes());
        bytes[0x4C..0x50].fill(0);
        if extents {
            bytes[0x10C..0x10E].copy_from_slice(&0xF30Au16.to_le_bytes());
        }
        prop_assert_eq!(ExtSuperblock::parse(&bytes[..len]), None);
        let Some(superblock) = ExtSuperblock::parse(&bytes) else { return Ok(()) };
        if let Some(blocks) = superblock.blocks_to_fill(size) {
            prop_assert!(blocks > superblock.blocks && blocks * superblock.block_size <= size);
            let step = superblock.next_offline_size(size).unwrap();
            prop_assert!(step > superblock.blocks && step <= blocks);
            prop_assert!(superblock.bytes_written_to_reach(blocks, false) >= superblock.bytes_written_to_reach(step, false));
            prop_assert!(superblock.bytes_written_to_reach(blocks, true) >= superblock.bytes_written_to_reach(blocks, false));
            superblock.bytes_lacking_to_reach(step);
        }
        prop_assert!(superblock.limit(size).is_none_or(|limit| limit.bytes < size));
        superblock.journal(&DirectFile::reader(&Image::new(MIB).0).unwrap()).unwrap();
    }

    #[test]
    fn an_ext_checksum_holds_until_any_bit_changes(mut bytes in extreme_bytes(1024), bit in 0..8192usize) {
        bytes[0x18..0x24].copy_from_slice(&[2, 0, 0, 0, 2, 0, 0, 0, 0, 128, 0, 0]);
        bytes[0x38..0x3A].copy_from_slice(&0xEF53u16.to_le_bytes());
        bytes[0x4C..0x50].fill(0);
        bytes[0x65] |= 4;
        let checksum = !CRC32C.checksum(&bytes[..0x3FC]);
        bytes[0x3FC..].copy_from_slice(&checksum.to_le_bytes());
        prop_assert!(ExtSuperblock::parse(&bytes).unwrap().checksum_ok);
        bytes[bit / 8] ^= 1 << (bit % 8);
        let has_checksum = bytes[0x65] & 4 != 0;
        prop_assert!(!has_checksum || ExtSuperblock::parse(&bytes).is_none_or(|it| !it.checksum_ok));
    }
}
