//! Holding a snapshot open while another process reads it.

use std::fs::File;

use uuid::Uuid;

use super::create::{copy_sources, filesystem_on, open_snapshot_of, open_source};
use super::snapshot::snapshot_record;
use crate::backing::{Contents, PoolEntry, Progress, Purpose, Source};
use crate::id::{VolumeId, digest};
use crate::volume::{Error, Outcome, Report, Volume};

/// The process that reads.
pub trait Reader {
    fn is_there(&self) -> bool;

    /// Returns once it has finished. The operation needs no lock from this call on.
    fn read(&self, source: OpenSnapshot<'_>, base: Option<OpenSnapshot<'_>>) -> Result<(), Error>;
}

pub struct OpenSnapshot<'a> {
    pub report: Report,
    pub file: &'a File,
    pub fingerprint: String,
    pub was_altered: bool,
}

/// `source` is a snapshot, or a volume, of which a snapshot is made and never committed. The caller
/// must have the base's lock too.
pub fn export(
    source: Volume<'_>,
    base: Option<&VolumeId>,
    progress: &Progress,
    reader: &dyn Reader,
) -> Result<Outcome, Error> {
    let shared = source.shared;
    let held = [source.id].into_iter().chain(base).filter(|id| id.is_snapshot());
    let _holds = Vec::from_iter(held.map(|id| shared.exports.hold(id)));
    let data = open_source(source)?;
    let volume =
        if source.id.is_snapshot() { data.entry.record.source.as_ref() } else { Some(source.id) };
    let base_data = base
        .map(|id| open_snapshot_of(shared.find(id), volume.unwrap_or(source.id)))
        .transpose()?;
    let base =
        base_data.as_ref().map(|it| describe_snapshot(shared.get(&it.id), it)).transpose()?;
    if source.id.is_snapshot() {
        return reader
            .read(describe_snapshot(source, &data)?, base)
            .map(|()| Outcome::changed(true));
    }

    let instant = Uuid::new_v4();
    let id = VolumeId::for_snapshot(&instant.to_string());
    let snapshot = shared.in_pool(&id, source.named_pool);
    let mut entry = PoolEntry { record: snapshot_record("", &data, instant), ..data.entry.clone() };
    let draft =
        snapshot.pool()?.create(&id, entry.record.clone(), None, Contents::CopyOf(&data))?;
    let copied = copy_sources(snapshot, vec![(data, &*draft)], progress, &|| reader.is_there());
    // No later call has this id.
    shared.forget_failed_copy(&id)?;
    entry.record.created_unix_seconds = copied?;
    reader.read(describe(snapshot, entry, draft.lend(), false), base)?;
    Ok(Outcome::changed(true))
}

fn describe_snapshot<'a>(
    snapshot: Volume<'_>,
    data: &'a Source,
) -> Result<OpenSnapshot<'a>, Error> {
    Ok(describe(snapshot, data.entry.clone(), &data.file, snapshot.pool()?.was_altered(data)?))
}

fn describe<'a>(
    snapshot: Volume<'_>,
    mut entry: PoolEntry,
    file: &'a File,
    was_altered: bool,
) -> OpenSnapshot<'a> {
    let record = &mut entry.record;
    // Exports hold it, so it must never change. An earlier release's snapshot has no instant.
    let fingerprint = digest(format!(
        "{} {} {} {} {}",
        snapshot.id,
        record.instant.unwrap_or_default(),
        record.created_unix_seconds,
        record.size_bytes,
        record.source.as_ref().map_or("", VolumeId::as_str),
    ));
    if let Purpose::Filesystem(created_for) = record.purpose {
        record.purpose = Purpose::Filesystem(filesystem_on(file).or(created_for));
    }
    let report = Report::from_records(snapshot, Some(entry), None);
    OpenSnapshot { report, file, fingerprint, was_altered }
}
