//! Makes and removes mounts.
//!
//! A mount is built detached, with its final flags, and then attached to an open handle in one
//! step. So it is never briefly writable, and an agent that dies midway leaves nothing.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::{fmt, fs, io};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use super::options::is_for_absent_security_module;
use super::{ConfinedPath, Error, MountOptions, OpenMount, OptionError, PathState};
use crate::device::{BlockDevice, DeviceNumber};
use crate::lock;
use crate::sys::{self, Failure, IoContext};

const DIRTY_JOURNAL_ON_READ_ONLY_DEVICE: &str = "It was not unmounted cleanly, and its journal \
    cannot be replayed on a read-only device. Make the device writable for one stage. Or add the \
    mount option norecovery, which skips the replay: recent writes are then missing, and some files \
    may not be readable";

/// A filesystem is mounted on a folder, and a raw block device on a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountPointType {
    Folder,
    File,
}

impl fmt::Display for MountPointType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Folder => "a directory",
            Self::File => "a regular file",
        })
    }
}

/// Options that the kernel has accepted, before any device is involved.
pub struct MountContext {
    context: OwnedFd,
    filesystem: &'static str,
    flags: MountAttrFlags,
}

impl MountContext {
    /// `ours` are the agent's own options, which come first.
    pub fn new(
        filesystem: &'static str,
        ours: &[&str],
        options: &MountOptions,
        read_only: bool,
    ) -> Result<Self, Error> {
        let context = match mount::fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC) {
            Err(Errno::NODEV) => return Err(Error::NoDriver(filesystem)),
            context => context.doing(format_args!("start a mount of {filesystem}"))?,
        };
        let given = options.data.iter().map(String::as_str);
        for option in ours.iter().copied().chain(given).chain(read_only.then_some("ro")) {
            let set = match option.split_once('=') {
                _ if is_for_absent_security_module(option) => Ok(()),
                Some((key, value)) => mount::fsconfig_set_string(&context, key, value),
                None => mount::fsconfig_set_flag(&context, option),
            };
            set.map_err(|errno| OptionError::Rejected {
                option: option.to_owned(),
                reason: kernel_error_message(&context, errno),
            })?;
        }
        Ok(Self { context, filesystem, flags: flags(options, read_only) })
    }

    pub fn mount(self, device: &BlockDevice) -> Result<DetachedMount, Error> {
        let Self { context, filesystem, flags } = self;
        // By its real name, which other tools read back from the mount table.
        let mounted = mount::fsconfig_set_string(&context, "source", device.node.path())
            .and_then(|()| mount::fsconfig_create(&context))
            .and_then(|()| mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags));
        let mount = mounted.map_err(|errno| {
            // Even a read-only mount replays the journal.
            let is_dirty = errno == Errno::ROFS && device.node.is_read_only();
            let advice = is_dirty.then_some(DIRTY_JOURNAL_ON_READ_ONLY_DEVICE);
            let reason = kernel_error_message(&context, errno);
            Error::Refused { device: device.stable_path.clone(), filesystem, reason, advice }
        })?;
        crate::crash::point("mount.made");
        let detached = DetachedMount { mount, point_type: MountPointType::Folder };
        detached.open_root(device.node.number)?;
        Ok(detached)
    }
}

/// A mount that is at no path yet. Dropping it unmounts it.
pub struct DetachedMount {
    mount: OwnedFd,
    point_type: MountPointType,
}

impl DetachedMount {
    pub fn bind_folder(
        origin: &OpenMount,
        options: &MountOptions,
        read_only: bool,
    ) -> Result<Self, Failure> {
        let mount = clone_mount(origin.dir()).doing("bind the staging mount")?;
        let clear =
            options.atime.map_or(MountAttrFlags::empty(), |_| MountAttrFlags::MOUNT_ATTR__ATIME);
        sys::fs::mount_setattr(&mount, flags(options, read_only), clear)
            .doing("set mount flags")?;
        Ok(Self { mount, point_type: MountPointType::Folder })
    }

    /// No mount flag stops writes to a device: for that, the device itself must be read-only.
    pub fn bind_device(device: &BlockDevice) -> Result<Self, Failure> {
        let mount = clone_mount(&device.file).doing(format_args!("bind {}", device.node))?;
        Ok(Self { mount, point_type: MountPointType::File })
    }

    pub fn open_root(&self, device: DeviceNumber) -> Result<OpenMount, Failure> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = || {
            let dir = rustix::fs::openat(&self.mount, ".", flags, Mode::empty())?;
            OpenMount::if_on_device(dir.into(), device)?
                .ok_or(io::Error::other("it is on another device"))
        };
        open().doing("open the new mount")
    }

    /// Makes the mount point if it is missing, and removes it again if attaching fails.
    pub fn attach(self, at: &ConfinedPath) -> Result<(), Error> {
        // Otherwise two volumes could both find one path free, and be mounted on top of each other.
        static ATTACHING: Mutex<()> = Mutex::new(());

        let made = at.make(self.point_type).doing(format_args!("make {at}"))?;
        crate::crash::point("mount.point_made");
        let _one_at_a_time = lock(&ATTACHING);
        let attached = at.open_vacant(self.point_type).and_then(|point| {
            let flags =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            let moved = mount::move_mount(&self.mount, "", point, "", flags);
            Ok(moved.doing(format_args!("mount at {at}"))?)
        });
        if attached.is_err() && made {
            drop(at.remove_if_empty());
        }
        attached
    }
}

impl ConfinedPath {
    /// Fails unless a mount could be attached here. Returns whether the mount point exists.
    pub fn check_vacant(&self, point_type: MountPointType) -> Result<bool, Error> {
        match self.state()? {
            PathState::Nothing => Ok(false),
            _ => self.open_vacant(point_type).map(|_| true),
        }
    }

    /// Never lazily: that would hide a filesystem that is still in use.
    pub fn unmount(&self) -> Result<(), Error> {
        let path = sys::fd_path(&self.parent).join(&self.name);
        match sys::retry_while_busy(|| Ok(mount::unmount(&path, UnmountFlags::NOFOLLOW)?)) {
            Err(error) if sys::is_busy(&error) => {
                Err(Error::Busy { path: self.path().into(), holders: None })
            }
            unmounted => Ok(unmounted.doing(format_args!("unmount {self}"))?),
        }
    }

    /// Removes an empty folder or an empty regular file, and returns whether it did. One that is
    /// immutable stays: that is how a persistent mount keeps writes off the disk beneath it.
    pub fn remove_if_empty(&self) -> Result<bool, Failure> {
        let remove = || {
            let stat = rustix::fs::statat(&self.parent, &self.name, AtFlags::SYMLINK_NOFOLLOW)?;
            let flags = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => AtFlags::REMOVEDIR,
                FileType::RegularFile if stat.st_size == 0 => AtFlags::empty(),
                _ => return Ok(false),
            };
            rustix::fs::unlinkat(&self.parent, &self.name, flags).map(|()| true)
        };
        match remove() {
            Err(Errno::NOENT | Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
            Err(Errno::PERM) if self.is_immutable() => Ok(false),
            removed => removed.doing(format_args!("remove {self}")),
        }
    }

    fn is_immutable(&self) -> bool {
        rustix::fs::statx(&self.parent, &self.name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
            .is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::IMMUTABLE))
    }

    fn make(&self, point_type: MountPointType) -> io::Result<bool> {
        let (parent, name) = (&self.parent, &self.name);
        let made = match point_type {
            MountPointType::Folder => rustix::fs::mkdirat(parent, name, Mode::from(0o750)),
            MountPointType::File => {
                rustix::fs::mknodat(parent, name, FileType::RegularFile, Mode::from(0o600), 0)
            }
        };
        match made {
            Err(Errno::EXIST) => Ok(false),
            made => Ok(made.map(|()| true)?),
        }
    }

    fn open_vacant(&self, point_type: MountPointType) -> Result<OwnedFd, Error> {
        let path = self.path().to_owned();
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = rustix::fs::openat2(
            &self.parent,
            &self.name,
            flags,
            Mode::empty(),
            ResolveFlags::NO_XDEV,
        );
        let point = match opened {
            Err(Errno::XDEV) => return Err(Error::Occupied { path }),
            point => point.doing(format_args!("open {self}"))?,
        };
        let stat = rustix::fs::fstat(&point).doing(format_args!("examine {self}"))?;
        let empty = match (point_type, FileType::from_raw_mode(stat.st_mode)) {
            (MountPointType::File, FileType::RegularFile) => stat.st_size == 0,
            (MountPointType::Folder, FileType::Directory) => fs::read_dir(sys::fd_path(&point))
                .doing(format_args!("list {self}"))?
                .next()
                .is_none(),
            _ => return Err(Error::WrongType { path, wanted: point_type }),
        };
        if empty { Ok(point) } else { Err(Error::NotEmpty { path }) }
    }
}

fn flags(options: &MountOptions, read_only: bool) -> MountAttrFlags {
    let mut flags = options.flags();
    flags.set(MountAttrFlags::MOUNT_ATTR_RDONLY, read_only);
    flags
}

fn clone_mount(origin: impl AsFd) -> Result<OwnedFd, Errno> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    mount::open_tree(origin, "", flags)
}

/// The kernel's own words for why a mount failed, if it left any in the context.
fn kernel_error_message(context: &OwnedFd, errno: Errno) -> String {
    let mut line = [0; 512];
    while let Ok(len @ 1..) = rustix::io::read(context, &mut line) {
        if let Some(message) = line[..len].strip_prefix(b"e ") {
            return String::from_utf8_lossy(message).trim().to_owned();
        }
    }
    errno.to_string()
}
