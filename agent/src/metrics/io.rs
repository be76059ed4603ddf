//! The series of a device's I/O: the kernel's counters, and the tracer's histograms.

use super::text::{Labels, TextWriter};
use crate::latency::{LatencyStats, OPERATIONS, Tracer};

/// The names of the series for one kind of device.
pub struct Names {
    operations: &'static str,
    time: &'static str,
    bytes: &'static str,
    in_flight: &'static str,
    busy: &'static str,
    latency: &'static str,
    errors: &'static str,
}

pub const VOLUME: Names = Names {
    operations: "blockagent_device_operations_total",
    time: "blockagent_device_time_seconds_total",
    bytes: "blockagent_device_bytes_total",
    in_flight: "blockagent_device_in_flight",
    busy: "blockagent_device_busy_seconds_total",
    latency: "blockagent_device_io_latency_seconds",
    errors: "blockagent_device_io_errors_total",
};

/// They have names of their own, so that a sum over volumes counts no request twice.
pub const POOL_DISK: Names = Names {
    operations: "blockagent_pool_disk_operations_total",
    time: "blockagent_pool_disk_time_seconds_total",
    bytes: "blockagent_pool_disk_bytes_total",
    in_flight: "blockagent_pool_disk_in_flight",
    busy: "blockagent_pool_disk_busy_seconds_total",
    latency: "blockagent_pool_disk_io_latency_seconds",
    errors: "blockagent_pool_disk_io_errors_total",
};

pub fn describe_tracer(writer: &mut TextWriter, tracer: &Tracer) {
    let is_on = f64::from(matches!(tracer, Tracer::On(_)));
    writer.gauge("blockagent_latency_tracing_active", "Whether requests are timed.", &[], is_on);
}

pub fn describe_latency(
    writer: &mut TextWriter,
    names: &Names,
    labels: Labels<'_>,
    stats: Option<LatencyStats>,
) {
    for (op, stats) in OPERATIONS.into_iter().zip(stats.into_iter().flatten()) {
        let labels = [labels, &[("op", op)]].concat();
        writer.histogram(
            names.latency,
            "How long each request took, from entering the device's queue to its completion.",
            &labels,
            stats.buckets(),
            Some(stats.nanoseconds as f64 / 1e9),
        );
        writer.counter(names.errors, "Requests that failed.", &labels, stats.errors as f64);
    }
}

/// The kernel's own counts, since they were as `before`. They come from memory, so a hung device has
/// them too.
pub fn describe_counters(
    writer: &mut TextWriter,
    names: &Names,
    labels: Labels<'_>,
    now: &[u64],
    before: &[u64],
) {
    if now.len() < 17 {
        return;
    }
    let since = |field: usize| now[field].wrapping_sub(before.get(field).copied().unwrap_or(0));
    // The kernel prints times as 32 bits of milliseconds.
    let seconds = |field| f64::from(since(field) as u32) / 1000.0;

    // The fields for requests, sectors and time.
    let operations = [
        ("read", 0, Some(2), 3),
        ("write", 4, Some(6), 7),
        ("discard", 11, Some(13), 14),
        ("flush", 15, None, 16),
    ];
    for (op, requests, sectors, time) in operations {
        let labels = [labels, &[("op", op)]].concat();
        writer.counter(names.operations, "Completed requests.", &labels, since(requests) as f64);
        writer.counter(names.time, "Time spent on requests.", &labels, seconds(time));
        if let Some(sectors) = sectors {
            let bytes = since(sectors) as f64 * 512.0;
            writer.counter(names.bytes, "Bytes in completed requests.", &labels, bytes);
        }
    }
    writer.gauge(names.in_flight, "Requests under way.", labels, now[8] as f64);
    writer.counter(names.busy, "Time with a request under way.", labels, seconds(9));
}
