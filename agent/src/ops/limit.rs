//! Changing a volume's I/O limits, and keeping them in force.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Runner;
use super::maintenance::run_unless_stuck;
use super::request::Limit;
use crate::backing::HistoryKey;
use crate::id::VolumeId;
use crate::limits::{Cgroups, Limits};
use crate::volume::{Error, Outcome, Staged, Volume, Volumes, limits, mounts};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The outcome's value is the limits that the volume has now.
pub fn limit(volume: Volume<'_>, want: Limit) -> Result<Outcome<Limits>, Error> {
    let Volume { id, backing, shared, .. } = volume;
    backing.check_intact(id)?;
    let staged =
        shared.registry.get(id)?.map_or_else(|| mounts::adopt(volume), |it| Ok(Some(it)))?;
    let key = staged.as_ref().map_or(HistoryKey { id, file: None }, Staged::history_key);
    let old = backing.limits(key)?;
    let new = Limits {
        read_iops: want.read_iops.unwrap_or(old.read_iops),
        write_iops: want.write_iops.unwrap_or(old.write_iops),
        read_bytes_per_second: want.read_bytes_per_second.unwrap_or(old.read_bytes_per_second),
        write_bytes_per_second: want.write_bytes_per_second.unwrap_or(old.write_bytes_per_second),
    };
    backing.set_limits(key, new)?;
    let mut outcome = Outcome::changed(new != old);
    if let Some(staged) = staged.filter(|it| it.node().is_some()) {
        // Either way, the kernel never has limits that the registry does not know of.
        if new.is_empty() {
            limits::remove(volume, Some(&staged));
        }
        outcome.changed |= staged.limits != new;
        let staged = Staged { limits: new, ..staged };
        shared.registry.save(&staged)?;
        outcome = outcome.then(limits::apply(&staged));
    }
    Ok(outcome.with_value(new))
}

/// Puts limits back that a crash or another program has lifted, or that a new cgroup lacks, and lifts
/// those of devices that have gone. Never returns.
pub async fn keep_limits(runner: Arc<Runner>) {
    let (mut changes, mut warned) = (runner.volumes.backings.device_changes(), HashSet::new());
    loop {
        let checker = Arc::clone(&runner);
        let ids =
            spawn_blocking(move || in_need_of_repair(&checker.volumes)).await.unwrap_or_default();
        warned.retain(|id| ids.contains(id));
        // A running operation may have lifted them on purpose.
        for id in ids.iter().filter(|id| runner.queue.running_on(id).is_none()) {
            let warnings = run_unless_stuck(&runner, "repair_limits", id, repair).await;
            for warning in warnings.iter().flatten().filter(|_| warned.insert(id.clone())) {
                tracing::warn!(volume_id = %id, "{warning}");
            }
        }
        drop(timeout(CHECK_INTERVAL, changes.changed()).await);
    }
}

fn in_need_of_repair(volumes: &Volumes) -> Vec<VolumeId> {
    let mut limited = volumes.registry.with_limits();
    let Some(Ok(cgroups)) = (!limited.is_empty()).then(Cgroups::find) else { return Vec::new() };
    limited.retain(|staged| limits::need_repair(staged, &cgroups));
    limited.into_iter().map(|staged| staged.id).collect()
}

/// Returns the warnings.
fn repair(volume: Volume<'_>) -> Vec<String> {
    match volume.staged() {
        Some(staged) if staged.node().is_some() => return limits::apply(&staged).warnings,
        Some(staged) => {
            limits::remove(volume, Some(&staged));
            volume
                .shared
                .registry
                .save_if_possible(&Staged { limits: Limits::default(), ..staged });
        }
        None => {}
    }
    Vec::new()
}
