//! Turns the agent's own types into the API's.

use std::path::Path;

use blockagent_proto::v1 as api;

use crate::backing::{ObjectName, PoolEntry, Purpose};
use crate::check::{Check, Severity};
use crate::device::{DeviceInstance, DeviceNode, DiskKind, Listing};
use crate::filesystem::{Filesystem, Usage};
use crate::id::{Kind, VolumeId};
use crate::limits::Limits;
use crate::ops::queue::Running;
use crate::volume::{Problem, Report, Staged};

pub fn volume(report: &Report) -> api::Volume {
    let record = report.entry.as_ref().map(|entry| &entry.record);
    let as_staged = |staged: &Staged| {
        staged.filesystem.map_or(Purpose::Block, |it| Purpose::Filesystem(Some(it)))
    };
    api::Volume {
        id: report.id.as_str().into(),
        kind: kind(Some(report.id.kind())),
        name: record.map(|record| record.name.clone()).unwrap_or_default(),
        size_bytes: report.size,
        access: report.staged.as_ref().map(as_staged).or(record.map(|it| it.purpose)).map(access),
        staging: report.staged.as_ref().map(|staged| staging(staged, report)),
        problems: report.problems.iter().map(problem).collect(),
        pool: report.entry.as_ref().map(|entry| pool_volume(entry, report)),
        encrypted: report.is_encrypted(),
        limits: limits(report.limits()),
    }
}

pub fn limits(limits: Limits) -> Option<api::IoLimits> {
    (!limits.is_empty()).then(|| api::IoLimits {
        read_iops: limits.read_iops.unwrap_or(0),
        write_iops: limits.write_iops.unwrap_or(0),
        read_bytes_per_second: limits.read_bytes_per_second.unwrap_or(0),
        write_bytes_per_second: limits.write_bytes_per_second.unwrap_or(0),
    })
}

pub fn snapshot(report: &Report) -> api::Snapshot {
    let (id, problems) = (report.id.as_str().into(), report.problems.iter().map(problem).collect());
    let pool_name = report.pool.clone().unwrap_or_default();
    let Some(PoolEntry { record, allocated, .. }) = &report.entry else {
        return api::Snapshot { id, problems, pool_name, ..api::Snapshot::default() };
    };
    api::Snapshot {
        id,
        name: record.name.clone(),
        source_volume_id: text(record.source.as_ref()),
        size_bytes: record.without_header(record.size_bytes),
        requested_bytes: record.without_header(record.request_for(record.size_bytes)),
        encrypted: record.encrypted,
        allocated_bytes: *allocated,
        created_unix_seconds: record.created_unix_seconds.cast_signed(),
        access: Some(access(record.purpose)),
        pool_name,
        problems,
    }
}

/// `None` for a disk that has left.
pub fn device(listing: Listing, staged: &[Staged]) -> Option<api::Device> {
    let node = listing.instance.as_ref().map(DeviceInstance::last_seen);
    let node = node.as_ref();
    let is_staged =
        |node: &DeviceNode| staged.iter().any(|it| it.disk == node.number && it.node().is_some());
    let kind = match listing.identity.kind {
        DiskKind::Ebs => api::DeviceKind::Ebs,
        DiskKind::InstanceStore => api::DeviceKind::InstanceStore,
        DiskKind::Nvme => api::DeviceKind::Nvme,
        DiskKind::Virtio => api::DeviceKind::Virtio,
        DiskKind::Scsi => api::DeviceKind::Scsi,
        DiskKind::Other => api::DeviceKind::Unspecified,
    };
    let device = api::Device {
        id: text(listing.id.as_ref()),
        kind: kind.into(),
        path: node.map(DeviceNode::to_string).unwrap_or_default(),
        size_bytes: node.map_or(0, DeviceNode::size),
        model: listing.identity.model,
        serial: listing.identity.serial,
        attach_name: listing.attach_name.unwrap_or_default(),
        linked: listing.linked,
        ineligible: listing.ineligible.unwrap_or_default(),
        staged: node.is_some_and(is_staged),
        read_only: node.is_some_and(DeviceNode::is_read_only),
        partitions: node
            .iter()
            .flat_map(|it| it.partitions())
            .map(|it| it.partition_number())
            .collect(),
    };
    // Last, since that proves that all of it was this disk's.
    listing.instance.is_none_or(|it| it.node().is_some()).then_some(device)
}

pub fn check(check: Check) -> api::Check {
    let severity = match check.severity {
        Severity::Passed => api::Severity::Unspecified,
        Severity::Warning => api::Severity::Warning,
        Severity::Error | Severity::Fatal => api::Severity::Error,
    };
    api::Check {
        name: check.name,
        severity: severity.into(),
        message: check.message,
        fix: check.fix,
        affects: kind(check.affects),
        fatal: check.severity == Severity::Fatal,
    }
}

pub fn operation(running: &Running) -> api::Operation {
    let (done_bytes, total_bytes) = running.progress.get();
    api::Operation {
        name: running.job.operation.into(),
        id: running.job.id.as_str().into(),
        subject_name: running.job.name.clone(),
        running_seconds: running.started.elapsed().as_secs_f64(),
        done_bytes,
        total_bytes,
    }
}

pub fn path(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn text(id: Option<&VolumeId>) -> String {
    id.map_or("", VolumeId::as_str).into()
}

fn kind(kind: Option<Kind>) -> i32 {
    let kind = match kind {
        None => api::VolumeKind::Unspecified,
        Some(Kind::Disk) => api::VolumeKind::Disk,
        Some(Kind::Pool | Kind::Snapshot) => api::VolumeKind::Pool,
    };
    kind.into()
}

/// The API's value for a filesystem is named after it.
pub fn filesystem(filesystem: Filesystem) -> Option<api::Filesystem> {
    api::Filesystem::from_str_name(&format!("FILESYSTEM_{}", filesystem.name().to_uppercase()))
}

fn access(purpose: Purpose) -> api::Access {
    let filesystem = purpose.filesystem().and_then(filesystem).unwrap_or_default();
    let r#type = match purpose {
        Purpose::Block => api::access::Type::Block(api::BlockAccess {}),
        Purpose::Filesystem(_) => api::access::Type::Filesystem(api::FilesystemAccess {
            filesystem: filesystem.into(),
            mount_options: Vec::new(),
        }),
    };
    api::Access { r#type: Some(r#type) }
}

fn pool_volume(entry: &PoolEntry, report: &Report) -> api::PoolVolume {
    let record = &entry.record;
    let from = |id: &VolumeId| match id.kind() {
        Kind::Snapshot => api::source::From::SnapshotId(id.as_str().into()),
        _ => api::source::From::VolumeId(id.as_str().into()),
    };
    api::PoolVolume {
        allocated_bytes: entry.allocated,
        preallocated: record.preallocated,
        sector_size: record.sector_size,
        source: record.source.as_ref().map(|id| api::Source { from: Some(from(id)) }),
        claim: record.claim.clone().map(object_name),
        created_unix_seconds: record.created_unix_seconds.cast_signed(),
        pending_size_bytes: record.without_header(record.pending_size_bytes.unwrap_or(0)),
        pool_name: report.pool.clone().unwrap_or_default(),
    }
}

fn staging(staged: &Staged, report: &Report) -> api::Staging {
    let publications = staged.publications.iter().map(|(target, publication)| api::Publication {
        path: path(target),
        read_only: publication.read_only,
        pod: publication.pod.clone().map(object_name),
    });
    api::Staging {
        path: staged.path.as_deref().map(path).unwrap_or_default(),
        device: path(&staged.device_path()),
        read_only: staged.read_only,
        direct_io: report.stats.as_ref().is_some_and(|it| it.direct_io),
        publications: publications.collect(),
        usage: report.usage.map(usage),
        partition: staged.partition,
        luks_device: staged.luks_device.iter().map(|it| it.last_seen().to_string()).collect(),
    }
}

fn usage(usage: Usage) -> api::Usage {
    api::Usage {
        total_bytes: usage.total_bytes,
        used_bytes: usage.used_bytes,
        available_bytes: usage.available_bytes,
        total_inodes: usage.total_inodes,
        used_inodes: usage.used_inodes(),
        available_inodes: usage.available_inodes,
    }
}

fn problem(problem: &Problem) -> api::Problem {
    let severity = if problem.is_error() { api::Severity::Error } else { api::Severity::Warning };
    let (reason, message) = (problem.reason.name().into(), problem.message.clone());
    api::Problem { severity: severity.into(), reason, message }
}

fn object_name(ObjectName { namespace, name }: ObjectName) -> api::ObjectName {
    api::ObjectName { namespace, name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_filesystem_has_a_value_in_the_api() {
        for &supported in Filesystem::ALL {
            assert!(filesystem(supported).is_some(), "agent.proto lacks {supported}");
        }
    }
}
