//! The series that come from tracing requests.

use super::text::TextWriter;
use crate::id::VolumeId;
use crate::latency::{OPERATIONS, Tracer};

pub fn describe_tracer(writer: &mut TextWriter, tracer: &Tracer) {
    let is_on = f64::from(matches!(tracer, Tracer::On(_)));
    writer.gauge("blockagent_latency_tracing_active", "Whether requests are timed.", &[], is_on);
}

pub fn describe(writer: &mut TextWriter, tracer: &Tracer, id: &VolumeId) {
    for (op, stats) in OPERATIONS.into_iter().zip(tracer.stats(id).into_iter().flatten()) {
        let labels = [("volume_id", id.as_str()), ("op", op)];
        writer.histogram(
            "blockagent_device_io_latency_seconds",
            "How long each request took, from entering the device's queue to its completion.",
            &labels,
            stats.buckets(),
            Some(stats.nanoseconds as f64 / 1e9),
        );
        let errors = stats.errors as f64;
        writer.counter(
            "blockagent_device_io_errors_total",
            "Requests that failed.",
            &labels,
            errors,
        );
    }
}
