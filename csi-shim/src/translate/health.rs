//! The agent's problems and checks as CSI 1.13's health statuses.

use std::collections::HashSet;

use blockagent_csi::csi::node_get_storage_health_response::StorageBackendHealth;
use blockagent_csi::csi::volume_health::VolumeHealthEntry;
use blockagent_csi::csi::{self, StorageHealthErrorType, VolumeHealthErrorType};
use blockagent_proto::v1::{self, Severity, VolumeKind};
use tonic::Status;

use crate::settings::Settings;

pub fn check_served(settings: &Settings) -> Result<(), Status> {
    if settings.has_health_calls() {
        return Ok(());
    }
    Err(Status::unimplemented("this call is from CSI 1.13; run the driver with --csi-version 1.13"))
}

pub fn volume(id: &str, problems: &[v1::Problem]) -> csi::VolumeHealth {
    // CSI allows one entry for each status and reason.
    let mut seen = HashSet::new();
    let entries =
        problems.iter().filter(|it| seen.insert(&it.reason)).map(|problem| VolumeHealthEntry {
            status: volume_status(problem).into(),
            reason: camel_case(&problem.reason),
            message: problem.message.clone(),
        });
    csi::VolumeHealth { volume_id: id.to_owned(), health_statuses: entries.collect() }
}

/// The problem of a volume that the agent cannot look up.
pub fn pool_unavailable(why: String) -> v1::Problem {
    v1::Problem {
        severity: Severity::Error.into(),
        reason: "pool_unavailable".into(),
        message: why,
    }
}

fn volume_status(problem: &v1::Problem) -> VolumeHealthErrorType {
    match (problem.reason.as_str(), problem.severity()) {
        ("image_missing" | "volume_lost" | "writes_failed", _) => VolumeHealthErrorType::DataLoss,
        // Running pods can still read it.
        ("filesystem_read_only" | "mount_gone" | "pool_full", _) => VolumeHealthErrorType::Degraded,
        (_, Severity::Error) => VolumeHealthErrorType::Inaccessible,
        _ => VolumeHealthErrorType::Degraded,
    }
}

fn camel_case(snake_case: &str) -> String {
    let capitalise = |word: &str| match word.split_at_checked(1) {
        Some((first, rest)) => first.to_ascii_uppercase() + rest,
        None => word.to_owned(),
    };
    snake_case.split('_').map(capitalise).collect()
}

/// What is wrong with the storage of this kind of volume. `pools` are those that it depends on.
pub fn storage(
    kind: VolumeKind,
    checks: &[v1::Check],
    pools: &[v1::GetPoolStatusResponse],
) -> Vec<StorageBackendHealth> {
    use StorageHealthErrorType::{StorageDegraded, StorageUnreachable};
    // Their checks would only repeat that.
    let unavailable: Vec<_> =
        pools.iter().map(|it| it.unavailable.as_str()).filter(|it| !it.is_empty()).collect();
    if !unavailable.is_empty() {
        let status =
            if unavailable.len() == pools.len() { StorageUnreachable } else { StorageDegraded };
        return vec![storage_entry(status, "PoolUnavailable", unavailable.join(". "))];
    }
    let relevant =
        checks.iter().filter(|it| [kind, VolumeKind::Unspecified].contains(&it.affects()));
    let mut seen = HashSet::new();
    let entries = relevant.filter_map(|check| {
        let (status, reason) = match check.severity() {
            Severity::Error if check.fatal => (StorageUnreachable, "NodeCheckFailed"),
            Severity::Error => (StorageDegraded, "NodeCheckFailed"),
            Severity::Warning
                if check.name.starts_with("pool") && check.name.ends_with(" space") =>
            {
                (StorageDegraded, "PoolNearlyFull")
            }
            _ => return None,
        };
        let message = format!("{}: {}. {}", check.name, check.message, check.fix);
        seen.insert((status, reason)).then(|| storage_entry(status, reason, message))
    });
    entries.collect()
}

/// Only degraded, since mounted volumes go on working without the agent.
pub fn agent_unreachable(status: &Status) -> StorageBackendHealth {
    let message = status.message().to_owned();
    storage_entry(StorageHealthErrorType::StorageDegraded, "AgentUnreachable", message)
}

fn storage_entry(
    status: StorageHealthErrorType,
    reason: &str,
    message: String,
) -> StorageBackendHealth {
    StorageBackendHealth {
        status: status.into(),
        reason: reason.to_owned(),
        message,
        volume_capability: None,
    }
}
