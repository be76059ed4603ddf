//! The shapes of `--json`. Scripts rely on them, so a field may be added but never changed.

use blockagent_proto::v1;
use serde_json::{Value, json};

use super::names;

pub fn list<T>(items: &[T], each: fn(&T) -> Value) -> Value {
    items.iter().map(each).collect()
}

pub fn device(device: &v1::Device) -> Value {
    json!({
        "id": device.id,
        "kind": names::device_kind(device.kind()),
        "path": device.path,
        "size_bytes": device.size_bytes,
        "model": device.model,
        "serial": device.serial,
        "attach_name": device.attach_name,
        "linked": device.linked,
        "ineligible": device.ineligible,
        "staged": device.staged,
        "read_only": device.read_only,
        "partitions": device.partitions,
    })
}

pub fn volume(volume: &v1::Volume) -> Value {
    json!({
        "id": volume.id,
        "kind": names::volume_kind(volume.kind()),
        "name": volume.name,
        "size_bytes": volume.size_bytes,
        "access": names::access(volume.access.as_ref()),
        "encrypted": volume.encrypted,
        "limits": limits(volume.limits),
        "staging": volume.staging.as_ref().map(staging),
        "problems": list(&volume.problems, problem),
        "pool": volume.pool.as_ref().map(|pool| json!({
            "name": pool.pool_name,
            "allocated_bytes": pool.allocated_bytes,
            "preallocated": pool.preallocated,
            "sector_size": pool.sector_size,
            "source_id": names::source_id(pool),
            "claim": names::object(pool.claim.as_ref()),
            "created_unix_seconds": pool.created_unix_seconds,
            "pending_size_bytes": pool.pending_size_bytes,
        })),
    })
}

/// Null stands for no limit.
pub fn limits(limits: Option<v1::IoLimits>) -> Value {
    let (limits, given) =
        (limits.unwrap_or_default(), |limit| Some(limit).filter(|it| *it != 0u64));
    json!({
        "read_iops": given(limits.read_iops),
        "write_iops": given(limits.write_iops),
        "read_bytes_per_second": given(limits.read_bytes_per_second),
        "write_bytes_per_second": given(limits.write_bytes_per_second),
    })
}

fn staging(staging: &v1::Staging) -> Value {
    json!({
        "path": staging.path,
        "device": staging.device,
        "luks_device": staging.luks_device,
        "partition": staging.partition,
        "read_only": staging.read_only,
        "direct_io": staging.direct_io,
        "publications": list(&staging.publications, |publication| json!({
            "path": publication.path,
            "read_only": publication.read_only,
            "pod": names::object(publication.pod.as_ref()),
        })),
        "usage": staging.usage.map(|usage| json!({
            "total_bytes": usage.total_bytes,
            "used_bytes": usage.used_bytes,
            "available_bytes": usage.available_bytes,
            "total_inodes": usage.total_inodes,
            "used_inodes": usage.used_inodes,
            "available_inodes": usage.available_inodes,
        })),
    })
}

fn problem(problem: &v1::Problem) -> Value {
    json!({
        "severity": names::severity(problem.severity()),
        "reason": problem.reason,
        "message": problem.message,
    })
}

pub fn snapshot(snapshot: &v1::Snapshot) -> Value {
    json!({
        "id": snapshot.id,
        "name": snapshot.name,
        "source_volume_id": snapshot.source_volume_id,
        "pool": snapshot.pool_name,
        "size_bytes": snapshot.size_bytes,
        "allocated_bytes": snapshot.allocated_bytes,
        "created_unix_seconds": snapshot.created_unix_seconds,
        "access": names::access(snapshot.access.as_ref()),
        "encrypted": snapshot.encrypted,
        "problems": list(&snapshot.problems, problem),
    })
}

pub fn pool(pool: &v1::GetPoolStatusResponse) -> Value {
    json!({
        "name": pool.name,
        "type": names::pool_type(pool.r#type()),
        "unavailable": pool.unavailable,
        "dir": pool.dir,
        "volume_group": pool.volume_group,
        "disks": list(&pool.disks, |disk| json!({
            "id": disk.id,
            "path": disk.path,
            "size_bytes": disk.size_bytes,
            "state": names::pool_disk_state(disk.state()),
            "reason": disk.reason,
        })),
        "sector_sizes": pool.sector_sizes,
        "zeroing_bytes": pool.zeroing_bytes,
        "total_bytes": pool.total_bytes,
        "free_bytes": pool.free_bytes,
        "reserve_bytes": pool.reserve_bytes,
        "overcommit": pool.overcommit,
        "provisioned_bytes": pool.provisioned_bytes,
        "available_bytes": pool.available_bytes,
        "available_preallocated_bytes": pool.available_preallocated_bytes,
        "reflink": pool.reflink,
        "direct_io": pool.direct_io,
        "trial_error": pool.trial_error,
        "volume_count": pool.volume_count,
        "snapshot_count": pool.snapshot_count,
    })
}

pub fn status(status: &v1::GetNodeStatusResponse) -> Value {
    json!({
        "version": status.version,
        "checks": list(&status.checks, |check| json!({
            "name": check.name,
            "severity": names::severity(check.severity()),
            "message": check.message,
            "fix": check.fix,
            "affects": names::volume_kind(check.affects()),
            "fatal": check.fatal,
        })),
        "operations": list(&status.operations, |operation| json!({
            "name": operation.name,
            "id": operation.id,
            "running_seconds": operation.running_seconds,
            "done_bytes": operation.done_bytes,
            "total_bytes": operation.total_bytes,
        })),
    })
}
