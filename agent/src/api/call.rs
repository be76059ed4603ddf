//! Runs one call that changes something: queues it, waits for its disk, logs it and counts it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use blockagent_proto::deadline;
use prost::Message;

use tokio::time::{Instant, timeout_at};
use tonic::{Code, Request, Status};

use super::peer::Caller;
use super::{Api, status};
use crate::backing::images::Progress;
use crate::id::{Printable, VolumeId};
use crate::ops::queue::Job;
use crate::threads::Threads;
use crate::volume::{Error, Outcome, Volumes};
use crate::{filesystem, mount};

const DEVICE_TIMEOUT: Duration = Duration::from_secs(60);
/// A disk that grows without announcing it is seen only by asking again.
const RESCAN_INTERVAL: Duration = Duration::from_secs(2);

pub struct Call {
    pub caller: Caller,
    /// When the answer must leave, if the caller has a deadline.
    pub due: Option<Instant>,
    request: Vec<u8>,
}

impl Call {
    pub fn open<T: Message>(request: Request<T>) -> Result<(Self, T), Status> {
        let (metadata, mut extensions, message) = request.into_parts();
        let caller =
            extensions.remove().ok_or(Status::permission_denied("the caller is unknown."))?;
        let due =
            deadline::time_to_answer(&metadata).and_then(|left| Instant::now().checked_add(left));
        Ok((Self { caller, due, request: message.encode_to_vec() }, message))
    }

    pub fn job(&self, operation: &'static str, id: &VolumeId) -> Job {
        Job { request: self.request.clone(), ..Job::internal(operation, id) }
    }

    pub fn require_root(&self) -> Result<(), Status> {
        match self.caller.uid {
            0 => Ok(()),
            uid => Err(Status::permission_denied(format!(
                "this is for root alone, and the caller is uid {uid}. Use sudo."
            ))),
        }
    }
}

/// What an operation gives: how it went, and perhaps more.
pub trait HasOutcome: Clone + Send + Sync + 'static {
    fn done(&self) -> &Outcome;
}

impl HasOutcome for Outcome {
    fn done(&self) -> &Outcome {
        self
    }
}

impl<T: Clone + Send + Sync + 'static> HasOutcome for (Outcome, T) {
    fn done(&self) -> &Outcome {
        &self.0
    }
}

impl Api {
    pub(super) async fn run<T: HasOutcome>(
        &self,
        call: &Call,
        job: Job,
        work: impl Fn(&Volumes, &Progress) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Result<T, Status> {
        let (work, began) = (Arc::new(work), Instant::now());
        let longest = began + DEVICE_TIMEOUT;
        // Any device's event starts another attempt. The last needs time to end, or all that could be
        // said is that it is still running.
        let last_attempt = |due: Instant| began + deadline::less_margin(due - began);
        let give_up = call.due.map_or(longest, |due| last_attempt(due).min(longest));
        let waits = matches!(job.operation, "stage" | "publish" | "expand");
        let mut changes = self.volumes.inventory.changes();
        let mut waited = None;

        // A waiting call holds neither a thread nor its volume's turn, and ends with its caller.
        let result = loop {
            changes.mark_unchanged();
            let (api, work, caller, named) =
                (self.clone(), Arc::clone(&work), call.caller.clone(), job.clone());
            let attempt = move |progress: &Progress| {
                // Work that outlives its call still counts against the caller's budget.
                let counted = caller;
                let started = Instant::now();
                let orphan = api.volumes.tools.wait_for_orphan(&named.id);
                let result =
                    orphan.map_err(Error::from).and_then(|()| work(&api.volumes, progress));
                if !(waits && result.as_ref().is_err_and(Error::awaits_device)) {
                    api.account(
                        &named,
                        counted.uid,
                        started,
                        result.as_ref().map(HasOutcome::done),
                    );
                }
                result.map_err(Arc::new)
            };
            let error = match self.volumes.queue.run(&job, call.due, attempt).await {
                Ok(Err(error)) if waits && error.awaits_device() => error,
                Ok(result) => break result.map_err(|error| status::of(&job.id, &error)),
                Err(error) => break Err(status::of_queue(&job.id, &error)),
            };

            let is_growth = matches!(*error, Error::NotGrown { .. });
            let next =
                if is_growth { give_up.min(Instant::now() + RESCAN_INTERVAL) } else { give_up };
            let changed = timeout_at(next, changes.changed()).await.is_ok();
            waited = Some(began.elapsed()).filter(|_| !is_growth);
            if Instant::now() >= give_up || !changed && next == give_up {
                self.account(&job, call.caller.uid, began, Err(&error));
                break Err(status::of(&job.id, &error));
            }
        };
        if let Some(waited) = waited {
            self.metrics.observe_disk_wait(waited);
        }
        result
    }

    fn account(&self, job: &Job, uid: u32, started: Instant, result: Result<&Outcome, &Error>) {
        let (operation, volume_id, took) = (job.operation, &job.id, started.elapsed());
        let milliseconds = took.as_millis() as u64;
        let code = match result {
            Ok(done) => {
                if done.changed {
                    let formatted = done.formatted.then_some(true);
                    tracing::info!(%volume_id, uid, milliseconds, formatted, operation, "done");
                }
                for warning in &done.warnings {
                    tracing::warn!(%volume_id, uid, operation, "{}", Printable(warning));
                }
                Code::Ok
            }
            Err(error) => {
                let message = match error {
                    // CSI allows secrets in mount options.
                    Error::Mount(mount::Error::Option(_)) => "a mount option was refused".into(),
                    error => error.to_string(),
                };
                tracing::warn!(%volume_id, uid, milliseconds, operation, "failed: {}", Printable(&message));
                if matches!(error, Error::Filesystem(filesystem::Error::Refused { .. })) {
                    self.metrics.count_refusal();
                }
                status::of(volume_id, error).code()
            }
        };
        self.metrics.observe_operation(operation, code, took);
    }

    /// Runs something that only reads, but may block. Few run at once, since a caller that gives up
    /// leaves its thread behind.
    pub(super) async fn read_off_thread<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T, Status> {
        static READERS: LazyLock<Threads> = LazyLock::new(|| Threads::new(8));
        let api = self.clone();
        READERS.run(move || read(&api)).await.ok_or_else(|| {
            Status::unavailable("the call ended without a result. The agent's log has the details.")
        })
    }
}
