//! Where a sparse file has data, and where that is on its disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use linux_raw_sys::general::FS_XFLAG_REALTIME;
use linux_raw_sys::ioctl::{FIEMAP_FLAG_SYNC, FS_IOC_FIEMAP, FS_IOC_FSGETXATTR};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::ioctl;

/// The most extents that one call of [`map`] returns.
pub const MAX_EXTENTS: usize = 2048;

/// `struct fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub logical: u64,
    pub physical: u64,
    pub length: u64,
    _reserved: [u64; 2],
    pub flags: u32,
    _padding: [u32; 3],
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.logical + self.length
    }

    #[cfg(test)]
    pub fn new(logical: u64, physical: u64, length: u64, flags: u32) -> Self {
        Self { logical, physical, length, flags, ..Self::default() }
    }
}

/// `struct fiemap`, and the room after it.
#[repr(C)]
struct ExtentMap {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    room: u32,
    _reserved: u32,
    extents: [Extent; MAX_EXTENTS],
}

const _: () = assert!(size_of::<ExtentMap>() == 32 + 56 * MAX_EXTENTS);

/// The first stretch of data at or after `from`.
pub fn next(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        start => Ok(Some(start?..seek(file, SeekFrom::Hole(start?))?)),
    }
}

/// The first extents that overlap `bytes`, once the file has been synced.
pub fn map(file: &File, bytes: Range<u64>) -> io::Result<Vec<Extent>> {
    map_at_most(MAX_EXTENTS, file, bytes)
}

/// As [`map`], but no more than `count` of them.
pub fn map_at_most(count: usize, file: &File, bytes: Range<u64>) -> io::Result<Vec<Extent>> {
    let mut map = ExtentMap {
        start: bytes.start,
        length: bytes.end - bytes.start,
        flags: FIEMAP_FLAG_SYNC,
        mapped: 0,
        room: count.min(MAX_EXTENTS) as u32,
        _reserved: 0,
        extents: [Extent::default(); MAX_EXTENTS],
    };
    // SAFETY: FS_IOC_FIEMAP updates one `fiemap`, and writes at most `room` extents after it.
    unsafe { ioctl(file.as_fd(), FS_IOC_FIEMAP, &raw mut map) }?;
    Ok(map.extents[..map.mapped as usize].to_vec())
}

/// Whether its data is on the realtime device of an XFS, which has addresses of its own.
pub fn is_realtime(file: &File) -> io::Result<bool> {
    // `struct fsxattr`, which starts with the flags.
    let mut attributes = [0u32; 7];
    // SAFETY: FS_IOC_FSGETXATTR writes one `fsxattr`.
    unsafe { ioctl(file.as_fd(), FS_IOC_FSGETXATTR, &raw mut attributes) }?;
    Ok(attributes[0] & FS_XFLAG_REALTIME != 0)
}
