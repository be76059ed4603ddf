//! A file that holds a little of the pool's space back from the volumes' writers.
//!
//! Mounting a filesystem writes to it, and so does deleting its files. So without this, a sparse
//! volume that has filled the pool could never be mounted to make room. A stage may use half of the
//! space. The rest is the operator's, who removes the file once the workload has stopped.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::{ImagePool, image};
use crate::backing::{Error, Space};
use crate::sys::{IoContext, if_exists};

const MAX_HEADROOM: u64 = 256 << 20;

fn full_headroom(space: &Space) -> u64 {
    (space.total / 64).min(MAX_HEADROOM) >> 13 << 13
}

impl ImagePool {
    /// Makes the file, or makes it whole again, if the pool has plenty of room.
    pub(super) fn restore_headroom(&self) -> Result<(), Error> {
        let space = self.filesystem_space()?;
        let (size, path) = (full_headroom(&space), self.headroom_path());
        if self.headroom_bytes() >= size || space.free < 4 * size || !self.has_identity() {
            return Ok(());
        }
        let file =
            options().create(true).open(&path).doing(format_args!("create {}", path.display()))?;
        image::resize(&file, size, true)
    }

    /// Returns whether too little is free to count on a mount and its journal's replay. If so, this
    /// frees half of the file, unless that is done already.
    pub(super) fn release_headroom_if_short(&self, space: &Space) -> bool {
        if space.free_for_root >= full_headroom(space) {
            return false;
        }
        let (half, path) = (full_headroom(space) / 2, self.headroom_path());
        let release = || match if_exists(options().open(&path))? {
            // ext4 reuses the blocks only once their release is in its journal.
            Some(file) if file.metadata()?.len() > half => {
                file.set_len(half).and_then(|()| file.sync_all())
            }
            _ => Ok(()),
        };
        if let Err(error) = release().doing(format_args!("shorten {}", path.display())) {
            tracing::warn!("{error}");
        }
        true
    }

    /// What an operator can do about a full pool.
    pub(super) fn advice_when_full(&self) -> String {
        let remove = (self.headroom_bytes() > 0).then(|| {
            format!("remove {}, which holds space back for this; ", self.headroom_path().display())
        });
        format!(
            "Stop the workload, and make room in any of these ways: {}run blockctl trim; delete \
             snapshots that are no longer needed; enlarge the pool's filesystem, or move the pool to a \
             larger one. Then blockctl mount the volume, delete what it can spare, and blockctl trim it",
            remove.unwrap_or_default()
        )
    }

    fn headroom_bytes(&self) -> u64 {
        self.headroom_path().symlink_metadata().map_or(0, |it| it.len())
    }

    fn headroom_path(&self) -> PathBuf {
        self.settings.dir.join("headroom")
    }
}

fn options() -> std::fs::OpenOptions {
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}
