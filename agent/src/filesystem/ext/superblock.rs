//! Parses an ext superblock, and the superblock of its journal.

use std::io;

use uuid::Uuid;

use crate::filesystem::direct_file::{DirectFile, block_of};
use crate::filesystem::scan::Journal;
use crate::filesystem::{CRC32C, MIB, field};
use crate::sys::direct::BLOCK;

pub const SUPERBLOCK_AT: usize = 1024;
pub const SUPERBLOCK_BYTES: usize = 1024;

/// The `compat` features that resize2fs 1.47 supports.
const KNOWN_COMPAT_FEATURES: u64 = 0x1E3F;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExtSuperblock {
    pub uuid: Uuid,
    pub block_size: u64,
    pub blocks: u64,
    pub has_errors: bool,
    /// It was mounted with no journal in use, as `noload` also does, and not unmounted since. Only
    /// e2fsck can make up for that.
    pub unclean_without_journal: bool,
    pub checksum_ok: bool,
    /// The kernel cannot grow a filesystem that has this feature.
    pub sparse_super2: bool,
    pub is_ext4: bool,
    /// It was not unmounted cleanly, and its journal has yet to be replayed.
    pub needs_replay: bool,
    /// The CRC of its bytes, which any tool that writes to the filesystem changes.
    pub fingerprint: u32,
    pub sparse_super: bool,
    pub is_64bit: bool,
    pub meta_bg: bool,
    pub resize_inode: bool,
    pub has_quota_files: bool,
    pub has_project_ids: bool,
    /// It has a `compat` feature that resize2fs does not know.
    pub has_unknown_features: bool,
    /// Its inode tables need not be zeroed before use.
    pub lazy_inode_tables: bool,
    pub free_blocks: u64,
    pub group_inodes: u64,
    pub flex_groups: u64,
    pub first_block: u64,
    pub group_blocks: u64,
    pub cluster_blocks: u64,
    pub inode_table_blocks: u64,
    pub reserved_table_blocks: u64,
    pub descriptor_size: u64,
    /// The start of the journal inode's block map.
    pub journal_map: [u8; 24],
}

impl ExtSuperblock {
    /// `None` unless `bytes` starts with something that can only be a superblock.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.get(..SUPERBLOCK_BYTES)?;
        let short = |at| u64::from(u16::from_le_bytes(field(bytes, at)));
        let long = |at| u64::from(u32::from_le_bytes(field(bytes, at)));
        let (compat, incompat, ro_compat) = (long(0x5C), long(0x60), long(0x64));
        let (block_log, cluster_log, group_blocks) = (long(0x18), long(0x1C), long(0x20));
        if short(0x38) != 0xEF53 || block_log > 6 || long(0x4C) > 1 || group_blocks == 0 {
            return None;
        }
        let block_size = 1024 << block_log;
        let (is_64bit, bigalloc) = (incompat & 0x80 != 0, ro_compat & 0x200 != 0);
        let fingerprint = CRC32C.checksum(&bytes[..0x3FC]);
        Some(Self {
            uuid: Uuid::from_bytes(field(bytes, 0x68)),
            block_size,
            blocks: long(0x4) | if is_64bit { long(0x150) << 32 } else { 0 },
            has_errors: short(0x3A) & 0x2 != 0,
            unclean_without_journal: short(0x3A) & 0x1 == 0,
            checksum_ok: ro_compat & 0x400 == 0 || u64::from(!fingerprint) == long(0x3FC),
            sparse_super2: compat & 0x200 != 0,
            is_ext4: incompat & !0x16 != 0,
            needs_replay: incompat & 0x4 != 0,
            fingerprint,
            sparse_super: ro_compat & 0x1 != 0,
            is_64bit,
            meta_bg: incompat & 0x10 != 0,
            resize_inode: compat & 0x10 != 0,
            has_quota_files: ro_compat & 0x100 != 0,
            has_project_ids: ro_compat & 0x2000 != 0,
            has_unknown_features: compat & !KNOWN_COMPAT_FEATURES != 0,
            lazy_inode_tables: ro_compat & 0x410 != 0,
            free_blocks: long(0xC) | if is_64bit { long(0x158) << 32 } else { 0 },
            group_inodes: long(0x28),
            flex_groups: if incompat & 0x200 != 0 { 1 << bytes[0x174].min(31) } else { 1 },
            first_block: long(0x14),
            group_blocks,
            cluster_blocks: if bigalloc {
                1 << cluster_log.saturating_sub(block_log).min(20)
            } else {
                1
            },
            inode_table_blocks: (long(0x28) * short(0x58).max(128)).div_ceil(block_size),
            reserved_table_blocks: short(0xCE),
            descriptor_size: if is_64bit { short(0xFE) } else { 32 },
            journal_map: field(bytes, 0x10C),
        })
    }

    /// Reads the copy at `offset`, whatever its checksum.
    pub fn read_at(device: &DirectFile, offset: u64) -> io::Result<Option<Self>> {
        let block = device.block(block_of(offset))?;
        Ok(block.get(offset as usize % BLOCK..).and_then(Self::parse))
    }

    /// Reads the journal that this copy of the superblock points to.
    pub fn journal(&self, direct: &DirectFile) -> io::Result<Journal> {
        let read = |block: u64| {
            let offset = block.saturating_mul(self.block_size).min(direct.size);
            let bytes = direct.block(block_of(offset))?;
            io::Result::Ok(bytes.get(offset as usize % BLOCK..).unwrap_or_default().to_vec())
        };
        let mut node = self.journal_map.to_vec();
        // An extent tree is at most five deep.
        for _ in 0..6 {
            let Some(entry) = node.get(..24) else { break };
            let short = |at| u64::from(u16::from_le_bytes(field(entry, at)));
            let long = |at| u64::from(u32::from_le_bytes(field(entry, at)));
            node = match (short(0), short(6)) {
                (0xF30A, 0) => return Ok(parse_journal(&read(short(18) << 32 | long(20))?)),
                (0xF30A, _) => read(short(20) << 32 | long(16))?,
                _ => return Ok(parse_journal(&read(long(0))?)),
            };
        }
        Ok(Journal::Missing)
    }
}

/// A filesystem of one group has no backup superblock to point to its journal, which then lies
/// near the start.
pub fn search_for_journal(direct: &DirectFile) -> io::Result<Journal> {
    (0..16).try_fold(Journal::Missing, |worst, index| {
        let bytes = direct.read(index * MIB, MIB as usize)?;
        Ok(bytes.chunks(1024).map(parse_journal).fold(worst, Ord::max))
    })
}

pub fn parse_journal(bytes: &[u8]) -> Journal {
    let Some(header) = bytes.get(..32) else { return Journal::Missing };
    let long = |at| u32::from_be_bytes(field(header, at));
    match (long(0), long(4), long(24), long(28)) {
        // A superblock at sequence 1, with no log to replay.
        (0xC03B_3998, 4, 1, 0) => Journal::Fresh,
        (0xC03B_3998, ..) => Journal::Used,
        _ => Journal::Missing,
    }
}
