//! Creating volumes, empty or as copies, and the steps that snapshots and imports share with that.

use std::fs::File;

use super::request::Create;
use crate::backing::{
    self, Contents, Draft, PoolEntry, Progress, Purpose, Record, SizeRange, Source,
    choose_sector_size, header_bytes,
};
use crate::filesystem::{Evidence, Filesystem, History, Policy, Refusal, Verdict, verdict};
use crate::id::VolumeId;
use crate::store::unix_seconds;
use crate::volume::copy::{CopyRequest, copy_consistently};
use crate::volume::{Error, Outcome, Report, Volume};

const DEFAULT_SIZE: u64 = 1 << 30;

pub fn create(
    volume: Volume<'_>,
    want: &Create,
    progress: &Progress,
) -> Result<Outcome<Report>, Error> {
    let Volume { id, shared, .. } = volume;
    let named_pool = shared.backings.pool_named(&want.pool)?;
    let (volume, pool) = (shared.in_pool(id, Some(named_pool)), &named_pool.storage);
    if let Some((existing, entry)) = find_existing(volume)? {
        let other_pool = (existing.pool_name() != volume.pool_name()).then_some("pool");
        let difference = other_pool.or(difference(&entry, want, pool.is_thick()));
        return confirm_existing(existing, entry, difference);
    }
    let source = want.source.as_ref().map(|id| open_source(shared.find(id))).transpose()?;
    let inherited = source.as_ref().map(|source| &source.entry.record);
    let purpose =
        want.purpose.or(inherited.map(|it| it.purpose)).unwrap_or(Purpose::Filesystem(None));
    let encrypted = match (want.encrypted, inherited.map(|it| it.encrypted)) {
        (Some(wanted), Some(source_is_encrypted)) if wanted != source_is_encrypted => {
            return Err(Error::EncryptionUnlikeSource { source_is_encrypted });
        }
        (wanted, inherited) => wanted.or(inherited).unwrap_or(false),
    };
    let source_size = source.as_ref().map(|source| SourceSize::of(&source.entry));
    let mut size = choose_size(want.size, source_size)?;
    let inherited_request = source_size.map(|it| it.requested);
    let requested = want.size.required.or(inherited_request).unwrap_or(size);
    if let Purpose::Filesystem(filesystem) = purpose {
        // What the source was created for may not be what it came to hold.
        let wanted = filesystem.filter(|_| want.purpose.is_some());
        match source.as_ref().filter(|source| source.entry.record.history.used) {
            Some(source) => check_same_filesystem(wanted, source)?,
            None => size = raise_to_minimum(size, wanted.unwrap_or_default(), want.size)?,
        }
    }
    let header = header_bytes(encrypted);
    let (size, requested) = (size + header, requested + header);
    let record = Record {
        name: want.name.clone(),
        created_unix_seconds: unix_seconds(),
        size_bytes: size,
        sector_size: choose_sector_size(want.sector_size, purpose, inherited, pool.features()?)
            .map_err(backing::Error::from)?,
        preallocated: want.preallocate,
        purpose,
        source: want.source.clone(),
        claim: want.claim.clone(),
        history: inherited.map_or(History::default(), |source| source.history),
        pending_size_bytes: None,
        requested_bytes: [(size, requested)].into(),
        encrypted,
        limits: want.limits,
        instant: None,
    };
    build(volume, record, want.size.plus(header).limit, source, progress)
}

/// What has this id already: in the pool that `new` is meant for, or in another.
pub(super) fn find_existing(new: Volume<'_>) -> Result<Option<(Volume<'_>, PoolEntry)>, Error> {
    let Volume { id, shared, named_pool, .. } = new;
    for pool in shared.backings.pools_with(id).into_iter().chain(named_pool) {
        let existing = shared.in_pool(id, Some(pool));
        existing.check_whereabouts()?;
        if let Some(entry) = pool.storage.entry(id)? {
            return Ok(Some((existing, entry)));
        }
    }
    Ok(None)
}

/// Answers a repeated create. `difference` is what it asks for that the first did not.
pub(super) fn confirm_existing(
    volume: Volume<'_>,
    entry: PoolEntry,
    difference: Option<&'static str>,
) -> Result<Outcome<Report>, Error> {
    if let Some(difference) = difference {
        return Err(Error::NameTaken(difference));
    }
    volume.pool()?.confirm_created(volume.id, &entry)?;
    finish(volume, entry, false)
}

pub(super) fn finish(
    volume: Volume<'_>,
    entry: PoolEntry,
    changed: bool,
) -> Result<Outcome<Report>, Error> {
    // The volume is there either way, and its pool notes it as soon as it can.
    let noted = volume.named_pool.map_or(Ok(()), |pool| pool.remember(volume.id));
    let warning = Outcome::warn_on_error("its loss could not be reported yet", noted);
    Ok(Outcome::changed(changed).then(warning).with_value(Report::from_records(
        volume,
        Some(entry),
        None,
    )))
}

pub(super) fn open_source(source: Volume<'_>) -> Result<Source, Error> {
    source.shared.tools.wait_for_orphan(source.id)?;
    source.check_whereabouts()?;
    let missing = || Error::NoSuchSource(source.id.clone());
    source.pool().map_err(|_| missing())?.open_source(source.id)?.ok_or_else(missing)
}

pub(super) fn open_snapshot_of(snapshot: Volume<'_>, volume: &VolumeId) -> Result<Source, Error> {
    let not_its =
        || Error::SnapshotOfOther { snapshot: snapshot.id.clone(), volume: volume.clone() };
    let data = if snapshot.id.is_snapshot() { open_source(snapshot) } else { Err(not_its()) }?;
    if data.entry.record.source.as_ref() == Some(volume) { Ok(data) } else { Err(not_its()) }
}

pub(super) fn build(
    volume: Volume<'_>,
    record: Record,
    size_limit: Option<u64>,
    source: Option<Source>,
    progress: &Progress,
) -> Result<Outcome<Report>, Error> {
    let contents = source.as_ref().map_or(Contents::Empty, Contents::CopyOf);
    let mut draft = volume.pool()?.create(volume.id, record, size_limit, contents)?;
    if let Some(source) = source {
        let time = copy_sources(volume, vec![(source, &*draft)], progress, &|| true)?;
        draft.record_mut().created_unix_seconds = time;
    }
    finish(volume, draft.commit()?, true)
}

/// Copies each source into its draft, all at one instant, and closes it. `copy` is what is being
/// made, or the first of several. Returns the time of that instant, in Unix seconds.
pub(super) fn copy_sources(
    copy: Volume<'_>,
    sources: Vec<(Source, &dyn Draft)>,
    progress: &Progress,
    is_wanted: &dyn Fn() -> bool,
) -> Result<u64, Error> {
    let ids = Vec::from_iter(sources.iter().map(|(source, _)| source.id.clone()));
    let originals = Vec::from_iter(ids.iter().map(|id| copy.shared.get(id)));
    let requests = originals.iter().zip(&sources);
    let requests =
        requests.map(|(&volume, (source, draft))| CopyRequest { volume, source, draft: *draft });
    let time = match copy_consistently(&Vec::from_iter(requests), copy.id, progress, is_wanted) {
        _ if !is_wanted() => return Err(Error::Abandoned),
        copied => copied?,
    };
    drop(sources);
    originals.iter().try_for_each(|it| it.backing.check_no_other_writer(it.id))?;
    copy.shared.forget_failed_copy(copy.id)?;
    Ok(time)
}

/// The supported filesystem that is on it, if one is.
pub(super) fn filesystem_on(data: &File) -> Option<Filesystem> {
    match verdict(&Evidence::gather(data, None).ok()?, Policy::default()) {
        Verdict::Use(filesystem, _) => Some(filesystem),
        _ => None,
    }
}

/// Fails if the source holds another filesystem than its copy is asked to have.
fn check_same_filesystem(wanted: Option<Filesystem>, source: &Source) -> Result<(), Error> {
    // Anything else that is wrong with it is for a stage to find.
    let evidence = wanted.and_then(|_| Evidence::gather(&source.file, None).ok());
    match evidence.map(|evidence| verdict(&evidence, Policy { wanted, ..Policy::default() })) {
        Some(Verdict::Refuse(Refusal::OtherFilesystem { mounts_as: found, wanted, .. })) => {
            Err(Error::UnlikeSource { found, wanted })
        }
        _ => Ok(()),
    }
}

fn raise_to_minimum(size: u64, filesystem: Filesystem, range: SizeRange) -> Result<u64, Error> {
    let size = size.max(filesystem.minimum_size());
    match range.allows(size) {
        true => Ok(size),
        false => Err(Error::LimitBelowMinimum { filesystem, minimum: size }),
    }
}

/// Without any LUKS header.
#[derive(Clone, Copy)]
struct SourceSize {
    size: u64,
    requested: u64,
}

impl SourceSize {
    fn of(entry: &PoolEntry) -> Self {
        let requested = entry.record.without_header(entry.record.request_for(entry.size));
        Self { size: entry.usable_size(), requested }
    }
}

/// `source` is what is copied, if anything is. Whatever request was enough for it is enough for a copy.
fn choose_size(range: SizeRange, source: Option<SourceSize>) -> Result<u64, Error> {
    let no_size_fits = |bytes| Error::from(backing::Error::NoSizeFits(bytes));
    match (range.required, source) {
        (Some(required), Some(source)) if required <= source.size => {
            let is_enough = required >= source.requested;
            let rounded = range.fit(required).filter(|&size| size >= source.size);
            rounded
                .or((is_enough && range.allows(source.size)).then_some(source.size))
                .ok_or(Error::SmallerThanSource(source.size))
        }
        (Some(required), _) => range.fit(required).ok_or(no_size_fits(required)),
        (None, Some(source)) if range.allows(source.size) => Ok(source.size),
        (None, Some(source)) => Err(Error::SmallerThanSource(source.size)),
        (None, None) => {
            let largest =
                range.limit.map_or(DEFAULT_SIZE, |limit| DEFAULT_SIZE.min(limit - limit % 4096));
            range.fit(largest).ok_or(no_size_fits(1))
        }
    }
}

/// What a repeated create asks for that the first did not.
fn difference(entry: &PoolEntry, want: &Create, is_thick: bool) -> Option<&'static str> {
    let (record, range) = (&entry.record, want.size.plus(header_bytes(entry.record.encrypted)));
    let is_its_size = |size| size == record.size_bytes || size == entry.size;
    let led_to_its_size = record.request_for(record.size_bytes)..=record.size_bytes;
    let same_size = range.required.is_none_or(|required| {
        led_to_its_size.contains(&required) || range.fit(required).is_some_and(is_its_size)
    });
    let same_purpose = match (want.purpose, record.purpose) {
        (None, _) | (Some(Purpose::Filesystem(None)), Purpose::Filesystem(_)) => true,
        (Some(Purpose::Filesystem(Some(wanted))), Purpose::Filesystem(made)) => {
            wanted == made.unwrap_or_default()
        }
        (Some(wanted), made) => wanted == made,
    };
    let comparisons = [
        (record.source == want.source, "source"),
        (want.encrypted.is_none_or(|it| it == record.encrypted), "encryption setting"),
        (same_size && range.allows(record.size_bytes), "size"),
        (same_purpose, "access type or filesystem"),
        (is_thick || record.preallocated == want.preallocate, "preallocation setting"),
        (want.sector_size.is_none_or(|size| size == record.sector_size), "sector size"),
        (want.limits.is_empty() || want.limits == record.limits, "I/O limit"),
    ];
    comparisons.into_iter().find_map(|(same, what)| (!same).then_some(what))
}
