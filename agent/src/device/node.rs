//! A block device as sysfs describes it. Nothing here opens the device or waits for it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

use crate::sys::{self, Failure, IoContext, if_exists};

/// sysfs counts in these, whatever the device's own sector size.
pub(super) const SYSFS_SECTOR: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl From<u64> for DeviceNumber {
    fn from(dev: u64) -> Self {
        Self { major: rustix::fs::major(dev), minor: rustix::fs::minor(dev) }
    }
}

impl FromStr for DeviceNumber {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (major, minor) = text.split_once(':').ok_or(())?;
        Ok(Self { major: major.parse().map_err(drop)?, minor: minor.parse().map_err(drop)? })
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}

/// One attachment of a device. Names and numbers are reused, but the sequence number never is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceInstance {
    pub name: String,
    pub number: DeviceNumber,
    /// `None` for a device that had gone when it was asked.
    pub sequence: Option<u64>,
}

impl DeviceInstance {
    /// Its name and number, which may be another device's by now.
    pub fn last_seen(&self) -> DeviceNode {
        DeviceNode { name: self.name.clone(), number: self.number }
    }

    /// The device, unless it has gone or another has taken its number.
    pub fn node(&self) -> Option<DeviceNode> {
        DeviceNode::numbered(self.number).filter(|node| node.instance() == *self)
    }
}

/// A whole disk or a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceNode {
    pub name: String,
    pub number: DeviceNumber,
}

impl DeviceNode {
    pub fn named(name: &str) -> Option<Self> {
        let number = sys::read_attribute(format!("/sys/class/block/{name}/dev")).ok()?;
        Some(Self { name: name.to_owned(), number: number.parse().ok()? })
    }

    pub fn numbered(number: DeviceNumber) -> Option<Self> {
        let target = fs::read_link(format!("/sys/dev/block/{number}")).ok()?;
        Some(Self { name: target.file_name()?.to_str()?.to_owned(), number })
    }

    /// Every whole disk whose name passes `wanted`.
    pub fn all(wanted: impl Fn(&str) -> bool) -> Result<Vec<Self>, Failure> {
        let names = entries(Path::new("/sys/block")).doing("list /sys/block")?;
        Ok(names.iter().filter(|name| wanted(name)).filter_map(|name| Self::named(name)).collect())
    }

    /// The names of all block devices but those that volumes come and go on, in order.
    pub fn names_of_possible_disks() -> Vec<String> {
        let mut names = entries(Path::new("/sys/class/block")).unwrap_or_default();
        let is_mapped_volume = |name: &str| {
            let uuid = sys::read_attribute(format!("/sys/block/{name}/dm/uuid"));
            uuid.is_ok_and(|it| it.starts_with("LVM-") || it.contains(super::crypt::NAME_PREFIX))
        };
        names.retain(|name| !name.starts_with("loop") && !is_mapped_volume(name));
        names.sort();
        names
    }

    /// Whether it is a device-mapper device.
    pub fn is_mapped(&self) -> bool {
        self.name.starts_with("dm-")
    }

    pub fn path(&self) -> PathBuf {
        // sysfs spells a slash in a device's name as `!`.
        Path::new("/dev").join(self.name.replace('!', "/"))
    }

    pub fn sysfs(&self) -> PathBuf {
        format!("/sys/dev/block/{}", self.number).into()
    }

    /// An attribute without its padding; `None` if the device has no such attribute.
    pub fn attribute(&self, attribute: &str) -> io::Result<Option<String>> {
        if_exists(sys::read_attribute(format!("/sys/dev/block/{}/{attribute}", self.number)))
    }

    pub fn numeric_attribute(&self, attribute: &str) -> Option<u64> {
        self.attribute(attribute).ok()??.parse().ok()
    }

    pub fn set_attribute(&self, attribute: &str, value: u64) -> Result<(), Failure> {
        let written = fs::write(self.sysfs().join(attribute), value.to_string());
        written.doing(format_args!("set {attribute} of {self}"))
    }

    /// Zero for a device that has gone, and for a loop device with nothing attached.
    pub fn size(&self) -> u64 {
        self.numeric_attribute("size").unwrap_or(0) * SYSFS_SECTOR
    }

    /// The logical sector size.
    pub fn sector_size(&self) -> u64 {
        self.whole().numeric_attribute("queue/logical_block_size").unwrap_or(512)
    }

    pub fn is_read_only(&self) -> bool {
        self.numeric_attribute("ro") == Some(1)
    }

    pub fn instance(&self) -> DeviceInstance {
        // Linux 5.14 has no diskseq. But sysfs gives each folder a new inode number, and makes a
        // disk's folder when it is plugged, and a loop device's `loop` when it is attached.
        let inode = |folder| Some(fs::metadata(self.sysfs().join(folder)).ok()?.ino());
        let sequence =
            (self.numeric_attribute("diskseq").or_else(|| self.numeric_attribute("../diskseq")))
                .or_else(|| ["loop", "../loop", "."].into_iter().find_map(inode));
        DeviceInstance { name: self.name.clone(), number: self.number, sequence }
    }

    /// Zero for a whole disk.
    pub fn partition_number(&self) -> u32 {
        self.numeric_attribute("partition").unwrap_or(0) as u32
    }

    /// The disk that this is a partition of, or else itself.
    pub fn whole(&self) -> Self {
        let parent = || Self::numbered(self.attribute("../dev").ok()??.parse().ok()?);
        (self.partition_number() != 0).then(parent).flatten().unwrap_or_else(|| self.clone())
    }

    pub fn partitions(&self) -> Vec<Self> {
        let names = entries(&self.sysfs()).unwrap_or_default();
        let children = names.iter().filter(|name| name.starts_with(&self.name));
        let mut partitions: Vec<_> = children.filter_map(|name| Self::named(name)).collect();
        partitions.sort_by_cached_key(Self::partition_number);
        partitions
    }

    /// The devices stacked on this one, such as `dm-0 (vg-data)`.
    pub fn holders(&self) -> Vec<String> {
        let names = entries(&self.sysfs().join("holders")).unwrap_or_default();
        let describe = |name: String| match self.attribute(&format!("holders/{name}/dm/name")) {
            Ok(Some(mapped)) => format!("{name} ({mapped})"),
            _ => name,
        };
        names.into_iter().map(describe).collect()
    }

    /// The fields of its `stat` file, which are those of `/proc/diskstats`.
    pub fn counters(&self) -> Option<Vec<u64>> {
        parse_counters(&self.attribute("stat").ok()??)
    }

    /// Whether [`Self::counters`] keep up with its I/O.
    pub fn counts_io(&self) -> bool {
        // Before 6.5, Linux counts a device-mapper device's I/O though it shows `iostats` as off. Later
        // kernels obey the switch, and turn it on themselves.
        self.numeric_attribute("queue/iostats") == Some(1)
            || self.is_mapped() && sys::kernel_version() < (6, 5)
    }

    /// Sectors written or discarded so far. `None` if a write is under way, or none are counted.
    pub fn sectors_written_if_idle(&self) -> Option<u64> {
        // In this order, a write that ends between the two reads is still seen by one of them.
        let in_flight = self.attribute("inflight").ok()??;
        let settled = in_flight.split_whitespace().nth(1) == Some("0");
        let counters = self.counters().filter(|_| settled && self.counts_io())?;
        Some(counters.get(6)? + counters.get(13)?)
    }
}

impl fmt::Display for DeviceNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().display().fmt(f)
    }
}

pub(super) fn parse_counters(stat: &str) -> Option<Vec<u64>> {
    stat.split_whitespace().map(|field| field.parse().ok()).collect()
}

pub(super) fn entries(dir: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
