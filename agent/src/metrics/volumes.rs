//! The series of each volume, and of the pool.

use super::text::TextWriter;
use crate::backing::{ObjectName, Space};
use crate::filesystem::Filesystem;
use crate::id::Kind;
use crate::volume::{Report, Staged};

pub fn describe(writer: &mut TextWriter, report: &Report) {
    let id = ("volume_id", report.id.as_str());
    info(writer, report);
    let usage = report.usage.as_ref();
    let gauges = [
        ("blockagent_volume_size_bytes", "The volume's size.", Some(report.size)),
        (
            "blockagent_volume_allocated_bytes",
            "What the image takes in the pool.",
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
        counters(writer, staged, &stats.counters);
    }
}

/// `space` is `None` while the pool is unavailable.
pub fn describe_pool(writer: &mut TextWriter, space: Option<&Space>) {
    writer.gauge(
        "blockagent_pool_up",
        "Whether the pool is there, and answers.",
        &[],
        f64::from(space.is_some()),
    );
    let Some(space) = space else { return };
    let gauges = [
        ("blockagent_pool_size_bytes", "The size of the pool's filesystem.", space.total),
        ("blockagent_pool_free_bytes", "Free space on the pool's filesystem.", space.free),
        ("blockagent_pool_reserve_bytes", "Free space that the pool leaves alone.", space.reserve),
        (
            "blockagent_pool_provisioned_bytes",
            "The sizes of all volumes plus the data in all snapshots.",
            space.provisioned,
        ),
        (
            "blockagent_pool_available_bytes",
            "The largest sparse volume that can be created.",
            space.available(),
        ),
        ("blockagent_pool_volumes", "Volumes in the pool.", space.volumes as u64),
        ("blockagent_pool_snapshots", "Snapshots in the pool.", space.snapshots as u64),
    ];
    gauges.into_iter().for_each(|(name, help, value)| writer.gauge(name, help, &[], value as f64));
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

/// The kernel's own counts, since the stage. They come from memory, so a hung device has them too.
fn counters(writer: &mut TextWriter, staged: &Staged, now: &[u64]) {
    if now.len() < 17 {
        return;
    }
    let since = |field: usize| {
        now[field].wrapping_sub(staged.counters_before.get(field).copied().unwrap_or(0))
    };
    // The kernel prints times as 32 bits of milliseconds.
    let seconds = |field| f64::from(since(field) as u32) / 1000.0;
    let id = ("volume_id", staged.id.as_str());

    // The fields for requests, sectors and time.
    let operations = [
        ("read", 0, Some(2), 3),
        ("write", 4, Some(6), 7),
        ("discard", 11, Some(13), 14),
        ("flush", 15, None, 16),
    ];
    for (op, requests, sectors, time) in operations {
        let labels = [id, ("op", op)];
        writer.counter(
            "blockagent_device_operations_total",
            "Completed requests.",
            &labels,
            since(requests) as f64,
        );
        writer.counter(
            "blockagent_device_time_seconds_total",
            "Time spent on requests.",
            &labels,
            seconds(time),
        );
        if let Some(sectors) = sectors {
            writer.counter(
                "blockagent_device_bytes_total",
                "Bytes in completed requests.",
                &labels,
                since(sectors) as f64 * 512.0,
            );
        }
    }
    writer.gauge("blockagent_device_in_flight", "Requests under way.", &[id], now[8] as f64);
    writer.counter(
        "blockagent_device_busy_seconds_total",
        "Time with a request under way.",
        &[id],
        seconds(9),
    );
}
