use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use uuid::Uuid;

use super::direct_file::DirectFile;
use super::image_tests::Image;
use super::{CRC32C, Filesystem, Intent, MIB, ext, marker, xfs};

/// Mostly the extremes, where arithmetic overflows.
fn bytes(len: usize) -> impl Strategy<Value = Vec<u8>> {
    let word = prop_oneof![select(&[0, 1, u32::MAX][..]), any::<u32>()];
    vec(word, len / 4).prop_map(|words| words.into_iter().flat_map(u32::to_le_bytes).collect())
}

proptest! {
    #![proptest_config(crate::property::seeded())]

    #[test]
    fn no_ext_superblock_causes_a_panic_or_growth_beyond_its_device(
        mut bytes in bytes(1024),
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
        prop_assert_eq!(ext::Superblock::parse(&bytes[..len]), None);
        let Some(superblock) = ext::Superblock::parse(&bytes) else { return Ok(()) };
        if let Some(blocks) = superblock.growth(size) {
            prop_assert!(blocks > superblock.blocks && blocks * superblock.block_size <= size);
            let step = superblock.offline_step(size).unwrap();
            prop_assert!(step > superblock.blocks && step <= blocks);
            prop_assert!(superblock.bytes_written_to_reach(blocks) >= superblock.bytes_written_to_reach(step));
            superblock.bytes_lacking_to_reach(step);
        }
        prop_assert!(superblock.limit(size).is_none_or(|limit| limit.bytes < size));
        superblock.journal(&DirectFile::reader(&Image::new(MIB).0).unwrap()).unwrap();
    }

    #[test]
    fn an_ext_checksum_holds_until_any_bit_changes(mut bytes in bytes(1024), bit in 0..8192usize) {
        bytes[0x18..0x24].copy_from_slice(&[2, 0, 0, 0, 2, 0, 0, 0, 0, 128, 0, 0]);
        bytes[0x38..0x3A].copy_from_slice(&0xEF53u16.to_le_bytes());
        bytes[0x4C..0x50].fill(0);
        bytes[0x65] |= 4;
        let checksum = !CRC32C.checksum(&bytes[..0x3FC]);
        bytes[0x3FC..].copy_from_slice(&checksum.to_le_bytes());
        prop_assert!(ext::Superblock::parse(&bytes).unwrap().checksum_ok);
        bytes[bit / 8] ^= 1 << (bit % 8);
        let has_checksum = bytes[0x65] & 4 != 0;
        prop_assert!(!has_checksum || ext::Superblock::parse(&bytes).is_none_or(|it| !it.checksum_ok));
    }

    #[test]
    fn an_xfs_checksum_holds_until_any_bit_changes_and_no_length_causes_a_panic(
        mut bytes in bytes(512),
        bit in 0..4096usize,
        len in 0..512usize,
    ) {
        bytes[..8].copy_from_slice(b"XFSB\0\0\x10\0");
        bytes[100..104].copy_from_slice(&[0xB4, 0xA5, 2, 0]);
        bytes[224..228].fill(0);
        let checksum = CRC32C.checksum(&bytes);
        bytes[224..228].copy_from_slice(&checksum.to_le_bytes());
        prop_assert!(xfs::Superblock::parse(&bytes).unwrap().checksum_ok);
        prop_assert_eq!(xfs::Superblock::parse(&bytes[..len]), None);
        bytes[bit / 8] ^= 1 << (bit % 8);
        let has_checksum = bytes[101] & 0xF >= 5;
        prop_assert!(!has_checksum || xfs::Superblock::parse(&bytes).is_none_or(|it| !it.checksum_ok));
    }

    #[test]
    fn a_marker_is_read_back_until_any_bit_changes(
        filesystem in select(&Filesystem::ALL[..]),
        (uuid, offset) in any::<(u128, u64)>(),
        bit in prop_oneof![0..48 * 8usize, 0..4096 * 8usize],
    ) {
        let intent = Intent { filesystem, uuid: Uuid::from_u128(uuid) };
        let mut block = marker::encode(intent, offset);
        prop_assert_eq!(marker::decode(&block, offset), Some(intent));
        prop_assert_eq!(marker::decode(&block[..bit / 8], offset), None);
        block[bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(marker::decode(&block, offset), None);
    }
}
