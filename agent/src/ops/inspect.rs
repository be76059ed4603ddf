//! Gets reports on volumes without ever waiting long for one that hangs.
//!
//! Each volume has at most one health check running, which later callers share. So a hung device
//! holds one thread however often it is asked about.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Runner;
use super::queue::Job;
use crate::id::VolumeId;
use crate::threads::Threads;
use crate::volume::{Error, Problem, Report, Staged, health, mounts};
use crate::{backing, crash, lock};

/// How long a check may take before its volume counts as unresponsive: in a list, and alone.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);
const INSPECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A list checks this many volumes at once, which needs few threads. A check that has run for
/// [`SLOW_CHECK`] no longer counts.
const CHECKS_AT_ONCE: usize = 8;
const SLOW_CHECK: Duration = Duration::from_millis(10);
/// An operation that has run for this long is reported as a problem, unless it is still copying.
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// The health checks that are running now. A finished check's result is not kept.
#[derive(Default)]
pub(super) struct RunningHealthChecks(Mutex<HashMap<VolumeId, HealthCheck>>);

#[derive(Clone)]
struct HealthCheck {
    started: Instant,
    /// `None` while it runs.
    result: watch::Receiver<Option<CheckResult>>,
}

/// `None` if there is no such volume.
type CheckResult = Option<Report>;

impl HealthCheck {
    fn result_if_finished(&self) -> Option<CheckResult> {
        self.result.borrow().clone()
    }

    /// `None` if it has not finished by the deadline.
    async fn wait(&mut self, deadline: Instant) -> Option<CheckResult> {
        timeout_at(deadline, self.result.wait_for(Option::is_some)).await.ok()?.ok()?.clone()
    }
}

/// Takes a check out of the cache when it ends, even if it panics.
struct CheckGuard(Arc<Runner>, VolumeId);

impl Drop for CheckGuard {
    fn drop(&mut self) {
        lock(&self.0.health.0).remove(&self.1);
    }
}

impl Runner {
    /// Leaves out the volumes that no longer exist.
    pub async fn reports(self: &Arc<Self>, ids: Vec<VolumeId>) -> Vec<Report> {
        let mut reports = Vec::new();
        self.each_report(ids, |report| reports.push(report)).await;
        reports
    }

    /// Passes the reports to `take` in order, each while the next are being gathered.
    pub async fn each_report(self: &Arc<Self>, ids: Vec<VolumeId>, mut take: impl FnMut(Report)) {
        let mut checks: VecDeque<(VolumeId, HealthCheck)> = VecDeque::new();
        for id in ids {
            if let Some(earlier) = checks.len().checked_sub(CHECKS_AT_ONCE)
                && self.health_threads(&id).has_idle_thread()
            {
                let (_, check) = &mut checks[earlier];
                check.wait(check.started + SLOW_CHECK).await;
            }
            let check = self.start_or_join_check(&id, None);
            checks.push_back((id, check));
            while let Some((id, check)) = checks.front()
                && let Some(result) = check.result_if_finished()
            {
                self.finish_report(id, Some(result), None).into_iter().for_each(&mut take);
                checks.pop_front();
            }
        }
        for (id, mut check) in checks {
            let result = check.wait(check.started + LIST_TIMEOUT).await;
            self.finish_report(&id, result, None).into_iter().for_each(&mut take);
        }
    }

    /// With a path, fails unless the volume is staged or published there.
    pub async fn inspect(
        self: &Arc<Self>,
        id: &VolumeId,
        path: Option<PathBuf>,
        deadline: Option<Instant>,
    ) -> Result<Report, Error> {
        let is_recorded =
            |path: &&PathBuf| self.volumes.get(id).staged().is_some_and(|it| it.is_at(path));
        let unrecorded = match path.as_ref().filter(|path| !is_recorded(path)) {
            Some(path) => Some(self.discover_at(id, path.clone(), deadline).await?),
            None => None,
        };
        let asked = Instant::now();
        let result = loop {
            let mut check = self.start_or_join_check(id, unrecorded.clone());
            let result = check.wait(inspect_deadline(check.started, deadline)).await;
            // One that began earlier may have missed a change that this caller knows of.
            if result.is_none() || check.started >= asked {
                break result;
            }
        };
        if let (Some(path), Some(report), None) = (path, &result, &unrecorded) {
            let staged = report.as_ref().and_then(|report| report.staged.as_ref());
            staged.filter(|staged| staged.is_at(&path)).ok_or(Error::NotAt(path))?;
        }
        let report = self.finish_report(id, result, unrecorded);
        if report.as_ref().is_none_or(|it| it.staged.is_none()) {
            self.volumes.backings.check_present(id).await?;
        }
        Ok(report.ok_or(backing::Error::NoSuchVolume)?)
    }

    /// Finds a volume at a path that its record, if it has one, does not show.
    async fn discover_at(
        self: &Arc<Self>,
        id: &VolumeId,
        path: PathBuf,
        deadline: Option<Instant>,
    ) -> Result<Staged, Error> {
        let (runner, sought) = (Arc::clone(self), id.clone());
        let discover = move || mounts::discover_at(runner.volumes.find(&sought), &path);
        let found = self.health_threads(id).run(discover);
        let found = timeout_at(inspect_deadline(Instant::now(), deadline), found).await;
        let found = found.ok().flatten().ok_or(Error::NoAnswer)??;
        self.adopt_if_idle(id).await;
        Ok(found)
    }

    /// Kubelet asks for stats every minute, so this is how a volume that another driver mounted
    /// comes to have metrics.
    async fn adopt_if_idle(self: &Arc<Self>, id: &VolumeId) {
        if self.volumes.get(id).staged().is_some() || self.queue.running_on(id).is_some() {
            return;
        }
        let (job, runner, id) = (Job::internal("adopt", id), Arc::clone(self), id.clone());
        let adopt = move |_: &_| {
            if matches!(runner.volumes.registry.get(&id), Ok(None))
                && let Err(error) = mounts::adopt(runner.volumes.find(&id))
            {
                tracing::warn!(volume_id = %id, "cannot adopt its mounts: {error}");
            }
        };
        drop(self.enqueue(&job, Some(Instant::now() + LIST_TIMEOUT), adopt).await);
    }

    fn start_or_join_check(
        self: &Arc<Self>,
        id: &VolumeId,
        unrecorded: Option<Staged>,
    ) -> HealthCheck {
        let (finish, result) = watch::channel(None);
        let check = HealthCheck { started: Instant::now(), result };
        {
            let mut running = lock(&self.health.0);
            if let Some(earlier) = running.get(id) {
                return earlier.clone();
            }
            running.insert(id.clone(), check.clone());
        }
        let guard = CheckGuard(Arc::clone(self), id.clone());
        tokio::spawn(self.health_threads(id).run(move || {
            let CheckGuard(runner, id) = &guard;
            let is_busy = || runner.queue.running_on(id).is_some();
            let report = health::check(runner.volumes.find(id), unrecorded, &is_busy);
            drop(guard);
            finish.send_replace(Some(report));
        }));
        check
    }

    /// Adds what only the caller knows: that the check timed out, or that an operation is stuck.
    fn finish_report(
        &self,
        id: &VolumeId,
        result: Option<CheckResult>,
        unrecorded: Option<Staged>,
    ) -> Option<Report> {
        let mut report = result
            .unwrap_or_else(|| Some(Report::unresponsive(self.volumes.get(id), unrecorded)))?;
        let running = self.queue.running_on(id);
        let limit = crash::shortened(STUCK_AFTER);
        let stuck = running
            .filter(|it| it.started.elapsed() > limit && !it.progress.has_advanced_within(limit));
        report
            .problems
            .extend(stuck.map(|it| Problem::stuck(it.job.operation, it.started.elapsed())));
        report.problems.sort_by_key(|problem| problem.reason);
        Some(report)
    }

    fn health_threads<'a>(&'a self, id: &'a VolumeId) -> &'a Threads {
        self.volumes.get(id).backing.health_threads()
    }
}

fn inspect_deadline(start: Instant, callers: Option<Instant>) -> Instant {
    let limit = start + INSPECT_TIMEOUT;
    callers.map_or(limit, |callers| callers.min(limit))
}
