//! What the agent does to mounted volumes unasked: it looks for failed writes, and trims.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::queue::Job;
use super::{Runner, trim};
use crate::backing::{self, NamedPool};
use crate::id::VolumeId;
use crate::volume::{Error, Volume, Volumes, health, limits};

const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// The first scheduled trim comes early, or an agent that restarts often would never make one.
const MAX_WAIT_FOR_FIRST_TRIM: Duration = Duration::from_secs(15 * 60);
/// While free space is low, a volume is trimmed as soon as that could free this much.
const MIN_GAIN_WHEN_LOW: u64 = 4 << 20;
/// A trim lifts a volume's I/O limits, so a limited one gets such a trim only this often.
const MIN_GAP_WHEN_LIMITED: Duration = Duration::from_secs(10 * 60);
/// The kernel itself writes a filesystem's cache out this often.
const SYNC_INTERVAL: Duration = Duration::from_secs(30);
/// A round goes on without a volume that takes longer.
const VOLUME_TIMEOUT: Duration = Duration::from_secs(10);

/// Never returns.
pub async fn maintain(runner: Arc<Runner>) {
    let volumes = &runner.volumes;
    let interval = volumes.settings.trim_interval;
    let mut next_trim = interval.map(|it| Instant::now() + it.min(MAX_WAIT_FOR_FIRST_TRIM));
    // No tracer saw what was written to these while no agent ran.
    let mut mounted_before_start = mounted_writable(volumes);
    let mut next_sync = Instant::now() + SYNC_INTERVAL;
    let mut next_limited_trim = Instant::now();
    loop {
        sleep(interval.map_or(ROUND_INTERVAL, |it| it.min(ROUND_INTERVAL))).await;
        let saver = Arc::clone(&runner);
        drop(spawn_blocking(move || saver.volumes.registry.save_failed_writes()).await);
        for id in mounted_before_start.drain(..) {
            sync(&runner, &id).await;
        }
        let mounted = mounted_writable(volumes);
        if mounted.is_empty() {
            continue;
        }
        let measure = async |pool: Arc<NamedPool>| {
            let space = Arc::clone(&pool).read(|it| Ok(it.space_for_sparse_volumes()?)).await;
            Some((pool.name.clone(), space.ok()??))
        };
        let spaces: Vec<_> =
            volumes.backings.for_each_pool(measure).await.into_iter().flatten().collect();

        if spaces.iter().any(|(_, space)| space.is_full()) || Instant::now() >= next_sync {
            // A sync this often would hold a limited volume's lock for long, or defeat its limits.
            let needs_sync = |id: &&VolumeId| {
                volumes.registry.tracer.stats(id).is_none() && !is_limited(volumes, id)
            };
            for id in mounted.iter().filter(needs_sync) {
                sync(&runner, id).await;
            }
            next_sync = Instant::now() + SYNC_INTERVAL;
        }
        let is_due = next_trim.is_some_and(|it| Instant::now() >= it);
        let may_trim_limited = is_due || Instant::now() >= next_limited_trim;
        for (pool, _) in
            spaces.iter().filter(|(_, it)| interval.is_some() && (is_due || it.needs_trim()))
        {
            for id in mounted.iter().filter(|id| volumes.get(id).pool_name().as_ref() == Some(pool))
            {
                match is_limited(volumes, id) {
                    true if !may_trim_limited => continue,
                    true => next_limited_trim = Instant::now() + MIN_GAP_WHEN_LIMITED,
                    false => {}
                }
                trim_in_parts(&runner, id, if is_due { 0 } else { MIN_GAIN_WHEN_LOW }).await;
            }
        }
        if is_due {
            next_trim = interval.map(|it| Instant::now() + it);
        }
    }
}

fn is_limited(volumes: &Volumes, id: &VolumeId) -> bool {
    volumes.get(id).staged().is_some_and(|it| !it.limits.is_empty())
}

fn mounted_writable(volumes: &Volumes) -> Vec<VolumeId> {
    let staged = volumes.registry.all().into_iter();
    staged.filter(|it| it.filesystem.is_some() && !it.read_only).map(|it| it.id).collect()
}

/// Syncs the filesystem, to detect failed writes on a volume whose latency is not traced.
async fn sync(runner: &Arc<Runner>, id: &VolumeId) {
    let sync = |volume: Volume<'_>| {
        if let Some(Ok((Some(mount), _))) =
            volume.staged().map(|it| health::open_staging_mount(volume, &it))
        {
            let _lifted = limits::lift(volume.staged().as_ref());
            health::sync_filesystem(volume, &mount);
        }
    };
    run_unless_stuck(runner, "sync", id, sync).await;
}

async fn trim_in_parts(runner: &Arc<Runner>, id: &VolumeId, min_gain: u64) {
    let (mut next, mut freed_bytes) = (Some(0), 0);
    while let Some(from) = next {
        let trim_part = move |volume: Volume<'_>| match trim(volume, from, min_gain) {
            Ok(trimmed) => Some(trimmed.value),
            // The volume's health reports these, and they would be logged at every round.
            Err(
                Error::Unhealthy(_)
                | Error::Backing(backing::Error::NotTrimmable(_) | backing::Error::Unavailable(_)),
            ) => None,
            Err(error) => {
                tracing::warn!(volume_id = %volume.id, "not trimmed: {error}");
                None
            }
        };
        let trimmed = run_unless_stuck(runner, "automatic_trim", id, trim_part).await;
        let trimmed = trimmed.flatten().unwrap_or_default();
        (next, freed_bytes) = (trimmed.resume_at, freed_bytes + trimmed.freed_bytes);
    }
    if freed_bytes > 0 {
        tracing::info!(volume_id = %id, freed_bytes, "trimmed");
    }
}

/// Runs `work` with the volume's lock held. `None` if the volume is busy, or does not answer.
pub(super) async fn run_unless_stuck<T: Clone + Send + Sync + 'static>(
    runner: &Arc<Runner>,
    operation: &'static str,
    id: &VolumeId,
    work: impl FnOnce(Volume<'_>) -> T + Send + 'static,
) -> Option<T> {
    if runner.queue.running_on(id).is_some_and(|it| it.started.elapsed() > VOLUME_TIMEOUT) {
        return None;
    }
    let (job, worker, id) = (Job::internal(operation, id), Arc::clone(runner), id.clone());
    let deadline = Instant::now() + VOLUME_TIMEOUT;
    runner.enqueue(&job, Some(deadline), move |_| work(worker.volumes.get(&id))).await.ok()
}
