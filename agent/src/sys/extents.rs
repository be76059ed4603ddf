//! Where a sparse file has data.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The first stretch of data at or after `from`.
pub fn next(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        start => Ok(Some(start?..seek(file, SeekFrom::Hole(start?))?)),
    }
}

/// The file's length without its holes.
pub fn data_bytes(file: &File) -> io::Result<u64> {
    let (mut total, mut at) = (0, 0);
    while let Some(extent) = next(file, at)? {
        (total, at) = (total + extent.end - extent.start, extent.end);
    }
    Ok(total)
}
