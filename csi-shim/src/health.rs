//! What the Node and Controller services ask the agent for CSI 1.13's health calls. A sick volume
//! or pool is a status and not an error, since kubelet drops a volume's stats after an error.

use blockagent_csi::csi;
use blockagent_csi::csi::node_get_storage_health_response::StorageBackendHealth;
use blockagent_proto::v1::{self, VolumeKind};
use tonic::{Code, Status};

use crate::agent::{Call, call_agent};
use crate::translate::{field, health, reply};

/// The problems of a volume, which must be at `path` unless that is empty.
pub async fn problems(
    call: &Call<'_>,
    volume: v1::VolumeRef,
    path: &str,
) -> Result<Vec<v1::Problem>, Status> {
    let kind = volume.kind();
    let inspect = v1::InspectVolumeRequest { volume: Some(volume), path: path.to_owned() };
    match call_agent!(call.inspect_volume(inspect)) {
        Ok(found) => Ok(reply::required(found.volume)?.problems),
        Err(status) if status.code() == Code::Unavailable => {
            // The message then says which pool, and why.
            match pools(call, kind).await?.iter().any(|pool| !pool.unavailable.is_empty()) {
                true => Ok(vec![health::pool_unavailable(status.message().to_owned())]),
                false => Err(status),
            }
        }
        Err(status) => Err(status),
    }
}

/// One page of the pool's volumes, less the healthy ones.
pub async fn list(
    call: &Call<'_>,
    request: csi::ControllerListVolumeHealthRequest,
) -> Result<csi::ControllerListVolumeHealthResponse, Status> {
    field::map("secrets", &request.secrets)?;
    let page_size = field::page_size(request.max_entries)?;
    let page_of = |kind: VolumeKind| v1::ListVolumesRequest {
        kind: kind.into(),
        page_size,
        page_token: request.starting_token.clone(),
    };
    let page = match call_agent!(call.list_volumes(page_of(VolumeKind::Pool))) {
        // A list of both kinds has the volumes that an unavailable pool is known to have had.
        Err(status) if status.code() == Code::Unavailable => {
            let mut page = call_agent!(call.list_volumes(page_of(VolumeKind::Unspecified)))?;
            page.volumes.retain(|volume| volume.kind() == VolumeKind::Pool);
            let is_whole_list =
                request.starting_token.is_empty() && page.next_page_token.is_empty();
            // An empty list would say that all are healthy.
            if page.volumes.is_empty() && is_whole_list {
                return Err(status);
            }
            page
        }
        page => page?,
    };
    let sick = page.volumes.iter().filter(|volume| !volume.problems.is_empty());
    Ok(csi::ControllerListVolumeHealthResponse {
        entries: sick.map(|volume| health::volume(&volume.id, &volume.problems)).collect(),
        next_token: page.next_page_token,
    })
}

pub async fn storage(
    call: &Call<'_>,
    kind: VolumeKind,
) -> Result<Vec<StorageBackendHealth>, Status> {
    let asked: Result<_, Status> = async {
        let checks = call_agent!(call.get_node_status(v1::GetNodeStatusRequest::default()))?.checks;
        Ok(health::storage(kind, &checks, &pools(call, kind).await?))
    }
    .await;
    match asked {
        Err(status) if status.code() == Code::Unavailable => {
            Ok(vec![health::agent_unreachable(&status)])
        }
        asked => asked,
    }
}

/// The pools that this kind of volume depends on.
async fn pools(
    call: &Call<'_>,
    kind: VolumeKind,
) -> Result<Vec<v1::GetPoolStatusResponse>, Status> {
    if kind != VolumeKind::Pool {
        return Ok(Vec::new());
    }
    match call_agent!(call.list_pools(v1::ListPoolsRequest {})) {
        // An earlier release of the agent has only one.
        Err(status) if status.code() == Code::Unimplemented => {
            Ok(vec![call_agent!(call.get_pool_status(v1::GetPoolStatusRequest::default()))?])
        }
        listed => Ok(listed?.pools),
    }
}
