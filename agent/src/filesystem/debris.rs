//! Tells the debris of an interrupted format from what anyone else has written.

use std::collections::{HashMap, HashSet};

use super::scan::is_noise;
use super::{Filesystem, Intent, MIB, ext, xfs};
use crate::sys::direct::is_zero;

/// What a piece of debris looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DebrisKind {
    /// It has the format's UUID, or a structure that other data does not have by chance.
    Distinctive,
    Bitmap,
    BlockList,
    /// Random bytes in a block that mkfs wrote only part of, as on a new EBS volume.
    Noise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockClass {
    Debris,
    DebrisAndNoise,
    Foreign,
}

pub struct DebrisMatcher {
    intent: Intent,
    device_size: u64,
    /// The offsets of the pieces of each plain form, by MiB. A block may be judged twice.
    seen: HashMap<(DebrisKind, u64), HashSet<u64>>,
}

impl DebrisMatcher {
    pub fn new(intent: Intent, device_size: u64) -> Self {
        Self { intent, device_size, seen: HashMap::new() }
    }

    pub fn judge(&mut self, block: &[u8], offset: u64) -> BlockClass {
        let (Intent { filesystem, uuid }, size) = (self.intent, self.device_size);
        let is_xfs = filesystem == Filesystem::Xfs;
        let unit = if is_xfs { xfs::debris::UNIT } else { ext::debris::UNIT };
        let form = |piece: &[u8], at| match is_xfs {
            true => xfs::debris::is_debris(piece, block, uuid).then_some(DebrisKind::Distinctive),
            false => ext::debris::form(piece.try_into().ok()?, at, size, uuid),
        };
        let judge_piece = |(piece, at): (&[u8], u64)| match form(piece, at)
            .or_else(|| is_noise(piece).then_some(DebrisKind::Noise))
        {
            Some(form) if !self.has_room_for(form, at, unit as u64) => BlockClass::Foreign,
            Some(DebrisKind::Noise) => BlockClass::DebrisAndNoise,
            Some(_) => BlockClass::Debris,
            None => BlockClass::Foreign,
        };
        let pieces = block.chunks(unit).zip((offset..).step_by(unit));
        let written = pieces.filter(|(piece, _)| !is_zero(piece));
        written.map(judge_piece).fold(BlockClass::Debris, Ord::max)
    }

    /// Other data can have the plainer forms too, so they count only in the amounts that mkfs leaves.
    fn has_room_for(&mut self, form: DebrisKind, offset: u64, len: u64) -> bool {
        let max_bytes_in_a_mebibyte = match form {
            DebrisKind::Distinctive => return true,
            // The two bitmaps of each of the 16 groups in a flex group.
            DebrisKind::Bitmap => 128 << 10,
            // The resize inode's, and those where ext3's journal goes one level deeper.
            DebrisKind::BlockList => 24 << 10,
            DebrisKind::Noise => 32 << 10,
        };
        let seen = self.seen.entry((form, offset / MIB)).or_default();
        seen.insert(offset);
        seen.len() as u64 * len <= max_bytes_in_a_mebibyte
    }
}
