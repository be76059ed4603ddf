//! Gets reports without ever waiting long for a sick volume.
//!
//! Each volume has at most one look under way, which later callers share. So a hung device holds
//! one thread however often it is asked about.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::queue::Job;
use crate::id::{Kind, VolumeId};
use crate::threads::Threads;
use crate::volume::{Error, Problem, Report, Staged, Volumes};
use crate::{crash, lock};

/// How long a look may take before its volume counts as unresponsive: in a list, and alone.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);
const INSPECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A list looks at this many volumes at once, which needs few threads, but moves on past any that
/// has had its head start.
const AT_ONCE: usize = 8;
const HEAD_START: Duration = Duration::from_millis(10);
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// For each kind of volume, so that a hung pool leaves threads for the disks and for operations.
const MAX_THREADS: usize = 128;

pub struct HealthCache {
    under_way: Mutex<HashMap<VolumeId, Look>>,
    pool_threads: Threads,
    disk_threads: Threads,
}

impl Default for HealthCache {
    fn default() -> Self {
        let threads = || Threads::new(MAX_THREADS);
        Self { under_way: Mutex::default(), pool_threads: threads(), disk_threads: threads() }
    }
}

impl HealthCache {
    fn threads(&self, id: &VolumeId) -> &Threads {
        if id.kind() == Kind::Disk { &self.disk_threads } else { &self.pool_threads }
    }
}

#[derive(Clone)]
struct Look {
    started: Instant,
    result: watch::Receiver<Option<Option<Report>>>,
}

impl Look {
    fn if_over(&self) -> Option<Option<Report>> {
        self.result.borrow().clone()
    }

    /// `None` if it is not over by `due`.
    async fn wait(&mut self, due: Instant) -> Option<Option<Report>> {
        timeout_at(due, self.result.wait_for(Option::is_some)).await.ok()?.ok()?.clone()
    }
}

/// Ends a look, even one that panics.
struct Looking(Arc<Volumes>, VolumeId);

impl Drop for Looking {
    fn drop(&mut self) {
        lock(&self.0.looks.under_way).remove(&self.1);
    }
}

impl Volumes {
    /// Pool volumes and staged disks, in order.
    pub fn ids(&self, kind: Option<Kind>) -> Vec<VolumeId> {
        let mut ids = self.pool.ids(Kind::Pool);
        ids.extend(self.registry.ids());
        ids.retain(|id| kind.is_none_or(|kind| id.kind() == kind));
        ids.sort();
        ids.dedup();
        ids
    }

    /// Leaves out those that have gone.
    pub async fn reports(self: &Arc<Self>, ids: Vec<VolumeId>) -> Vec<Report> {
        let mut reports = Vec::new();
        self.each_report(ids, |report| reports.push(report)).await;
        reports
    }

    /// Hands the reports over in order, each while the next are being gathered.
    pub async fn each_report(self: &Arc<Self>, ids: Vec<VolumeId>, mut take: impl FnMut(Report)) {
        let mut looks: VecDeque<(VolumeId, Look)> = VecDeque::new();
        for id in ids {
            if let Some(earlier) = looks.len().checked_sub(AT_ONCE)
                && self.looks.threads(&id).has_spare()
            {
                let (_, look) = &mut looks[earlier];
                look.wait(look.started + HEAD_START).await;
            }
            let look = self.look(&id, None);
            looks.push_back((id, look));
            while let Some((id, look)) = looks.front()
                && let Some(result) = look.if_over()
            {
                self.conclude(id, Some(result), None).into_iter().for_each(&mut take);
                looks.pop_front();
            }
        }
        for (id, mut look) in looks {
            let result = look.wait(look.started + LIST_TIMEOUT).await;
            self.conclude(&id, result, None).into_iter().for_each(&mut take);
        }
    }

    /// With a path, fails unless the volume is staged or published there.
    pub async fn inspect(
        self: &Arc<Self>,
        id: &VolumeId,
        path: Option<PathBuf>,
        due: Option<Instant>,
    ) -> Result<Report, Error> {
        let is_recorded = |path: &&PathBuf| self.registry.peek(id).is_some_and(|it| it.is_at(path));
        let unrecorded = match path.as_ref().filter(|path| !is_recorded(path)) {
            Some(path) => Some(self.seek(id, path.clone(), due).await?),
            None => None,
        };
        let asked = Instant::now();
        let result = loop {
            let mut look = self.look(id, unrecorded.clone());
            let result = look.wait(patience_from(look.started, due)).await;
            // One that began earlier may have missed a change that this caller knows of.
            if result.is_none() || look.started >= asked {
                break result;
            }
        };
        if let (Some(path), Some(report), None) = (path, &result, &unrecorded) {
            let staged = report.as_ref().and_then(|report| report.staged.as_ref());
            staged.filter(|staged| staged.is_at(&path)).ok_or(Error::NotAt(path))?;
        }
        let report = self.conclude(id, result, unrecorded);
        if id.kind() == Kind::Pool && report.as_ref().is_none_or(|it| it.staged.is_none()) {
            // Only the pool can say whether there is such a volume.
            self.read_pool(|_| Ok(())).await?;
        }
        report.ok_or(Error::NoSuchVolume)
    }

    /// Finds a volume at a path that its record, if it has one, does not show.
    async fn seek(
        self: &Arc<Self>,
        id: &VolumeId,
        path: PathBuf,
        due: Option<Instant>,
    ) -> Result<Staged, Error> {
        let (volumes, sought) = (Arc::clone(self), id.clone());
        let found = self.looks.threads(id).run(move || volumes.find_unrecorded(&sought, &path));
        let found = timeout_at(patience_from(Instant::now(), due), found).await;
        let found = found.ok().flatten().ok_or(Error::NoAnswer)??;
        self.adopt_if_idle(&found).await;
        Ok(found)
    }

    /// Kubelet asks for stats every minute, so this is how a volume that another driver mounted
    /// comes to have metrics.
    async fn adopt_if_idle(self: &Arc<Self>, found: &Staged) {
        let id = found.id.clone();
        if self.registry.peek(&id).is_some() || self.queue.running_on(&id).is_some() {
            return;
        }
        let job = Job::internal("adopt", &id);
        let volumes = Arc::clone(self);
        let adopt = move |_: &_| {
            if matches!(volumes.registry.get(&id), Ok(None))
                && let Err(error) = volumes.adopt(&id)
            {
                tracing::warn!(volume_id = %id, "cannot adopt its mounts: {error}");
            }
        };
        drop(self.queue.run(&job, Some(Instant::now() + LIST_TIMEOUT), adopt).await);
    }

    fn look(self: &Arc<Self>, id: &VolumeId, unrecorded: Option<Staged>) -> Look {
        let (finish, result) = watch::channel(None);
        let look = Look { started: Instant::now(), result };
        {
            let mut looks = lock(&self.looks.under_way);
            if let Some(under_way) = looks.get(id) {
                return under_way.clone();
            }
            looks.insert(id.clone(), look.clone());
        }
        let looking = Looking(Arc::clone(self), id.clone());
        tokio::spawn(self.looks.threads(id).run(move || {
            let report = looking.0.examine(&looking.1, unrecorded);
            drop(looking);
            finish.send_replace(Some(report));
        }));
        look
    }

    fn conclude(
        &self,
        id: &VolumeId,
        result: Option<Option<Report>>,
        unrecorded: Option<Staged>,
    ) -> Option<Report> {
        let mut report = result.unwrap_or_else(|| {
            let staged = self.registry.peek(id).or(unrecorded);
            let mut outline = Report::outline(id, self.pool.cached(id), staged);
            outline.set_stats(outline.staged.as_ref().and_then(|it| it.device.stats()));
            Some(Report { problems: vec![Problem::unresponsive()], ..outline })
        })?;
        let stuck = self
            .queue
            .running_on(id)
            .filter(|running| running.started.elapsed() > crash::shortened(STUCK_AFTER));
        report
            .problems
            .extend(stuck.map(|it| Problem::stuck(it.job.operation, it.started.elapsed())));
        report.problems.sort_by_key(|problem| problem.reason);
        Some(report)
    }
}

fn patience_from(start: Instant, due: Option<Instant>) -> Instant {
    let limit = start + INSPECT_TIMEOUT;
    due.map_or(limit, |due| due.min(limit))
}
