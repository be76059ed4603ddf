//! How a mounted filesystem is doing, and how full it is.

use rustix::fs::{StatVfsMountFlags, fgetxattr, fremovexattr, fstatvfs};
use rustix::io::Errno;

use super::Filesystem;
use crate::device::DeviceInstance;
use crate::mount::OpenMount;

/// An extended attribute that is never set.
const ABSENT_XATTR: &str = "user.blockagent";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Healthy,
    /// It has recorded this many errors, and carries on.
    Errors(u64),
    /// It was mounted writable, and no longer is.
    ForcedReadOnly,
    ShutDown,
}

impl Condition {
    /// `writable` says how `mount` was mounted.
    pub fn of(
        mount: &OpenMount,
        filesystem: Filesystem,
        device: &DeviceInstance,
        writable: bool,
    ) -> Self {
        // ext4 answers stat and statfs from memory even after it has shut down, but not this.
        if fgetxattr(mount.dir(), ABSENT_XATTR, &mut [0u8; 0]) == Err(Errno::IO) {
            return Self::ShutDown;
        }
        let errors = filesystem.0.error_count(device);
        let is_stopped = || filesystem.0.has_stopped_writes(device);
        // Some kernels, such as Debian's 6.1, show nowhere that writes have stopped. Only a write
        // tells, and this one changes nothing.
        let refuses_writes = || fremovexattr(mount.dir(), ABSENT_XATTR) == Err(Errno::ROFS);
        let is_read_only =
            || fstatvfs(mount.dir()).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY));
        match errors {
            _ if writable && (is_read_only() || is_stopped()) => Self::ForcedReadOnly,
            0 => Self::Healthy,
            _ if writable && refuses_writes() => Self::ForcedReadOnly,
            count => Self::Errors(count),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub available_bytes: u64,
    pub total_inodes: u64,
    pub available_inodes: u64,
}

impl Usage {
    pub fn of(mount: &OpenMount) -> Option<Self> {
        let stat = fstatvfs(mount.dir()).ok()?;
        Some(Self {
            total_bytes: stat.f_blocks * stat.f_frsize,
            used_bytes: stat.f_blocks.saturating_sub(stat.f_bfree) * stat.f_frsize,
            available_bytes: stat.f_bavail * stat.f_frsize,
            total_inodes: stat.f_files,
            available_inodes: stat.f_ffree,
        })
    }

    pub fn used_inodes(&self) -> u64 {
        self.total_inodes.saturating_sub(self.available_inodes)
    }
}
