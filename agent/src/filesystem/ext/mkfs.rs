//! The arguments for mke2fs.

use crate::filesystem::MIB;
use crate::filesystem::driver::MkfsRequest;

/// Spelt out, so that a newer mke2fs adds nothing that Linux 5.14 or its e2fsck would not know.
const EXT3_FEATURES: &str =
    "none,has_journal,ext_attr,resize_inode,dir_index,filetype,sparse_super,large_file";
const EXT4_FEATURES: &str = "extent,64bit,flex_bg,huge_file,dir_nlink,extra_isize,metadata_csum";

pub fn arguments(is_ext4: bool, request: MkfsRequest<'_>) -> Vec<String> {
    let MkfsRequest { uuid, options, is_zeroed, device_size, .. } = request;
    let features = [
        (true, EXT3_FEATURES),
        (is_ext4, EXT4_FEATURES),
        (options.bigalloc, "bigalloc"),
        (options.encryption, "encrypt"),
        (options.project_quota, "quota,project"),
    ];
    let features: Vec<_> = features.iter().filter(|(on, _)| *on).map(|(_, names)| *names).collect();
    let extended = if is_zeroed { "nodiscard,lazy_journal_init=1" } else { "nodiscard" };
    let block_size = options.block_size.unwrap_or_else(|| default_block_size(request));
    let numbers = [
        ("-b", Some(block_size)),
        ("-I", options.inode_size.or(Some(256))),
        ("-i", options.bytes_per_inode),
        ("-N", options.inode_count),
        ("-C", options.cluster_size),
    ];
    let numbers =
        numbers.into_iter().filter_map(|(flag, n)| Some([flag.to_owned(), n?.to_string()]));
    // mke2fs sizes the journal in blocks, for the 1 KiB ones that it would pick below 512 MiB.
    let has_large_journal = block_size == 4096 && (128 * MIB..512 * MIB).contains(&device_size);
    let journal: &[&str] = if has_large_journal { &["-J", "size=4"] } else { &[] };

    let (uuid, features) = (uuid.to_string(), features.join(","));
    let fixed = ["-F", "-q", "-m", "0", "-U", &uuid, "-E", extended, "-O", &features];
    fixed.iter().chain(journal).map(|&it| it.to_owned()).chain(numbers.flatten()).collect()
}

/// Volumes grow and their block size does not, so even small ones get 4 KiB. But a journal has at
/// least 1,024 blocks, which is too much of the very smallest.
fn default_block_size(request: MkfsRequest<'_>) -> u64 {
    let MkfsRequest { options, device_size, sector_size, .. } = request;
    let smallest =
        [1024, sector_size, options.inode_size.unwrap_or(0)].into_iter().fold(0, u64::max);
    if device_size < 32 * MIB && !options.bigalloc { smallest.min(4096) } else { 4096 }
}
