//! The series of each pool, and of its disks.

use std::collections::BTreeMap;

use super::io;
use super::text::TextWriter;
use crate::backing::{DiskStatus, Layout, NamedPool, PoolDisk, Space};
use crate::device::DeviceInstance;
use crate::latency::Tracer;

/// `space` is `None` while the pool is unavailable. A node's only pool has no label, as in the first release.
pub fn describe(
    writer: &mut TextWriter,
    pool: &NamedPool,
    is_only_pool: bool,
    space: Option<&Space>,
    tracer: &Tracer,
) {
    let (label, layout) = (("pool", pool.name.as_str()), pool.storage.layout());
    let labels = if is_only_pool { &[][..] } else { &[label] };
    let group = ("volume_group", layout.volume_group.as_deref().unwrap_or_default());
    let info = [labels, &[("type", layout.pool_type.name()), group]].concat();
    writer.gauge("blockagent_pool_info", "What a pool is.", &info, 1.0);
    let is_up = f64::from(space.is_some());
    writer.gauge("blockagent_pool_up", "Whether the pool is there, and answers.", labels, is_up);
    if layout.volume_group.is_some() {
        let missing = layout.disks.iter().filter(|disk| disk.status == DiskStatus::Missing).count();
        let help = "The pool's disks that are not attached, or are blank.";
        writer.gauge("blockagent_pool_disks_missing", help, labels, missing as f64);
    }
    describe_disks(writer, label, &layout, tracer);

    let Some(space) = space else { return };
    let gauges = [
        (
            "blockagent_pool_size_bytes",
            "The size of the pool's filesystem or volume group.",
            space.total,
        ),
        (
            "blockagent_pool_free_bytes",
            "Free space in the pool's filesystem or volume group.",
            space.free,
        ),
        (
            "blockagent_pool_zeroing_bytes",
            "Space that is free once it has been zeroed.",
            space.zeroing,
        ),
        ("blockagent_pool_reserve_bytes", "Free space that the pool leaves alone.", space.reserve),
        (
            "blockagent_pool_provisioned_bytes",
            "The sizes of all volumes plus the data in all snapshots.",
            space.provisioned,
        ),
        (
            "blockagent_pool_available_bytes",
            "The largest volume that can be created.",
            space.available(),
        ),
        ("blockagent_pool_volumes", "Volumes in the pool.", space.volumes as u64),
        ("blockagent_pool_snapshots", "Snapshots in the pool.", space.snapshots as u64),
    ];
    for (name, help, value) in gauges {
        writer.gauge(name, help, labels, value as f64);
    }
}

fn describe_disks(writer: &mut TextWriter, pool: (&str, &str), layout: &Layout, tracer: &Tracer) {
    for (id, instance) in disks_in_use(layout) {
        let Some(stats) = instance.stats() else { continue };
        let (labels, device) = ([pool, ("disk_id", id.as_str())], instance.last_seen().to_string());
        let info = [labels[0], labels[1], ("device", &device)];
        writer.gauge("blockagent_pool_disk_info", "A disk of a pool.", &info, 1.0);
        io::describe_counters(writer, &io::POOL_DISK, &labels, &stats.counters, &[]);
        io::describe_latency(writer, &io::POOL_DISK, &labels, tracer.pool_disk_stats(&instance));
    }
}

/// By id, or by the device's name if it has none. A partition stands for its whole disk.
pub fn disks_in_use(layout: &Layout) -> BTreeMap<String, DeviceInstance> {
    let in_use = |PoolDisk { id, node, status }: &PoolDisk| {
        let whole = node.as_ref().filter(|_| *status == DiskStatus::InUse)?.whole();
        Some((id.as_ref().map_or(whole.name.clone(), |id| id.as_str().into()), whole.instance()))
    };
    layout.disks.iter().filter_map(in_use).collect()
}
