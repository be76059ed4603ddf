use proptest::prelude::*;

use super::*;
use crate::filesystem::FormatOptions;
use crate::property::extreme_bytes;

#[test]
fn a_last_group_that_the_kernel_would_drop_is_not_growth() {
    assert_eq!(blocks_to_fill(4000, 1000, 4063), None);
    assert_eq!(blocks_to_fill(4000, 1000, 4064), Some(4064));
    assert_eq!(blocks_to_fill(3900, 1000, 4063), Some(4000));
    assert_eq!(blocks_to_fill(4000, 0, 9000), None);
}

#[test]
fn features_are_pinned_for_old_and_new_tools() {
    let line = |version| {
        Xfs.mkfs_arguments(MkfsRequest {
            device_size: 300 * MIB,
            sector_size: 512,
            uuid: Uuid::nil(),
            options: &FormatOptions::default(),
            version,
            is_zeroed: false,
        })
        .join(" ")
    };
    assert!(line((5, 0)).contains("rmapbt=0") && !line((5, 0)).contains("bigtime"));
    assert!(line((5, 18)).contains("bigtime=1") && !line((5, 18)).contains("nrext64"));
    assert!(line((6, 1)).ends_with("-i nrext64=0"));
    assert!(line((6, 18)).ends_with("-i nrext64=0 -i exchange=0 -n parent=0 -m metadir=0"));
}

proptest! {
    #![proptest_config(crate::property::seeded())]

    #[test]
    fn an_xfs_checksum_holds_until_any_bit_changes_and_no_length_causes_a_panic(
        mut bytes in extreme_bytes(512),
        bit in 0..4096usize,
        len in 0..512usize,
    ) {
        bytes[..8].copy_from_slice(b"XFSB\0\0\x10\0");
        bytes[100..104].copy_from_slice(&[0xB4, 0xA5, 2, 0]);
        bytes[224..228].fill(0);
        let checksum = CRC32C.checksum(&bytes);
        bytes[224..228].copy_from_slice(&checksum.to_le_bytes());
        prop_assert!(XfsSuperblock::parse(&bytes).unwrap().checksum_ok);
        prop_assert_eq!(XfsSuperblock::parse(&bytes[..len]), None);
        bytes[bit / 8] ^= 1 << (bit % 8);
        let has_checksum = bytes[101] & 0xF >= 5;
        prop_assert!(!has_checksum || XfsSuperblock::parse(&bytes).is_none_or(|it| !it.checksum_ok));
    }
}
