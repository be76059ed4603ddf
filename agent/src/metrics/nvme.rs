//! Reads the statistics of AWS's NVMe disks for a scrape.
//!
//! A disk has at most one read outstanding, which later scrapes share. So a hung disk holds one
//! thread, and only its own series are missing.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, io};

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::device::DeviceInstance;
use crate::device::nvme_stats::Statistics;
use crate::id::VolumeId;
use crate::lock;

const TIMEOUT: Duration = Duration::from_millis(250);
/// Nitro puts the instance's id here, which spares a call to the metadata service.
const ASSET_TAG: &str = "/sys/devices/virtual/dmi/id/board_asset_tag";
/// The EBS CSI driver's.
pub const DURATION_BUCKETS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, f64::INFINITY];

type ReadFn = fn(&DeviceInstance) -> io::Result<Statistics>;

/// Collects from one kind of disk.
pub struct Collector {
    /// The kind of disk, for the log.
    kind: &'static str,
    read: ReadFn,
    reads: Mutex<BTreeMap<VolumeId, PendingRead>>,
    totals: Mutex<Totals>,
}

#[derive(Clone)]
struct PendingRead {
    device: DeviceInstance,
    started: Instant,
    result: watch::Receiver<Option<Result<Statistics, String>>>,
}

/// What a collector has done since the agent started.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub scrapes: u64,
    /// One for each disk that a scrape had to leave out.
    pub errors: u64,
    pub seconds: f64,
    /// The scrapes in each of `DURATION_BUCKETS`.
    pub durations: [u64; DURATION_BUCKETS.len()],
}

pub struct Scrape {
    /// The disks that answered in time.
    pub disks: Vec<(VolumeId, Statistics)>,
    pub totals: Totals,
}

impl Collector {
    pub fn new(kind: &'static str, read: ReadFn) -> Self {
        Self { kind, read, reads: Mutex::default(), totals: Mutex::default() }
    }

    pub async fn scrape(&self, disks: BTreeMap<VolumeId, DeviceInstance>) -> Scrape {
        let started = Instant::now();
        self.finish(self.start_reads(disks), started).await
    }

    /// Starts a read of each of `disks` that is not still answering, and forgets all others.
    fn start_reads(
        &self,
        disks: BTreeMap<VolumeId, DeviceInstance>,
    ) -> BTreeMap<VolumeId, PendingRead> {
        let (mut reads, kind, read) = (lock(&self.reads), self.kind, self.read);
        let start = |(id, device): (VolumeId, DeviceInstance)| {
            let last = reads.remove(&id).filter(|last| last.device == device);
            let has_failed = match last.as_ref().map(|it| it.result.borrow().clone()) {
                Some(None) => return last.map(|last| (id, last)),
                result => matches!(result, Some(Some(Err(_)))),
            };
            let (sender, result) = watch::channel(None);
            let pending = PendingRead { device: device.clone(), started: Instant::now(), result };
            let volume_id = id.clone();
            tokio::task::spawn_blocking(move || {
                let result = read(&device).map_err(|error| error.to_string());
                if let (Err(error), false) = (&result, has_failed) {
                    tracing::warn!(%volume_id, "cannot read its {kind} statistics: {error}");
                }
                sender.send_replace(Some(result));
            });
            Some((id, pending))
        };
        *reads = disks.into_iter().filter_map(start).collect();
        reads.clone()
    }

    async fn finish(&self, reads: BTreeMap<VolumeId, PendingRead>, started: Instant) -> Scrape {
        let (asked, mut disks) = (reads.len(), Vec::new());
        for (id, mut read) in reads {
            drop(timeout_at(read.started + TIMEOUT, read.result.wait_for(Option::is_some)).await);
            if let Some(Ok(statistics)) = &*read.result.borrow() {
                disks.push((id, statistics.clone()));
            }
        }
        let (seconds, mut totals) = (started.elapsed().as_secs_f64(), lock(&self.totals));
        totals.scrapes += 1;
        totals.errors += (asked - disks.len()) as u64;
        totals.seconds += seconds;
        totals.durations[DURATION_BUCKETS.partition_point(|&bound| bound < seconds)] += 1;
        Scrape { disks, totals: *totals }
    }
}

/// Empty anywhere but on Nitro.
pub fn instance_id() -> String {
    let tag = fs::read_to_string(ASSET_TAG).unwrap_or_default();
    if tag.starts_with("i-") { tag.trim().into() } else { String::new() }
}

pub fn seconds(microseconds: u64) -> f64 {
    microseconds as f64 / 1e6
}

/// A device's bins as a histogram's buckets.
pub fn buckets(bins: &[(u64, u64)]) -> impl Iterator<Item = (f64, u64)> {
    bins.iter().map(|&(upper, count)| (seconds(upper), count))
}

#[cfg(test)]
#[path = "nvme_tests.rs"]
mod tests;
