//! Runs one call's operation: queues it, and repeats it while it waits for its device.

use std::sync::Arc;
use std::time::Duration;

use blockagent_proto::deadline::less_margin;
use tokio::time::{Instant, timeout_at};

use super::inspect::RunningHealthChecks;
use super::queue::{self, Job, Queue};
use crate::backing::Progress;
use crate::id::VolumeId;
use crate::volume::{Error, Outcome, Volume, Volumes};

/// The longest that a call waits for its device to appear or grow.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(60);
/// A device that grows without a uevent is seen only by asking again.
const RESCAN_INTERVAL: Duration = Duration::from_secs(2);

pub struct Runner {
    pub volumes: Volumes,
    pub queue: Queue,
    pub(super) health: RunningHealthChecks,
}

pub enum CallError {
    /// It is shared by all the calls that joined the operation.
    Failed(Arc<Error>),
    Queue(queue::Error),
}

impl Runner {
    pub fn new(volumes: Volumes) -> Self {
        Self { volumes, queue: Queue::default(), health: RunningHealthChecks::default() }
    }

    /// Runs `work` on the job's volume. Also returns how long the call waited for an absent device.
    ///
    /// `on_end` is told when the work began and how it ended, even if the call has given up by then.
    /// It is kept for as long as the work runs.
    pub async fn run<T: Clone + Send + Sync + 'static>(
        self: &Arc<Self>,
        job: &Job,
        deadline: Option<Instant>,
        work: impl Fn(Volume<'_>, &Progress) -> Result<Outcome<T>, Error> + Send + Sync + 'static,
        on_end: impl Fn(Instant, Result<&Outcome<T>, &Error>) + Send + Sync + 'static,
    ) -> (Result<Outcome<T>, CallError>, Option<Duration>) {
        let (work, on_end, began) = (Arc::new(work), Arc::new(on_end), Instant::now());
        // Any device's event starts another attempt. The last needs time to end, or all that could be
        // said is that it is still running.
        let until_last_attempt = deadline.map(|it| less_margin(it - began));
        let give_up =
            began + until_last_attempt.map_or(DEVICE_TIMEOUT, |it| it.min(DEVICE_TIMEOUT));
        let may_wait = matches!(job.operation, "stage" | "publish" | "expand");
        let mut changes = self.volumes.backings.device_changes();
        let mut waited = None;

        // A waiting call holds neither a thread nor its volume's lock, and ends with its caller.
        let result = loop {
            changes.mark_unchanged();
            let (runner, work, report, id) =
                (Arc::clone(self), Arc::clone(&work), Arc::clone(&on_end), job.id.clone());
            let operation = job.operation;
            let attempt = move |progress: &Progress| {
                let started = Instant::now();
                let orphan = runner.volumes.tools.wait_for_orphan(&id).map_err(Error::from);
                let volume = orphan.and_then(|()| runner.volume_for(operation, &id));
                let result = volume.and_then(|volume| work(volume, progress));
                if !(may_wait && result.as_ref().is_err_and(Error::awaits_device)) {
                    report(started, result.as_ref());
                }
                result.map_err(Arc::new)
            };
            let error = match self.enqueue(job, deadline, attempt).await {
                Ok(Err(error)) if may_wait && error.awaits_device() => error,
                Ok(result) => break result.map_err(CallError::Failed),
                Err(error) => break Err(CallError::Queue(error)),
            };

            let is_growth = matches!(*error, Error::NotGrown { .. });
            let next =
                if is_growth { give_up.min(Instant::now() + RESCAN_INTERVAL) } else { give_up };
            let changed = timeout_at(next, changes.changed()).await.is_ok();
            waited = Some(began.elapsed()).filter(|_| !is_growth);
            if Instant::now() >= give_up || !changed && next == give_up {
                on_end(began, Err(&error));
                break Err(CallError::Failed(error));
            }
        };
        (result, waited)
    }

    /// Runs `work` once, with the job's locks held.
    pub(super) async fn enqueue<T: Clone + Send + Sync + 'static>(
        &self,
        job: &Job,
        deadline: Option<Instant>,
        work: impl FnOnce(&Progress) -> T + Send + 'static,
    ) -> Result<T, queue::Error> {
        let pool = match &job.pool {
            Some(name) => self.volumes.backings.pool_named(name).ok().map(|it| it.name.clone()),
            // A new snapshot is in no pool yet, and its source is.
            None => self.volumes.get(job.others.first().unwrap_or(&job.id)).pool_name(),
        };
        self.queue.run(job, pool, deadline, work).await
    }

    fn volume_for<'a>(&'a self, operation: &str, id: &'a VolumeId) -> Result<Volume<'a>, Error> {
        Ok(match operation {
            // These choose their pool, and must not wait for another.
            "create_volume" | "create_snapshot" | "create_group_snapshot" | "import" => {
                self.volumes.get(id)
            }
            // These are how one gets rid of a volume that is lost.
            "unpublish" | "unstage" | "delete_volume" | "delete_snapshot" => self.volumes.find(id),
            _ => {
                let volume = self.volumes.find(id);
                volume.check_whereabouts()?;
                volume
            }
        })
    }
}
