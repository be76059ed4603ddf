//! The image pool as a [`Backing`]: a volume's device is a loop device on its image.

use std::fs::File;

use super::{ImagePool, image};
use crate::backing::{
    AttachRequest, Attached, Backing, Error, Fault, FreeSpace, HistoryKey, NewSize, PoolEntry,
    Progress, Properties, ResetRequest, SizeComparison, SizeRange, Space, USED_FLAG_FINDING,
};
use crate::device::{BlockDevice, DeviceNode, loops};
use crate::filesystem::{Evidence, History, Intent};
use crate::id::VolumeId;
use crate::limits::Limits;
use crate::lock;
use crate::sys::{Failure, IoContext};
use crate::threads::Threads;

impl Backing for ImagePool {
    fn owns_devices(&self) -> bool {
        true
    }

    fn exists(&self, id: &VolumeId) -> bool {
        lock(&self.index).entries.contains_key(id)
    }

    fn attach(&self, id: &VolumeId, request: AttachRequest<'_>) -> Result<Attached, Error> {
        let mut entry = self.existing_entry(id)?;
        self.check_no_other_writer(id)?;
        let mut warnings = Vec::new();
        if request.may_modify {
            if let Err(error) = self.rewrite_without_cow(id, &entry, &Progress::default()) {
                let what = "btrfs needs free space for each overwrite of its image";
                warnings.push(format!("{what}: {error}"));
            }
            if let Some(bytes) = entry.record.pending_size_bytes
                && let Err(error) =
                    self.grow_image(id, &mut entry, NewSize { bytes, requested: None, limit: None })
            {
                warnings.push(format!("the volume keeps its old size: {error}"));
            }
        }
        let device = self.attach_loop(id, &entry, request.last_seen)?;
        if device.node.size() < entry.size {
            self.refresh_size(&device)?;
        }
        let properties = Properties {
            is_preallocated: entry.record.preallocated,
            ..Properties::of_pool_volume(&entry.record)
        };
        Ok(Attached { device, history_file: None, properties, warnings })
    }

    fn find_attached(
        &self,
        id: &VolumeId,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<DeviceNode>, Failure> {
        let found = self.find_loop_without_record(id, last_seen)?;
        if found.is_none() {
            // Someone else has detached it.
            lock(&self.attached_files).remove(id);
        }
        Ok(found.map(|(device, _)| device.node))
    }

    fn is_device_of(&self, id: &VolumeId, node: &DeviceNode) -> bool {
        self.find_attached(id, Some(node)).is_ok_and(|found| found.as_ref() == Some(node))
    }

    fn release(&self, id: &VolumeId, last_seen: Option<&DeviceNode>) -> Result<bool, Error> {
        lock(&self.attached_files).remove(id);
        match self.find_loop_without_record(id, last_seen)? {
            Some((device, true)) => Ok(loops::detach(device).map(|()| true)?),
            _ => Ok(false),
        }
    }

    fn cancel_deferred_release(
        &self,
        id: &VolumeId,
        last_seen: Option<&DeviceNode>,
    ) -> Result<(), Error> {
        self.attach_loop(id, &self.existing_entry(id)?, last_seen).map(drop)
    }

    fn check_intact(&self, id: &VolumeId) -> Result<(), Error> {
        Ok(self.check_image(id, &self.existing_entry(id)?)?)
    }

    fn check_no_other_writer(&self, id: &VolumeId) -> Result<(), Error> {
        self.check_only_our_loop_writes(id)
    }

    /// An image that may be formatted is read itself, since its extents say where all its data is.
    fn gather_evidence(
        &self,
        id: &VolumeId,
        device: &BlockDevice,
        history: History,
    ) -> Result<Evidence, Error> {
        if history.used {
            return Ok(Evidence::of_device(device, &device.file, history)?);
        }
        if history.formatting.is_some() {
            // As a filesystem error, this is blamed on the pool if that is full.
            device.flush().map_err(crate::filesystem::Error::System)?;
        }
        let image = self.open_for_reading(id, &self.existing_entry(id)?)?;
        match image::is_all_holes(&image)? {
            true => Ok(Evidence::of_holes()),
            false => Ok(Evidence::of_device(device, &image, history)?),
        }
    }

    fn open_data(&self, id: &VolumeId, _: &BlockDevice) -> Result<File, Error> {
        self.open_for_reading(id, &self.existing_entry(id)?)
    }

    fn record_format_intent(
        &self,
        id: &VolumeId,
        _: &BlockDevice,
        intent: Intent,
    ) -> Result<(), Error> {
        self.update_history(HistoryKey { id, file: None }, &|it| it.formatting = Some(intent))
    }

    fn history(&self, key: HistoryKey<'_>) -> Result<History, Error> {
        Ok(self.existing_entry(key.id)?.record.history)
    }

    fn update_history(
        &self,
        key: HistoryKey<'_>,
        change: &dyn Fn(&mut History),
    ) -> Result<(), Error> {
        let mut entry = self.existing_entry(key.id)?;
        Ok(self.update_record(key.id, &mut entry, |record| change(&mut record.history))?)
    }

    fn wipe(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<Vec<String>, Error> {
        let mut entry = self.existing_entry(id)?;
        self.check_no_other_writer(id)?;
        let image = self.open_for_reading(id, &entry)?;
        let mut found = Vec::new();
        if !image::is_all_holes(&image)? {
            found = Evidence::gather(&image, None).doing("read the image")?.describe();
        }
        found.extend(entry.record.history.used.then(|| USED_FLAG_FINDING.into()));
        if !request.dry_run {
            self.erase_image(id, &entry)?;
            self.update_record(id, &mut entry, |record| record.history = History::default())?;
        }
        Ok(found)
    }

    fn clear_used_flag(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<bool, Error> {
        let mut entry = self.existing_entry(id)?;
        let was_used = entry.record.history.used;
        self.update_record(id, &mut entry, |record| record.history.used &= request.dry_run)?;
        Ok(was_used)
    }

    fn limits(&self, key: HistoryKey<'_>) -> Result<Limits, Error> {
        let entry = self.cached_entry(key.id).map_or_else(|| self.existing_entry(key.id), Ok);
        Ok(entry?.record.limits)
    }

    fn set_limits(&self, key: HistoryKey<'_>, limits: Limits) -> Result<(), Error> {
        let mut entry = self.existing_entry(key.id)?;
        Ok(self.update_record(key.id, &mut entry, |record| record.limits = limits)?)
    }

    fn compare_size(
        &self,
        id: &VolumeId,
        staged: Option<&DeviceNode>,
        range: SizeRange,
    ) -> Result<SizeComparison, Error> {
        SizeComparison::in_pool(self.existing_entry(id)?.size, staged, range)
    }

    fn grow(&self, id: &VolumeId, size: NewSize) -> Result<(), Error> {
        self.grow_image(id, &mut self.existing_entry(id)?, size)
    }

    fn refresh_size(&self, device: &BlockDevice) -> Result<(), Failure> {
        loops::refresh_size(device)
    }

    fn defer_growth(&self, id: &VolumeId, size: NewSize) -> Result<(), Error> {
        let mut entry = self.existing_entry(id)?;
        let current = entry.size;
        if current < size.bytes {
            drop(self.reserve_growth(&self.open_for_reading(id, &entry)?, &entry, size.bytes)?);
            self.update_record(id, &mut entry, |record| record.defer_growth(current, size))?;
        }
        Ok(())
    }

    fn clear_failed_growth(&self, key: HistoryKey<'_>) -> Result<(), Error> {
        self.update_history(key, &|it| it.growth_failed_at_size = None)
    }

    fn is_sparse(&self, id: &VolumeId) -> bool {
        self.cached_entry(id).is_some_and(|entry| !entry.record.preallocated)
    }

    fn entry_for_trim(&self, id: &VolumeId) -> Result<PoolEntry, Error> {
        let entry = self.existing_entry(id)?;
        match entry.record.preallocated {
            true => Err(Error::NotTrimmable("preallocated, and keeps its space")),
            false => Ok(entry),
        }
    }

    fn free_bytes(&self, id: &VolumeId) -> Result<Option<u64>, Failure> {
        self.is_sparse(id).then(|| Ok(self.filesystem_space()?.free)).transpose()
    }

    fn make_room_to_mount(&self, id: &VolumeId) -> FreeSpace {
        match self.space_if_sparse(id).is_some_and(|space| self.release_headroom_if_short(&space)) {
            true => FreeSpace::Short,
            false => FreeSpace::Enough,
        }
    }

    fn out_of_space_error(&self, id: &VolumeId) -> Option<Error> {
        self.space_if_sparse(id).filter(Space::is_full)?;
        Some(Error::TooFullToMount { advice: self.advice_when_full() })
    }

    fn reallocate(&self, id: &VolumeId) -> Result<(), Error> {
        if self.is_sparse(id) { Ok(()) } else { self.fill_holes(id, &self.existing_entry(id)?) }
    }

    fn describe(&self, id: &VolumeId) -> (Option<PoolEntry>, Vec<Fault>) {
        match self.read_entry(id) {
            Ok(entry) => {
                let faults = entry.as_ref().map(|entry| self.faults(id, entry));
                (entry, faults.unwrap_or_default())
            }
            Err(Error::Unavailable(why)) => {
                (self.cached_entry(id), vec![Fault::PoolUnavailable(why.to_string())])
            }
            Err(error) => (None, vec![Fault::RecordDamaged(error.to_string())]),
        }
    }

    fn cached_entry(&self, id: &VolumeId) -> Option<PoolEntry> {
        lock(&self.index).entries.get(id).cloned().flatten()
    }

    fn health_threads(&self) -> &Threads {
        &self.health_threads
    }
}

impl ImagePool {
    /// Only a sparse volume depends on the pool's free space.
    fn space_if_sparse(&self, id: &VolumeId) -> Option<Space> {
        self.is_sparse(id).then(|| self.filesystem_space().ok()).flatten()
    }
}
