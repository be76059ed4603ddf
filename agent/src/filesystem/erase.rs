//! Makes a disk count as empty. This is no secure erase: most of its data stays where it is.

use std::io;

use super::direct_file::{DirectFile, block_of};
use super::{ProvenEmpty, format, marker, scan, signature};
use crate::crash;
use crate::device::BlockDevice;
use crate::sys::direct::{BLOCK, is_zero};
use crate::sys::{Failure, IoContext};

/// One signature can hide the next, and ZFS has one in each of several hundred blocks.
const MAX_ROUNDS: usize = 1024;

/// Zeroes every block that the verdict looks at.
pub fn erase(device: &BlockDevice) -> Result<(), Failure> {
    let erase = || {
        let direct = DirectFile::writer(&device.file)?;
        // Old writes in the page cache must not land on top of the zeros.
        direct.flush()?;
        for (offset, len) in scan::samples(direct.size) {
            direct.zero(offset, len)?;
            crash::point("wipe.zeroing");
        }
        direct.zero(marker::offset(direct.size), BLOCK)?;
        crash::point("wipe.marker_zeroed");
        for _ in 0..MAX_ROUNDS {
            let signatures = signature::find(&device.file, &direct)?;
            if signatures.is_empty() {
                return direct.flush();
            }
            for offset in signatures.iter().filter_map(|signature| signature.offset) {
                direct.zero(block_of(offset), BLOCK)?;
            }
        }
        Err(io::Error::other("a signature remains. wipefs --no-act shows it"))
    };
    erase().doing(format_args!("erase {}", device.node))
}

/// Readies an empty device for a LUKS header that takes its first `header_bytes`. The verdict on the
/// inside samples other blocks than the proof did, and those may hold what a wipe has left.
pub fn clear_for_header(
    device: &BlockDevice,
    proof: &ProvenEmpty,
    header_bytes: u64,
) -> Result<(), Failure> {
    let clear = || {
        format::zero_debris(device, proof.debris())?;
        let direct = DirectFile::writer(&device.file)?;
        for (offset, len) in scan::samples(direct.size - header_bytes) {
            if !is_zero(&direct.read(header_bytes + offset, len)?) {
                direct.zero(header_bytes + offset, len)?;
            }
        }
        direct.flush()
    };
    if proof.is_zeroed() {
        return Ok(());
    }
    clear().doing(format_args!("clear {} for encryption", device.node))?;
    marker::erase(device)
}
