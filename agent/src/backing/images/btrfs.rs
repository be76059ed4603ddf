//! Images on btrfs, which by default copies on write and checksums what it writes.
//!
//! Both harm an image. A direct write from a buffer that is still changing gets a wrong checksum,
//! and the page can never be read again. And a preallocated image needs new space for each
//! overwrite. The NOCOW attribute turns both off, but only an empty file can be given it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{IFlags, fstatfs, ioctl_getflags, ioctl_setflags};

use super::draft::target;
use super::error::{ImageError, write_error};
use super::image::{self, is_only_link};
use super::space::SpaceNeeded;
use super::{ImagePool, loops};
use crate::backing::copy::copy_data;
use crate::backing::{Error, Pool, PoolEntry, Progress, Source};
use crate::id::VolumeId;
use crate::store::{self, Durability};
use crate::sys::{self, IoContext};

/// The name of an image's replacement until it is complete.
pub(super) const NEW_IMAGE: &str = "image.new";

/// Whether the image is on btrfs and lacks NOCOW, so that it must not be written with direct I/O.
pub(super) fn copies_on_write(image: &File) -> bool {
    is_on_btrfs(image) && !ioctl_getflags(image).is_ok_and(|it| it.contains(IFlags::NOCOW))
}

/// The image must still be empty. btrfs clones only between files that agree in this.
pub(super) fn set_copy_on_write(image: &File, wanted: bool) -> io::Result<()> {
    if !is_on_btrfs(image) || copies_on_write(image) == wanted {
        return Ok(());
    }
    // The file may have inherited a compression attribute from its folder, which rules NOCOW out.
    let no_compression = IFlags::from_bits_retain(linux_raw_sys::general::FS_NOCOMP_FL);
    let plain = ioctl_getflags(image)? - IFlags::COMPRESSED - no_compression - IFlags::NOCOW;
    ioctl_setflags(image, plain)?;
    Ok(if wanted { Ok(()) } else { ioctl_setflags(image, plain | IFlags::NOCOW) }?)
}

fn is_on_btrfs(image: &File) -> bool {
    fstatfs(image).is_ok_and(|it| it.f_type == libc::BTRFS_SUPER_MAGIC)
}

impl ImagePool {
    /// Turns direct I/O off under the volumes that an earlier release attached without NOCOW.
    pub(super) fn disable_direct_io_without_nocow(&self) -> Result<(), Error> {
        let dir = &self.settings.dir;
        if !rustix::fs::statfs(dir).is_ok_and(|it| it.f_type == libc::BTRFS_SUPER_MAGIC) {
            return Ok(());
        }
        for id in self.ids().into_iter().filter(|id| !id.is_snapshot()) {
            if let Ok(Some(image)) = self.open_if_present(&id)
                && copies_on_write(&image)
                && let Some((device, status)) = self.find_loop(&id, Some(&image), None)?
                && loops::is_tagged(&status)
            {
                let stopped = sys::loops::stop_direct_io(&device.file);
                stopped.doing(format_args!("turn direct I/O off on {}", device.node))?;
            }
        }
        Ok(())
    }

    /// Replaces a preallocated image that lacks NOCOW with a copy that has it. An image that is
    /// attached, linked or held open stays as it is.
    pub(super) fn rewrite_without_cow(
        &self,
        id: &VolumeId,
        entry: &PoolEntry,
        progress: &Progress,
    ) -> Result<(), Error> {
        if !entry.record.preallocated {
            return Ok(());
        }
        let (path, old) = (self.image_path(id), self.open_for_reading(id, entry)?);
        let source = Source { id: id.clone(), entry: entry.clone(), file: old, _guard: None };
        let old = &source.file;
        let is_ours_alone = || {
            path.symlink_metadata().is_ok_and(|it| it.is_file() && is_only_link(&it))
                && sys::fs::is_sole_opener(old)
        };
        if !copies_on_write(old) || !is_ours_alone() {
            return Ok(());
        }
        let _reservation =
            self.reserve_space(SpaceNeeded { written: entry.size, ..SpaceNeeded::default() })?;
        let modified = || old.metadata().and_then(|it| it.modified()).doing("examine an image");
        let (new_path, modified_before) = (path.with_file_name(NEW_IMAGE), modified()?);
        let rewrite = || -> Result<(), Error> {
            store::remove(&new_path, Durability::Volatile)?;
            let file =
                File::options().read(true).write(true).create_new(true).mode(0o600).open(&new_path);
            let new = file.map_err(|error| write_error(error, entry.size))?;
            set_copy_on_write(&new, false).doing("give the copy NOCOW")?;
            image::resize(&new, entry.size, true)?;
            copy_data(&source, target(&new), progress, &|_| Ok(()))?;
            image::sync(&new)?;
            if !is_ours_alone() || modified()? != modified_before {
                return Err(ImageError::OpenForWriting {
                    path: path.clone(),
                    by: "another process".into(),
                }
                .into());
            }
            Ok(fs::rename(&new_path, &path).doing(format_args!("replace {}", path.display()))?)
        };
        tracing::info!(volume_id = %id, "copying its image, to give it NOCOW");
        rewrite().inspect_err(|_| drop(fs::remove_file(&new_path)))?;
        Ok(store::sync_parent(&path, Durability::Durable)?)
    }
}
