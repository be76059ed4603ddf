//! Signatures and partition tables, as libblkid finds them.

use std::fs::File;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::{fmt, io};

use libblkid_rs::{BlkidErr, BlkidProbe, BlkidProbeRet, BlkidSublks, BlkidSublksFlags};
use rustix::fs::{Advice, fadvise};

use super::MIB;
use super::direct_file::{DirectFile, block_of};
use super::scan::is_noise;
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
    // libblkid reads through the page cache, which lives on while anyone holds the device open.
    fadvise(device, 0, None, Advice::DontNeed)?;
    read_ahead(device, direct.size);
    let mut signatures = Vec::new();
    for mut signature in probe(device).map_err(|_| io::Error::other("libblkid's probe failed"))? {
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

/// libblkid makes some fifty reads, and waits for each. This starts them all at once. It is only a
/// hint: what it misses or fails to read, libblkid reads for itself.
fn read_ahead(device: &File, size: u64) {
    // Nearly all are in the two ends, which are read whole for ZFS's labels. The others are LUKS2's
    // backup headers and Promise's RAID metadata.
    const END: u64 = MIB / 2;
    let tail = (size - size % (END / 2)).saturating_sub(END);
    let singles = [MIB, 2 * MIB, 4 * MIB, size.saturating_sub(3087 * 512)];
    let ends = [(tail, size - tail), (0, END + 1)];
    for (start, len) in ends.into_iter().chain(singles.map(|at| (at, 1))) {
        let _ = NonZero::new(len).map(|len| fadvise(device, start, Some(len), Advice::WillNeed));
    }
}

fn probe(device: &File) -> Result<Vec<Signature>, BlkidErr> {
    let mut probe = BlkidProbe::new()?;
    probe.set_device(device.as_raw_fd(), 0, 0)?;
    probe.enable_superblocks(true)?;
    probe.enable_partitions(true)?;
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
