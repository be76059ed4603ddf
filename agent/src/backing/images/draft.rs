//! A volume or snapshot that is being built. Unless it is committed, it leaves nothing behind.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};

use super::image::classify;
use super::space::{Reservation, SpaceNeeded};
use super::{Entry, Error, Image, Pool, Record};
use crate::crash;
use crate::id::{Kind, VolumeId};
use crate::store::{self, Durability};
use crate::sys::Failure;

pub struct Draft<'a> {
    pub(super) pool: &'a Pool,
    /// It is filled by reflink, which takes one atomic step.
    pub shares_blocks: bool,
    /// `None` only while dropping.
    image: Option<Image>,
    id: VolumeId,
    record: Record,
    reserve_space: Reservation<'a>,
}

impl Pool {
    /// `source` is what it will be filled from, if anything.
    pub fn draft(
        &self,
        id: &VolumeId,
        record: Record,
        source: Option<(&Entry, &Image)>,
    ) -> Result<Draft<'_>, Error> {
        self.require_identity()?;
        // Like the reserve, it comes before a new volume. A pool that lacks room for it says so next.
        drop(self.restore_headroom());
        let size = record.size_bytes;
        let data_bytes = source.map_or(Ok(0), |(_, image)| image.data_bytes())?;
        // A preallocated volume may not share blocks: overwriting those would need new ones.
        let shares_blocks = self.features()?.reflink
            && !record.preallocated
            && source.is_some_and(|(entry, _)| !entry.record.preallocated);
        let provisioned = if id.kind() == Kind::Snapshot { data_bytes } else { size };
        let written = match record.preallocated {
            true => size,
            false if shares_blocks => 0,
            false => data_bytes,
        };
        let reserve_space = self.reserve_space(SpaceNeeded { provisioned, written, entries: 1 })?;

        self.discard_draft(id)?;
        let mut draft =
            Draft { pool: self, image: None, id: id.clone(), record, shares_blocks, reserve_space };
        let folder = self.draft_folder(id);
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        let made = DirBuilder::new().mode(0o700).create(&folder);
        crash::point("pool.draft_begun");
        let file = made.and_then(|()| options.open(folder.join("image")));
        let image =
            draft.image.insert(Image { file: file.map_err(|error| classify(error, size))? });
        let copies_on_write = shares_blocks && source.is_some_and(|(_, it)| it.copies_on_write());
        if let Err(error) = image.set_copy_on_write(copies_on_write) {
            tracing::warn!(volume_id = %id, "cannot set NOCOW on its image: {error}");
        }
        image.resize(size, draft.record.preallocated)?;
        crash::point("pool.draft_made");
        Ok(draft)
    }

    /// Makes the entry's name durable. An agent that was killed after the rename has not.
    pub fn confirm(&self, id: &VolumeId) -> Result<(), Failure> {
        store::sync_parent(&self.folder(id), Durability::Durable)
    }
}

impl Draft<'_> {
    pub fn id(&self) -> &VolumeId {
        &self.id
    }

    pub(super) fn is_preallocated(&self) -> bool {
        self.record.preallocated
    }

    pub(super) fn image(&self) -> &Image {
        self.image.as_ref().expect("a draft has its image until it drops")
    }

    pub fn commit(mut self) -> Result<Entry, Error> {
        let (draft, folder) = (self.pool.draft_folder(&self.id), self.pool.folder(&self.id));
        self.image().sync()?;
        store::write(&draft.join("record.json"), &self.record, Durability::Durable)
            .map_err(|failure| classify(failure.cause, 0))?;
        crash::point("pool.draft_whole");
        self.pool.check_present()?;
        fs::rename(&draft, &folder).map_err(|error| classify(error, 0))?;
        crash::point("pool.draft_renamed");
        if let Err(failure) = self.pool.confirm(&self.id) {
            drop(fs::rename(&folder, &draft));
            return Err(failure.into());
        }
        let missing = || Error::RecordMissing(self.pool.record_path(&self.id));
        match self.pool.peek(&self.id) {
            Ok(Some(entry)) => {
                self.reserve_space.keep(&self.id, &entry);
                Ok(entry)
            }
            // The ledger must know of the folder even if its record cannot be read.
            _ => self.pool.get(&self.id)?.ok_or_else(missing),
        }
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        self.image = None;
        if let Err(error) = self.pool.discard_draft(&self.id) {
            tracing::error!(volume_id = %self.id, "{error}");
        }
    }
}
