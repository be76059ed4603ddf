//! What a staged device's sysfs folder says at one moment. Every scrape asks this of every volume.

use std::fs::File;

use rustix::fs::{Mode, OFlags, open, openat};

use super::DeviceInstance;
use super::node::{SYSFS_SECTOR, parse_counters};
use crate::sys;

#[derive(Clone, Debug)]
pub struct DeviceStats {
    pub size: u64,
    /// Only a loop device has this.
    pub direct_io: bool,
    /// The fields of its `stat` file.
    pub counters: Vec<u64>,
}

impl DeviceInstance {
    /// Reads only sysfs, so a hung device does not block it. `None` if the device has gone.
    pub fn stats(&self) -> Option<DeviceStats> {
        // Finding the folder costs more than reading a file in it, so that is done once.
        let folder = open(self.last_seen().sysfs(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let folder = folder.ok()?;
        let text = |name| {
            let file =
                openat(&folder, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
            sys::read_whole(File::from(file)).ok()
        };
        let value = |name| text(name)?.parse::<u64>().ok();
        let stats = DeviceStats {
            size: value("size")? * SYSFS_SECTOR,
            direct_io: value("loop/dio") == Some(1),
            counters: text("stat").and_then(|stat| parse_counters(&stat)).unwrap_or_default(),
        };
        // Last, since that proves that all of it was this device's.
        let is_this =
            value("diskseq").map_or_else(|| self.node().is_some(), |it| Some(it) == self.sequence);
        (is_this && stats.size > 0).then_some(stats)
    }
}
