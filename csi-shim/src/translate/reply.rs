//! The agent's replies in CSI's terms.

use blockagent_csi::csi::volume_content_source::{self, SnapshotSource, VolumeSource};
use blockagent_csi::csi::{self, volume_usage::Unit};
use blockagent_proto::v1::{self, Severity, VolumeKind, source};
use tonic::Status;

use crate::settings::Settings;

pub fn saturating_i64(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// Unwraps a field that the agent always sets, though protobuf makes it optional.
pub fn required<T>(part: Option<T>) -> Result<T, Status> {
    part.ok_or_else(|| {
        Status::internal(
            "blockagent's reply is incomplete; run matching versions of it and the shim",
        )
    })
}

pub fn probe(checks: &[v1::Check], kind: VolumeKind) -> Result<csi::ProbeResponse, Status> {
    let fatal: Vec<String> = checks
        .iter()
        .filter(|check| check.fatal && check.severity() == Severity::Error)
        .filter(|check| [kind, VolumeKind::Unspecified].contains(&check.affects()))
        .map(|check| format!("{}: {} ({})", check.name, check.message, check.fix))
        .collect();
    if fatal.is_empty() {
        return Ok(csi::ProbeResponse { ready: Some(true) });
    }
    Err(Status::failed_precondition(format!("blockagent cannot serve: {}", fatal.join("; "))))
}

/// `None` from CSI 1.13, which has no such message.
pub fn condition(settings: &Settings, problems: &[v1::Problem]) -> Option<csi::VolumeCondition> {
    let lines = problems.iter().map(|problem| format!("{}: {}", problem.reason, problem.message));
    let abnormal = !problems.is_empty();
    let message =
        if abnormal { lines.collect::<Vec<_>>().join("; ") } else { "healthy".to_owned() };
    (!settings.has_health_calls()).then_some(csi::VolumeCondition { abnormal, message })
}

pub fn stats(settings: &Settings, volume: &v1::Volume) -> csi::NodeGetVolumeStatsResponse {
    let row = |unit: Unit, total, used, available| csi::VolumeUsage {
        unit: unit.into(),
        total: saturating_i64(total),
        used: saturating_i64(used),
        available: saturating_i64(available),
    };
    let usage = match volume.staging.as_ref().and_then(|staging| staging.usage) {
        Some(usage) => vec![
            row(Unit::Bytes, usage.total_bytes, usage.used_bytes, usage.available_bytes),
            row(Unit::Inodes, usage.total_inodes, usage.used_inodes, usage.available_inodes),
        ],
        // Raw block, or a filesystem that does not answer. Kubelet drops a reply with no usage,
        // and the condition with it.
        None => vec![row(Unit::Bytes, volume.size_bytes, 0, 0)],
    };
    csi::NodeGetVolumeStatsResponse {
        usage,
        volume_condition: condition(settings, &volume.problems),
    }
}

pub fn volume(settings: &Settings, volume: &v1::Volume) -> csi::Volume {
    let from = volume.pool.as_ref().and_then(|pool| pool.source.as_ref()?.from.clone());
    let content = from.map(|from| match from {
        source::From::SnapshotId(snapshot_id) => {
            volume_content_source::Type::Snapshot(SnapshotSource { snapshot_id })
        }
        source::From::VolumeId(volume_id) => {
            volume_content_source::Type::Volume(VolumeSource { volume_id })
        }
    });
    csi::Volume {
        volume_id: volume.id.clone(),
        capacity_bytes: saturating_i64(volume.size_bytes),
        volume_context: Default::default(),
        content_source: content.map(|content| csi::VolumeContentSource { r#type: Some(content) }),
        accessible_topology: settings.topology().into_iter().collect(),
    }
}

pub fn snapshot(settings: &Settings, snapshot: &v1::Snapshot) -> csi::Snapshot {
    let created = prost_types::Timestamp { seconds: snapshot.created_unix_seconds, nanos: 0 };
    // The provisioner refuses to restore into a claim that asks for less than this. An earlier
    // release of the agent leaves `requested_bytes` at zero.
    let size =
        if snapshot.requested_bytes == 0 { snapshot.size_bytes } else { snapshot.requested_bytes };
    csi::Snapshot {
        snapshot_id: snapshot.id.clone(),
        source_volume_id: snapshot.source_volume_id.clone(),
        size_bytes: saturating_i64(size),
        creation_time: Some(created),
        ready_to_use: snapshot.problems.iter().all(|problem| problem.severity() != Severity::Error),
        group_snapshot_id: String::new(),
        accessible_topology: settings.snapshot_topology().into_iter().collect(),
    }
}
