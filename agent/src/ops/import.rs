//! Making a volume whose data another process writes.

use std::fs::File;

use super::create::{filesystem_on, find_existing, finish};
use super::request::Import;
use crate::backing::{self, Contents, Purpose, Record, choose_sector_size, header_bytes};
use crate::crash;
use crate::filesystem::History;
use crate::store::unix_seconds;
use crate::volume::{Error, Outcome, Report, Volume};

/// The process that writes.
pub trait Writer {
    /// Returns once it has written all of the data. It asks `check_room` as it goes.
    fn write(
        &self,
        file: &File,
        size: u64,
        check_room: &dyn Fn(u64) -> Result<(), backing::Error>,
    ) -> Result<(), Error>;
}

pub fn import(
    volume: Volume<'_>,
    import: &Import,
    writer: &dyn Writer,
) -> Result<Outcome<Report>, Error> {
    let (Volume { id, shared, .. }, want) = (volume, &import.volume);
    let volume = shared.in_pool(id, Some(shared.backings.pool_named(&want.pool)?));
    // What is there may have changed since it was imported, so a repeated call cannot be told "done".
    if find_existing(volume)?.is_some() {
        return Err(Error::AlreadyExists);
    }
    let (pool, encrypted) = (volume.pool()?, want.encrypted.unwrap_or(false));
    let (range, header) = (want.size.plus(header_bytes(encrypted)), header_bytes(encrypted));
    let least = import.size.next_multiple_of(4096);
    let size = range.required.map_or(Some(least), |required| range.fit(required));
    let size = size.filter(|&size| size >= least && range.allows(size));
    let size = size.ok_or(Error::SmallerThanSource(least.saturating_sub(header)))?;
    let mut record = Record {
        name: want.name.clone(),
        created_unix_seconds: unix_seconds(),
        size_bytes: size,
        sector_size: import.sector_size,
        preallocated: want.preallocate,
        purpose: want.purpose.unwrap_or(Purpose::Block),
        source: None,
        claim: want.claim.clone(),
        history: History {
            used: true,
            growth_unfinished: import.needs_check,
            ..History::default()
        },
        pending_size_bytes: None,
        requested_bytes: range.required.map(|required| (size, required)).into_iter().collect(),
        encrypted,
        limits: want.limits,
        instant: None,
    };
    record.sector_size =
        choose_sector_size(want.sector_size, record.purpose, Some(&record), pool.features()?)
            .map_err(backing::Error::from)?;

    let contents = Contents::Imported { data_bytes: import.data_bytes.min(size) };
    let mut draft = pool.create(id, record, range.limit, contents)?;
    writer.write(draft.lend(), size, &|bytes| {
        crash::point("import.writing");
        draft.check_room(bytes)
    })?;
    crash::point("import.written");
    if want.purpose.is_none()
        && let Some(filesystem) = filesystem_on(draft.lend())
    {
        draft.record_mut().purpose = Purpose::Filesystem(Some(filesystem));
    }
    finish(volume, draft.commit()?, true)
}
