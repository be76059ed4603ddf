//! NodeExpandVolume, whose answer decides whether kubelet starts a pod.

use std::path::Path;

use blockagent_csi::csi;
use blockagent_proto::v1;
use tonic::{Code, Status};

use super::field;
use crate::settings::{Expansion, Settings};

/// The agent's request, but for the volume and its path.
pub fn request(
    settings: &Settings,
    request: &csi::NodeExpandVolumeRequest,
) -> Result<v1::ExpandVolumeRequest, Status> {
    field::map("secrets", &request.secrets)?;
    Ok(v1::ExpandVolumeRequest {
        size: field::range(request.capacity_range)?,
        offline_only: settings.expansion == Expansion::Offline,
        node: settings.node_id.clone(),
        ..Default::default()
    })
}

/// Where to look if the volume is not at `volume_path`. For raw block, kubelet may give the target
/// of a pod that has gone. A relative path was never a target.
pub fn fallback_path(request: &csi::NodeExpandVolumeRequest) -> Option<&str> {
    let is_usable =
        !request.staging_target_path.is_empty() && Path::new(&request.volume_path).is_absolute();
    is_usable.then_some(&request.staging_target_path)
}

/// Kubelet starts a pod after no error but FAILED_PRECONDITION, so a failure that a retry would
/// only repeat gets that code.
pub fn failure(request: &csi::NodeExpandVolumeRequest, status: Status) -> Status {
    // Kubelet sets no limit. For a caller that does, the limit may be what is out of range.
    let has_limit = request.capacity_range.is_some_and(|range| range.limit_bytes != 0);
    match status.code() {
        Code::OutOfRange if has_limit => status,
        Code::ResourceExhausted | Code::OutOfRange | Code::Internal => {
            Status::failed_precondition(format!(
                "{} The volume stays usable at its old size. Lower the claim's request or remove \
                 the cause, and then restart the pod.",
                status.message()
            ))
        }
        _ => status,
    }
}
