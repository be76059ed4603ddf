//! What is at a path, according to the kernel.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxAttributes, StatxFlags, openat, statx};
use rustix::io::Errno;

use super::{ConfinedPath, Error, table};
use crate::device::DeviceNumber;
use crate::sys::{self, Failure, IoContext};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathState {
    Nothing,
    /// A folder, file or link that is no mount point.
    Entry(FileType),
    Mount(Mounted),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mounted {
    Filesystem(DeviceNumber),
    /// A block device's node.
    Device(DeviceNumber),
    /// The node of a block device that has gone. Its number may be another device's by now.
    RemovedDevice,
    /// Nothing that we ever mount, such as a tmpfs.
    Foreign,
}

impl Mounted {
    pub(super) fn filesystem(number: DeviceNumber) -> Self {
        // Filesystems with no block device of their own get major 0.
        if number.major == 0 { Self::Foreign } else { Self::Filesystem(number) }
    }
}

/// The open top folder of a mount, proven to be on a given device. On a bare folder, a freeze or a
/// resize would hit the host's own filesystem.
pub struct OpenMount(File);

impl OpenMount {
    pub(super) fn if_on_device(dir: File, device: DeviceNumber) -> std::io::Result<Option<Self>> {
        Ok((DeviceNumber::from(dir.metadata()?.dev()) == device).then_some(Self(dir)))
    }

    pub fn dir(&self) -> &File {
        &self.0
    }
}

impl ConfinedPath {
    /// One statx, however many mounts there are.
    pub fn state(&self) -> Result<PathState, Failure> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let stat =
            match statx(&self.parent, &self.name, flags, StatxFlags::TYPE | StatxFlags::NLINK) {
                Ok(stat) => stat,
                Err(Errno::NOENT) => return Ok(PathState::Nothing),
                // A filesystem that has shut down answers EIO, and is still mounted.
                Err(errno) => {
                    let listed = self.in_mount_table()?.map(PathState::Mount).ok_or(errno);
                    return listed.doing(format_args!("examine {self}"));
                }
            };
        let kind = FileType::from_raw_mode(stat.stx_mode.into());
        if !stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Ok(PathState::Entry(kind));
        }
        let number = |major, minor| DeviceNumber { major, minor };
        Ok(PathState::Mount(match kind {
            FileType::BlockDevice if stat.stx_nlink == 0 => Mounted::RemovedDevice,
            FileType::BlockDevice => {
                Mounted::Device(number(stat.stx_rdev_major, stat.stx_rdev_minor))
            }
            FileType::Directory => {
                Mounted::filesystem(number(stat.stx_dev_major, stat.stx_dev_minor))
            }
            _ => Mounted::Foreign,
        }))
    }

    pub fn is_mount(&self) -> Result<bool, Failure> {
        Ok(matches!(self.state()?, PathState::Mount(_)))
    }

    pub fn open_mount(&self, device: DeviceNumber) -> Result<OpenMount, Error> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = || {
            OpenMount::if_on_device(
                openat(&self.parent, &self.name, flags, Mode::empty())?.into(),
                device,
            )
        };
        open().doing(format_args!("open {self}"))?.ok_or(Error::Moved { path: self.path().into() })
    }

    fn in_mount_table(&self) -> Result<Option<Mounted>, Failure> {
        let parent =
            fs::read_link(sys::fd_path(&self.parent)).doing(format_args!("resolve {self}"))?;
        let real = parent.join(&self.name);
        Ok(table::read()?.iter().rfind(|entry| entry.path == real).map(table::Entry::mounted))
    }
}
