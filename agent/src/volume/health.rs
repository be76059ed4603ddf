//! Describes a volume and its health, without taking its lock or changing it.

use super::{Error, Problem, Reason, Staged, Volume, limits, mounts};
use crate::backing::{self, Fault, PoolEntry};
use crate::device::{DeviceStats, mapper};
use crate::filesystem::{Condition, Usage};
use crate::id::VolumeId;
use crate::limits::Limits;
use crate::mount::{self, OpenMount};

#[derive(Clone, Debug)]
pub struct Report {
    pub id: VolumeId,
    /// The name of its pool. `None` for a disk.
    pub pool: Option<String>,
    /// Without the LUKS header of a pool volume.
    pub size: u64,
    /// `None` if the volume is not a pool's, or if its record cannot be read.
    pub entry: Option<PoolEntry>,
    pub staged: Option<Staged>,
    /// `None` unless it is staged and its device is there.
    pub stats: Option<DeviceStats>,
    pub usage: Option<Usage>,
    pub problems: Vec<Problem>,
}

impl Report {
    pub fn from_records(
        volume: Volume<'_>,
        entry: Option<PoolEntry>,
        staged: Option<Staged>,
    ) -> Self {
        let (id, pool, size) = (
            volume.id.clone(),
            volume.pool_name(),
            entry.as_ref().map_or(0, PoolEntry::usable_size),
        );
        Self { id, pool, size, entry, staged, stats: None, usage: None, problems: Vec::new() }
    }

    /// For a volume whose check has timed out. This reads nothing that could hang.
    pub fn unresponsive(volume: Volume<'_>, unrecorded: Option<Staged>) -> Self {
        let (entry, staged) = (volume.backing.cached_entry(volume.id), volume.staged());
        let mut report = Self::from_records(volume, entry, staged.or(unrecorded));
        if let Some(staged) = report.staged.clone() {
            report.read_stats(&staged);
        }
        Self { problems: vec![Problem::unresponsive()], ..report }
    }

    pub fn is_encrypted(&self) -> bool {
        self.entry.as_ref().is_some_and(|it| it.record.encrypted)
            || self.staged.as_ref().is_some_and(|it| it.luks_device.is_some())
    }

    pub fn limits(&self) -> Limits {
        let recorded = self.entry.as_ref().map(|it| it.record.limits);
        recorded.or(self.staged.as_ref().map(|it| it.limits)).unwrap_or_default()
    }

    fn read_stats(&mut self, staged: &Staged) {
        self.stats = staged.device.stats();
        if let Some(luks_device) = &staged.luks_device {
            let both = self.stats.take().zip(luks_device.stats());
            self.stats = both.map(|(top, it)| DeviceStats { direct_io: it.direct_io, ..top });
        }
        self.size = self.stats.as_ref().map_or(self.size, |stats| stats.size);
    }
}

/// May hang on a failing device. `None` if there is no such volume or snapshot. `unrecorded` is what
/// the mount table shows of a volume that has no record, and `is_busy` says whether an operation is
/// running on it.
pub fn check(
    volume: Volume<'_>,
    unrecorded: Option<Staged>,
    is_busy: &dyn Fn() -> bool,
) -> Option<Report> {
    let Volume { id, backing, shared, .. } = volume;
    let (mut entry, mut faults) = backing.describe(id);
    match volume.check_whereabouts() {
        // A delete removes the volume first, and then the node's note of it.
        Err(error @ backing::Error::Lost { .. }) if !is_busy() => {
            faults.insert(0, Fault::Lost(error.to_string()))
        }
        Err(error @ backing::Error::InTwoPools(..)) => {
            faults.push(Fault::InTwoPools(error.to_string()))
        }
        _ => {}
    }
    if matches!(faults[..], [Fault::Lost(_) | Fault::PoolUnavailable(_), ..]) {
        entry = entry.or_else(|| volume.named_pool?.last_entry(id));
    }
    let record = shared.registry.get(id);
    let damaged = record.as_ref().err().map(Problem::damaged_record);
    let staged = record.ok().flatten().or(unrecorded);
    // Nothing writes to a volume that is not staged.
    faults.retain(|fault| staged.is_some() || !matches!(fault, Fault::PoolNearlyFull(_)));
    let problems: Vec<_> = faults.into_iter().map(Problem::from).chain(damaged).collect();

    let report = Report { problems, ..Report::from_records(volume, entry, None) };
    match staged {
        Some(staged) => Some(check_staged(volume, staged, report, is_busy)),
        None if report.entry.is_some() || !report.problems.is_empty() => Some(report),
        None => Some(Report { size: backing.size_without_entry(id)?, ..report }),
    }
}

fn check_staged(
    volume: Volume<'_>,
    mut staged: Staged,
    mut report: Report,
    is_busy: &dyn Fn() -> bool,
) -> Report {
    let (record_before, was_busy) = (volume.staged(), is_busy());
    let (mount, problem) = match open_staging_mount(volume, &staged) {
        Err(Error::Mount(mount::Error::Moved { .. })) => (None, Some(Problem::mount_gone(&staged))),
        opened => opened.unwrap_or_else(|error| (None, Some(Problem::check_failed(&error)))),
    };
    report.read_stats(&staged);
    let is_gone = report.stats.is_none() || mapper::has_lost_a_disk(&staged.storage().last_seen());
    let gone = is_gone.then(|| Problem::device_gone(&staged));
    let not_enforced = limits::problem(&staged, was_busy).filter(|_| !is_gone);

    // In the middle of an operation, the record and the kernel differ on purpose.
    let was_idle = !was_busy && !is_busy() && volume.staged() == record_before;
    let may_be_the_operation = |it: &Problem| {
        it.reason == Reason::MountGone
            || it.reason == Reason::DeviceGone && volume.backing.owns_devices()
    };
    report.problems.extend(gone.or(problem).filter(|it| was_idle || !may_be_the_operation(it)));
    report.problems.extend(not_enforced.filter(|_| was_idle || was_busy));
    let has_failed_writes = volume.shared.registry.has_failed_writes(volume.id);
    report.problems.extend(has_failed_writes.then(Problem::writes_failed));
    report.usage = mount.as_ref().and_then(Usage::of);
    mounts::drop_unmounted_targets(volume, &mut staged);
    Report { staged: Some(staged), ..report }
}

/// The staging mount if it can be opened, and what is wrong with it. Neither for raw block.
pub fn open_staging_mount(
    volume: Volume<'_>,
    staged: &Staged,
) -> Result<(Option<OpenMount>, Option<Problem>), Error> {
    let Some(filesystem) = staged.filesystem else { return Ok((None, None)) };
    let Some(at) = mounts::staging_mount(volume, staged)? else {
        return Ok((None, Some(Problem::mount_gone(staged))));
    };
    match at.open_mount(staged.device.number) {
        Ok(mount) => {
            let condition = Condition::of(&mount, filesystem, &staged.device, !staged.read_only);
            Ok((Some(mount), Problem::of_filesystem(condition)))
        }
        Err(mount::Error::System(failure)) if failure.cause.raw_os_error() == Some(libc::EIO) => {
            Ok((None, Problem::of_filesystem(Condition::ShutDown)))
        }
        Err(error) => Err(error.into()),
    }
}

/// Writes the filesystem's cache out, and records it if this or an earlier write has failed.
pub fn sync_filesystem(volume: Volume<'_>, mount: &OpenMount) {
    if rustix::fs::syncfs(mount.dir()).is_err() {
        volume.shared.registry.record_failed_writes(volume.id);
    }
}
