//! Describes a volume as the kernel sees it, without taking its turn or changing anything.

use std::path::Path;

use super::{Error, Problem, Staged, Volumes};
use crate::backing::images::{self, Entry};
use crate::device::DeviceStats;
use crate::filesystem::{Condition, Usage};
use crate::id::{Kind, VolumeId};
use crate::mount::{self, OpenMount};

#[derive(Clone, Debug)]
pub struct Report {
    pub id: VolumeId,
    pub size: u64,
    /// `None` for a disk, or if the record cannot be read.
    pub entry: Option<Entry>,
    pub staged: Option<Staged>,
    /// Of the staged device, unless it has gone.
    pub stats: Option<DeviceStats>,
    pub usage: Option<Usage>,
    pub problems: Vec<Problem>,
}

impl Report {
    /// Only what the records say.
    pub fn outline(id: &VolumeId, entry: Option<Entry>, staged: Option<Staged>) -> Self {
        Self {
            id: id.clone(),
            size: entry.as_ref().map_or(0, |it| it.size),
            entry,
            staged,
            stats: None,
            usage: None,
            problems: Vec::new(),
        }
    }

    pub fn set_stats(&mut self, stats: Option<DeviceStats>) {
        self.size = stats.as_ref().map_or(self.size, |stats| stats.size);
        self.stats = stats;
    }
}

impl Volumes {
    /// May block on a sick device. `None` if there is no such volume or snapshot.
    pub fn examine(&self, id: &VolumeId, unrecorded: Option<Staged>) -> Option<Report> {
        let mut problems = Vec::new();
        let (entry, has_pool) = match self.pool.peek(id) {
            Ok(entry) => (entry, true),
            Err(error @ images::Error::Unavailable { .. }) => {
                problems.push(Problem::pool_unavailable(&error));
                (self.pool.cached(id), false)
            }
            Err(error) => {
                problems.push(Problem::damaged_record(error));
                (None, true)
            }
        };
        let staged =
            self.registry.get(id).map_err(|error| problems.push(Problem::damaged_record(error)));
        let mut report = Report::outline(id, entry, staged.ok().flatten().or(unrecorded));
        if report.entry.is_none() && report.staged.is_none() && problems.is_empty() {
            let disk = self.inventory.find(id).ok()?;
            return Some(Report { size: disk.node.size(), ..report });
        }

        if let Some(entry) = report.entry.as_ref().filter(|_| has_pool) {
            problems.extend(
                self.pool.check_image(id, entry).err().as_ref().map(Problem::damaged_image),
            );
            let can_run_out = id.kind() == Kind::Pool && !entry.record.preallocated;
            let space = can_run_out.then(|| self.pool.filesystem_space().ok()).flatten();
            let is_full = space.is_some_and(|it| it.is_full());
            problems.extend(is_full.then(|| Problem::pool_full(self.pool.headroom().as_deref())));
            let low = space.filter(|it| it.is_nearly_full() && report.staged.is_some());
            problems.extend(low.as_ref().map(Problem::pool_nearly_full));
        }
        if let Some(mut staged) = report.staged.take() {
            let recorded = self.registry.peek(id);
            let was_busy = self.queue.running_on(id).is_some();
            let (root, problem) = match self.open_staging(&staged) {
                Err(Error::Mount(mount::Error::Moved { .. })) => {
                    (None, Some(Problem::mount_gone(&staged)))
                }
                opened => {
                    opened.unwrap_or_else(|error| (None, Some(Problem::unexaminable(&error))))
                }
            };
            report.set_stats(staged.device.stats());
            let gone = report.stats.is_none().then(|| Problem::disk_gone(&staged));
            // In the middle of an operation, the record and the kernel differ on purpose.
            let is_settled = !was_busy
                && self.queue.running_on(id).is_none()
                && self.registry.peek(id) == recorded;
            let is_passing = |it: &Problem| {
                it.reason == super::Reason::MountGone
                    || it.reason == super::Reason::DiskGone && id.kind() == Kind::Pool
            };
            problems.extend(gone.or(problem).filter(|problem| is_settled || !is_passing(problem)));
            problems.extend(self.registry.has_failed_writes(id).then(Problem::writes_failed));
            report.usage = root.as_ref().and_then(Usage::of);
            self.prune(&mut staged);
            report.staged = Some(staged);
        }
        Some(Report { problems, ..report })
    }

    /// The staging mount if it can be opened, and what is wrong with it. Neither for raw block.
    pub fn open_staging(
        &self,
        staged: &Staged,
    ) -> Result<(Option<OpenMount>, Option<Problem>), Error> {
        let Some(filesystem) = staged.filesystem else { return Ok((None, None)) };
        let Some(at) = self.staging_mount(staged)? else {
            return Ok((None, Some(Problem::mount_gone(staged))));
        };
        match at.open_mount(staged.device.number) {
            Ok(root) => {
                let condition = Condition::of(&root, filesystem, &staged.device, !staged.read_only);
                Ok((Some(root), Problem::of_filesystem(condition)))
            }
            Err(mount::Error::System(failure))
                if failure.cause.raw_os_error() == Some(libc::EIO) =>
            {
                Ok((None, Problem::of_filesystem(Condition::ShutDown)))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// What the mount table shows of a volume that is at `path` without our having put it there.
    pub fn find_unrecorded(&self, id: &VolumeId, path: &Path) -> Result<Staged, Error> {
        let at = self.expected_at(path)?;
        let found = if at.is_mount()? { self.discover(id)? } else { None };
        found.filter(|staged| staged.is_at(at.path())).ok_or_else(|| Error::NotAt(path.into()))
    }
}
