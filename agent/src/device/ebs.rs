//! The page of statistics that an EBS volume keeps of itself.

use std::io;

use super::disk::EBS_MODEL;
use super::{BlockDevice, DeviceInstance, DeviceNode};
use crate::sys::nvme::ebs_statistics;

const MAGIC: u32 = 0x3C23_B510;
const MAX_BINS: u64 = 64;
const BIN_BYTES: usize = 24;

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
}

#[derive(Clone, Debug, PartialEq)]
pub struct Direction {
    pub operations: u64,
    pub bytes: u64,
    pub time: u64,
    /// Each bin's upper bound, ascending, and its own count.
    pub bins: Vec<(u64, u32)>,
}

impl DeviceNode {
    /// Whether this whole disk is an EBS volume.
    pub fn is_ebs(&self) -> bool {
        self.attribute("device/model").is_ok_and(|model| model.as_deref() == Some(EBS_MODEL))
    }
}

impl Statistics {
    /// Asks the device, which may never answer.
    pub fn read(device: &DeviceInstance) -> io::Result<Self> {
        let present = || device.node().ok_or(io::Error::other("the disk is gone"));
        let disk = BlockDevice::open(&present()?.whole()).map_err(io::Error::other)?;
        // Another disk may have taken its number just before the open.
        present()?;
        let page = ebs_statistics(&disk.file)?;
        Self::parse(&page).ok_or(io::Error::other("the page is not in a known layout"))
    }

    pub fn parse(page: &[u8]) -> Option<Self> {
        if u32::from_le_bytes(field(page, 0)?) != MAGIC {
            return None;
        }
        let word = |offset| field(page, offset).map(u64::from_le_bytes);
        let direction = |counters: usize, histogram: usize| {
            let used = word(histogram).filter(|&used| used <= MAX_BINS)? as usize;
            let bin = |index| {
                let at = histogram + 8 + index * BIN_BYTES;
                Some((word(at + 8)?, u32::from_le_bytes(field(page, at + 16)?)))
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
        })
    }
}

fn field<const N: usize>(page: &[u8], offset: usize) -> Option<[u8; N]> {
    page.get(offset..)?.first_chunk().copied()
}
