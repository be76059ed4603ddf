//! The series of each volume.

use super::io;
use super::text::TextWriter;
use crate::backing::ObjectName;
use crate::filesystem::Filesystem;
use crate::id::Kind;
use crate::volume::Report;

pub fn describe(writer: &mut TextWriter, report: &Report) {
    let id = ("volume_id", report.id.as_str());
    info(writer, report);
    let usage = report.usage.as_ref();
    let gauges = [
        ("blockagent_volume_size_bytes", "The volume's size.", Some(report.size)),
        (
            "blockagent_volume_allocated_bytes",
            "What the volume takes in its pool.",
            report.entry.as_ref().map(|it| it.allocated),
        ),
        (
            "blockagent_filesystem_size_bytes",
            "The filesystem's size.",
            usage.map(|it| it.total_bytes),
        ),
        ("blockagent_filesystem_used_bytes", "Bytes in use.", usage.map(|it| it.used_bytes)),
        (
            "blockagent_filesystem_available_bytes",
            "Bytes that can be written.",
            usage.map(|it| it.available_bytes),
        ),
        ("blockagent_filesystem_inodes", "Inodes in all.", usage.map(|it| it.total_inodes)),
        ("blockagent_filesystem_used_inodes", "Inodes in use.", usage.map(|it| it.used_inodes())),
    ];
    for (name, help, value) in gauges {
        value.into_iter().for_each(|value| writer.gauge(name, help, &[id], value as f64));
    }

    limits(writer, report);

    let mut problems: Vec<_> = report.problems.iter().collect();
    problems.dedup_by_key(|problem| problem.reason);
    for problem in problems {
        let severity = if problem.is_error() { "error" } else { "warning" };
        let labels = [id, ("reason", problem.reason.name()), ("severity", severity)];
        writer.gauge(
            "blockagent_volume_problem",
            "Present while the volume has this problem.",
            &labels,
            1.0,
        );
    }
    if let (Some(staged), Some(stats)) = (&report.staged, &report.stats) {
        io::describe_counters(writer, &io::VOLUME, &[id], &stats.counters, &staged.counters_before);
    }
}

/// Labelled as the counters that they are compared with.
fn limits(writer: &mut TextWriter, report: &Report) {
    let iops = ("blockagent_volume_limit_iops", "The limit on requests a second.");
    let bytes = ("blockagent_volume_limit_bytes_per_second", "The limit on bytes a second.");
    let limits = report.limits();
    let series = [
        (iops, "read", limits.read_iops),
        (iops, "write", limits.write_iops),
        (bytes, "read", limits.read_bytes_per_second),
        (bytes, "write", limits.write_bytes_per_second),
    ];
    for ((name, help), op, limit) in series {
        let labels = [("volume_id", report.id.as_str()), ("op", op)];
        limit.into_iter().for_each(|limit| writer.gauge(name, help, &labels, limit as f64));
    }
}

/// One series for each volume, so that a join on `volume_id` is always one to one.
fn info(writer: &mut TextWriter, report: &Report) {
    let (record, staged) =
        (report.entry.as_ref().map(|entry| &entry.record), report.staged.as_ref());
    let claim = record.and_then(|record| record.claim.as_ref());
    let pod = staged.and_then(|staged| staged.publications.values().find_map(|it| it.pod.as_ref()));
    let name = |object: Option<&ObjectName>| object.map(|it| it.name.clone()).unwrap_or_default();
    let (claim_name, pod_name) = (name(claim), name(pod));
    let device = staged.map(|it| it.device_path().display().to_string()).unwrap_or_default();
    let labels = [
        ("volume_id", report.id.as_str()),
        ("kind", if report.id.kind() == Kind::Disk { "disk" } else { "pool" }),
        ("pool", report.pool.as_deref().unwrap_or_default()),
        ("name", record.map_or("", |record| &record.name)),
        ("device", &device),
        ("filesystem", staged.map_or("", |it| it.filesystem.map_or("block", Filesystem::name))),
        ("claim_namespace", claim.map_or("", |it| &it.namespace)),
        ("claim_name", &claim_name),
        ("pod_namespace", pod.map_or("", |it| &it.namespace)),
        ("pod_name", &pod_name),
    ];
    writer.gauge("blockagent_volume_info", "What a volume is, and whose.", &labels, 1.0);
}
