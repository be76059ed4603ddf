//! Creating and deleting pool volumes and snapshots.

use super::request::Create;
use crate::backing::images::{Entry, Image, Progress, Purpose, Record};
use crate::filesystem::{Evidence, Filesystem, History, Policy, Refusal, Verdict, verdict};
use crate::id::{Kind, VolumeId};
use crate::store::unix_seconds;
use crate::volume::{Error, Outcome, Staged, Volumes};

const DEFAULT_SIZE: u64 = 1 << 30;

impl Volumes {
    pub fn create(
        &self,
        id: &VolumeId,
        want: &Create,
        progress: &Progress,
    ) -> Result<(Outcome, Entry), Error> {
        if let Some(entry) = self.pool.get(id)? {
            let difference = difference(&entry, want);
            return self.exists_already(id, entry, difference);
        }
        let source = want.source.as_ref().map(|source| self.open_source(source)).transpose()?;
        let inherited = source.as_ref().map(|(entry, _)| &entry.record);
        let purpose =
            want.purpose.or(inherited.map(|it| it.purpose)).unwrap_or(Purpose::Filesystem(None));
        let size = size(want, source.as_ref().map(|(entry, _)| entry.size))?;
        if let Purpose::Filesystem(filesystem) = purpose {
            // What the source was created for may not be what it came to hold.
            let is_asked = want.purpose.is_some();
            check_contents(filesystem.filter(|_| is_asked), size, source.as_ref())?;
        }
        let record = Record {
            name: want.name.clone(),
            created_unix_seconds: unix_seconds(),
            size_bytes: size,
            sector_size: match inherited {
                Some(source) => source.sector_size,
                None => self.pool.features()?.sector_size,
            },
            preallocated: want.preallocate,
            purpose,
            source: want.source.clone(),
            claim: want.claim.clone(),
            history: inherited.map_or(History::default(), |source| source.history),
            pending_size_bytes: None,
        };
        self.build(id, record, source, progress)
    }

    pub fn snapshot(
        &self,
        id: &VolumeId,
        name: &str,
        source: &VolumeId,
        progress: &Progress,
    ) -> Result<(Outcome, Entry), Error> {
        if let Some(entry) = self.pool.get(id)? {
            let differs = entry.record.source.as_ref() != Some(source);
            return self.exists_already(id, entry, differs.then_some("source"));
        }
        if source.kind() != Kind::Pool {
            return Err(Error::NoSuchSource(source.clone()));
        }
        let (entry, image) = self.open_source(source)?;
        let record = Record {
            name: name.into(),
            created_unix_seconds: unix_seconds(),
            size_bytes: entry.size,
            preallocated: false,
            source: Some(source.clone()),
            claim: None,
            pending_size_bytes: None,
            ..entry.record.clone()
        };
        self.build(id, record, Some((entry, image)), progress)
    }

    /// Deletes a pool volume or a snapshot.
    pub fn delete(&self, id: &VolumeId) -> Result<Outcome, Error> {
        if id.kind() == Kind::Pool {
            self.check_detached(id)?;
            // A record that cannot be read refuses the delete, which must then change nothing.
            self.pool.get(id)?;
        }
        self.pool.check_present()?;
        self.pool.check_no_other_writer(id)?;
        if id.kind() == Kind::Pool {
            self.registry.remove(id)?;
            self.registry.set_unstaged(id, false)?;
            self.trimmer.forget(id);
            self.failed_checks.forget(id);
        }
        self.freezer.forget(id)?;
        Ok(Outcome::changed(self.pool.delete(id)?))
    }

    pub fn check_detached(&self, id: &VolumeId) -> Result<(), Error> {
        let staged = self.registry.peek(id);
        let last_seen = staged.as_ref().and_then(Staged::node);
        if last_seen.is_none() && !self.pool.contains(id) {
            return Ok(());
        }
        let Some(device) = self.pool.attached(id, last_seen.as_ref())? else { return Ok(()) };
        Err(Error::InUse(staged.map_or(device.node.to_string(), |it| it.describe_location())))
    }

    fn exists_already(
        &self,
        id: &VolumeId,
        entry: Entry,
        difference: Option<&'static str>,
    ) -> Result<(Outcome, Entry), Error> {
        if let Some(difference) = difference {
            return Err(Error::NameTaken(difference));
        }
        self.pool.check_image(id, &entry)?;
        self.pool.confirm(id)?;
        Ok((Outcome::changed(false), entry))
    }

    /// A snapshot never changes, and once it is open its deletion does a restore no harm.
    fn open_source(&self, id: &VolumeId) -> Result<(Entry, Image), Error> {
        self.tools.wait_for_orphan(id)?;
        let missing = || Error::NoSuchSource(id.clone());
        let entry = self.pool.peek(id)?.ok_or_else(missing)?;
        self.pool.check_no_other_writer(id)?;
        let image = self.pool.open_for_reading(id, &entry);
        // A delete spares an open image. This finds one that came before the open.
        match self.pool.peek(id)? {
            Some(again) if again.record == entry.record => Ok((entry, image?)),
            _ => Err(missing()),
        }
    }

    fn build(
        &self,
        id: &VolumeId,
        record: Record,
        source: Option<(Entry, Image)>,
        progress: &Progress,
    ) -> Result<(Outcome, Entry), Error> {
        let source_id = record.source.clone();
        let draft =
            self.pool.draft(id, record, source.as_ref().map(|(entry, image)| (entry, image)))?;
        if let Some((source_id, (_, image))) = source_id.zip(source) {
            self.copy_at_rest(&source_id, &image, &draft, progress)?;
            drop(image);
            self.pool.check_no_other_writer(&source_id)?;
            self.freezer.forget(id)?;
        }
        Ok((Outcome::changed(true), draft.commit()?))
    }
}

/// A copy has its source's filesystem, whatever it is asked to have.
fn check_contents(
    wanted: Option<Filesystem>,
    size: u64,
    source: Option<&(Entry, Image)>,
) -> Result<(), Error> {
    let Some((_, image)) = source.filter(|(entry, _)| entry.record.history.used) else {
        return Ok(wanted.unwrap_or_default().check_size(size)?);
    };
    // Anything else that is wrong with it is for a stage to find.
    let evidence = wanted.and_then(|_| Evidence::gather(&image.file, None).ok());
    match evidence.map(|evidence| verdict(&evidence, Policy { wanted, ..Policy::default() })) {
        Some(Verdict::Refuse(Refusal::OtherFilesystem { found, wanted })) => {
            Err(Error::UnlikeSource { found, wanted })
        }
        _ => Ok(()),
    }
}

fn size(want: &Create, source: Option<u64>) -> Result<u64, Error> {
    let range = want.size;
    match (range.required, source) {
        (Some(required), Some(source)) if range.fit(required).is_none_or(|size| size < source) => {
            Err(if required < source {
                Error::SmallerThanSource(source)
            } else {
                Error::NoSizeFits(required)
            })
        }
        (Some(required), _) => range.fit(required).ok_or(Error::NoSizeFits(required)),
        (None, Some(source)) if range.allows(source) => Ok(source),
        (None, Some(source)) => Err(Error::SmallerThanSource(source)),
        (None, None) => {
            let largest =
                range.limit.map_or(DEFAULT_SIZE, |limit| DEFAULT_SIZE.min(limit - limit % 4096));
            range.fit(largest).ok_or(Error::NoSizeFits(1))
        }
    }
}

/// What a repeated create asks for that the first did not.
fn difference(entry: &Entry, want: &Create) -> Option<&'static str> {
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
