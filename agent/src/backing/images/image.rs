//! An image file: opening, allocating and growing it.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use rustix::fs::{FallocateFlags, fallocate};

use super::space::SpaceNeeded;
use super::{Entry, Error, Pool};
use crate::crash;
use crate::id::VolumeId;
use crate::sys::{Doing, Failure, extents, if_exists};

pub struct Image {
    pub file: File,
}

/// Its length, and what it takes on the disk.
pub(super) fn sizes(image: &Metadata) -> (u64, u64) {
    (image.len(), image.blocks() * 512)
}

/// An operator's hard link is a copy that a delete must not harm.
pub(super) fn is_only_link(image: &Metadata) -> bool {
    image.nlink() == 1
}

impl Image {
    /// The first stretch of data at or after `from`.
    pub(super) fn next_extent(&self, from: u64) -> Result<Option<Range<u64>>, Failure> {
        extents::next(&self.file, from).doing("find the data in an image")
    }

    pub fn modified(&self) -> Result<SystemTime, Failure> {
        self.file.metadata().and_then(|it| it.modified()).doing("examine an image")
    }

    pub fn is_all_holes(&self) -> Result<bool, Failure> {
        Ok(self.next_extent(0)?.is_none())
    }

    pub fn data_bytes(&self) -> Result<u64, Failure> {
        let (mut total, mut at) = (0, 0);
        while let Some(extent) = self.next_extent(at)? {
            (total, at) = (total + extent.end - extent.start, extent.end);
        }
        Ok(total)
    }

    /// The length changes last, so that an image never claims room that it failed to get.
    pub(super) fn resize(&self, size: u64, preallocated: bool) -> Result<(), Error> {
        if preallocated {
            self.allocate(size)?;
            crash::point("pool.image_allocated");
        }
        self.file.set_len(size).map_err(|error| classify(error, size))
    }

    pub(super) fn allocate(&self, size: u64) -> Result<(), Error> {
        // XFS wants free space for all that one call covers, even what is allocated already.
        const STEP: u64 = 16 << 20;
        (0..size).step_by(STEP as usize).try_for_each(|at| {
            fallocate(&self.file, FallocateFlags::KEEP_SIZE, at, STEP.min(size - at))
                .map_err(|errno| classify(errno.into(), size))
        })
    }

    pub(super) fn sync(&self) -> Result<(), Error> {
        self.file.sync_all().map_err(|error| classify(error, 0))
    }
}

pub(super) fn classify(error: io::Error, size: u64) -> Error {
    match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => Error::Full,
        Some(libc::EROFS) => Error::ReadOnly,
        Some(libc::EFBIG) => Error::TooLarge(size),
        _ => Failure::new("write in the pool's folder", error).into(),
    }
}

impl Pool {
    /// Never makes one: an empty image in place of a lost one would pass for a new volume.
    pub fn image(&self, id: &VolumeId, entry: &Entry) -> Result<Image, Error> {
        self.check_image(id, entry)?;
        let path = self.image_path(id);
        // A pool that the kernel has made read-only must still give up its data.
        let opened = match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => File::open(&path),
            opened => opened,
        };
        let file = if_exists(opened).doing(format_args!("open {}", path.display()))?;
        file.map(|file| Image { file }).ok_or(Error::ImageMissing(path))
    }

    /// As [`Self::image`], but only for reading.
    pub fn open_for_reading(&self, id: &VolumeId, entry: &Entry) -> Result<Image, Error> {
        self.check_image(id, entry)?;
        self.open_if_present(id)?.ok_or_else(|| Error::ImageMissing(self.image_path(id)))
    }

    pub fn check_image(&self, id: &VolumeId, entry: &Entry) -> Result<(), Error> {
        let (path, size, made) = (self.image_path(id), entry.size, entry.record.size_bytes);
        match size < made {
            true if !path.exists() => Err(Error::ImageMissing(path)),
            true => Err(Error::ImageShort { path, size, made }),
            false => Ok(()),
        }
    }

    pub(super) fn open_if_present(&self, id: &VolumeId) -> Result<Option<Image>, Failure> {
        let path = self.image_path(id);
        let file = if_exists(File::open(&path)).doing(format_args!("open {}", path.display()))?;
        Ok(file.map(|file| Image { file }))
    }

    /// Fails as [`Self::grow`] would for lack of room.
    pub fn check_growth(&self, entry: &Entry, size: u64) -> Result<(), Error> {
        self.reserve_space(growth(entry, size)).map(drop)
    }

    /// Makes the image at least `size` long, and forgets a pending size that this covers.
    pub fn grow(&self, id: &VolumeId, entry: &mut Entry, size: u64) -> Result<(), Error> {
        let image = self.image(id, entry)?;
        if size > entry.size {
            let mut reserve_space = self.reserve_space(growth(entry, size))?;
            // Truncating gives back what was allocated beyond the end.
            let give_back = |_: &Error| drop(image.file.set_len(entry.size));
            image.resize(size, entry.record.preallocated).inspect_err(give_back)?;
            crash::point("pool.image_grown");
            entry.size = size;
            reserve_space.keep(id, entry);
        }
        image.sync()?;
        let size = entry.size;
        Ok(self.update(id, entry, |record| {
            record.pending_size_bytes = record.pending_size_bytes.filter(|it| *it > size)
        })?)
    }

    /// Fills the holes that a tool's zeroing has punched in a preallocated image.
    pub fn keep_allocated(&self, id: &VolumeId, entry: &Entry) -> Result<(), Error> {
        if !entry.record.preallocated {
            return Ok(());
        }
        let image = self.image(id, entry)?;
        image.allocate(entry.size)?;
        crash::point("pool.image_refilled");
        image.sync()
    }

    /// Discards all of the image's data.
    pub fn empty(&self, id: &VolumeId, entry: &Entry) -> Result<(), Error> {
        let image = self.image(id, entry)?;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&image.file, flags, 0, entry.size).doing("erase the image")?;
        crash::point("pool.image_emptied");
        image.sync()?;
        self.keep_allocated(id, entry)
    }
}

fn growth(entry: &Entry, size: u64) -> SpaceNeeded {
    let added = size.saturating_sub(entry.size);
    SpaceNeeded {
        provisioned: added,
        written: if entry.record.preallocated { added } else { 0 },
        entries: 0,
    }
}
