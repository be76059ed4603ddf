//! Reads and writes that bypass the page cache.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

/// Satisfies the direct I/O alignment of every device whose sectors are 4 KiB or less.
pub const BLOCK: usize = 4096;
/// With pages of 4 KiB. It is a multiple of every other page size.
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed memory that starts on a [`BLOCK`] boundary.
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        Self::aligned(len, BLOCK)
    }

    /// For megabytes at a time. In huge pages, where the kernel has them, a request reaches the disk
    /// as one piece of memory and not as hundreds.
    pub fn large(len: usize) -> Self {
        let mut buffer = Self::aligned(len, HUGE_PAGE);
        // SAFETY: the range is the buffer's own, and this advice changes none of its bytes.
        unsafe { libc::madvise(buffer.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
        buffer
    }

    fn aligned(len: usize, boundary: usize) -> Self {
        let mut bytes = vec![0; len + boundary];
        let start = bytes.as_ptr().addr().wrapping_neg() % boundary;
        bytes.truncate(start + len);
        Self { bytes, start }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

/// Opens what `fd` is open on once more, with the extra open `flags`.
pub fn reopen(fd: impl AsFd, write: bool, flags: i32) -> io::Result<File> {
    File::options().read(true).write(write).custom_flags(flags).open(super::fd_path(&fd))
}

/// Falls back to the page cache for a file whose filesystem has no direct I/O.
pub fn reopen_direct(fd: impl AsFd, write: bool) -> io::Result<File> {
    match reopen(&fd, write, libc::O_DIRECT) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => reopen(fd, write, 0),
        reopened => reopened,
    }
}

pub fn is_zero(bytes: &[u8]) -> bool {
    // Slices of bytes are compared with memcmp, which is far faster than a loop.
    bytes.chunks(BLOCK).all(|chunk| chunk == &[0; BLOCK][..chunk.len()])
}
