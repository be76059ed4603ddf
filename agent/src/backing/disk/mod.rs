//! Disks that someone else attaches, such as EBS volumes. The agent only finds and opens them.

mod history;

use std::path::Path;
use std::sync::Arc;

use self::history::HistoryFiles;
use super::{
    AttachRequest, Attached, Backing, Error, HistoryKey, MAX_HEALTH_THREADS, PoolEntry, Properties,
    ResetRequest, SizeComparison, SizeRange, USED_FLAG_FINDING, host_use,
};
use crate::device::{BlockDevice, DeviceNode, Disk, DiskKind, Inventory};
use crate::filesystem::{self, Evidence, History, Intent, marker};
use crate::id::VolumeId;
use crate::limits::Limits;
use crate::sys::{Failure, IoContext};
use crate::threads::Threads;

/// What a disk's last partition may fall short by: the backup partition table, and alignment.
const PARTITION_SLACK: u64 = 16 << 20;

pub struct Disks {
    pub inventory: Arc<Inventory>,
    histories: HistoryFiles,
    health_threads: Threads,
}

impl Disks {
    pub fn new(inventory: Arc<Inventory>, state_dir: &Path) -> Self {
        let histories = HistoryFiles::new(state_dir.join("disks"));
        Self { inventory, histories, health_threads: Threads::new(MAX_HEALTH_THREADS) }
    }

    /// Whether this node remembers using the disk as a volume. Writes nothing.
    pub(super) fn has_history(&self, disk: &Disk) -> bool {
        disk.identity.id.as_ref().is_some_and(|id| self.histories.has(&history::file_name(id, 0)))
    }

    /// Renews the history files that are `in_use`, and removes those that have expired.
    pub fn expire_histories(&self, in_use: &[String]) {
        if let Err(error) = self.histories.expire(in_use) {
            tracing::error!("{error}");
        }
    }
}

impl Backing for Disks {
    fn owns_devices(&self) -> bool {
        false
    }

    fn exists(&self, id: &VolumeId) -> bool {
        self.inventory.find(id).is_ok()
    }

    fn attach(&self, id: &VolumeId, request: AttachRequest<'_>) -> Result<Attached, Error> {
        let disk = self.inventory.find(id)?;
        let device = disk.open()?;
        (request.lock_device)(&disk.node)?;
        let properties = Properties {
            noise_is_blank: disk.identity.kind == DiskKind::Ebs,
            ..Properties::default()
        };
        let history_file = Some(history_file(id, Some(&disk), request.partition));
        Ok(Attached { device, history_file, properties, warnings: Vec::new() })
    }

    fn find_attached(
        &self,
        id: &VolumeId,
        _: Option<&DeviceNode>,
    ) -> Result<Option<DeviceNode>, Failure> {
        Ok(self.inventory.find(id).ok().map(|disk| disk.node))
    }

    fn is_device_of(&self, id: &VolumeId, node: &DeviceNode) -> bool {
        self.inventory.has_id(&node.whole(), id)
    }

    /// The intent goes on the disk itself, since the retry may run on another node.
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

    fn history_file(&self, id: &VolumeId, node: &DeviceNode) -> Option<String> {
        let disk = self.inventory.disk_at(&node.whole()).and_then(Result::ok);
        Some(history_file(id, disk.as_ref(), node.partition_number()))
    }

    fn history(&self, key: HistoryKey<'_>) -> Result<History, Error> {
        Ok(self.histories.read(key.file.ok_or(Error::NoSuchVolume)?)?)
    }

    fn update_history(
        &self,
        key: HistoryKey<'_>,
        change: &dyn Fn(&mut History),
    ) -> Result<(), Error> {
        let file = key.file.ok_or(Error::NoSuchVolume)?;
        let mut history = self.histories.read(file)?;
        change(&mut history);
        Ok(self.histories.write(file, history)?)
    }

    fn wipe(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<Vec<String>, Error> {
        let disk = self.inventory.find(id)?;
        let whole = disk.open()?;
        (request.lock_device)(&disk.node)?;
        let partition = whole.open_partition(request.partition)?;
        host_use::check_unused(&whole)?;
        let device = partition.as_ref().unwrap_or(&whole);
        let file = history_file(id, Some(&disk), request.partition);

        let evidence =
            Evidence::gather(&device.file, None).doing(format_args!("read {}", device.node))?;
        let mut found = evidence.describe();
        if self.histories.read(&file).map_or(true, |history| history != History::default()) {
            found.push(USED_FLAG_FINDING.into());
        }
        match request.dry_run {
            true => {}
            false if found.is_empty() => self.histories.ensure_durable(&file)?,
            false => {
                let _udev = whole.lock_against_udev();
                filesystem::erase(device)?;
                // This comes last, so that a half-erased disk is not taken for a new one.
                self.histories.remove(&file)?;
            }
        }
        Ok(found)
    }

    /// The disk need not be attached.
    fn clear_used_flag(&self, id: &VolumeId, request: ResetRequest<'_>) -> Result<bool, Error> {
        let disk = self.inventory.find(id).ok();
        disk.iter().try_for_each(|disk| (request.lock_device)(&disk.node))?;
        let file = history_file(id, disk.as_ref(), request.partition);
        // A file that cannot be read blocks a format just as the flag does.
        let unreadable = History { used: true, ..History::default() };
        let history = self.histories.read(&file).unwrap_or(unreadable);
        match history {
            History { used: false, .. } if disk.is_none() => return Err(Error::NoSuchVolume),
            _ if request.dry_run => {}
            History { used: false, .. } => self.histories.ensure_durable(&file)?,
            History { growth_unfinished: true, .. } => {
                self.histories.write(&file, History { used: false, ..history })?
            }
            _ => drop(self.histories.remove(&file)?),
        }
        Ok(history.used)
    }

    fn limits(&self, key: HistoryKey<'_>) -> Result<Limits, Error> {
        Ok(self.histories.limits(file_of_limits(key)?)?)
    }

    fn set_limits(&self, key: HistoryKey<'_>, limits: Limits) -> Result<(), Error> {
        Ok(self.histories.set_limits(file_of_limits(key)?, limits)?)
    }

    fn compare_size(
        &self,
        id: &VolumeId,
        staged: Option<&DeviceNode>,
        range: SizeRange,
    ) -> Result<SizeComparison, Error> {
        let node = match staged
            .map_or_else(|| self.inventory.find(id).map(|it| it.node), |it| Ok(it.clone()))
        {
            // Unlike a stage, an expansion does not wait for the disk to be attached.
            Err(error) if error.is_absent() => return Err(Error::NoSuchVolume),
            found => found?,
        };
        // The size that is asked for is the whole disk's, even if a partition is staged.
        let wanted = range.required.unwrap_or(0);
        let short_device = Some(node.whole()).filter(|disk| disk.size() < wanted);
        let partition_end = node.numeric_attribute("start").map(|start| start * 512 + node.size());
        let ends_early = partition_end.is_some_and(|end| end + PARTITION_SLACK < wanted);
        Ok(SizeComparison {
            current: node.size(),
            wanted,
            is_large_enough: short_device.is_none() && !ends_early,
            is_read_only: node.is_read_only(),
            short_device,
            short_partition: ends_early.then_some(node),
        })
    }

    fn clear_failed_growth(&self, key: HistoryKey<'_>) -> Result<(), Error> {
        // Only its stage says which partition's history is meant.
        let not_staged = "a disk's growth is retried only while it is mounted. Mount it first";
        key.file.ok_or_else(|| Error::FailedPrecondition(not_staged.into()))?;
        self.update_history(key, &|it| it.growth_failed_at_size = None)
    }

    fn entry_for_trim(&self, _: &VolumeId) -> Result<PoolEntry, Error> {
        Err(Error::NotTrimmable("a disk, which takes nothing from the pool"))
    }

    fn size_without_entry(&self, id: &VolumeId) -> Option<u64> {
        Some(self.inventory.find(id).ok()?.node.size())
    }

    fn health_threads(&self) -> &Threads {
        &self.health_threads
    }
}

/// Only its stage says which partition's file is meant.
fn file_of_limits(key: HistoryKey<'_>) -> Result<&str, Error> {
    let not_staged = "a disk's limits are changed only while it is mounted. Mount it first";
    key.file.ok_or_else(|| Error::FailedPrecondition(not_staged.into()))
}

/// The file is named after the disk's hardware identity if it has one, as a link can be renamed.
fn history_file(id: &VolumeId, disk: Option<&Disk>, partition: u32) -> String {
    history::file_name(disk.and_then(|disk| disk.identity.id.as_ref()).unwrap_or(id), partition)
}
