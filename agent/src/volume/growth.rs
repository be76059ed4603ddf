//! Grows a volume's filesystem, mounted or not, and remembers a growth that failed.

use super::backing::Origin;
use super::{Error, Outcome, Volumes};
use crate::backing::images;
use crate::filesystem::{self, MountedFilesystem, UnmountedDevice};
use crate::id::VolumeId;
use crate::tool::{self, Tool};

pub const NOT_GROWN: &str = "the filesystem is smaller than its device";

impl Volumes {
    pub fn grow_mounted(
        &self,
        id: &VolumeId,
        origin: &mut Origin,
        live: &MountedFilesystem<'_>,
    ) -> Result<(), Error> {
        if live.fills_device()? {
            return Ok(());
        }
        let size = live.device.node.size();
        if self.history(origin)?.failed_growth == Some(size) {
            return Err(Error::GrowthFailedBefore(size));
        }
        // The new metadata lands in the image's holes, and a write that fails midway does harm.
        if origin.entry().is_some_and(|entry| !entry.record.preallocated) {
            let (needed, available) = (live.bytes_to_write()?, self.pool.filesystem_space()?.free);
            if needed > available {
                return Err(images::Error::NoRoom { needed, available }.into());
            }
        }
        let grown = live.grow();
        if matches!(grown, Err(filesystem::Error::DidNotGrow(..))) {
            self.change_history(id, origin, |it| it.failed_growth = Some(size))?;
        }
        Ok(grown?)
    }

    /// For a filesystem that has just been unmounted cleanly. Fails only if that is unfit to mount.
    /// One that merely stays small is a warning.
    pub fn grow_offline(
        &self,
        bench: &UnmountedDevice<'_>,
        origin: &mut Origin,
        done: &mut Outcome,
    ) -> Result<(), Error> {
        if let Err(error) = self.begin_offline_growth(bench, origin) {
            self.tolerate_failed_growth(bench, origin, error, done);
            return Ok(());
        }
        if let Err(error) = bench.grow_offline() {
            self.tolerate_failed_growth(bench, origin, error.into(), done);
        }
        // Even after a success: with sparse_super2, resize2fs 1.47 can mark a used block as free.
        self.check(bench, false)?;
        self.change_history(bench.id, origin, |it| it.needs_check = false)
    }

    fn begin_offline_growth(
        &self,
        bench: &UnmountedDevice<'_>,
        origin: &mut Origin,
    ) -> Result<(), Error> {
        bench.program(Tool::Resize2fs)?;
        bench.check_room_to_grow()?;
        bench.check_read_only()?;
        self.check_no_other_writer(bench.id)?;
        // resize2fs accepts only a filesystem that e2fsck has marked as checked.
        bench.check()?;
        self.check_no_other_writer(bench.id)?;
        self.change_history(bench.id, origin, |it| it.needs_check = true)
    }

    fn tolerate_failed_growth(
        &self,
        bench: &UnmountedDevice<'_>,
        origin: &mut Origin,
        error: Error,
        done: &mut Outcome,
    ) {
        let size = bench.device.node.size();
        let is_remembered = matches!(&error, Error::Filesystem(it) if has_failed(it))
            && self.change_history(bench.id, origin, |it| it.failed_growth = Some(size)).is_ok();
        let retry = if is_remembered { ", and stays so until blockctl grow --retry" } else { "" };
        done.warnings.push(format!("{NOT_GROWN}{retry}: {error}"));
    }
}

/// Whether a tool ran and failed, as opposed to one that could not start.
fn has_failed(error: &filesystem::Error) -> bool {
    use filesystem::Error::*;
    matches!(
        error,
        UnfitToGrow { .. }
            | NeedsRepair { .. }
            | ToolFailed { .. }
            | DidNotGrow(..)
            | Tool(tool::Error::Killed { .. } | tool::Error::OutOfMemory { .. })
    )
}
