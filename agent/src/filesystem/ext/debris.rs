//! Recognises what mke2fs writes before the primary superblock, which it writes last.
//!
//! Only the superblocks carry the UUID, and the geometry may not be on the disk yet. So the rest is
//! known by its contents: each structure as a new, empty filesystem has it.

use uuid::Uuid;

use super::superblock::{ExtSuperblock, SUPERBLOCK_AT, SUPERBLOCK_BYTES, parse_journal};
use crate::filesystem::debris::DebrisKind;
use crate::filesystem::field;
use crate::filesystem::scan::Journal;
use crate::sys::direct::is_zero;

/// The smallest block. Every structure starts on a multiple of it.
pub const UNIT: usize = 1024;
/// A directory block and an extent block end with a checksum, within this many bytes.
const TRAILER: usize = 12;
const MIN_GROUP_BLOCKS: u64 = 256;

/// `None` unless the format that was given `uuid` would write such bytes at `offset`, on a device of
/// `size` bytes.
pub fn classify(unit: &[u8; UNIT], offset: u64, size: u64, uuid: Uuid) -> Option<DebrisKind> {
    // The boot sectors are zeroed, and anything in the primary's place is a damaged superblock.
    if offset < (SUPERBLOCK_AT + SUPERBLOCK_BYTES) as u64 {
        return None;
    }
    let (body, max_block) = (&unit[..UNIT - TRAILER], size / UNIT as u64);
    let blocks: Vec<_> = unit.chunks(4).map(|it| u32_at(it, 0)).filter(|&it| it != 0).collect();
    let is_distinctive = ExtSuperblock::parse(unit).is_some_and(|it| it.uuid == uuid)
        || parse_journal(unit) == Journal::Fresh && unit[48..64] == *uuid.as_bytes()
        || [32, 64].into_iter().any(|len| unit.chunks(len).all(|it| is_descriptor(it, max_block)))
        || is_list_of_backups(&blocks, offset, max_block)
        || unit.chunks(128).all(is_part_of_reserved_inode)
        || is_new_directory(body)
        || is_extent_node(body)
        || is_new_quota_block(unit);
    if is_distinctive {
        Some(DebrisKind::Distinctive)
    } else if is_bitmap(unit) {
        Some(DebrisKind::Bitmap)
    } else {
        is_block_list(&blocks, max_block).then_some(DebrisKind::BlockList)
    }
}

fn u16_at(bytes: &[u8], at: usize) -> usize {
    u16::from_le_bytes(field(bytes, at)).into()
}

fn u32_at(bytes: &[u8], at: usize) -> u64 {
    u32::from_le_bytes(field(bytes, at)).into()
}

/// A few runs of ones, for the metadata and for the padding.
fn is_bitmap(unit: &[u8]) -> bool {
    let bits = unit.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1));
    bits.clone().zip(bits.skip(1)).filter(|(bit, next)| bit != next).count() <= 12
}

/// Unused, or with the places of a group's two bitmaps and its inode table.
fn is_descriptor(entry: &[u8], max_block: u64) -> bool {
    let high = |at| if entry.len() == 64 { u32_at(entry, 32 + at) << 32 } else { 0 };
    let [blocks, inodes, table] = [0, 4, 8].map(|at| u32_at(entry, at) | high(at));
    let (directories, flags, snapshot_bitmap) =
        (u16_at(entry, 16), u16_at(entry, 18), u32_at(entry, 20));
    is_zero(entry)
        || [blocks, inodes, table].iter().all(|block| (1..max_block).contains(block))
            && blocks != inodes
            && inodes != table
            && directories <= 2
            && flags < 8
            && snapshot_bitmap == 0
}

/// A reserved descriptor block, which lists its own copies in groups 1, 3, 5, 7, 9, 25 and so on.
fn is_list_of_backups(blocks: &[u64], offset: u64, max_block: u64) -> bool {
    (10..=16).any(|block_bits| {
        let own = offset >> block_bits;
        let group = blocks.first().map_or(0, |first| first.saturating_sub(own));
        let is_copy =
            |&block: &u64| block < max_block && block.wrapping_sub(own) % (2 * group) == group;
        group >= MIN_GROUP_BLOCKS && group.is_multiple_of(8) && blocks.iter().all(is_copy)
    })
}

/// An indirect block of the resize inode or of ext3's journal. It rises in even steps, apart from
/// where it passes a group's tables. The resize inode's may wrap around.
fn is_block_list(blocks: &[u64], max_block: u64) -> bool {
    let rises = blocks.windows(2).filter(|pair| pair[0] < pair[1]);
    let steps: Vec<_> = rises.map(|pair| pair[1] - pair[0]).collect();
    let smallest = steps.iter().min();
    blocks.iter().all(|&block| block < max_block)
        && steps.len() + 2 >= blocks.len()
        && steps.iter().filter(|&step| Some(step) == smallest).count() * 2 >= steps.len()
}

/// The first 128 bytes of the root, lost+found, the journal or another reserved inode; or the extra
/// fields that follow them.
fn is_part_of_reserved_inode(part: &[u8]) -> bool {
    let (mode, links) = (u16_at(part, 0), u16_at(part, 26));
    // The owner, the time of deletion, the group, the generation and the attribute block.
    let is_new = [2..4, 20..26, 100..108].into_iter().all(|unset| is_zero(&part[unset]));
    match mode {
        0o40755 | 0o40700 | 0o100600 => is_new && links <= 3,
        // Nothing but times and a checksum.
        0 => is_new && is_zero(&part[4..8]) && is_zero(&part[20..124]),
        // Here it is the length of the extra fields.
        32 => is_zero(&part[32..]),
        _ => false,
    }
}

/// Part of the root or of lost+found, which may have no entry at all.
fn is_new_directory(mut body: &[u8]) -> bool {
    while !is_zero(body) {
        let Some(header) = body.get(..8) else { return false };
        let (len, name_end) = (u16_at(header, 4).min(body.len()), 8 + usize::from(header[6]));
        let entry = (u32_at(header, 0), body.get(8..name_end).unwrap_or(b"?"));
        let is_known = matches!(entry, (0, b"") | (2 | 11, b"." | b".." | b"lost+found"));
        if !is_known || !body.get(name_end..len).is_some_and(is_zero) {
            return false;
        }
        body = &body[len..];
    }
    true
}

/// The map of a journal with more extents than its inode holds.
fn is_extent_node(body: &[u8]) -> bool {
    u16_at(body, 0) == 0xF30A && body.get(12 * (1 + u16_at(body, 2))..).is_some_and(is_zero)
}

/// The header of a quota file, or the block with its one entry: root's, with no limits. The blocks
/// of the tree between them each hold one block number.
fn is_new_quota_block(unit: &[u8]) -> bool {
    const MAGIC_NUMBERS: [u64; 3] = [0xD9C0_1F11, 0xD9C0_1927, 0xD9C0_3F14];
    let is_header = MAGIC_NUMBERS.contains(&u32_at(unit, 0)) && is_zero(&unit[32..]);
    // The count of entries, of root's inodes, and of their bytes.
    let is_entry = u32_at(unit, 8) == 1
        && (1..=3).contains(&u32_at(unit, 40))
        && [0..8, 12..40, 44..64, 72..UNIT].into_iter().all(|unset| is_zero(&unit[unset]));
    is_header || is_entry
}
