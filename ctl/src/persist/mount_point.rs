//! Keeps a persistent mount's mount point immutable, so that while the volume is not mounted even
//! root cannot write to the disk beneath it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustix::fs::{CWD, IFlags, Mode, OFlags, ioctl_getflags, ioctl_setflags, openat};
use rustix::mount::{OpenTreeFlags, open_tree};

pub fn set_immutable(path: &str, immutable: bool) -> io::Result<()> {
    let point = open_beneath_mount(Path::new(path))?;
    let mut flags = ioctl_getflags(&point)?;
    if flags.contains(IFlags::IMMUTABLE) != immutable {
        flags.set(IFlags::IMMUTABLE, immutable);
        ioctl_setflags(&point, flags)?;
        point.sync_all()?;
    }
    Ok(())
}

/// Only an empty folder or an empty file goes, and one that stays does no harm.
pub fn remove(path: &str) {
    let _ = set_immutable(path, false);
    let _ = match fs::symlink_metadata(path) {
        Ok(point) if point.is_file() && point.len() == 0 => fs::remove_file(path),
        _ => fs::remove_dir(path),
    };
}

/// A clone of the parent's mount lacks what is mounted in it, and so shows the mount point itself.
fn open_beneath_mount(path: &Path) -> io::Result<File> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(openat(open_tree(CWD, parent, clone)?, name, flags, Mode::empty())?.into())
}
