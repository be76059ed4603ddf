//! Grows a volume's filesystem, mounted or not, and records a growth that failed.

use super::{Error, Outcome, Stack, Volume, fsck};
use crate::filesystem::{self, Filesystem, MountedFilesystem, UnmountedDevice};
use crate::mount::OpenMount;
use crate::{backing, tool};

pub(super) const NOT_GROWN: &str = "the filesystem is smaller than its device";

/// Makes the mounted filesystem fill the top of the stack.
pub fn grow_online(
    stack: &Stack<'_>,
    filesystem: Filesystem,
    mount: &OpenMount,
) -> Result<(), Error> {
    let backing = stack.volume.backing;
    let mounted = MountedFilesystem::new(filesystem, mount, stack.top());
    if mounted.fills_device()? {
        return Ok(());
    }
    let size = mounted.device_size;
    if backing.history(stack.history_key())?.growth_failed_at_size == Some(size) {
        return Err(Error::GrowthFailedBefore(size));
    }
    check_room_for_metadata(stack, &mounted)?;
    let grown = mounted.grow_online();
    if matches!(grown, Err(filesystem::Error::DidNotGrow(..))) {
        record_failure(stack, size)?;
    }
    Ok(grown?)
}

/// The new metadata takes space in a sparse volume, and a write that fails midway does harm.
pub fn check_room_for_metadata(
    stack: &Stack<'_>,
    mounted: &MountedFilesystem<'_>,
) -> Result<(), Error> {
    if let Some(available) = stack.volume.backing.free_bytes(stack.volume.id)? {
        let needed = mounted.bytes_written_by_growth(stack.is_encrypted())?;
        if needed > available {
            return Err(backing::Error::NoRoom { needed, available }.into());
        }
    }
    Ok(())
}

/// For a filesystem that has just been unmounted cleanly. Fails only if that is left unfit to mount.
/// One that merely stays small gives a warning.
pub(super) fn grow_offline(
    stack: &Stack<'_>,
    unmounted: &UnmountedDevice<'_>,
) -> Result<Outcome, Error> {
    if let Err(error) = begin_offline_growth(stack, unmounted) {
        return Ok(warn_of_failure(stack, error));
    }
    let resized = unmounted.grow_offline().map_err(|error| warn_of_failure(stack, error.into()));
    // Even after a success: with sparse_super2, resize2fs 1.47 can mark a used block as free.
    fsck::repair(stack.volume, unmounted, false)?;
    stack.volume.backing.update_history(stack.history_key(), &|it| it.growth_unfinished = false)?;
    Ok(resized.err().unwrap_or_default())
}

/// Keeps a growth to this size from being tried again.
pub(super) fn record_failure(stack: &Stack<'_>, size: u64) -> Result<(), backing::Error> {
    stack
        .volume
        .backing
        .update_history(stack.history_key(), &|it| it.growth_failed_at_size = Some(size))
}

fn begin_offline_growth(stack: &Stack<'_>, unmounted: &UnmountedDevice<'_>) -> Result<(), Error> {
    let Volume { id, backing, .. } = stack.volume;
    unmounted.check_can_grow_offline()?;
    backing.check_no_other_writer(id)?;
    // A resize tool accepts only a filesystem that fsck has marked as checked.
    unmounted.repair()?;
    backing.check_no_other_writer(id)?;
    Ok(backing.update_history(stack.history_key(), &|it| it.growth_unfinished = true)?)
}

fn warn_of_failure(stack: &Stack<'_>, error: Error) -> Outcome {
    let is_recorded = matches!(&error, Error::Filesystem(it) if tool_ran_and_failed(it))
        && record_failure(stack, stack.top().node.size()).is_ok();
    let retry = if is_recorded { ", and stays so until blockctl grow --retry" } else { "" };
    Outcome::warn_on_error(&format!("{NOT_GROWN}{retry}"), Err(error))
}

/// A tool that could not start is worth another try at the next stage. One that failed is not.
fn tool_ran_and_failed(error: &filesystem::Error) -> bool {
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
