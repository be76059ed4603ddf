//! The pool of logical volumes as a [`Backing`]: a volume's device is its device-mapper device.

use super::zero::zero;
use super::{LvmPool, check_not_reduced};
use crate::backing::{
    AttachRequest, Attached, Backing, Error, Fault, HistoryKey, NewSize, PoolEntry, Properties,
    ResetRequest, SizeComparison, SizeRange, USED_FLAG_FINDING,
};
use crate::device::{BlockDevice, DeviceNode, loops, mapper};
use crate::filesystem::{Evidence, History, Intent, marker};
use crate::id::VolumeId;
use crate::limits::Limits;
use crate::sys::{Failure, IoContext};
use crate::threads::Threads;

impl Backing for LvmPool {
    fn owns_devices(&self) -> bool {
        true
    }

    fn attaches_for_own_work(&self) -> bool {
        true
    }

    fn exists(&self, id: &VolumeId) -> bool {
        self.index().contains_key(id)
    }

    fn attach(&self, id: &VolumeId, request: AttachRequest<'_>) -> Result<Attached, Error> {
        let entry = self.existing_entry(id)?;
        check_not_reduced(&entry)?;
        let mut warnings = Vec::new();
        if let Some(bytes) = entry.record.pending_size_bytes.filter(|_| request.may_modify)
            && let Err(error) = self.grow(id, NewSize { bytes, requested: None, limit: None })
        {
            warnings.push(format!("the volume keeps its old size: {error}"));
        }
        Ok(Attached {
            device: self.group.activate(id.as_str())?,
            history_file: None,
            properties: Properties::of_pool_volume(&entry.record),
            warnings,
        })
    }

    fn find_attached(
        &self,
        id: &VolumeId,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<DeviceNode>, Failure> {
        match last_seen.filter(|node| self.is_device_of(id, node)) {
            Some(node) => Ok(Some(node.clone())),
            None => self.group.name().map_or(Ok(None), |group| mapper::find(&group, id.as_str())),
        }
    }

    /// It may be in an earlier volume group of the pool, whose disks are lost.
    fn is_device_of(&self, id: &VolumeId, node: &DeviceNode) -> bool {
        mapper::volume_name(node).is_some_and(|name| name == id.as_str())
    }

    fn release(&self, id: &VolumeId, last_seen: Option<&DeviceNode>) -> Result<bool, Error> {
        let node = self.find_attached(id, last_seen)?;
        node.iter().try_for_each(|node| mapper::remove(node, id.as_str()))?;
        Ok(node.is_some())
    }

    fn check_intact(&self, id: &VolumeId) -> Result<(), Error> {
        Ok(check_not_reduced(&self.existing_entry(id)?)?)
    }

    /// The evidence is only samples, so the intent goes in a marker, as on a disk.
    fn record_format_intent(
        &self,
        _: &VolumeId,
        device: &BlockDevice,
        intent: Intent,
    ) -> Result<(), Error> {
        Ok(marker::write(device, intent)?)
    }

    fn erase_format_marker(&self, device: &BlockDevice) -> Result<(), Failure> {
        marker::erase(device)
    }

    fn history(&self, key: HistoryKey<'_>) -> Result<History, Error> {
        Ok(self.existing_entry(key.id)?.record.history)
    }

    fn update_history(
        &self,
        key: HistoryKey<'_>,
        change: &dyn Fn(&mut History),
    ) -> Result<(), Error> {
        self.update_record(key.id, |record| change(&mut record.history))
    }

    fn wipe(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<Vec<String>, Error> {
        let was_used = self.existing_entry(id)?.record.history.used;
        let wipe = |device: BlockDevice| {
            if !device.can_open_exclusively()? {
                return Err(Error::from(loops::Error::StillInUse(device.node)));
            }
            let evidence =
                Evidence::gather(&device.file, None).doing(format_args!("read {}", device.node))?;
            if !request.dry_run {
                zero(&device)?;
            }
            Ok(evidence.describe())
        };
        let found = wipe(self.group.activate(id.as_str())?);
        let released = self.release(id, None);
        let mut found = found?;
        released?;
        found.extend(was_used.then(|| USED_FLAG_FINDING.into()));
        if !request.dry_run {
            self.update_record(id, |record| record.history = History::default())?;
        }
        Ok(found)
    }

    fn clear_used_flag(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<bool, Error> {
        let was_used = self.existing_entry(id)?.record.history.used;
        self.update_record(id, |record| record.history.used &= request.dry_run)?;
        Ok(was_used)
    }

    fn limits(&self, key: HistoryKey<'_>) -> Result<Limits, Error> {
        Ok(self.existing_entry(key.id)?.record.limits)
    }

    fn set_limits(&self, key: HistoryKey<'_>, limits: Limits) -> Result<(), Error> {
        self.update_record(key.id, |record| record.limits = limits)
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
        let current = self.existing_entry(id)?.size;
        if size.bytes > current {
            let limit = size.limit.map(|limit| limit.saturating_sub(current));
            let (change, space) = self.allocate(size.bytes - current, limit)?;
            change.extend(id.as_str(), &space)?;
        }
        if self.find_attached(id, None)?.is_some() {
            // This finishes a growth that was cut short before it reached the device.
            self.group.activate(id.as_str())?;
        }
        let grown = self.existing_entry(id)?.size;
        self.update_record(id, |record| {
            if grown > current {
                let requested = size.requested.unwrap_or_else(|| record.request_for(size.bytes));
                record.note_growth(current, grown, requested);
            }
            record.pending_size_bytes = record.pending_size_bytes.filter(|it| *it > grown);
        })
    }

    fn defer_growth(&self, id: &VolumeId, size: NewSize) -> Result<(), Error> {
        let current = self.existing_entry(id)?.size;
        if current < size.bytes {
            self.check_room(&*self.group.whole_view()?, size.bytes - current)?;
            self.update_record(id, |record| record.defer_growth(current, size))?;
        }
        Ok(())
    }

    fn clear_failed_growth(&self, key: HistoryKey<'_>) -> Result<(), Error> {
        self.update_history(key, &|it| it.growth_failed_at_size = None)
    }

    fn entry_for_trim(&self, _: &VolumeId) -> Result<PoolEntry, Error> {
        Err(Error::NotTrimmable("a logical volume, and keeps its space"))
    }

    fn describe(&self, id: &VolumeId) -> (Option<PoolEntry>, Vec<Fault>) {
        match self.read(id) {
            Ok(None) => (None, Vec::new()),
            Ok(Some(entry)) => {
                let reduced =
                    check_not_reduced(&entry).err().map(|it| Fault::DataMissing(it.to_string()));
                (Some(entry), Vec::from_iter(reduced))
            }
            Err(Error::Unavailable(why)) => {
                (self.cached_entry(id), vec![Fault::PoolUnavailable(why.to_string())])
            }
            Err(error) => (None, vec![Fault::RecordDamaged(error.to_string())]),
        }
    }

    fn cached_entry(&self, id: &VolumeId) -> Option<PoolEntry> {
        self.index().get(id).cloned().flatten()
    }

    fn health_threads(&self) -> &Threads {
        &self.health_threads
    }
}
