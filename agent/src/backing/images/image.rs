//! An image file: opening, allocating and growing it.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use super::ImagePool;
use super::error::{ImageError, write_error};
use super::space::{Reservation, SpaceNeeded};
use crate::backing::{Error, NewSize, PoolEntry};
use crate::crash;
use crate::id::VolumeId;
use crate::sys::{Failure, IoContext, extents, if_exists};

/// Its length, and the space that it takes on the disk.
pub(super) fn length_and_allocated(image: &Metadata) -> (u64, u64) {
    (image.len(), image.blocks() * 512)
}

/// Whether the image has no other hard link. If it has one, a delete must not truncate it.
pub(super) fn is_only_link(image: &Metadata) -> bool {
    image.nlink() == 1
}

pub(super) fn is_all_holes(image: &File) -> Result<bool, Failure> {
    Ok(extents::next(image, 0).doing("find the data in an image")?.is_none())
}

/// The length changes last, so that an image is never longer than the space that it got.
pub(super) fn resize(image: &File, size: u64, preallocated: bool) -> Result<(), Error> {
    if preallocated {
        allocate(image, size)?;
        crash::point("pool.image_allocated");
    }
    image.set_len(size).map_err(|error| write_error(error, size))
}

fn allocate(image: &File, size: u64) -> Result<(), Error> {
    // XFS wants free space for all that one call covers, even what is allocated already.
    const STEP: u64 = 16 << 20;
    (0..size).step_by(STEP as usize).try_for_each(|at| {
        fallocate(image, FallocateFlags::KEEP_SIZE, at, STEP.min(size - at))
            .map_err(|errno| write_error(errno.into(), size))
    })
}

pub(super) fn sync(image: &File) -> Result<(), Error> {
    image.sync_all().map_err(|error| write_error(error, 0))
}

impl ImagePool {
    /// Never creates the image: an empty one in place of a lost one would pass for a new volume.
    pub(super) fn open_for_writing(&self, id: &VolumeId, entry: &PoolEntry) -> Result<File, Error> {
        self.check_image(id, entry)?;
        let path = self.image_path(id);
        // Even in a pool that the kernel has made read-only, the data must stay readable.
        let opened = match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => File::open(&path),
            opened => opened,
        };
        let image = if_exists(opened).doing(format_args!("open {}", path.display()))?;
        Ok(image.ok_or(ImageError::Missing(path))?)
    }

    pub(super) fn open_for_reading(&self, id: &VolumeId, entry: &PoolEntry) -> Result<File, Error> {
        self.check_image(id, entry)?;
        Ok(self.open_if_present(id)?.ok_or_else(|| ImageError::Missing(self.image_path(id)))?)
    }

    /// Opens it read-only, without needing its record.
    pub(super) fn open_if_present(&self, id: &VolumeId) -> Result<Option<File>, Failure> {
        let path = self.image_path(id);
        if_exists(File::open(&path)).doing(format_args!("open {}", path.display()))
    }

    /// Fails if the image is missing, or shorter than when it was created.
    pub(super) fn check_image(&self, id: &VolumeId, entry: &PoolEntry) -> Result<(), ImageError> {
        let (path, size, made) = (self.image_path(id), entry.size, entry.record.size_bytes);
        match size < made {
            true if !path.exists() => Err(ImageError::Missing(path)),
            true => Err(ImageError::Truncated { path, size, made }),
            false => Ok(()),
        }
    }

    /// Holds the space for a growth. Fails if the pool has no room, or allows no file so large.
    pub(super) fn reserve_growth(
        &self,
        image: &File,
        entry: &PoolEntry,
        size: u64,
    ) -> Result<Reservation<'_>, Error> {
        let reservation = self.reserve_space(space_to_grow(entry, size))?;
        // A seek beyond the filesystem's largest file fails as a growth would, and changes nothing.
        match seek(image, SeekFrom::Start(size)) {
            Err(Errno::INVAL) => Err(Error::TooLarge(size)),
            _ => Ok(reservation),
        }
    }

    /// Makes the image at least `size` long, and clears a pending size that this covers.
    pub(super) fn grow_image(
        &self,
        id: &VolumeId,
        entry: &mut PoolEntry,
        NewSize { bytes: size, requested, .. }: NewSize,
    ) -> Result<(), Error> {
        let image = self.open_for_writing(id, entry)?;
        if size > entry.size {
            let mut reservation = self.reserve_growth(&image, entry, size)?;
            if let Some(requested) = requested {
                let current = entry.size;
                self.update_record(id, entry, |it| it.note_growth(current, size, requested))?;
            }
            // Truncating frees what was allocated beyond the end.
            let undo = |_: &Error| drop(image.set_len(entry.size));
            resize(&image, size, entry.record.preallocated).inspect_err(undo)?;
            crash::point("pool.image_grown");
            entry.size = size;
            reservation.commit(id, entry);
        }
        sync(&image)?;
        let size = entry.size;
        Ok(self.update_record(id, entry, |record| {
            record.pending_size_bytes = record.pending_size_bytes.filter(|it| *it > size)
        })?)
    }

    /// Fills the holes that a tool's zeroing has punched in a preallocated image.
    pub(super) fn fill_holes(&self, id: &VolumeId, entry: &PoolEntry) -> Result<(), Error> {
        if !entry.record.preallocated {
            return Ok(());
        }
        let image = self.open_for_writing(id, entry)?;
        allocate(&image, entry.size)?;
        crash::point("pool.image_refilled");
        sync(&image)
    }

    /// Discards all of the image's data.
    pub(super) fn erase_image(&self, id: &VolumeId, entry: &PoolEntry) -> Result<(), Error> {
        let image = self.open_for_writing(id, entry)?;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&image, flags, 0, entry.size).doing("erase the image")?;
        crash::point("pool.image_emptied");
        sync(&image)?;
        self.fill_holes(id, entry)
    }
}

fn space_to_grow(entry: &PoolEntry, size: u64) -> SpaceNeeded {
    let added = size.saturating_sub(entry.size);
    let written = if entry.record.preallocated { added } else { 0 };
    SpaceNeeded { provisioned: added, written, entries: 0 }
}
