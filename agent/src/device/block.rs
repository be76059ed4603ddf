//! An open block device. While it is open, its number cannot pass to another device.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::PathBuf;

use super::{DeviceNode, DeviceNumber, Error};
use crate::sys::{self, Failure, IoContext, direct};

pub struct BlockDevice {
    pub node: DeviceNode,
    /// Read-only, because udevd probes a device again whenever a writer closes it.
    pub file: File,
    /// The path to name in an error's advice. For a pool volume it is the image, because the loop
    /// device may be another volume's by the time that an operator follows the advice.
    pub stable_path: PathBuf,
}

impl BlockDevice {
    pub fn open(node: &DeviceNode) -> Result<Self, Error> {
        let file = match File::open(node.path()) {
            Err(error) if is_gone(&error) => return Err(Error::Vanished(node.clone())),
            opened => opened.doing(format_args!("open {node}"))?,
        };
        let stat = file.metadata().doing(format_args!("examine {node}"))?;
        if !stat.file_type().is_block_device() || DeviceNumber::from(stat.rdev()) != node.number {
            return Err(Error::Vanished(node.clone()));
        }
        Ok(Self { node: node.clone(), file, stable_path: node.path() })
    }

    /// Opens a partition of this whole disk. `None` for partition 0, which means the whole disk.
    pub fn open_partition(&self, partition: u32) -> Result<Option<Self>, Error> {
        if partition == 0 {
            return Ok(None);
        }
        let node = self.node.partitions().into_iter().find(|it| it.partition_number() == partition);
        let missing = || Error::NoPartition { disk: self.node.clone(), partition };
        Self::open(&node.ok_or_else(missing)?).map(Some)
    }

    /// Whether nothing has the device or any partition of it mounted, mapped or open exclusively.
    /// Retries briefly, since udev's probe also makes a device busy.
    pub fn can_open_exclusively(&self) -> Result<bool, Failure> {
        let open = || direct::reopen(&self.file, false, libc::O_EXCL).map(drop);
        match sys::forks::open_exclusively(open) {
            Err(error) if sys::is_busy(&error) => Ok(false),
            opened => opened.map(|()| true).doing(format_args!("open {} exclusively", self.node)),
        }
    }

    /// A hint that does not wait: whether something has it mounted, mapped or open exclusively now.
    pub fn is_held_exclusively(&self) -> bool {
        direct::reopen(&self.file, false, libc::O_EXCL).is_err_and(|error| sys::is_busy(&error))
    }

    /// Writes out what others have left in the page cache by keeping the device open.
    pub fn flush(&self) -> Result<(), Failure> {
        self.file.sync_all().doing(format_args!("flush {}", self.node))
    }

    /// Reads a block past the cache. A loop device serves a process's requests in order, so this
    /// returns once the earlier ones are done.
    pub fn wait_for_earlier_requests(&self) -> Result<(), Failure> {
        let read = |file: File| file.read_exact_at(&mut direct::Buffer::new(direct::BLOCK), 0);
        direct::reopen_direct(&self.file, false)
            .and_then(read)
            .doing(format_args!("read {}", self.node))
    }

    /// Keeps udevd from probing the disk until the guard drops. Give it the whole disk. This is a
    /// courtesy, so a udevd that is stalled while holding the lock delays it but cannot prevent it.
    pub fn lock_against_udev(&self) -> UdevLock<'_> {
        let lock = || self.file.try_lock().map_err(|_| io::ErrorKind::ResourceBusy.into());
        if sys::retry_while_busy(lock).is_err() {
            tracing::warn!("going on without the lock on {}, which another process has", self.node);
        }
        UdevLock(self)
    }
}

pub struct UdevLock<'a>(&'a BlockDevice);

impl Drop for UdevLock<'_> {
    fn drop(&mut self) {
        drop(self.0.file.unlock());
        // udevd skipped the events of the locked time. A writer's close makes it look again.
        drop(direct::reopen(&self.0.file, true, 0));
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO | libc::ENODEV))
}
