//! Trimming: giving the free space of a mounted sparse volume back to its pool.

use std::time::{Duration, Instant};

use crate::backing::Error::NotTrimmable;
use crate::mount::OpenMount;
use crate::sys::{self, IoContext};
use crate::volume::{Error, Outcome, Problem, SpaceUse, Stack, Staged, Volume, health, limits};

/// A longer trim runs in several parts, so that the volume's other operations need not wait for it.
const MAX_PART_TIME: Duration = Duration::from_secs(2);
/// One ioctl covers a multiple of this, since a filesystem may remember only whole block groups as
/// trimmed.
const GROUP_BYTES: u64 = 128 << 20;
const MAX_IOCTLS: u64 = 1024;
/// An unstage waits for a trim only if it could free this much.
const MIN_GAIN_AT_UNSTAGE: u64 = 32 << 20;

/// The result of one part of a trim.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trimmed {
    pub freed_bytes: u64,
    /// Where the next part starts, unless the trim is complete.
    pub resume_at: Option<u64>,
}

/// Trims one part, from byte `from`, unless a trim could free less than `min_gain` bytes.
pub fn trim(volume: Volume<'_>, from: u64, min_gain: u64) -> Result<Outcome<Trimmed>, Error> {
    let Volume { id, backing, shared, .. } = volume;
    let entry = backing.entry_for_trim(id)?;
    let staged = volume.staged().ok_or(NotTrimmable("not mounted. Mount it first"))?;
    let mount = open_mount_to_trim(volume, &staged)?;
    if from == 0 && shared.trims.possible_gain(id, SpaceUse::of(&entry, &mount)) < min_gain {
        return Ok(Outcome::default());
    }
    backing.check_no_other_writer(id)?;

    let _lifted = limits::lift(Some(&staged));
    let (start, mut at) = (Instant::now(), from);
    if from == 0 {
        // A deleted file's blocks are free only once the journal has the deletion.
        health::sync_filesystem(volume, &mount);
    }
    let before = backing.entry_for_trim(id)?;
    let step = (entry.size / MAX_IOCTLS).max(1).next_multiple_of(GROUP_BYTES);
    while at < entry.size && (at == from || start.elapsed() < MAX_PART_TIME) {
        at = match sys::fs::trim(mount.dir(), at..at + step) {
            // The filesystem ends before its device does.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && at > 0 => entry.size,
            trimmed => trimmed.doing("trim its filesystem").map(|()| at + step)?,
        };
    }
    // FITRIM can return before its discards have ended.
    Stack::reopen(volume, &staged)?.top().wait_for_earlier_requests()?;
    let (after, resume_at) = (backing.entry_for_trim(id)?, (at < entry.size).then_some(at));
    if resume_at.is_none() {
        shared.trims.record(id, SpaceUse::of(&after, &mount));
    }
    let freed_bytes = before.allocated.saturating_sub(after.allocated);
    Ok(Outcome::changed(freed_bytes > 0).with_value(Trimmed { freed_bytes, resume_at }))
}

/// An unmounted volume cannot be trimmed, so this is the last chance. It trims one part at most.
pub(super) fn before_unstage(volume: Volume<'_>) {
    if volume.shared.settings.trim_interval.is_some()
        && volume.backing.is_sparse(volume.id)
        && let Err(error) = trim(volume, 0, MIN_GAIN_AT_UNSTAGE)
        && !matches!(error, Error::Backing(NotTrimmable(_)))
    {
        tracing::warn!(volume_id = %volume.id, "not trimmed: {error}");
    }
}

fn open_mount_to_trim(volume: Volume<'_>, staged: &Staged) -> Result<OpenMount, Error> {
    if staged.filesystem.is_none() {
        return Err(NotTrimmable("raw block, whose free space only its user knows").into());
    } else if staged.read_only {
        return Err(NotTrimmable("mounted read-only. Mount it writable").into());
    }
    // In a damaged filesystem, a block that is marked free may hold data.
    match health::open_staging_mount(volume, staged)? {
        (Some(mount), None) => Ok(mount),
        (_, problem) => {
            Err(Error::Unhealthy(problem.unwrap_or_else(|| Problem::mount_gone(staged))))
        }
    }
}
