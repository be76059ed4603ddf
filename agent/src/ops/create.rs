//! Creating volumes and snapshots, empty or as copies.

use super::request::Create;
use crate::backing::{self, PoolEntry, Progress, Purpose, Record, Source};
use crate::filesystem::{Evidence, Filesystem, History, Policy, Refusal, Verdict, verdict};
use crate::id::VolumeId;
use crate::store::unix_seconds;
use crate::volume::{Error, Outcome, Volume, copy};

const DEFAULT_SIZE: u64 = 1 << 30;

pub fn create(
    volume: Volume<'_>,
    want: &Create,
    progress: &Progress,
) -> Result<Outcome<PoolEntry>, Error> {
    let pool = volume.pool()?;
    if let Some(entry) = pool.entry(volume.id)? {
        let difference = difference(&entry, want);
        return confirm_existing(volume, entry, difference);
    }
    let source = want.source.as_ref().map(|id| open_source(volume.shared.get(id))).transpose()?;
    let inherited = source.as_ref().map(|source| &source.entry.record);
    let purpose =
        want.purpose.or(inherited.map(|it| it.purpose)).unwrap_or(Purpose::Filesystem(None));
    let size = choose_size(want, source.as_ref().map(|source| source.entry.size))?;
    if let Purpose::Filesystem(filesystem) = purpose {
        // What the source was created for may not be what it came to hold.
        let is_asked = want.purpose.is_some();
        check_filesystem(filesystem.filter(|_| is_asked), size, source.as_ref())?;
    }
    let record = Record {
        name: want.name.clone(),
        created_unix_seconds: unix_seconds(),
        size_bytes: size,
        sector_size: match inherited {
            Some(source) => source.sector_size,
            None => pool.features()?.sector_size,
        },
        preallocated: want.preallocate,
        purpose,
        source: want.source.clone(),
        claim: want.claim.clone(),
        history: inherited.map_or(History::default(), |source| source.history),
        pending_size_bytes: None,
    };
    build(volume, record, source, progress)
}

pub fn snapshot(
    snapshot: Volume<'_>,
    name: &str,
    source_id: &VolumeId,
    progress: &Progress,
) -> Result<Outcome<PoolEntry>, Error> {
    if let Some(entry) = snapshot.pool()?.entry(snapshot.id)? {
        let differs = entry.record.source.as_ref() != Some(source_id);
        return confirm_existing(snapshot, entry, differs.then_some("source"));
    }
    if source_id.is_snapshot() {
        return Err(Error::NoSuchSource(source_id.clone()));
    }
    let source = open_source(snapshot.shared.get(source_id))?;
    let record = Record {
        name: name.into(),
        created_unix_seconds: unix_seconds(),
        size_bytes: source.entry.size,
        preallocated: false,
        source: Some(source_id.clone()),
        claim: None,
        pending_size_bytes: None,
        ..source.entry.record.clone()
    };
    build(snapshot, record, Some(source), progress)
}

/// Answers a repeated create. `difference` is what it asks for that the first did not.
fn confirm_existing(
    volume: Volume<'_>,
    entry: PoolEntry,
    difference: Option<&'static str>,
) -> Result<Outcome<PoolEntry>, Error> {
    if let Some(difference) = difference {
        return Err(Error::NameTaken(difference));
    }
    volume.pool()?.confirm_created(volume.id, &entry)?;
    Ok(Outcome::changed(false).with_value(entry))
}

fn open_source(source: Volume<'_>) -> Result<Source, Error> {
    source.shared.tools.wait_for_orphan(source.id)?;
    let missing = || Error::NoSuchSource(source.id.clone());
    source.pool().map_err(|_| missing())?.open_source(source.id)?.ok_or_else(missing)
}

fn build(
    volume: Volume<'_>,
    record: Record,
    source: Option<Source>,
    progress: &Progress,
) -> Result<Outcome<PoolEntry>, Error> {
    let draft = volume.pool()?.create(volume.id, record, source.as_ref())?;
    if let Some(source) = source {
        let source_id = source.id.clone();
        let original = volume.shared.get(&source_id);
        copy::copy_consistently(original, &source, volume.id, &*draft, progress)?;
        drop(source);
        original.backing.check_no_other_writer(original.id)?;
        volume.shared.freezer.forget_failed_copy(volume.id)?;
    }
    Ok(Outcome::changed(true).with_value(draft.commit()?))
}

/// Fails if a new volume is too small for its filesystem, or if a copy would hold another one.
fn check_filesystem(
    wanted: Option<Filesystem>,
    size: u64,
    source: Option<&Source>,
) -> Result<(), Error> {
    let Some(source) = source.filter(|source| source.entry.record.history.used) else {
        return Ok(wanted.unwrap_or_default().check_size(size)?);
    };
    // Anything else that is wrong with it is for a stage to find.
    let evidence = wanted.and_then(|_| Evidence::gather(&source.file, None).ok());
    match evidence.map(|evidence| verdict(&evidence, Policy { wanted, ..Policy::default() })) {
        Some(Verdict::Refuse(Refusal::OtherFilesystem { mounts_as: found, wanted, .. })) => {
            Err(Error::UnlikeSource { found, wanted })
        }
        _ => Ok(()),
    }
}

/// `source` is the size of what is copied, if anything is.
fn choose_size(want: &Create, source: Option<u64>) -> Result<u64, Error> {
    let range = want.size;
    let no_size_fits = |bytes| Error::from(backing::Error::NoSizeFits(bytes));
    match (range.required, source) {
        (Some(required), Some(source)) if range.fit(required).is_none_or(|size| size < source) => {
            Err(if required < source {
                Error::SmallerThanSource(source)
            } else {
                no_size_fits(required)
            })
        }
        (Some(required), _) => range.fit(required).ok_or(no_size_fits(required)),
        (None, Some(source)) if range.allows(source) => Ok(source),
        (None, Some(source)) => Err(Error::SmallerThanSource(source)),
        (None, None) => {
            let largest =
                range.limit.map_or(DEFAULT_SIZE, |limit| DEFAULT_SIZE.min(limit - limit % 4096));
            range.fit(largest).ok_or(no_size_fits(1))
        }
    }
}

/// What a repeated create asks for that the first did not.
fn difference(entry: &PoolEntry, want: &Create) -> Option<&'static str> {
    let (record, range) = (&entry.record, want.size);
    let is_its_size = |size| size == record.size_bytes || size == entry.size;
    let same_size = range.required.is_none_or(|it| range.fit(it).is_some_and(is_its_size));
    let same_purpose = match (want.purpose, record.purpose) {
        (None, _) | (Some(Purpose::Filesystem(None)), Purpose::Filesystem(_)) => true,
        (Some(Purpose::Filesystem(Some(wanted))), Purpose::Filesystem(made)) => {
            wanted == made.unwrap_or_default()
        }
        (Some(wanted), made) => wanted == made,
    };
    let comparisons = [
        (record.source == want.source, "source"),
        (same_size && range.allows(record.size_bytes), "size"),
        (same_purpose, "access type or filesystem"),
        (record.preallocated == want.preallocate, "preallocation setting"),
    ];
    comparisons.into_iter().find_map(|(same, what)| (!same).then_some(what))
}
