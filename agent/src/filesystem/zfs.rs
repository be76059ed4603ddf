//! Tells from a few blocks whether a device may be part of a ZFS pool. libblkid then decides.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// libblkid's name for it.
pub const NAME: &str = "zfs_member";
pub const LABEL_BYTES: u64 = 256 << 10;
/// In a label: the list that describes the pool, without which ZFS does not know the device.
const LIST: Range<u64> = 16 << 10..(16 << 10) + 2;
/// In a label: the uberblocks that a new pool writes first, a KiB each.
const UBERBLOCKS: Range<u64> = 128 << 10..136 << 10;
const UBERBLOCK_MAGIC: u64 = 0x00ba_b10c;

/// Where they start: two at each end.
pub fn labels(size: u64) -> [u64; 4] {
    let count = size / LABEL_BYTES;
    [0, 1, count.saturating_sub(2), count.saturating_sub(1)].map(|index| index * LABEL_BYTES)
}

/// What [`may_have_label`] reads.
pub fn telltale_places(size: u64) -> impl Iterator<Item = Range<u64>> {
    let in_label = |at| [LIST, UBERBLOCKS].map(|it| at + it.start..at + it.end);
    labels(size).into_iter().flat_map(in_label).filter(move |place| place.end <= size)
}

pub fn may_have_label(device: &File, size: u64) -> io::Result<bool> {
    let is_uberblock = |slot: &[u8]| {
        slot.starts_with(&UBERBLOCK_MAGIC.to_le_bytes())
            || slot.starts_with(&UBERBLOCK_MAGIC.to_be_bytes())
    };
    for place in telltale_places(size) {
        let mut bytes = vec![0; (place.end - place.start) as usize];
        device.read_exact_at(&mut bytes, place.start)?;
        // A list starts with its encoding, which is XDR, and its writer's byte order.
        if matches!(bytes[..], [1, 0 | 1]) || bytes.chunks(1024).any(is_uberblock) {
            return Ok(true);
        }
    }
    Ok(false)
}
