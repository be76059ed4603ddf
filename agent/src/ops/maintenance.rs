//! What the agent does unasked: it watches the pool, notes failed writes, and trims.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::queue::Job;
use crate::backing::images;
use crate::id::{Kind, VolumeId};
use crate::volume::{Error, Staged, Volumes};

const POOL_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// The first scheduled trim comes early, or an agent that restarts often would never make one.
const MAX_WAIT_FOR_FIRST_TRIM: Duration = Duration::from_secs(15 * 60);
/// What must be there to gain for a trim when the pool runs low.
const MIN_GAIN_WHEN_LOW: u64 = 4 << 20;
/// The kernel itself writes a filesystem's cache out this often.
const SYNC_INTERVAL: Duration = Duration::from_secs(30);
/// A round goes on without a volume that takes longer.
const VOLUME_TIMEOUT: Duration = Duration::from_secs(10);

impl Volumes {
    /// Reads the pool if it has just appeared, lets go of it if it has gone or shut down, and keeps
    /// its headroom.
    pub async fn check_pool(self: &Arc<Self>) {
        // The pool logs its own comings and goings, and the doctor names any other fault.
        drop(self.read_pool(|pool| pool.restore_headroom()).await);
    }

    pub async fn watch_pool(self: Arc<Self>) {
        loop {
            sleep(POOL_CHECK_INTERVAL).await;
            self.check_pool().await;
        }
    }

    /// The tracer's counts go with the agent, so they are noted for the next one.
    pub fn note_failed_writes(&self) {
        for id in self.registry.ids() {
            self.registry.has_failed_writes(&id);
        }
    }

    pub async fn maintain_volumes(self: Arc<Self>) {
        let interval = self.trimmer.interval;
        let mut next_trim = interval.map(|it| Instant::now() + it.min(MAX_WAIT_FOR_FIRST_TRIM));
        // No tracer saw what was written to these while no agent ran.
        let mut inherited = self.mounted_writable();
        let mut next_sync = Instant::now() + SYNC_INTERVAL;
        loop {
            sleep(interval.map_or(ROUND_INTERVAL, |it| it.min(ROUND_INTERVAL))).await;
            let volumes = Arc::clone(&self);
            drop(spawn_blocking(move || volumes.note_failed_writes()).await);
            for staged in inherited.drain(..) {
                self.sync_in_turn(&staged.id).await;
            }
            let mounted = self.mounted_writable();
            if mounted.is_empty() {
                continue;
            }
            let space = self.read_pool(|pool| Ok(pool.filesystem_space()?)).await.ok();

            if space.is_some_and(|it| it.is_full()) || Instant::now() >= next_sync {
                for staged in mounted.iter().filter(|it| self.tracer().stats(&it.id).is_none()) {
                    self.sync_in_turn(&staged.id).await;
                }
                next_sync = Instant::now() + SYNC_INTERVAL;
            }
            let is_due = next_trim.is_some_and(|it| Instant::now() >= it);
            if interval.is_some() && space.is_some_and(|it| is_due || it.is_low()) {
                for staged in mounted.iter().filter(|it| it.id.kind() == Kind::Pool) {
                    self.trim_in_turns(&staged.id, if is_due { 0 } else { MIN_GAIN_WHEN_LOW })
                        .await;
                }
            }
            if is_due {
                next_trim = interval.map(|it| Instant::now() + it);
            }
        }
    }

    fn mounted_writable(&self) -> Vec<Staged> {
        let mut mounted = self.staged();
        mounted.retain(|it| it.filesystem.is_some() && !it.read_only);
        mounted
    }

    /// Only a sync tells of failed writes that no tracer has counted.
    async fn sync_in_turn(self: &Arc<Self>, id: &VolumeId) {
        let sync = |volumes: &Self, id: &VolumeId| {
            let staged = volumes.registry.peek(id);
            if let Some(Ok((Some(root), _))) = staged.map(|it| volumes.open_staging(&it)) {
                volumes.sync_filesystem(id, &root);
            }
        };
        self.in_turn("sync", id, sync).await;
    }

    async fn trim_in_turns(self: &Arc<Self>, id: &VolumeId, min_gain: u64) {
        let (mut next, mut freed_bytes) = (Some(0), 0);
        while let Some(from) = next {
            let trim = move |volumes: &Self, id: &VolumeId| match volumes.trim(id, from, min_gain) {
                Ok((_, trimmed)) => Some(trimmed),
                // Its health says as much, and a pool that is low would repeat this at every round.
                Err(
                    Error::NotTrimmable(_)
                    | Error::Unhealthy(_)
                    | Error::Pool(images::Error::Unavailable { .. }),
                ) => None,
                Err(error) => {
                    tracing::warn!(volume_id = %id, "not trimmed: {error}");
                    None
                }
            };
            let trimmed =
                self.in_turn("automatic_trim", id, trim).await.flatten().unwrap_or_default();
            (next, freed_bytes) = (trimmed.resume_at, freed_bytes + trimmed.freed_bytes);
        }
        if freed_bytes > 0 {
            tracing::info!(volume_id = %id, freed_bytes, "trimmed");
        }
    }

    /// `None` if the volume is busy, or does not answer.
    async fn in_turn<T: Clone + Send + Sync + 'static>(
        self: &Arc<Self>,
        operation: &'static str,
        id: &VolumeId,
        work: impl FnOnce(&Self, &VolumeId) -> T + Send + 'static,
    ) -> Option<T> {
        if self.queue.running_on(id).is_some_and(|it| it.started.elapsed() > VOLUME_TIMEOUT) {
            return None;
        }
        let (job, volumes, id) = (Job::internal(operation, id), Arc::clone(self), id.clone());
        let due = Instant::now() + VOLUME_TIMEOUT;
        self.queue.run(&job, Some(due), move |_| work(&volumes, &id)).await.ok()
    }
}
