//! EBS volumes' own statistics, under the names that the EBS CSI driver gives them.

use super::nvme::{DURATION_BUCKETS, Scrape, buckets, seconds};
use super::text::{Labels, TextWriter};
use crate::device::nvme_stats::Statistics;

pub fn describe(writer: &mut TextWriter, instance_id: &str, scrape: &Scrape) {
    let (instance, totals) = (("instance_id", instance_id), &scrape.totals);
    writer.counter(
        "aws_ebs_csi_nvme_collector_scrapes_total",
        "Scrapes of the EBS volumes' statistics.",
        &[instance],
        totals.scrapes as f64,
    );
    writer.counter(
        "aws_ebs_csi_nvme_collector_errors_total",
        "Times that a volume was left out of a scrape.",
        &[instance],
        totals.errors as f64,
    );
    writer.histogram(
        "aws_ebs_csi_nvme_collector_duration_seconds",
        "How long scrapes of the EBS volumes' statistics took.",
        &[instance],
        DURATION_BUCKETS.into_iter().zip(totals.durations),
        Some(totals.seconds),
    );
    for (id, page) in &scrape.disks {
        describe_volume(writer, &[instance, ("volume_id", id.as_str())], page);
    }
}

fn describe_volume(writer: &mut TextWriter, labels: Labels<'_>, page: &Statistics) {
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
    for (name, help, it) in histograms {
        writer.histogram(name, help, labels, buckets(&it.bins), Some(seconds(it.time)));
    }
}
