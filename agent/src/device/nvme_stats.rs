//! The log page of statistics that an EBS volume or an instance store disk keeps of itself.

use std::collections::BTreeMap;
use std::io;

use super::disk::EBS_MODEL;
use super::{BlockDevice, DeviceInstance, DeviceNode, DiskKind, Inventory};
use crate::id::VolumeId;
use crate::sys::nvme::{PAGE_BYTES, ebs_statistics, instance_store_statistics};

const EBS_MAGIC: u32 = 0x3C23_B510;
const INSTANCE_STORE_MAGIC: u32 = 0xEC2C_0D7E;
const MAX_BINS: u64 = 64;
const BIN_BYTES: usize = 24;
/// The version of instance store's log that has histograms by request size, in a second page.
const SIZE_CLASSES_VERSION: u32 = 1;
const MAX_SIZE_CLASSES: usize = 8;
const MAX_SIZE_CLASS_BINS: usize = 32;

/// The counts since the volume was attached. Times are in microseconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    pub read: Direction,
    pub write: Direction,
    pub over_volume_iops: u64,
    pub over_volume_throughput: u64,
    pub over_instance_iops: u64,
    pub over_instance_throughput: u64,
    pub queue_length: u64,
    /// Ascending. Only instance store has them.
    pub size_classes: Vec<SizeClass>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Direction {
    pub operations: u64,
    pub bytes: u64,
    pub time: u64,
    /// Each bin's upper bound, ascending, and its own count.
    pub bins: Vec<(u64, u64)>,
}

/// The latency of requests that are too large for the class before.
#[derive(Clone, Debug, PartialEq)]
pub struct SizeClass {
    /// `None` if there is no limit.
    pub max_bytes: Option<u32>,
    pub read_bins: Vec<(u64, u64)>,
    pub write_bins: Vec<(u64, u64)>,
}

impl DeviceNode {
    /// Whether this whole disk is an EBS volume.
    pub fn is_ebs(&self) -> bool {
        self.attribute("device/model").is_ok_and(|model| model.as_deref() == Some(EBS_MODEL))
    }
}

impl Inventory {
    /// Eligible or not. It reads only sysfs, so no device can hold it up.
    pub fn instance_store_disks(&self) -> BTreeMap<VolumeId, DeviceInstance> {
        let nodes = DeviceNode::all(|name| name.starts_with("nvme")).unwrap_or_default();
        let visible = nodes.iter().filter(|node| node.numeric_attribute("hidden") != Some(1));
        visible
            .filter_map(|node| self.disk_at(node)?.ok())
            .filter(|disk| disk.identity.kind == DiskKind::InstanceStore)
            .filter_map(|disk| Some((disk.identity.id?, disk.instance)))
            .collect()
    }
}

impl Statistics {
    /// Asks the device, which may never answer.
    pub fn read_ebs(device: &DeviceInstance) -> io::Result<Self> {
        Self::parse_ebs(&ebs_statistics(&open(device)?.file)?).ok_or_else(unknown_layout)
    }

    /// Asks the device, which may never answer.
    pub fn read_instance_store(device: &DeviceInstance) -> io::Result<Self> {
        let disk = open(device)?;
        let namespace = disk.node.numeric_attribute("nsid").ok_or_else(gone)? as u32;
        let read = |page| instance_store_statistics(&disk.file, namespace, page);
        let mut log = read(0)?.to_vec();
        if has_size_classes(&log) {
            log.extend_from_slice(&read(1)?);
        }
        Self::parse_instance_store(&log).ok_or_else(unknown_layout)
    }

    pub fn parse_ebs(page: &[u8]) -> Option<Self> {
        Self::parse(page, EBS_MAGIC)
    }

    pub fn parse_instance_store(log: &[u8]) -> Option<Self> {
        let mut statistics = Self::parse(log, INSTANCE_STORE_MAGIC)?;
        if has_size_classes(log) {
            statistics.size_classes = parse_size_classes(log, &statistics.write.bins)?;
        }
        Some(statistics)
    }

    fn parse(page: &[u8], magic: u32) -> Option<Self> {
        if u32_at(page, 0)? != magic {
            return None;
        }
        let word = |offset| u64_at(page, offset);
        let direction = |counters: usize, histogram: usize| {
            let used = word(histogram).filter(|&used| used <= MAX_BINS)? as usize;
            let bin = |index| {
                let at = histogram + 8 + index * BIN_BYTES;
                Some((word(at + 8)?, u32_at(page, at + 16)?.into()))
            };
            let bins: Vec<_> = (0..used).map(bin).collect::<Option<_>>()?;
            bins.is_sorted_by(|a, b| a.0 < b.0).then_some(Direction {
                operations: word(counters)?,
                bytes: word(counters + 16)?,
                time: word(counters + 32)?,
                bins,
            })
        };
        Some(Self {
            read: direction(8, 512)?,
            write: direction(16, 2056)?,
            over_volume_iops: word(56)?,
            over_volume_throughput: word(64)?,
            over_instance_iops: word(72)?,
            over_instance_throughput: word(80)?,
            queue_length: word(88)?,
            size_classes: Vec::new(),
        })
    }
}

fn has_size_classes(log: &[u8]) -> bool {
    u32_at(log, 4) == Some(SIZE_CLASSES_VERSION)
}

/// The first page lists the classes' limits. The second has each class's counts of reads and then
/// of writes, which all go by the bounds of the first page's histogram of writes.
fn parse_size_classes(log: &[u8], bounds: &[(u64, u64)]) -> Option<Vec<SizeClass>> {
    let count = u32_at(log, 3600)? as usize;
    if count > MAX_SIZE_CLASSES || bounds.len() > MAX_SIZE_CLASS_BINS {
        return None;
    }
    let limits: Vec<_> = (0..count).map(|it| u32_at(log, 3604 + 4 * it)).collect::<Option<_>>()?;
    let bins = |histogram: usize| {
        let counts = (PAGE_BYTES + histogram * MAX_SIZE_CLASS_BINS * 8..).step_by(8);
        let bins = bounds.iter().zip(counts);
        bins.map(|(&(upper, _), at)| Some((upper, u64_at(log, at)?))).collect::<Option<_>>()
    };
    let class = |(index, &limit): (usize, &u32)| {
        Some(SizeClass {
            max_bytes: (limit != u32::MAX).then_some(limit),
            read_bins: bins(2 * index)?,
            write_bins: bins(2 * index + 1)?,
        })
    };
    limits.is_sorted_by(|a, b| a < b).then(|| limits.iter().enumerate().map(class).collect())?
}

fn open(device: &DeviceInstance) -> io::Result<BlockDevice> {
    let node = device.node().ok_or_else(gone)?;
    let disk = BlockDevice::open(&node.whole()).map_err(io::Error::other)?;
    // Another disk may have taken its number just before the open.
    device.node().map(|_| disk).ok_or_else(gone)
}

fn gone() -> io::Error {
    io::Error::other("the disk is gone")
}

fn unknown_layout() -> io::Error {
    io::Error::other("the page is not in a known layout")
}

fn u32_at(page: &[u8], offset: usize) -> Option<u32> {
    page.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn u64_at(page: &[u8], offset: usize) -> Option<u64> {
    page.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes)
}
