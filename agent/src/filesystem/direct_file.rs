//! A device or image, read and written past the page cache.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::sys::direct::{self, BLOCK, Buffer};
use crate::sys::extents;

pub struct DirectFile {
    file: File,
    pub size: u64,
}

impl DirectFile {
    pub fn reader(device: &File) -> io::Result<Self> {
        Self::open(device, false)
    }

    pub fn writer(device: &File) -> io::Result<Self> {
        Self::open(device, true)
    }

    fn open(device: &File, write: bool) -> io::Result<Self> {
        let mut file = direct::reopen_direct(device, write)?;
        let size = file.seek(SeekFrom::End(0))?;
        Ok(Self { file, size })
    }

    /// Shorter than `len` only at the device's end.
    pub fn read(&self, offset: u64, len: usize) -> io::Result<Buffer> {
        let mut buffer = Buffer::new(self.clip(offset, len));
        self.read_into(offset, &mut buffer).map(|()| buffer)
    }

    /// `buffer` must be part of a [`Buffer`], from its start.
    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    pub fn is_image(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.is_file())
    }

    /// The first stretch of an image's data at or after `from`, in whole blocks.
    pub fn next_extent(&self, from: u64) -> io::Result<Option<Range<u64>>> {
        let widen = |it: Range<u64>| {
            block_of(it.start)..it.end.next_multiple_of(BLOCK as u64).min(self.size)
        };
        Ok(extents::next(&self.file, from)?.map(widen))
    }

    pub fn block(&self, offset: u64) -> io::Result<Buffer> {
        self.read(offset, BLOCK)
    }

    pub fn write(&self, offset: u64, bytes: &Buffer) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    pub fn zero(&self, offset: u64, len: usize) -> io::Result<()> {
        self.write(offset, &Buffer::new(self.clip(offset, len)))
    }

    pub fn flush(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    fn clip(&self, offset: u64, len: usize) -> usize {
        self.size.saturating_sub(offset).min(len as u64) as usize
    }
}

/// The start of the block that holds `offset`.
pub fn block_of(offset: u64) -> u64 {
    offset - offset % BLOCK as u64
}
