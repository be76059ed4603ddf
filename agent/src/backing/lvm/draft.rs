//! A logical volume that is being made. A copy carries the draft tag until all its data is there.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::ops::Range;
use std::time::Duration;

use super::error::Refused;
use super::zero::zero_ranges;
use super::{LvmPool, replacement, tags};
use crate::backing::copy::{self, Target};
use crate::backing::group::{Allocation, Change, View};
use crate::backing::{Draft, Error, PoolEntry, Progress, Record, Source, recopy};
use crate::device::BlockDevice;
use crate::id::VolumeId;
use crate::latency::DirtyMap;
use crate::sys::Failure;
use crate::{crash, lock};

/// A copy that fails before it has written more zeroes that itself.
const MAX_BYTES_TO_UNDO: u64 = 256 << 20;

pub struct LvmDraft<'a> {
    pool: &'a LvmPool,
    id: VolumeId,
    /// Of its logical volume: the id, unless it is a replacement.
    name: String,
    record: Record,
    /// `None` for an empty volume, which is finished as soon as it is made.
    device: Option<BlockDevice>,
    /// What the copy may have written.
    written: RefCell<Vec<Range<u64>>>,
    /// Another process may have written anywhere.
    was_lent: Cell<bool>,
}

impl LvmPool {
    pub(super) fn begin_draft(
        &self,
        id: &VolumeId,
        record: Record,
        size_limit: Option<u64>,
        has_data: bool,
    ) -> Result<LvmDraft<'_>, Error> {
        let mut draft = self.reserve_name(id, id.as_str().into(), record)?;
        let record = &mut draft.record;
        let (change, space) = self.allocate(record.size_bytes, size_limit)?;
        record.preallocated = true;
        if !id.is_snapshot() {
            let (requested, size) = (
                record.request_for(record.size_bytes),
                space.extents.count() * change.view()?.report.extent_size,
            );
            (record.size_bytes, record.requested_bytes) = (size, [(size, requested)].into());
        }
        draft.create(change, &space, has_data)?;
        Ok(draft)
    }

    pub(super) fn begin_replacement(
        &self,
        id: &VolumeId,
        entry: PoolEntry,
    ) -> Result<LvmDraft<'_>, Error> {
        replacement::check_replaceable(&*self.group.whole_view()?, id)?;
        let mut draft = self.reserve_name(id, replacement::name(id), entry.record)?;
        let (change, space) = self.allocate(entry.size, Some(entry.size))?;
        draft.create(change, &space, true)?;
        Ok(draft)
    }

    /// Returns a draft that has no logical volume yet.
    fn reserve_name(
        &self,
        id: &VolumeId,
        name: String,
        record: Record,
    ) -> Result<LvmDraft<'_>, Error> {
        lock(&self.drafts).insert(name.clone());
        let (written, was_lent) = Default::default();
        let draft =
            LvmDraft { pool: self, id: id.clone(), name, record, device: None, written, was_lent };
        self.discard_draft(&draft.name)?;
        Ok(draft)
    }

    pub(super) fn discard_draft(&self, name: &str) -> Result<(), Error> {
        if self.group.last_view().is_some_and(|view| is_draft(&view, name)) {
            let change = self.group.begin_change()?;
            if is_draft(&*change.view()?, name) {
                change.remove(name)?;
            }
        }
        Ok(())
    }
}

/// Whether the group has a logical volume of this name that the agent began and has not committed.
pub(super) fn is_draft(view: &View, name: &str) -> bool {
    let volume = view.report.volumes.get(name).filter(|it| it.has_tag(tags::OURS));
    volume.is_some_and(|it| it.has_tag(tags::DRAFT) || replacement::is_beside_original(view, name))
}

impl Draft for LvmDraft<'_> {
    fn shares_blocks(&self) -> bool {
        false
    }

    fn copy_from(
        &self,
        source: &Source,
        progress: &Progress,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        copy::copy_data(source, self.target(), progress, &|chunk| {
            crash::point("lvm.copying");
            let written = &mut *self.written.borrow_mut();
            match written.last_mut() {
                _ if !may_continue() => return Err(Error::CopyStopped),
                Some(last) if last.end == chunk.start => last.end = chunk.end,
                _ => written.push(chunk),
            }
            Ok(())
        })
    }

    fn copy_again(
        &self,
        source: &Source,
        dirty: &DirtyMap,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        // An image's holes were not written at first, and may have been filled since.
        self.written.replace(Vec::from_iter(std::iter::once(0..source.entry.size)));
        let before_batch = |_| may_continue().then_some(()).ok_or(Error::CopyStopped);
        recopy::copy_again(source, self.target(), dirty, &before_batch)
    }

    fn clear(&self) -> Result<(), Error> {
        let written = self.written.borrow().clone();
        self.device.iter().try_for_each(|device| zero_ranges(device, written.clone()))?;
        self.written.take();
        Ok(())
    }

    /// It only reads, since the copy would not overwrite a sample with zeros.
    fn estimate_copy_time(&self, source: &Source) -> Result<Duration, Error> {
        copy::estimate_time(source, None)
    }

    fn lend(&self) -> &File {
        self.was_lent.set(true);
        self.file()
    }

    fn check_room(&self, _: u64) -> Result<(), Error> {
        Ok(())
    }

    fn record_mut(&mut self) -> &mut Record {
        &mut self.record
    }

    fn commit(mut self: Box<Self>) -> Result<PoolEntry, Error> {
        let (group, name) = (&self.pool.group, self.name.as_str());
        if let Some(device) = self.device.take() {
            device.flush()?;
            drop(device);
            group.deactivate(name)?;
            let change = group.begin_change()?;
            let view = change.view()?;
            let tags_of = |name| view.report.volumes.get(name).map_or(&[][..], |it| &it.tags);
            let mut options = tags::changes(tags_of(name), &self.record);
            options.extend(["--deltag", tags::DRAFT].map(String::from));
            if self.id.is_snapshot() {
                options.extend(["--permission", "r"].map(String::from));
            }
            options.extend(tags::add_others(tags_of(self.id.as_str())));
            change.change(name, "lvchange", &options)?;
            if name != self.id.as_str() {
                replacement::swap_in(&change, &self.id)?;
            }
        }
        self.pool.existing_entry(&self.id)
    }
}

impl LvmDraft<'_> {
    fn create(
        &mut self,
        change: Change<'_>,
        space: &Allocation,
        has_data: bool,
    ) -> Result<(), Error> {
        let view = change.view()?;
        self.pool.check_can_add(&view)?;
        if view.report.volumes.contains_key(&self.name) {
            return Err(Refused::NotOurs.into());
        }
        let mut tags = tags::of_record(&self.record);
        tags.extend(has_data.then(|| tags::DRAFT.into()));
        change.create(&self.name, space, &tags)?;
        drop(change);
        self.device = has_data.then(|| self.pool.group.activate(&self.name)).transpose()?;
        Ok(())
    }

    fn file(&self) -> &File {
        &self.device.as_ref().expect("a draft that gets data has its device").file
    }

    fn target(&self) -> Target<'_> {
        let write_error = |error| Failure::new("write the copy", error).into();
        Target { file: self.file(), is_sparse: false, write_error }
    }

    /// Gives the extents of a copy that has hardly begun back as zeroed. Otherwise each retry of a
    /// refused snapshot would have a whole volume's worth zeroed again.
    fn undo(&mut self) -> Result<(), Error> {
        let (written, name) = (self.written.take(), self.name.as_str());
        let is_little = !self.was_lent.get()
            && written.iter().map(|it| it.end - it.start).sum::<u64>() <= MAX_BYTES_TO_UNDO;
        let Some(device) = self.device.take().filter(|_| is_little) else { return Ok(()) };
        zero_ranges(&device, written)?;
        drop(device);
        let change = self.pool.group.begin_change()?;
        let view = change.view()?;
        view.report.volumes.get(name).map_or(Ok(()), |it| change.remove_zeroed(name, &it.extents))
    }
}

impl Drop for LvmDraft<'_> {
    fn drop(&mut self) {
        let undone = self.undo();
        // If this fails, the zeroing thread tries again.
        if let Err(error) = self.pool.discard_draft(&self.name).and(undone) {
            tracing::error!(volume_id = %self.id, "{error}");
        }
        lock(&self.pool.drafts).remove(&self.name);
    }
}
