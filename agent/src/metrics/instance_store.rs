//! Instance store disks' own statistics, under the names that AWS's instance store CSI driver gives
//! them. It has none for the histograms by request size.

use super::nvme::{Scrape, buckets, seconds};
use super::text::{Labels, TextWriter};
use crate::device::nvme_stats::Statistics;

pub fn describe(writer: &mut TextWriter, instance_id: &str, scrape: &Scrape) {
    let (instance, totals) = (("instance_id", instance_id), &scrape.totals);
    writer.counter(
        "aws_ec2_instance_store_csi_nvme_collector_scrapes_total",
        "Scrapes of the instance store disks' statistics.",
        &[instance],
        totals.scrapes as f64,
    );
    writer.counter(
        "aws_ec2_instance_store_csi_nvme_collector_errors_total",
        "Times that a disk was left out of a scrape.",
        &[instance],
        totals.errors as f64,
    );
    for (id, page) in &scrape.disks {
        describe_disk(writer, &[instance, ("volume_id", id.as_str())], page);
        describe_size_classes(writer, id.as_str(), page);
    }
}

fn describe_disk(writer: &mut TextWriter, labels: Labels<'_>, page: &Statistics) {
    let (read, write) = (&page.read, &page.write);
    let counters = [
        ("aws_ec2_instance_store_csi_read_ops_total", "Completed reads.", read.operations as f64),
        (
            "aws_ec2_instance_store_csi_write_ops_total",
            "Completed writes.",
            write.operations as f64,
        ),
        ("aws_ec2_instance_store_csi_read_bytes_total", "Bytes read.", read.bytes as f64),
        ("aws_ec2_instance_store_csi_write_bytes_total", "Bytes written.", write.bytes as f64),
        (
            "aws_ec2_instance_store_csi_read_seconds_total",
            "Time spent on reads.",
            seconds(read.time),
        ),
        (
            "aws_ec2_instance_store_csi_write_seconds_total",
            "Time spent on writes.",
            seconds(write.time),
        ),
        (
            "aws_ec2_instance_store_csi_ec2_exceeded_iops_seconds_total",
            "Time with demand over the instance's IOPS limit.",
            seconds(page.over_instance_iops),
        ),
        (
            "aws_ec2_instance_store_csi_ec2_exceeded_tp_seconds_total",
            "Time with demand over the instance's throughput limit.",
            seconds(page.over_instance_throughput),
        ),
    ];
    counters.into_iter().for_each(|(name, help, value)| writer.counter(name, help, labels, value));
    writer.gauge(
        "aws_ec2_instance_store_csi_volume_queue_length",
        "Requests under way.",
        labels,
        page.queue_length as f64,
    );
    let histograms = [
        ("aws_ec2_instance_store_csi_read_io_latency_seconds", "How long reads took.", read),
        ("aws_ec2_instance_store_csi_write_io_latency_seconds", "How long writes took.", write),
    ];
    for (name, help, it) in histograms {
        writer.histogram(name, help, labels, buckets(&it.bins), Some(seconds(it.time)));
    }
}

fn describe_size_classes(writer: &mut TextWriter, id: &str, page: &Statistics) {
    for class in &page.size_classes {
        let max = class.max_bytes.map_or("+Inf".into(), |bytes| bytes.to_string());
        for (op, bins) in [("read", &class.read_bins), ("write", &class.write_bins)] {
            writer.histogram(
                "blockagent_instance_store_io_latency_seconds",
                "How long requests took, by their size.",
                &[("volume_id", id), ("op", op), ("max_request_bytes", &max)],
                buckets(bins),
                None,
            );
        }
    }
}
