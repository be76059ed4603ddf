//! Taking a snapshot, or a group of them at one instant.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;
use uuid::Uuid;

use super::create::{build, confirm_existing, copy_sources, find_existing, finish, open_source};
use super::maintenance::run_unless_stuck;
use super::request::Snapshot;
use super::{Runner, delete};
use crate::backing::{Contents, Draft, PoolEntry, Progress, Record, Source};
use crate::crash;
use crate::id::VolumeId;
use crate::store::unix_seconds;
use crate::volume::{Error, Outcome, Report, UnfinishedGroup, Volume, Volumes};

const UNDO_INTERVAL: Duration = Duration::from_secs(10);

pub fn snapshot(
    shared: &Volumes,
    want: &Snapshot,
    progress: &Progress,
) -> Result<Outcome<Report>, Error> {
    let snapshot = beside_source(shared, want);
    if let Some((existing, entry)) = find_finished(snapshot)? {
        let differs = entry.record.source.as_ref() != Some(&want.source);
        return confirm_existing(existing, entry, differs.then_some("source"));
    }
    let source = open_volume(shared, want)?;
    let record = snapshot_record(&want.name, &source, Uuid::new_v4());
    build(snapshot, record, None, Some(source), progress)
}

/// The caller must have the locks of all the snapshots and their sources.
pub fn snapshot_group(
    shared: &Volumes,
    wanted: &[Snapshot],
    progress: &Progress,
) -> Result<Outcome<Vec<Report>>, Error> {
    let snapshots = Vec::from_iter(wanted.iter().map(|want| beside_source(shared, want)));
    let existing = snapshots.iter().map(|&it| find_finished(it)).collect::<Result<Vec<_>, _>>()?;
    if existing.iter().any(Option::is_some) {
        return confirm_group(wanted, existing.into_iter().flatten().collect());
    }

    let instant = Uuid::new_v4();
    let sources = wanted.iter().map(|it| open_volume(shared, it)).collect::<Result<Vec<_>, _>>()?;
    let mut drafts = Vec::new();
    for ((snapshot, want), source) in snapshots.iter().zip(wanted).zip(&sources) {
        let record = snapshot_record(&want.name, source, instant);
        drafts.push(snapshot.pool()?.create(
            snapshot.id,
            record,
            None,
            Contents::CopyOf(source),
        )?);
    }
    let pairs = sources.into_iter().zip(drafts.iter().map(|draft| &**draft)).collect();
    let time = copy_sources(snapshots[0], pairs, progress, &|| true)?;
    drafts.iter_mut().for_each(|draft| draft.record_mut().created_unix_seconds = time);

    let in_pools = snapshots.iter().map(|it| (it.id.clone(), it.pool_name().unwrap_or_default()));
    let group = UnfinishedGroup { instant, snapshots: in_pools.collect() };
    let entries = commit_all(shared, &group, drafts).inspect_err(|_| {
        // If any is left, the record stays for `undo_unfinished_groups`.
        if snapshots.iter().filter(|&&it| !undo(it, instant)).count() == 0 {
            drop(shared.unfinished_groups.remove(instant));
        }
    })?;
    gather(snapshots.into_iter().zip(entries).map(|(it, entry)| finish(it, entry, true)))
}

/// Removes what a crash or a failure has left of a group, from each pool that is available.
pub async fn undo_unfinished_groups(runner: &Arc<Runner>) {
    let lister = Arc::clone(runner);
    let groups = spawn_blocking(move || lister.volumes.unfinished_groups.all()).await;
    for UnfinishedGroup { instant, snapshots } in groups.unwrap_or_default() {
        let mut is_undone = true;
        for (id, pool) in &snapshots {
            is_undone &= undo_if_available(runner, id, pool, instant).await == Some(true);
        }
        if is_undone {
            let remover = Arc::clone(runner);
            drop(spawn_blocking(move || remover.volumes.unfinished_groups.remove(instant)).await);
        }
    }
}

async fn undo_if_available(
    runner: &Arc<Runner>,
    id: &VolumeId,
    pool: &str,
    instant: Uuid,
) -> Option<bool> {
    let pool = Arc::clone(runner.volumes.backings.pool_named(pool).ok()?);
    Arc::clone(&pool).read(|_| Ok(())).await.ok()?;
    let work = move |it: Volume<'_>| undo(it.shared.in_pool(it.id, Some(&pool)), instant);
    run_unless_stuck(runner, "undo_group", id, work).await
}

/// Never returns. A group stays unfinished for as long as one of its pools is unavailable.
pub async fn keep_undoing_groups(runner: Arc<Runner>) {
    loop {
        sleep(crash::shortened(UNDO_INTERVAL)).await;
        undo_unfinished_groups(&runner).await;
    }
}

pub(super) fn snapshot_record(name: &str, source: &Source, instant: Uuid) -> Record {
    let PoolEntry { record, size, .. } = &source.entry;
    Record {
        name: name.into(),
        created_unix_seconds: unix_seconds(),
        size_bytes: *size,
        preallocated: false,
        source: Some(source.id.clone()),
        claim: None,
        pending_size_bytes: None,
        requested_bytes: [(*size, record.request_for(*size))].into(),
        instant: Some(instant),
        ..record.clone()
    }
}

/// A snapshot goes in its source's pool.
fn beside_source<'a>(shared: &'a Volumes, want: &'a Snapshot) -> Volume<'a> {
    shared
        .in_pool(&want.id, shared.find(&want.source).named_pool.or(shared.get(&want.id).named_pool))
}

fn open_volume(shared: &Volumes, want: &Snapshot) -> Result<Source, Error> {
    match want.source.is_snapshot() {
        true => Err(Error::NoSuchSource(want.source.clone())),
        false => open_source(shared.find(&want.source)),
    }
}

/// As [`find_existing`], but first removes a snapshot whose group was never finished.
fn find_finished(snapshot: Volume<'_>) -> Result<Option<(Volume<'_>, PoolEntry)>, Error> {
    let Some((existing, entry)) = find_existing(snapshot)? else { return Ok(None) };
    match entry.record.instant {
        Some(instant) if snapshot.shared.unfinished_groups.contains(instant)? => {
            delete(existing).map(|_| None)
        }
        _ => Ok(Some((existing, entry))),
    }
}

/// Answers a repeated call. What is missing of a group can never be added to it.
fn confirm_group(
    wanted: &[Snapshot],
    existing: Vec<(Volume<'_>, PoolEntry)>,
) -> Result<Outcome<Vec<Report>>, Error> {
    let instant = existing[0].1.record.instant;
    let is_whole = existing.len() == wanted.len() && instant.is_some();
    gather(existing.into_iter().zip(wanted).map(|((snapshot, entry), want)| {
        let Record { source, instant: its_instant, .. } = &entry.record;
        match is_whole && *its_instant == instant && source.as_ref() == Some(&want.source) {
            true => confirm_existing(snapshot, entry, None),
            false => Err(Error::NotOfThisGroup(snapshot.id.clone())),
        }
    }))
}

fn commit_all(
    shared: &Volumes,
    group: &UnfinishedGroup,
    drafts: Vec<Box<dyn Draft + '_>>,
) -> Result<Vec<PoolEntry>, Error> {
    shared.unfinished_groups.add(group)?;
    crash::point("group.recorded");
    let entries = drafts.into_iter().map(Draft::commit).collect::<Result<_, _>>()?;
    crash::point("group.committed");
    shared.unfinished_groups.remove(group.instant)?;
    crash::point("group.finished");
    Ok(entries)
}

/// Removes the snapshot if it is of this group, and that is unfinished. Returns false if that failed.
fn undo(snapshot: Volume<'_>, instant: Uuid) -> bool {
    let undo = || -> Result<(), Error> {
        let entry = snapshot.pool()?.entry(snapshot.id)?;
        // One that is gone may still be in its pool's catalog.
        let is_ours = entry.is_none_or(|it| it.record.instant == Some(instant));
        match is_ours && snapshot.shared.unfinished_groups.contains(instant)? {
            true => delete(snapshot).map(drop),
            false => Ok(()),
        }
    };
    let log = |error: &Error| {
        tracing::warn!(volume_id = %snapshot.id, "its group was never finished, and it cannot be removed yet: {error}");
    };
    undo().inspect_err(log).is_ok()
}

fn gather(
    outcomes: impl Iterator<Item = Result<Outcome<Report>, Error>>,
) -> Result<Outcome<Vec<Report>>, Error> {
    let (mut all, mut reports) = (Outcome::default(), Vec::new());
    for outcome in outcomes {
        let (so_far, report) = all.then(outcome?).take_value();
        all = so_far;
        reports.push(report);
    }
    Ok(all.with_value(reports))
}
