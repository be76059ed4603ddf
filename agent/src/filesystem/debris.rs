//! Tells the debris of an interrupted format from what anyone else has written.

use std::collections::{HashMap, HashSet};

use super::scan::is_noise;
use super::{Intent, MIB};
use crate::sys::direct::is_zero;

/// A part of a block that is not all zeros, as long as the filesystem's `debris_unit`.
#[derive(Clone, Copy)]
pub struct DebrisPiece<'a> {
    pub bytes: &'a [u8],
    /// The 4 KiB block that it is part of.
    pub block: &'a [u8],
    /// Where the piece is on the device.
    pub offset: u64,
    pub device_size: u64,
}

/// What a piece of debris looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DebrisKind {
    /// It has the format's UUID, or a structure that other data does not have by chance.
    Distinctive,
    /// An allocation bitmap.
    Bitmap,
    /// A list of block numbers.
    BlockList,
    /// Random bytes in a block that mkfs wrote only part of, as on a new EBS volume.
    Noise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockClass {
    Debris,
    DebrisAndNoise,
    /// Data that the interrupted mkfs did not write.
    Foreign,
}

pub struct DebrisMatcher {
    intent: Intent,
    device_size: u64,
    /// The offsets of the pieces of each kind, by MiB. A block may be classified twice.
    seen: HashMap<(DebrisKind, u64), HashSet<u64>>,
}

impl DebrisMatcher {
    pub fn new(intent: Intent, device_size: u64) -> Self {
        Self { intent, device_size, seen: HashMap::new() }
    }

    pub fn classify(&mut self, block: &[u8], offset: u64) -> BlockClass {
        let (Intent { filesystem, uuid }, device_size) = (self.intent, self.device_size);
        let unit = filesystem.0.debris_unit();
        let kind = |bytes: &[u8], offset| {
            filesystem.0.classify_debris(DebrisPiece { bytes, block, offset, device_size }, uuid)
        };
        let classify_piece = |(piece, at): (&[u8], u64)| match kind(piece, at)
            .or_else(|| is_noise(piece).then_some(DebrisKind::Noise))
        {
            Some(kind) if !self.is_within_allowance(kind, at, unit as u64) => BlockClass::Foreign,
            Some(DebrisKind::Noise) => BlockClass::DebrisAndNoise,
            Some(_) => BlockClass::Debris,
            None => BlockClass::Foreign,
        };
        let pieces = block.chunks(unit).zip((offset..).step_by(unit));
        let written = pieces.filter(|(piece, _)| !is_zero(piece));
        written.map(classify_piece).fold(BlockClass::Debris, Ord::max)
    }

    /// Other data can look like most kinds of debris too, so those count only in the amounts that mkfs leaves.
    fn is_within_allowance(&mut self, kind: DebrisKind, offset: u64, len: u64) -> bool {
        let max_bytes_in_a_mebibyte = match kind {
            DebrisKind::Distinctive => return true,
            // The two bitmaps of each of the 16 groups in a flex group.
            DebrisKind::Bitmap => 128 << 10,
            // The resize inode's, and those where ext3's journal goes one level deeper.
            DebrisKind::BlockList => 24 << 10,
            DebrisKind::Noise => 32 << 10,
        };
        let seen = self.seen.entry((kind, offset / MIB)).or_default();
        seen.insert(offset);
        seen.len() as u64 * len <= max_bytes_in_a_mebibyte
    }
}
