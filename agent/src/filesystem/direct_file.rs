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
    mask: Option<Box<dyn Mask>>,
}

/// Knows of sectors that hold no data, though they do not read as zeros.
pub trait Mask: Sync {
    /// Zeroes those among `bytes`, which were read at `offset`.
    fn apply(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// An image whose holes are all masked, and where in it the device starts.
    fn image(&self) -> Option<(&File, u64)> {
        None
    }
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
        Ok(Self { file, size, mask: None })
    }

    pub fn masked(self, mask: impl Mask + 'static) -> Self {
        Self { mask: Some(Box::new(mask)), ..self }
    }

    pub fn is_masked(&self) -> bool {
        self.mask.is_some()
    }

    /// Shorter than `len` only at the device's end.
    pub fn read(&self, offset: u64, len: usize) -> io::Result<Buffer> {
        let mut buffer = Buffer::new(self.clip(offset, len));
        self.read_into(offset, &mut buffer).map(|()| buffer)
    }

    /// `buffer` must be part of a [`Buffer`], from its start.
    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)?;
        self.mask.iter().try_for_each(|mask| mask.apply(offset, buffer))
    }

    pub fn is_image(&self) -> io::Result<bool> {
        Ok(self.storage().0.metadata()?.is_file())
    }

    /// The first stretch of an image's data at or after `from`, in whole blocks.
    pub fn next_extent(&self, from: u64) -> io::Result<Option<Range<u64>>> {
        let (image, start) = self.storage();
        let widen = |it: Range<u64>| {
            block_of(it.start - start)
                ..(it.end - start).next_multiple_of(BLOCK as u64).min(self.size)
        };
        Ok(extents::next(image, start + from)?.map(widen).filter(|it| !it.is_empty()))
    }

    /// The file that knows where the data is, and where in it byte 0 is.
    fn storage(&self) -> (&File, u64) {
        self.mask.as_ref().and_then(|mask| mask.image()).unwrap_or((&self.file, 0))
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
