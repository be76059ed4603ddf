//! A file that holds a little of the pool's space back from the volumes' writers.
//!
//! Mounting a filesystem writes to it, and so does deleting its files. So without this, a sparse
//! volume that has filled the pool could never be mounted to make room. A stage may use half of the
//! space. The rest is the operator's, who removes the file once the workload has stopped.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::{Error, Image, Pool, Space};
use crate::sys::{Doing, Failure, if_exists};

const MAX_HEADROOM: u64 = 256 << 20;

impl Space {
    fn headroom(&self) -> u64 {
        (self.total / 64).min(MAX_HEADROOM) >> 13 << 13
    }

    /// Too little is free to count on a mount and its journal's replay.
    pub fn is_short(&self) -> bool {
        self.free_for_root < self.headroom()
    }
}

impl Pool {
    /// Makes the file, or makes it whole again, if the pool has plenty of room.
    pub fn restore_headroom(&self) -> Result<(), Error> {
        let space = self.filesystem_space()?;
        let (size, path) = (space.headroom(), self.headroom_path());
        if self.headroom_bytes() >= size || space.free < 4 * size || !self.has_identity() {
            return Ok(());
        }
        let file =
            options().create(true).open(&path).doing(format_args!("create {}", path.display()))?;
        Image { file }.resize(size, true)
    }

    /// Gives back half of the file, unless that is done already.
    pub fn release_headroom(&self, space: &Space) -> Result<(), Failure> {
        let (half, path) = (space.headroom() / 2, self.headroom_path());
        let release = || match if_exists(options().open(&path))? {
            // ext4 reuses the blocks only once their release is in its journal.
            Some(file) if file.metadata()?.len() > half => {
                file.set_len(half).and_then(|()| file.sync_all())
            }
            _ => Ok(()),
        };
        release().doing(format_args!("shorten {}", path.display()))
    }

    /// The file, if removing it would free any space.
    pub fn headroom(&self) -> Option<PathBuf> {
        (self.headroom_bytes() > 0).then(|| self.headroom_path())
    }

    fn headroom_bytes(&self) -> u64 {
        self.headroom_path().symlink_metadata().map_or(0, |it| it.len())
    }

    fn headroom_path(&self) -> PathBuf {
        self.config.dir.join("headroom")
    }
}

fn options() -> std::fs::OpenOptions {
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}
