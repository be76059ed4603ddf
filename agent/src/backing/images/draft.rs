//! A volume or snapshot that is being built in a temporary folder.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::error::{ImageError, write_error};
use super::space::{Reservation, SpaceNeeded};
use super::{ImagePool, btrfs, image, reflink};
use crate::backing::copy::{self, Target};
use crate::backing::{
    Backing, Contents, Draft, Error, Pool, PoolEntry, Progress, Record, Source, recopy,
};
use crate::crash;
use crate::id::VolumeId;
use crate::latency::DirtyMap;
use crate::store::{self, Durability};

pub struct ImageDraft<'a> {
    pool: &'a ImagePool,
    shares_blocks: bool,
    /// `None` only before the image is made, and while dropping.
    image: Option<File>,
    id: VolumeId,
    record: Record,
    placement: Placement,
    reservation: Reservation<'a>,
}

/// How a draft's folder gets its real name.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    New,
    /// It changes places with the folder of a volume that has this size now.
    Replacing {
        size: u64,
    },
}

impl Placement {
    fn rename(self, from: &Path, to: &Path) -> io::Result<()> {
        match self {
            Self::New => fs::rename(from, to),
            Self::Replacing { .. } => Ok(renameat_with(CWD, from, CWD, to, RenameFlags::EXCHANGE)?),
        }
    }
}

impl ImagePool {
    pub(super) fn begin_draft(
        &self,
        id: &VolumeId,
        record: Record,
        contents: Contents<'_>,
        placement: Placement,
    ) -> Result<ImageDraft<'_>, Error> {
        self.require_identity()?;
        // Headroom has priority over a new volume. If there is no room for it, the reservation fails.
        drop(self.restore_headroom());
        let (source, data_bytes) = match contents {
            Contents::Empty => (None, 0),
            Contents::CopyOf(source) => (Some(source), source.data_bytes()?),
            Contents::Imported { data_bytes } => (None, data_bytes),
        };
        let (size, provisioned) = match placement {
            Placement::New if id.is_snapshot() => (record.size_bytes, data_bytes),
            Placement::New => (record.size_bytes, record.size_bytes),
            Placement::Replacing { size } => (size, 0),
        };
        // A preallocated volume may not share blocks: overwriting those would need new ones.
        let shares_blocks = self.features()?.reflink
            && !record.preallocated
            && source.is_some_and(|it| self.exists(&it.id) && !it.entry.record.preallocated);
        let written = match record.preallocated {
            true => size,
            false if shares_blocks => 0,
            false => data_bytes,
        };
        // A replacement counts as an entry too, which keeps a reload of the pool off its folder.
        let reservation = self.reserve_space(SpaceNeeded { provisioned, written, entries: 1 })?;

        self.discard_draft(id)?;
        let mut draft = ImageDraft {
            pool: self,
            image: None,
            id: id.clone(),
            record,
            shares_blocks,
            placement,
            reservation,
        };
        let folder = self.draft_folder(id);
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        let made = DirBuilder::new().mode(0o700).create(&folder);
        crash::point("pool.draft_begun");
        let file = made.and_then(|()| options.open(folder.join("image")));
        let file = draft.image.insert(file.map_err(|error| write_error(error, size))?);
        let copies_on_write =
            shares_blocks && source.is_some_and(|it| btrfs::copies_on_write(&it.file));
        if let Err(error) = btrfs::set_copy_on_write(file, copies_on_write) {
            tracing::warn!(volume_id = %id, "cannot set NOCOW on its image: {error}");
        }
        image::resize(file, size, draft.record.preallocated)?;
        draft.reservation.use_up(if draft.record.preallocated { size } else { 0 });
        crash::point("pool.draft_made");
        Ok(draft)
    }
}

pub(super) fn target(file: &File) -> Target<'_> {
    Target { file, is_sparse: true, write_error: |error| write_error(error, 0) }
}

impl ImageDraft<'_> {
    fn image(&self) -> &File {
        self.image.as_ref().expect("a draft has its image until it drops")
    }

    fn target(&self) -> Target<'_> {
        Target { is_sparse: !self.record.preallocated, ..target(self.image()) }
    }

    fn before_writing(&self, bytes: u64, may_continue: &dyn Fn() -> bool) -> Result<(), Error> {
        if may_continue() { self.check_room(bytes) } else { Err(Error::CopyStopped) }
    }
}

impl Draft for ImageDraft<'_> {
    fn shares_blocks(&self) -> bool {
        self.shares_blocks
    }

    fn copy_from(
        &self,
        source: &Source,
        progress: &Progress,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        if self.shares_blocks {
            let cloned = rustix::fs::ioctl_ficlone(self.image(), &source.file);
            cloned.map_err(|errno| write_error(errno.into(), 0))?;
            crash::point("pool.copying");
            return Ok(());
        }
        copy::copy_data(source, self.target(), progress, &|chunk| {
            crash::point("pool.copying");
            self.before_writing(chunk.end - chunk.start, may_continue)
        })
    }

    fn is_copied_at_once(&self, source: &Source) -> bool {
        self.shares_blocks && reflink::is_one_piece(&source.file)
    }

    fn copy_live(
        &self,
        source: &Source,
        progress: &Progress,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        let whole = std::iter::once(0..source.entry.size);
        match self.shares_blocks {
            true => reflink::clone_ranges(&source.file, self.image(), whole, may_continue),
            false => self.copy_from(source, progress, may_continue),
        }
    }

    fn copy_again(
        &self,
        source: &Source,
        dirty: &DirtyMap,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        let before_batch = |bytes| self.before_writing(bytes, may_continue);
        match self.shares_blocks {
            true => reflink::clone_ranges(&source.file, self.image(), dirty.ranges(), may_continue),
            false => recopy::copy_again(source, self.target(), dirty, &before_batch),
        }
    }

    fn clear(&self) -> Result<(), Error> {
        let size = self.image().metadata().map_err(|error| write_error(error, 0))?.len();
        self.image().set_len(0).map_err(|error| write_error(error, 0))?;
        image::resize(self.image(), size, self.record.preallocated)
    }

    fn estimate_copy_time(&self, source: &Source) -> Result<Duration, Error> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
        let sample =
            options.open(&self.pool.settings.dir).map_err(|error| write_error(error, 0))?;
        image::resize(&sample, source.entry.size, false)?;
        copy::estimate_time(source, Some(target(&sample)))
    }

    fn lend(&self) -> &File {
        self.image()
    }

    fn check_room(&self, bytes: u64) -> Result<(), Error> {
        let lacks_room =
            !self.record.preallocated && self.pool.filesystem_space()?.free_above_reserve() < bytes;
        self.reservation.use_up(bytes);
        if lacks_room { Err(Error::Full) } else { Ok(()) }
    }

    fn record_mut(&mut self) -> &mut Record {
        &mut self.record
    }

    fn commit(mut self: Box<Self>) -> Result<PoolEntry, Error> {
        let (draft, folder) = (self.pool.draft_folder(&self.id), self.pool.folder(&self.id));
        image::sync(self.image())?;
        store::write(&draft.join("record.json"), &self.record, Durability::Durable)
            .map_err(|failure| write_error(failure.cause, 0))?;
        crash::point("pool.draft_whole");
        self.pool.check_present()?;
        if self.placement != Placement::New {
            self.pool.check_no_other_writer(&self.id)?;
        }
        self.placement.rename(&draft, &folder).map_err(|error| write_error(error, 0))?;
        crash::point("pool.draft_renamed");
        if let Err(failure) = store::sync_parent(&folder, Durability::Durable) {
            drop(self.placement.rename(&folder, &draft));
            return Err(failure.into());
        }
        let missing = || ImageError::RecordMissing(self.pool.record_path(&self.id)).into();
        match self.pool.read_entry(&self.id) {
            Ok(Some(entry)) => {
                self.reservation.commit(&self.id, &entry);
                Ok(entry)
            }
            // The index must list the folder even if its record cannot be read.
            _ => self.pool.reload_entry(&self.id)?.ok_or_else(missing),
        }
    }
}

impl Drop for ImageDraft<'_> {
    fn drop(&mut self) {
        self.image = None;
        if let Err(error) = self.pool.discard_draft(&self.id) {
            tracing::error!(volume_id = %self.id, "{error}");
        }
    }
}
