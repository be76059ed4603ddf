//! Makes a device read as zeros.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::device::BlockDevice;
use crate::sys::direct::{self, Buffer};
use crate::sys::{Failure, IoContext};

/// The kernel sends all the requests of one call at once, ahead of the volumes' own.
const OFFLOAD_BYTES: u64 = 256 << 20;
const CHUNK_BYTES: usize = 4 << 20;

/// Returns once the whole device durably reads as zeros.
pub fn zero(device: &BlockDevice) -> Result<(), Failure> {
    zero_ranges(device, std::iter::once(0..device.node.size()))
}

pub fn zero_ranges(
    device: &BlockDevice,
    ranges: impl IntoIterator<Item = Range<u64>>,
) -> Result<(), Failure> {
    let zero = || {
        let (file, mut buffer) = (direct::reopen_direct(&device.file, true)?, None);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for Range { start, end } in ranges {
            for at in (start..end).step_by(OFFLOAD_BYTES as usize) {
                let len = OFFLOAD_BYTES.min(end - at);
                // This has the disk do it, and lets it free the blocks. It is no mere discard, after
                // which a disk may return anything.
                match fallocate(&file, flags, at, len) {
                    Err(Errno::OPNOTSUPP) => {
                        let buffer = buffer.get_or_insert_with(|| Buffer::large(CHUNK_BYTES));
                        overwrite_data(&file, at..at + len, buffer)?;
                    }
                    offloaded => offloaded?,
                }
            }
        }
        file.sync_all()
    };
    zero().doing(format_args!("zero {}", device.stable_path.display()))
}

/// Writes only where it does not read zeros, which spares a flash disk the wear.
fn overwrite_data(file: &File, range: Range<u64>, buffer: &mut Buffer) -> io::Result<()> {
    for at in range.clone().step_by(CHUNK_BYTES) {
        let chunk = &mut buffer[..(range.end - at).min(CHUNK_BYTES as u64) as usize];
        if file.read_exact_at(chunk, at).is_err() || !direct::is_zero(chunk) {
            chunk.fill(0);
            file.write_all_at(chunk, at)?;
        }
    }
    Ok(())
}
