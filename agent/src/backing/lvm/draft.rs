//! A logical volume that is being made. A copy carries the draft tag until all its data is there.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use super::error::Refused;
use super::zero::zero_ranges;
use super::{LvmPool, tags};
use crate::backing::copy::{self, Target};
use crate::backing::group::View;
use crate::backing::{Draft, Error, PoolEntry, Progress, Record, Source};
use crate::device::BlockDevice;
use crate::id::VolumeId;
use crate::sys::Failure;
use crate::{crash, lock};

/// A copy that fails before it has written more zeroes that itself.
const MAX_BYTES_TO_UNDO: u64 = 256 << 20;

pub struct LvmDraft<'a> {
    pool: &'a LvmPool,
    id: VolumeId,
    /// `None` for an empty volume, which is finished as soon as it is made.
    device: Option<BlockDevice>,
    /// What the copy may have written.
    written: RefCell<Vec<Range<u64>>>,
}

impl LvmPool {
    pub(super) fn begin_draft(
        &self,
        id: &VolumeId,
        mut record: Record,
        size_limit: Option<u64>,
        is_copy: bool,
    ) -> Result<LvmDraft<'_>, Error> {
        lock(&self.drafts).insert(id.clone());
        let mut draft =
            LvmDraft { pool: self, id: id.clone(), device: None, written: RefCell::default() };
        self.discard_draft(id)?;
        let (change, space) = self.allocate(record.size_bytes, size_limit)?;
        let view = change.view()?;
        self.check_can_add(&view)?;
        if view.report.volumes.contains_key(id.as_str()) {
            return Err(Refused::NotOurs.into());
        }
        record.preallocated = true;
        if !id.is_snapshot() {
            let (requested, size) = (
                record.request_for(record.size_bytes),
                space.extents.count() * view.report.extent_size,
            );
            (record.size_bytes, record.requested_bytes) = (size, [(size, requested)].into());
        }
        let mut tags = tags::of_record(&record);
        tags.extend(is_copy.then(|| tags::DRAFT.into()));
        change.create(id.as_str(), &space, &tags)?;
        drop(change);
        draft.device = is_copy.then(|| self.group.activate(id.as_str())).transpose()?;
        Ok(draft)
    }

    pub(super) fn discard_draft(&self, id: &VolumeId) -> Result<(), Error> {
        let has_draft = |view: &View| {
            let volume = view.report.volumes.get(id.as_str());
            volume.is_some_and(|it| it.has_tag(tags::OURS) && it.has_tag(tags::DRAFT))
        };
        if self.group.last_view().is_some_and(|view| has_draft(&view)) {
            let change = self.group.begin_change()?;
            if has_draft(&*change.view()?) {
                change.remove(id.as_str())?;
            }
        }
        Ok(())
    }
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
        let device = self.device.as_ref().expect("a copy's draft has its device");
        let write_error = |error| Failure::new("write the copy", error).into();
        copy::copy_data(source, Target { file: &device.file, write_error }, progress, &|chunk| {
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

    /// It only reads, since the copy would not overwrite a sample with zeros.
    fn estimate_copy_time(&self, source: &Source) -> Result<Duration, Error> {
        copy::estimate_time(source, None)
    }

    fn commit(mut self: Box<Self>) -> Result<PoolEntry, Error> {
        let (group, name) = (&self.pool.group, self.id.as_str());
        if let Some(device) = self.device.take() {
            device.flush()?;
            drop(device);
            group.deactivate(name)?;
            let mut options = vec!["--deltag", tags::DRAFT];
            options.extend(["--permission", "r"].iter().filter(|_| self.id.is_snapshot()));
            let options: Vec<_> = options.into_iter().map(String::from).collect();
            group.begin_change()?.change(name, "lvchange", &options)?;
        }
        self.pool.existing_entry(&self.id)
    }
}

impl LvmDraft<'_> {
    /// Gives the extents of a copy that has hardly begun back as zeroed. Otherwise each retry of a
    /// refused snapshot would have a whole volume's worth zeroed again.
    fn undo(&mut self) -> Result<(), Error> {
        let (written, name) = (self.written.take(), self.id.as_str());
        let is_little =
            written.iter().map(|it| it.end - it.start).sum::<u64>() <= MAX_BYTES_TO_UNDO;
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
        if let Err(error) = self.pool.discard_draft(&self.id).and(undone) {
            tracing::error!(volume_id = %self.id, "{error}");
        }
        lock(&self.pool.drafts).remove(&self.id);
    }
}
