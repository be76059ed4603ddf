//! Removes the folder of a volume or snapshot, and nothing that a person has put in it or linked
//! from it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::image::is_only_link;
use super::{Pool, btrfs};
use crate::crash;
use crate::id::VolumeId;
use crate::store::unix_seconds;
use crate::sys::{self, Doing, Failure, if_exists};

const OWN_FILES: [&str; 4] = ["image", btrfs::NEW_IMAGE, "record.json", "record.draft"];

impl Pool {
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
                    self.config.dir.join(format!("kept-{}-{}", id.file_name(), unix_seconds()));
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
