//! Keeps the agent off an image that someone else is writing to, as during a repair or a restore.

use std::fs::{self, File};
use std::io::ErrorKind;

use super::ImagePool;
use super::error::ImageError;
use super::loops::{is_on, is_tagged};
use crate::backing::Error;
use crate::device::loops;
use crate::id::VolumeId;
use crate::lock;
use crate::sys::{self, IoContext, open_files};

impl ImagePool {
    /// Fails if anything but the volume's own loop device has the image open for writing. The
    /// caller must not have it open for writing itself.
    pub(super) fn check_only_our_loop_writes(&self, id: &VolumeId) -> Result<(), Error> {
        let own = lock(&self.attached_files).get(id).cloned();
        if own.is_some_and(|file| sys::fs::is_sole_opener(&file)) {
            return Ok(());
        }
        let Some(image) = self.open_if_present(id)? else { return Ok(()) };
        let has_writer = || sys::fs::has_writer(&image);
        if matches!(has_writer(), Ok(false)) {
            return Ok(());
        }

        // The kernel counts writers without naming them, and our own loop device is one.
        let path = self.image_path(id);
        let in_use =
            |by: String| Error::from(ImageError::OpenForWriting { path: path.clone(), by });
        let file = image.metadata().doing(format_args!("examine {}", path.display()))?;
        if let Some(process) = open_files::find_writer(&file) {
            return Err(in_use(process));
        }
        if self.is_attached_only_to_our_loop(id, &image)? {
            return Ok(());
        }
        // A loop device that was just detached closes the image a moment later.
        let gone = sys::retry_while_busy(|| match has_writer() {
            Ok(true) => Err(ErrorKind::ResourceBusy.into()),
            _ => Ok(()),
        });
        gone.map_err(|_| in_use("another process".into()))
    }

    /// Whether the volume's loop device is on the image. Fails if someone else's can write to it.
    fn is_attached_only_to_our_loop(&self, id: &VolumeId, image: &File) -> Result<bool, Error> {
        let (path, mut has_own) = (self.image_path(id), false);
        let real = fs::canonicalize(&path).unwrap_or_else(|_| path.clone());
        // Opening a stuck device can block, so only those that name the image are looked at.
        let names_image = |backing: String| backing.contains(id.as_str()) || real == *backing;
        for node in loops::all_attached()? {
            if !loops::backing_path(&node).is_some_and(names_image) {
                continue;
            }
            match loops::open_first_matching([node], |status| is_on(status, image))? {
                Some((_, status)) if is_tagged(&status) => has_own = true,
                Some((device, _)) if !device.node.is_read_only() => {
                    return Err(
                        ImageError::AttachedByOthers { device: device.node, image: path }.into()
                    );
                }
                _ => {}
            }
        }
        Ok(has_own)
    }
}
