//! Images on btrfs, which by default copies on write and checksums what it writes.
//!
//! Both harm an image. A direct write from a buffer that is still changing gets a wrong checksum,
//! and the page can never be read again. And a preallocated image needs new space for each
//! overwrite. The NOCOW attribute turns both off, but only an empty file can be given it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{IFlags, fstatfs, ioctl_getflags, ioctl_setflags};

use super::copy::copy_data;
use super::image::{classify, is_only_link};
use super::space::SpaceNeeded;
use super::{Entry, Error, Image, Pool, Progress, loops};
use crate::id::{Kind, VolumeId};
use crate::store::{self, Durability};
use crate::sys::{self, Doing};

/// The name of an image's replacement until it is whole.
pub(super) const NEW_IMAGE: &str = "image.new";

impl Image {
    /// Whether it is on btrfs and lacks NOCOW, so that it must not be written with direct I/O.
    pub fn copies_on_write(&self) -> bool {
        self.is_on_btrfs() && !ioctl_getflags(&self.file).is_ok_and(|it| it.contains(IFlags::NOCOW))
    }

    /// For an image that is still empty. btrfs clones only between files that agree in this.
    pub(super) fn set_copy_on_write(&self, wanted: bool) -> io::Result<()> {
        if !self.is_on_btrfs() || self.copies_on_write() == wanted {
            return Ok(());
        }
        // The folder may have handed down an attribute about compression, which rules NOCOW out.
        let no_compression = IFlags::from_bits_retain(linux_raw_sys::general::FS_NOCOMP_FL);
        let plain =
            ioctl_getflags(&self.file)? - IFlags::COMPRESSED - no_compression - IFlags::NOCOW;
        ioctl_setflags(&self.file, plain)?;
        Ok(if wanted { Ok(()) } else { ioctl_setflags(&self.file, plain | IFlags::NOCOW) }?)
    }

    fn is_on_btrfs(&self) -> bool {
        fstatfs(&self.file).is_ok_and(|it| it.f_type == libc::BTRFS_SUPER_MAGIC)
    }
}

impl Pool {
    /// Turns direct I/O off under the volumes that an earlier release attached without NOCOW.
    pub(super) fn protect_attached_images(&self) -> Result<(), Error> {
        let dir = &self.config.dir;
        if !rustix::fs::statfs(dir).is_ok_and(|it| it.f_type == libc::BTRFS_SUPER_MAGIC) {
            return Ok(());
        }
        for id in self.ids(Kind::Pool) {
            if let Ok(Some(image)) = self.open_if_present(&id)
                && image.copies_on_write()
                && let Some((device, status)) = self.find(&id, Some(&image), None)?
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
    pub fn rewrite_without_cow(
        &self,
        id: &VolumeId,
        entry: &Entry,
        progress: &Progress,
    ) -> Result<(), Error> {
        if !entry.record.preallocated {
            return Ok(());
        }
        let (path, old) = (self.image_path(id), self.open_for_reading(id, entry)?);
        let is_ours_alone = || {
            path.symlink_metadata().is_ok_and(|it| it.is_file() && is_only_link(&it))
                && sys::fs::is_sole_opener(&old.file)
        };
        if !old.copies_on_write() || !is_ours_alone() {
            return Ok(());
        }
        let _promise =
            self.reserve_space(SpaceNeeded { written: entry.size, ..SpaceNeeded::default() })?;
        let (new_path, modified) = (path.with_file_name(NEW_IMAGE), old.modified()?);
        let rewrite = || {
            store::remove(&new_path, Durability::Volatile)?;
            let file =
                File::options().read(true).write(true).create_new(true).mode(0o600).open(&new_path);
            let new = Image { file: file.map_err(|error| classify(error, entry.size))? };
            new.set_copy_on_write(false).doing("give the copy NOCOW")?;
            new.resize(entry.size, true)?;
            copy_data(&old, &new, progress, &|_| Ok(()))?;
            new.sync()?;
            if !is_ours_alone() || old.modified()? != modified {
                return Err(Error::OpenForWriting {
                    path: path.clone(),
                    by: "another process".into(),
                });
            }
            Ok(fs::rename(&new_path, &path).doing(format_args!("replace {}", path.display()))?)
        };
        tracing::info!(volume_id = %id, "copying its image, to give it NOCOW");
        rewrite().inspect_err(|_| drop(fs::remove_file(&new_path)))?;
        Ok(store::sync_parent(&path, Durability::Durable)?)
    }
}
