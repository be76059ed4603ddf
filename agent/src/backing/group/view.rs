//! A volume group as it was at one moment.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::label::Label;
use super::{Extents, LogicalVolume, Report};
use crate::device::{self, BlockDevice, DeviceInstance, DeviceNode};
use crate::id::VolumeId;

#[derive(Debug)]
pub struct View {
    pub report: Report,
    /// Those of its disks that were attached.
    pub(super) members: Vec<Member>,
    /// The free extents that hold only zeros. Only a pool of logical volumes has any.
    pub zeroed: Extents,
}

/// An attached device that has an LVM label.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Member {
    pub instance: DeviceInstance,
    /// `None` if it has no identity of its own.
    pub id: Option<VolumeId>,
    pub label: Label,
}

impl Member {
    /// `None` if the device has no label, cannot be read, or has gone.
    pub fn read(instance: &DeviceInstance, id: Option<VolumeId>) -> Option<Self> {
        let label = Label::read(&open(instance).ok()?).ok()??;
        Some(Self { instance: instance.clone(), id, label })
    }

    pub fn read_again(&self) -> Option<Self> {
        Self::read(&self.instance, self.id.clone())
    }
}

/// Opens the very device that was seen, or fails.
pub(super) fn open(instance: &DeviceInstance) -> Result<BlockDevice, device::Error> {
    let device = BlockDevice::open(&instance.last_seen())?;
    instance.node().map(|_| device).ok_or_else(|| device::Error::Vanished(instance.last_seen()))
}

pub(super) fn device_at(path: &Path) -> Option<DeviceNode> {
    DeviceNode::numbered(path.metadata().ok()?.rdev().into())
}

impl View {
    /// The UUIDs of the disks that are not there now. This reads only sysfs.
    pub fn missing_disks(&self) -> Vec<&str> {
        let disks = self.report.disks.iter();
        let missing = disks.filter(|it| it.is_missing() || self.device_of(&it.uuid).is_none());
        missing.map(|it| it.uuid.as_str()).collect()
    }

    pub fn has_all_disks_of(&self, volume: &LogicalVolume) -> bool {
        let missing = self.missing_disks();
        volume.extents.by_disk().all(|(disk, _)| !missing.contains(&disk))
    }

    /// The sector size of its logical volumes.
    pub fn sector_size(&self) -> u32 {
        let nodes = self.members.iter().filter_map(|member| member.instance.node());
        nodes.map(|node| node.sector_size() as u32).max().unwrap_or(512)
    }

    /// Whether it had all its disks when it was read.
    pub(super) fn was_whole(&self) -> bool {
        self.members.len() == self.report.disks.len()
            && !self.report.disks.iter().any(|disk| disk.is_missing())
    }

    pub(super) fn device_of(&self, pv_uuid: &str) -> Option<DeviceNode> {
        self.members.iter().find(|it| it.label.pv_uuid == pv_uuid)?.instance.node()
    }
}
