//! Removes the folder of a volume or snapshot, and nothing that a person has put in it or linked
//! from it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::image::is_only_link;
use super::{ImagePool, btrfs};
use crate::backing::Error;
use crate::id::VolumeId;
use crate::store::{self, Durability, unix_seconds};
use crate::sys::{self, Failure, IoContext, if_exists};
use crate::{crash, lock};

const OWN_FILES: [&str; 4] = ["image", btrfs::NEW_IMAGE, "record.json", "record.draft"];

impl ImagePool {
    /// Returns whether there was anything to delete.
    pub(super) fn remove(&self, id: &VolumeId) -> Result<bool, Error> {
        let exists = self.reload_entry(id)?.is_some();
        let folder = self.folder(id);
        if exists {
            self.discard_draft(id)?;
            fs::rename(&folder, self.draft_folder(id))
                .doing(format_args!("remove {}", folder.display()))?;
            lock(&self.index).entries.remove(id);
            crash::point("pool.delete_renamed");
            store::sync_parent(&folder, Durability::Durable)?;
        }
        // An earlier call may have got no further than the rename.
        store::ensure_durable(&folder)?;
        self.discard_draft(id)?;
        Ok(exists)
    }

    pub(super) fn discard_draft(&self, id: &VolumeId) -> Result<(), Failure> {
        let folder = self.draft_folder(id);
        let discard = || match if_exists(fs::symlink_metadata(&folder))? {
            None => Ok(()),
            Some(entry) if !entry.is_dir() => fs::remove_file(&folder),
            Some(_) => self.discard_folder(id, &folder),
        };
        discard().doing(format_args!("remove {}", folder.display()))
    }

    fn discard_folder(&self, id: &VolumeId, folder: &Path) -> io::Result<()> {
        // XFS frees a deleted file's blocks in the background, but a truncated one's at once. An
        // image that is open is being restored from, and must stay whole.
        if let Ok(image) = open_own_image(folder)
            && image.metadata().is_ok_and(|it| it.is_file() && is_only_link(&it))
            && sys::fs::is_sole_opener(&image)
        {
            drop(image.set_len(0));
            crash::point("pool.draft_emptied");
        }
        for name in OWN_FILES {
            match if_exists(fs::remove_file(folder.join(name))) {
                // Someone's file is mounted over it.
                Err(error) if sys::is_busy(&error) => {}
                removed => drop(removed?),
            }
        }
        match fs::remove_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                let kept =
                    self.settings.dir.join(format!("kept-{}-{}", id.file_name(), unix_seconds()));
                tracing::warn!(volume_id = %id, "the other files in its folder are kept in {}", kept.display());
                fs::rename(folder, kept)
            }
            removed => removed,
        }
    }
}

/// Fails for a link or a mount, whose target is someone else's file.
fn open_own_image(folder: &Path) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    Ok(openat2(File::open(folder)?, "image", flags, Mode::empty(), resolve)?.into())
}
