//! Gives the free space of a mounted sparse volume back to the pool.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::backing::images::Entry;
use crate::filesystem::Usage;
use crate::id::{Kind, VolumeId};
use crate::lock;
use crate::mount::OpenMount;
use crate::sys::{self, Doing};
use crate::volume::{Error, Outcome, Problem, Staged, Volumes};

/// A longer trim goes in several turns, so that the volume's other operations need not wait for it.
const MAX_TURN: Duration = Duration::from_secs(2);
/// One call covers a multiple of this, since ext4 notes which of its groups it has trimmed.
const GROUP_BYTES: u64 = 128 << 20;
const MAX_CALLS: u64 = 1024;
/// What must be there to gain before an unstage is made to wait for it.
const MIN_GAIN_AT_UNSTAGE: u64 = 32 << 20;

pub struct Trimmer {
    /// `None` if the agent never trims by itself.
    pub interval: Option<Duration>,
    after_last_trim: Mutex<HashMap<VolumeId, Footprint>>,
}

impl Trimmer {
    pub fn new(interval: Option<Duration>) -> Self {
        Self { interval, after_last_trim: Mutex::default() }
    }

    pub fn forget(&self, id: &VolumeId) {
        lock(&self.after_last_trim).remove(id);
    }
}

/// What an image takes from the pool, and what its filesystem counts as used. Neither follows from
/// the other: a journal is not counted, and blocks that are only reserved take nothing.
#[derive(Clone, Copy, Default)]
struct Footprint {
    allocated: u64,
    used: u64,
}

impl Footprint {
    fn of(entry: &Entry, root: &OpenMount) -> Self {
        Self { allocated: entry.allocated, used: Usage::of(root).map_or(0, |it| it.used_bytes) }
    }

    /// What was written or freed since then, which is as much as a trim can give back.
    fn change_since(self, earlier: Self) -> u64 {
        self.allocated.saturating_sub(earlier.allocated) + earlier.used.saturating_sub(self.used)
    }
}

/// The result of one turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trimmed {
    pub freed_bytes: u64,
    /// Where the next turn starts, unless the trim is complete.
    pub resume_at: Option<u64>,
}

impl Volumes {
    /// Trims from byte `from` for one turn, unless there is less than `min_gain` to gain.
    pub fn trim(
        &self,
        id: &VolumeId,
        from: u64,
        min_gain: u64,
    ) -> Result<(Outcome, Trimmed), Error> {
        if id.kind() != Kind::Pool {
            return Err(Error::NotTrimmable("a disk, which takes nothing from the pool"));
        }
        let entry = self.entry(id)?;
        if entry.record.preallocated {
            return Err(Error::NotTrimmable("preallocated, and keeps its space"));
        }
        let staged = self.registry.peek(id);
        let staged = staged.ok_or(Error::NotTrimmable("not mounted. Mount it first"))?;
        let root = self.root_to_trim(&staged)?;
        let earlier = lock(&self.trimmer.after_last_trim).get(id).copied().unwrap_or_default();
        if from == 0 && Footprint::of(&entry, &root).change_since(earlier) < min_gain {
            return Ok((Outcome::default(), Trimmed::default()));
        }
        self.pool.check_no_other_writer(id)?;

        let (start, mut at) = (Instant::now(), from);
        if from == 0 {
            // A deleted file's blocks are free only once the journal has the deletion.
            self.sync_filesystem(id, &root);
        }
        let before = self.entry(id)?;
        let step = (entry.size / MAX_CALLS).max(1).next_multiple_of(GROUP_BYTES);
        while at < entry.size && (at == from || start.elapsed() < MAX_TURN) {
            at = match sys::fs::trim(root.dir(), at..at + step) {
                // The filesystem ends before its device does.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) && at > 0 => entry.size,
                trimmed => trimmed.doing("trim its filesystem").map(|()| at + step)?,
            };
        }
        // XFS does not wait for its discards.
        self.open_staged(&staged)?.wait_for_earlier_requests()?;
        let (after, resume_at) = (self.entry(id)?, (at < entry.size).then_some(at));
        if resume_at.is_none() {
            lock(&self.trimmer.after_last_trim).insert(id.clone(), Footprint::of(&after, &root));
        }
        let freed_bytes = before.allocated.saturating_sub(after.allocated);
        Ok((Outcome::changed(freed_bytes > 0), Trimmed { freed_bytes, resume_at }))
    }

    /// An unmounted volume cannot be trimmed, so this is the last chance. It takes one turn at most.
    pub fn trim_before_unstage(&self, id: &VolumeId) {
        let may_gain = |entry: Entry| !entry.record.preallocated;
        if self.trimmer.interval.is_some()
            && self.pool.cached(id).is_some_and(may_gain)
            && let Err(error) = self.trim(id, 0, MIN_GAIN_AT_UNSTAGE)
            && !matches!(error, Error::NotTrimmable(_))
        {
            tracing::warn!(volume_id = %id, "not trimmed: {error}");
        }
    }

    /// Writes the filesystem's cache out, which also tells whether an earlier write has failed.
    pub fn sync_filesystem(&self, id: &VolumeId, root: &OpenMount) {
        if rustix::fs::syncfs(root.dir()).is_err() {
            self.registry.note_failed_writes(id);
        }
    }

    fn root_to_trim(&self, staged: &Staged) -> Result<OpenMount, Error> {
        if staged.filesystem.is_none() {
            return Err(Error::NotTrimmable("raw block, whose free space only its user knows"));
        } else if staged.read_only {
            return Err(Error::NotTrimmable("mounted read-only. Mount it writable"));
        }
        // In a damaged filesystem, a block that is marked free may hold data.
        match self.open_staging(staged)? {
            (Some(root), None) => Ok(root),
            (_, problem) => {
                Err(Error::Unhealthy(problem.unwrap_or_else(|| Problem::mount_gone(staged))))
            }
        }
    }
}
