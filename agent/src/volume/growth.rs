//! Grows a volume's filesystem, mounted or not, and remembers a growth that failed.

use super::backing::Origin;
use super::{Done, Error, Volumes};
use crate::filesystem::{self, History, Live, Workbench};
use crate::id::VolumeId;
use crate::pool;
use crate::tool::{self, Tool};

pub const NOT_GROWN: &str = "the filesystem is smaller than its device";

impl Volumes {
    pub(super) fn grow_mounted(
        &self,
        id: &VolumeId,
        origin: &mut Origin,
        live: &Live<'_>,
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
                return Err(pool::Error::NoRoom { needed, available }.into());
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
    pub(super) fn grow_offline(
        &self,
        bench: &Workbench<'_>,
        origin: &mut Origin,
        done: &mut Done,
    ) -> Result<(), Error> {
        let size = bench.device.node.size();
        let failed = |history: &mut History| history.failed_growth = Some(size);
        // resize2fs accepts only a filesystem that e2fsck has marked as checked.
        let ready = (bench.program(Tool::Resize2fs))
            .and_then(|_| bench.check_read_only())
            .and_then(|()| bench.check());
        if ready.as_ref().is_err_and(has_failed) {
            self.change_history(bench.id, origin, failed)?;
        }
        if !done.tolerate(NOT_GROWN, ready) {
            return Ok(());
        }

        self.change_history(bench.id, origin, |it| it.needs_check = true)?;
        let grown = bench.grow_offline();
        let is_suspect =
            grown.as_ref().is_err_and(|it| !matches!(it, filesystem::Error::AtLimit(_)));
        if grown.as_ref().is_err_and(has_failed) {
            self.change_history(bench.id, origin, failed)?;
        }
        done.tolerate(NOT_GROWN, grown);
        if is_suspect {
            self.check(bench, false)?;
        }
        self.change_history(bench.id, origin, |it| it.needs_check = false)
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
