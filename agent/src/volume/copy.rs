//! Copies a volume or a snapshot as it was at one moment.

use super::{Error, Reason, Staged, Volume, health, limits, mounts};
use crate::backing::{self, Draft, Progress, Source};
use crate::device::{BlockDevice, crypt, loops};
use crate::id::VolumeId;
use crate::mount::{OpenMount, table};

/// Copies `source`, which is `volume`'s data, into the `draft` of `copy_id`. The copy has all that
/// had been written by one moment, and nothing later.
pub fn copy_consistently(
    volume: Volume<'_>,
    source: &Source,
    copy_id: &VolumeId,
    draft: &dyn Draft,
    progress: &Progress,
) -> Result<(), Error> {
    let copy = |may_continue: &dyn Fn() -> bool| draft.copy_from(source, progress, may_continue);
    let recorded = volume.staged();
    let last_seen = recorded.as_ref().and_then(Staged::storage_node);
    let Some(device) = volume.pool()?.source_device(source, last_seen.as_ref())? else {
        let before = source.modified()?;
        copy(&|| true)?;
        return if source.modified()? == before { Ok(()) } else { Err(Error::Torn) };
    };

    // An encrypted volume is copied as it is stored, but is mounted and written through this.
    let device = crypt::find(volume.id)?.map_or(Ok(device), |node| BlockDevice::open(&node))?;
    let staged = recorded.map_or_else(|| mounts::discover(volume), |it| Ok(Some(it)))?;
    // Under a low limit, the freeze would last until the throttled writes were out.
    let lifted = limits::lift(staged.as_ref());
    if let Some(mount) = mount_to_freeze(volume, staged.as_ref(), &device)? {
        let freezer = &volume.shared.freezer;
        let limit = volume.named_pool.map(|pool| pool.freeze_limit).unwrap_or_default();
        let check = || freezer.check_copy_can_succeed(copy_id, draft, source, limit);
        // A copy that is refused at every retry must not flush past the limits each time.
        let checked = lifted.as_ref().map(|_| check()).transpose()?;
        // Writers go on during this, which leaves less for the freeze to flush.
        health::sync_filesystem(volume, &mount);
        let attempt = checked.map_or_else(check, Ok)?;
        if freezer.run_frozen(volume.id, &device, &mount, &attempt, copy)? {
            return Ok(());
        }
    }
    // Kubelet holds raw devices open, so closing one has flushed nothing.
    device.flush()?;
    if draft.shares_blocks() {
        return Ok(copy(&|| true)?);
    }
    let before = device.node.sectors_written_if_idle();
    let is_unchanged = || before.is_some() && device.node.sectors_written_if_idle() == before;
    match copy(&is_unchanged) {
        Ok(()) if is_unchanged() => Ok(()),
        Ok(()) | Err(backing::Error::CopyStopped) => Err(Error::Torn),
        Err(error) => Err(error.into()),
    }
}

/// `None` if no filesystem on the device can have writes in memory.
fn mount_to_freeze(
    volume: Volume<'_>,
    staged: Option<&Staged>,
    device: &BlockDevice,
) -> Result<Option<OpenMount>, Error> {
    if let Some(staged) = staged {
        if staged.filesystem.is_none() || staged.read_only {
            return Ok(None);
        }
        let (mount, problem) = health::open_staging_mount(volume, staged)?;
        if mount.is_some() || problem.is_some_and(|it| it.reason == Reason::FilesystemShutDown) {
            return Ok(mount);
        }
    }
    match table::open_any(device.node.number)? {
        None if !device.can_open_exclusively()? => {
            Err(loops::Error::StillInUse(device.node.clone()).into())
        }
        mount => Ok(mount),
    }
}
