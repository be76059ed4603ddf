//! EBS volumes' own statistics, under the names that the EBS CSI driver gives them.
//!
//! A volume has at most one read outstanding, which later scrapes share. So a hung device holds
//! one thread, and only its own series are missing.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, io};

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::text::TextWriter;
use crate::device::DeviceInstance;
use crate::device::ebs::Statistics;
use crate::id::VolumeId;
use crate::lock;

const TIMEOUT: Duration = Duration::from_millis(250);
/// Nitro puts the instance's id here, which spares a call to the metadata service.
const ASSET_TAG: &str = "/sys/devices/virtual/dmi/id/board_asset_tag";

pub struct EbsCollector {
    instance_id: String,
    reads: Mutex<HashMap<VolumeId, StatisticsRead>>,
}

#[derive(Clone)]
pub struct StatisticsRead {
    device: DeviceInstance,
    started: Instant,
    result: watch::Receiver<Option<Result<Statistics, String>>>,
}

impl EbsCollector {
    pub fn new() -> Self {
        let tag = fs::read_to_string(ASSET_TAG).unwrap_or_default();
        let instance_id = if tag.starts_with("i-") { tag.trim().into() } else { String::new() };
        Self { instance_id, reads: Mutex::default() }
    }

    /// Starts `read` for each of `volumes` that is not still answering, and forgets all others.
    pub fn start_reads(
        &self,
        volumes: impl Iterator<Item = (VolumeId, DeviceInstance)>,
        read: fn(&DeviceInstance) -> io::Result<Statistics>,
    ) -> Vec<(VolumeId, StatisticsRead)> {
        let mut reads = lock(&self.reads);
        let start = |(id, device): (VolumeId, DeviceInstance)| {
            let last = reads.remove(&id).filter(|last| last.device == device);
            let has_failed = match last.as_ref().map(|it| it.result.borrow().clone()) {
                Some(None) => return last.map(|last| (id, last)),
                result => matches!(result, Some(Some(Err(_)))),
            };
            let (sender, result) = watch::channel(None);
            let pending =
                StatisticsRead { device: device.clone(), started: Instant::now(), result };
            let volume_id = id.clone();
            tokio::task::spawn_blocking(move || {
                let result = read(&device).map_err(|error| error.to_string());
                if let (Err(error), false) = (&result, has_failed) {
                    tracing::warn!(%volume_id, "cannot read its EBS statistics: {error}");
                }
                sender.send_replace(Some(result));
            });
            Some((id, pending))
        };
        let started: Vec<_> = volumes.filter_map(start).collect();
        *reads = started.iter().cloned().collect();
        started
    }

    pub async fn describe(&self, writer: &mut TextWriter, reads: Vec<(VolumeId, StatisticsRead)>) {
        for (id, StatisticsRead { started, mut result, .. }) in reads {
            drop(timeout_at(started + TIMEOUT, result.wait_for(Option::is_some)).await);
            if let Some(Ok(statistics)) = &*result.borrow() {
                let labels = [("instance_id", &*self.instance_id), ("volume_id", id.as_str())];
                describe(writer, &labels, statistics);
            }
        }
    }
}

fn describe(writer: &mut TextWriter, labels: &[(&str, &str)], page: &Statistics) {
    let seconds = |microseconds: u64| microseconds as f64 / 1e6;
    let (read, write) = (&page.read, &page.write);
    let counters = [
        ("aws_ebs_csi_read_ops_total", "Completed reads.", read.operations as f64),
        ("aws_ebs_csi_write_ops_total", "Completed writes.", write.operations as f64),
        ("aws_ebs_csi_read_bytes_total", "Bytes read.", read.bytes as f64),
        ("aws_ebs_csi_write_bytes_total", "Bytes written.", write.bytes as f64),
        ("aws_ebs_csi_read_seconds_total", "Time spent on reads.", seconds(read.time)),
        ("aws_ebs_csi_write_seconds_total", "Time spent on writes.", seconds(write.time)),
        (
            "aws_ebs_csi_exceeded_iops_seconds_total",
            "Time with demand over the volume's IOPS limit.",
            seconds(page.over_volume_iops),
        ),
        (
            "aws_ebs_csi_exceeded_tp_seconds_total",
            "Time with demand over the volume's throughput limit.",
            seconds(page.over_volume_throughput),
        ),
        (
            "aws_ebs_csi_ec2_exceeded_iops_seconds_total",
            "Time with demand over the instance's IOPS limit.",
            seconds(page.over_instance_iops),
        ),
        (
            "aws_ebs_csi_ec2_exceeded_tp_seconds_total",
            "Time with demand over the instance's throughput limit.",
            seconds(page.over_instance_throughput),
        ),
    ];
    counters.into_iter().for_each(|(name, help, value)| writer.counter(name, help, labels, value));
    let waiting = page.queue_length as f64;
    writer.gauge("aws_ebs_csi_volume_queue_length", "Requests under way.", labels, waiting);

    let histograms = [
        ("aws_ebs_csi_read_io_latency_seconds", "How long reads took, by the device.", read),
        ("aws_ebs_csi_write_io_latency_seconds", "How long writes took, by the device.", write),
    ];
    for (name, help, direction) in histograms {
        let bins = direction.bins.iter().map(|&(upper, count)| (seconds(upper), count.into()));
        writer.histogram(name, help, labels, bins, seconds(direction.time));
    }
}

#[cfg(test)]
#[path = "ebs_tests.rs"]
mod tests;
