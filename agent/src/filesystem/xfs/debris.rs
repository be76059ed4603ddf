//! Recognises what mkfs.xfs writes. Each of its structures starts with a magic number, and carries
//! the filesystem's UUID.

use uuid::Uuid;

use crate::sys::direct::is_zero;

/// The smallest sector. Every structure starts on a multiple of it.
pub const UNIT: usize = 512;

/// Each magic number, and where that structure has the UUID.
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

/// Whether the format that was given `uuid` would write this sector, which lies in `block`.
pub fn is_debris(sector: &[u8], block: &[u8], uuid: Uuid) -> bool {
    // A free list fills a sector, which may be as large as the block.
    let is_rest_of_free_list = sector.iter().all(|&byte| byte == 0xFF)
        && block.starts_with(b"XAFL")
        && has_uuid(block, uuid);
    has_uuid(sector, uuid) || is_rest_of_free_list || is_body_of_first_log_record(sector)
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
