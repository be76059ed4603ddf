//! Giving a volume the contents of one of its snapshots.

use super::create::{copy_sources, open_snapshot_of};
use super::wipe::check_not_staged;
use crate::backing::{self, PoolEntry, Progress};
use crate::id::VolumeId;
use crate::volume::{Error, Outcome, Volume};

/// Nothing changes if `is_wanted` says no before the copy has ended.
pub fn rollback(
    volume: Volume<'_>,
    snapshot: &VolumeId,
    dry_run: bool,
    progress: &Progress,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Outcome, Error> {
    let (id, pool) = (volume.id, volume.pool()?);
    let mut entry = pool.entry(id)?.ok_or(backing::Error::NoSuchVolume)?;
    check_not_staged(volume)?;
    pool.check_no_other_writer(id)?;
    let source = open_snapshot_of(volume.shared.find(snapshot), id)?;
    // Data that someone has cut short or removed no longer tells how far the volume had grown.
    if entry.size < entry.record.size_bytes {
        let grown = entry.record.requested_bytes.keys().copied().max().unwrap_or(0);
        entry.size = entry.record.size_bytes.max(grown).max(source.entry.size);
    }
    if let Some(difference) = difference(&entry, &source.entry) {
        return Err(Error::SnapshotOfEarlier { snapshot: snapshot.clone(), difference });
    }
    if dry_run {
        return Ok(Outcome::default());
    }

    entry.record.history = source.entry.record.history;
    let draft = pool.replace(id, entry, &source)?;
    copy_sources(volume, vec![(source, &*draft)], progress, is_wanted)?;
    volume.forget_contents();
    draft.commit()?;
    Ok(Outcome::changed(true))
}

/// What a volume keeps for life, or never has less of, and the snapshot's source did not have.
fn difference(volume: &PoolEntry, snapshot: &PoolEntry) -> Option<&'static str> {
    let (ours, its) = (&volume.record, &snapshot.record);
    let comparisons = [
        (ours.encrypted == its.encrypted, "encryption setting"),
        (ours.sector_size == its.sector_size, "sector size"),
        (ours.purpose == its.purpose, "access type or filesystem"),
        (volume.size >= snapshot.size, "size"),
    ];
    comparisons.into_iter().find_map(|(same, what)| (!same).then_some(what))
}
