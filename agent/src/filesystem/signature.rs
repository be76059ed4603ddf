//! Signatures and partition tables, as libblkid finds them.

use std::fs::File;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{fmt, io, iter};

use libblkid_rs::{BlkidErr, BlkidFltr, BlkidProbe, BlkidProbeRet, BlkidSublks, BlkidSublksFlags};
use rustix::fs::{Advice, fadvise};

use super::direct_file::{DirectFile, block_of};
use super::scan::is_noise;
use super::zfs;
use crate::sys::direct::is_zero;

/// These have a magic number of three bytes or less, which noise matches now and then.
#[rustfmt::skip]
const WEAK: &[&str] = &[
    "atari", "dos", "mac", "sun", "minix", "hfs", "hfsplus", "vfat", "ext2", "ext3", "ext4",
    "ext4dev", "jbd", "xenix", "jmicron_raid_member", "via_raid_member",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    /// libblkid's name for it.
    pub name: String,
    pub is_partition_table: bool,
    pub offset: Option<u64>,
    pub bad_checksum: bool,
    /// Nothing vouches for it but a few bytes in a block of noise.
    pub could_be_chance: bool,
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_partition_table {
            true => write!(f, "a partition table ({})", self.name)?,
            false => write!(f, "a signature of {}", self.name)?,
        }
        if let Some(offset) = self.offset {
            write!(f, " at byte {offset}")?;
        }
        f.write_str(if self.bad_checksum { " with a bad checksum" } else { "" })
    }
}

/// Finds all signatures. libblkid's usual calls return only the first, or fail if there are two.
pub fn find(device: &File, direct: &DirectFile) -> io::Result<Vec<Signature>> {
    drop_cache(device)?;
    // Nearly all that libblkid reads is in the two ends, which it reads whole for ZFS's labels.
    let labels = zfs::labels(direct.size).map(|at| at..at + zfs::LABEL_BYTES);
    read_ahead(device, labels.into_iter().chain(usual_places(direct.size)));
    find_all_but(&[], device, direct)
}

/// As [`find`], for a device that has a sound superblock and so will not be formatted. It spares
/// the search for ZFS, which is most of what a probe reads, unless there is a sign of that.
pub fn find_beside_filesystem(device: &File, direct: &DirectFile) -> io::Result<Vec<Signature>> {
    drop_cache(device)?;
    read_ahead(device, zfs::telltale_places(direct.size).chain(usual_places(direct.size)));
    match zfs::may_have_label(device, direct.size)? {
        true => find(device, direct),
        false => find_all_but(&[zfs::NAME], device, direct),
    }
}

/// libblkid reads through the page cache, which lives on while anyone holds the device open.
fn drop_cache(device: &File) -> io::Result<()> {
    Ok(fadvise(device, 0, None, Advice::DontNeed)?)
}

fn find_all_but(names: &[&str], device: &File, direct: &DirectFile) -> io::Result<Vec<Signature>> {
    let mut signatures = Vec::new();
    for mut signature in
        probe(device, names).map_err(|_| io::Error::other("libblkid's probe failed"))?
    {
        let block = || direct.block(block_of(signature.offset.unwrap_or(0)));
        // libblkid knows nothing of the mask.
        if direct.is_masked() && is_zero(&block()?) {
            continue;
        }
        if signature.bad_checksum || WEAK.contains(&signature.name.as_str()) {
            signature.could_be_chance = is_noise(&block()?);
        }
        signatures.push(signature);
    }
    Ok(signatures)
}

/// Where libblkid looks for everything but ZFS.
fn usual_places(size: u64) -> impl Iterator<Item = Range<u64>> {
    // LUKS2's backup headers, and RAID metadata. Most of that is Promise's.
    let doubling = (17..=22).map(|power| 1 << power);
    let sectors_from_end = [1, 16, 63, 128, 256, 399, 591, 675, 735, 911, 951, 974, 991, 3087];
    let from_end = sectors_from_end.into_iter().filter_map(move |it| size.checked_sub(it * 512));
    iter::once(0..(64 << 10) + 1).chain(doubling.chain(from_end).map(|at| at..at + 1))
}

/// libblkid makes some fifty reads, and waits for each. This starts them all at once. It is only a
/// hint: what it misses or fails to read, libblkid reads for itself.
fn read_ahead(device: &File, places: impl Iterator<Item = Range<u64>>) {
    for Range { start, end } in places {
        let _ = NonZero::new(end - start)
            .map(|len| fadvise(device, start, Some(len), Advice::WillNeed));
    }
}

fn probe(device: &File, left_out: &[&str]) -> Result<Vec<Signature>, BlkidErr> {
    let mut probe = BlkidProbe::new()?;
    probe.set_device(device.as_raw_fd(), 0, 0)?;
    probe.enable_superblocks(true)?;
    probe.enable_partitions(true)?;
    probe.filter_superblock_type(BlkidFltr::Notin, left_out)?;
    let flags = vec![BlkidSublks::Type, BlkidSublks::Magic, BlkidSublks::Badcsum];
    probe.set_superblock_flags(BlkidSublksFlags::new(flags))?;

    let mut signatures = Vec::new();
    while matches!(probe.do_probe()?, BlkidProbeRet::Success) {
        let value = |name| Some(probe.lookup_value(name).ok()?.trim_end_matches('\0').to_owned());
        let signature = match (value("PTTYPE"), value("TYPE")) {
            (Some(name), _) => Signature { name, is_partition_table: true, ..Signature::default() },
            (None, Some(name)) => Signature {
                name,
                offset: value("SBMAGIC_OFFSET").and_then(|offset| offset.parse().ok()),
                bad_checksum: value("SBBADCSUM").is_some(),
                ..Signature::default()
            },
            (None, None) => continue,
        };
        // A GPT's protective MBR is reported after it.
        let is_echo =
            signature.name == "PMBR" && signatures.iter().any(|s: &Signature| s.name == "gpt");
        if !is_echo {
            signatures.push(signature);
        }
    }
    Ok(signatures)
}
