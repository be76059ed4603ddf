use proptest::prelude::*;
use proptest::sample::select;
use uuid::Uuid;

use super::{Filesystem, Intent, marker};

proptest! {
    #![proptest_config(crate::property::seeded())]

    #[test]
    fn a_marker_is_read_back_until_any_bit_changes(
        filesystem in select(Filesystem::ALL),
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
