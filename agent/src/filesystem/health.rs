//! How a mounted filesystem is doing, and how full it is.

use rustix::fs::{StatVfsMountFlags, fgetxattr, fremovexattr, fstatvfs};
use rustix::io::Errno;

use super::Filesystem;
use crate::device::DeviceInstance;
use crate::mount::OpenMount;
use crate::sys::read_attribute;

/// An attribute that no filesystem has.
const ABSENT: &str = "user.blockagent";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Sound,
    /// ext4 has recorded this many errors, and carries on.
    Errors(u64),
    /// It was mounted writable, and no longer is.
    ForcedReadOnly,
    ShutDown,
}

impl Condition {
    /// `writable` says how `root` was mounted.
    pub fn of(
        root: &OpenMount,
        filesystem: Filesystem,
        device: &DeviceInstance,
        writable: bool,
    ) -> Self {
        // ext4 answers stat and statfs from memory even after it has shut down, but not this.
        if fgetxattr(root.dir(), ABSENT, &mut [0u8; 0]) == Err(Errno::IO) {
            return Self::ShutDown;
        }
        let read = |path: String| filesystem.is_ext().then(|| read_attribute(path).ok()).flatten();
        let errors = read(format!("/sys/fs/ext4/{}/errors_count", device.name));
        let errors = errors.and_then(|count| count.parse().ok()).unwrap_or(0);
        // Newer kernels stop writes after an error without marking the filesystem read-only.
        let is_stopped = || {
            let options =
                read(format!("/proc/fs/ext4/{}/options", device.name)).unwrap_or_default();
            options.lines().any(|option| matches!(option, "emergency_ro" | "abort"))
        };
        // Some, such as Debian's 6.1, show it nowhere. Only a write tells, and this one is void.
        let refuses_writes = || fremovexattr(root.dir(), ABSENT) == Err(Errno::ROFS);
        let is_read_only =
            || fstatvfs(root.dir()).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY));
        match errors {
            _ if writable && (is_read_only() || is_stopped()) => Self::ForcedReadOnly,
            0 => Self::Sound,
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
    pub fn of(root: &OpenMount) -> Option<Self> {
        let stat = fstatvfs(root.dir()).ok()?;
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
