//! ext3 and ext4: the superblock, the journal, and the arguments of mke2fs.

pub mod debris;
mod growth;

use std::io;

use uuid::Uuid;

use super::direct_file::{DirectFile, block_of};
use super::{CRC32C, Filesystem, FormatOptions, Intent, MIB, field};
use crate::sys::direct::BLOCK;

pub const SUPERBLOCK_AT: usize = 1024;
pub const SUPERBLOCK_BYTES: usize = 1024;

#[rustfmt::skip]
pub const MOUNT_OPTIONS: &[&str] = &[
    "acl", "user_xattr", "discard", "nodiscard", "barrier", "barrier=0", "barrier=1", "nobarrier",
    "commit=", "data=ordered", "data=journal", "data=writeback", "data_err=abort",
    "data_err=ignore", "errors=remount-ro", "errors=continue", "delalloc", "nodelalloc",
    "auto_da_alloc", "noauto_da_alloc", "dioread_lock", "dioread_nolock", "journal_checksum",
    "nojournal_checksum", "journal_async_commit", "journal_ioprio=", "init_itable", "init_itable=",
    "noinit_itable", "inode_readahead_blks=", "max_batch_time=", "min_batch_time=", "stripe=",
    "block_validity", "noblock_validity", "grpid", "bsdgroups", "nogrpid", "sysvgroups", "resuid=",
    "resgid=", "quota", "noquota", "usrquota", "grpquota", "prjquota", "nombcache",
];

/// Spelt out, so that a newer mke2fs adds nothing that Linux 5.14 or its e2fsck would not know.
const EXT3_FEATURES: &str =
    "none,has_journal,ext_attr,resize_inode,dir_index,filetype,sparse_super,large_file";
const EXT4_FEATURES: &str = "extent,64bit,flex_bg,huge_file,dir_nlink,extra_isize,metadata_csum";

/// The `compat` features that resize2fs 1.47 supports.
const KNOWN_COMPAT_FEATURES: u64 = 0x1E3F;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Superblock {
    pub uuid: Uuid,
    pub block_size: u64,
    pub blocks: u64,
    pub has_errors: bool,
    pub checksum_ok: bool,
    /// The kernel cannot grow such a filesystem.
    pub sparse_super2: bool,
    pub is_ext4: bool,
    /// It was not unmounted cleanly, and its journal has yet to be replayed.
    pub needs_replay: bool,
    /// Of all its bytes, which any tool that writes to the filesystem changes.
    pub fingerprint: u32,
    sparse_super: bool,
    is_64bit: bool,
    meta_bg: bool,
    resize_inode: bool,
    /// Of those that the kernel may ignore.
    has_unknown_features: bool,
    /// Its inode tables need not be zeroed before use.
    lazy_inode_tables: bool,
    free_blocks: u64,
    group_inodes: u64,
    flex_groups: u64,
    first_block: u64,
    group_blocks: u64,
    cluster_blocks: u64,
    inode_table_blocks: u64,
    reserved_table_blocks: u64,
    descriptor_size: u64,
    /// The start of the journal inode's block map.
    journal_map: [u8; 24],
}

impl Superblock {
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
            checksum_ok: ro_compat & 0x400 == 0 || u64::from(!fingerprint) == long(0x3FC),
            sparse_super2: compat & 0x200 != 0,
            is_ext4: incompat & !0x16 != 0,
            needs_replay: incompat & 0x4 != 0,
            fingerprint,
            sparse_super: ro_compat & 0x1 != 0,
            is_64bit,
            meta_bg: incompat & 0x10 != 0,
            resize_inode: compat & 0x10 != 0,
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

    /// Reads the journal that this copy of the superblock points to.
    pub fn journal(&self, raw: &DirectFile) -> io::Result<Journal> {
        let read = |block: u64| {
            let offset = block.saturating_mul(self.block_size).min(raw.size);
            let bytes = raw.block(block_of(offset))?;
            io::Result::Ok(bytes.get(offset as usize % BLOCK..).unwrap_or_default().to_vec())
        };
        let mut node = self.journal_map.to_vec();
        // An extent tree is at most five deep.
        for _ in 0..6 {
            let Some(entry) = node.get(..24) else { break };
            let short = |at| u64::from(u16::from_le_bytes(field(entry, at)));
            let long = |at| u64::from(u32::from_le_bytes(field(entry, at)));
            node = match (short(0), short(6)) {
                (0xF30A, 0) => return Ok(Journal::parse(&read(short(18) << 32 | long(20))?)),
                (0xF30A, _) => read(short(20) << 32 | long(16))?,
                _ => return Ok(Journal::parse(&read(long(0))?)),
            };
        }
        Ok(Journal::Missing)
    }
}

/// Whether a filesystem was ever mounted for writing, as its journal tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Journal {
    #[default]
    Missing,
    Fresh,
    Used,
}

impl Journal {
    /// A filesystem of one group has no backup superblock to point to its journal, which then lies
    /// near the start.
    pub fn search(raw: &DirectFile) -> io::Result<Self> {
        (0..16).try_fold(Self::Missing, |worst, index| {
            let bytes = raw.read(index * MIB, MIB as usize)?;
            Ok(bytes.chunks(1024).map(Self::parse).fold(worst, Ord::max))
        })
    }

    fn parse(bytes: &[u8]) -> Self {
        let Some(header) = bytes.get(..32) else { return Self::Missing };
        let long = |at| u32::from_be_bytes(field(header, at));
        match (long(0), long(4), long(24), long(28)) {
            // A superblock at sequence 1, with no log to replay.
            (0xC03B_3998, 4, 1, 0) => Self::Fresh,
            (0xC03B_3998, ..) => Self::Used,
            _ => Self::Missing,
        }
    }
}

/// Where mke2fs puts its first few backup superblocks, for each usual block size.
pub fn backup_offsets() -> impl Iterator<Item = u64> {
    [1024, 2048, 4096].into_iter().flat_map(|block_size: u64| {
        [1, 3, 5, 7, 9].map(|group| group * 8 * block_size * block_size)
    })
}

/// All but the device. `zeroed` says that the whole device is known to read as zeros.
pub fn mkfs_arguments(intent: Intent, options: &FormatOptions, zeroed: bool) -> Vec<String> {
    let features = [
        (true, EXT3_FEATURES),
        (intent.filesystem == Filesystem::Ext4, EXT4_FEATURES),
        (options.bigalloc, "bigalloc"),
        (options.encryption, "encrypt"),
    ];
    let features: Vec<_> = features.iter().filter(|(on, _)| *on).map(|(_, names)| *names).collect();
    let extended = if zeroed { "nodiscard,lazy_journal_init=1" } else { "nodiscard" };
    let numbers = [
        ("-b", options.block_size.or(Some(4096))),
        ("-I", options.inode_size.or(Some(256))),
        ("-i", options.bytes_per_inode),
        ("-N", options.inode_count),
        ("-C", options.cluster_size),
    ];
    let (uuid, features) = (intent.uuid.to_string(), features.join(","));
    let fixed = ["-F", "-q", "-m", "0", "-U", &uuid, "-E", extended, "-O", &features];
    let numbers =
        numbers.into_iter().filter_map(|(flag, n)| Some([flag.to_owned(), n?.to_string()]));
    fixed.into_iter().map(str::to_owned).chain(numbers.flatten()).collect()
}
