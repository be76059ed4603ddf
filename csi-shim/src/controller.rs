//! CSI's Controller service, for this node's pools.

use blockagent_csi::csi;
use blockagent_proto::v1;
use tonic::{Code, Request, Response, Status};

use crate::agent::{Call, call_agent, logged};
use crate::driver::Driver;
use crate::health;
use crate::settings::Backend;
use crate::translate::parameters::Parameters;
use crate::translate::{self, field, pool, reply, service_capabilities};

async fn inspect(call: &Call<'_>, id: &str) -> Result<v1::Volume, Status> {
    let volume = Some(Backend::Local.volume(field::required("volume_id", id)?));
    let inspect = v1::InspectVolumeRequest { volume, path: String::new() };
    reply::required(call_agent!(call.inspect_volume(inspect))?.volume)
}

/// `None` if the node has no such pool.
async fn pool_status(
    call: &Call<'_>,
    name: &str,
) -> Result<Option<v1::GetPoolStatusResponse>, Status> {
    match call_agent!(call.get_pool_status(v1::GetPoolStatusRequest { pool_name: name.into() })) {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        status => status.map(Some),
    }
}

#[tonic::async_trait]
impl csi::controller_server::Controller for Driver {
    async fn create_volume(
        &self,
        request: Request<csi::CreateVolumeRequest>,
    ) -> Result<Response<csi::CreateVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("CreateVolume", &request.name, async {
            let create = pool::create(&self.settings, &request)?;
            if (!create.pool_name.is_empty() || create.sector_size != 0)
                && let Some(status) = pool_status(&call, &create.pool_name).await?
            {
                pool::check_understood(&create, &status)?;
            }
            for (feature, parameters) in pool::features_needed(&create) {
                if !call.has(feature).await? {
                    return Err(pool::too_old_for(parameters));
                }
            }
            let created = call_agent!(call.create_volume(create))
                .map_err(|status| pool::create_failure(&self.settings, &request, status))?;
            let volume = reply::volume(&self.settings, &reply::required(created.volume)?);
            Ok(csi::CreateVolumeResponse { volume: Some(volume) })
        })
        .await
    }

    async fn delete_volume(
        &self,
        request: Request<csi::DeleteVolumeRequest>,
    ) -> Result<Response<csi::DeleteVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("DeleteVolume", &request.volume_id, async {
            let volume_id = field::required("volume_id", &request.volume_id)?.to_owned();
            field::map("secrets", &request.secrets)?;
            call_agent!(call.delete_volume(v1::DeleteVolumeRequest { volume_id }))?;
            Ok(csi::DeleteVolumeResponse {})
        })
        .await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<csi::ValidateVolumeCapabilitiesRequest>,
    ) -> Result<Response<csi::ValidateVolumeCapabilitiesResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        pool::check_validate_request(&request)?;
        let volume = inspect(&call, &request.volume_id).await?;
        Ok(Response::new(pool::validate(&volume, request)))
    }

    async fn list_volumes(
        &self,
        request: Request<csi::ListVolumesRequest>,
    ) -> Result<Response<csi::ListVolumesResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        let page = call_agent!(call.list_volumes(v1::ListVolumesRequest {
            kind: v1::VolumeKind::Pool.into(),
            page_size: field::page_size(request.max_entries)?,
            page_token: request.starting_token,
        }))?;
        let entries = page.volumes.iter().map(|volume| csi::list_volumes_response::Entry {
            volume: Some(reply::volume(&self.settings, volume)),
            status: Some(csi::list_volumes_response::VolumeStatus {
                volume_condition: reply::condition(&self.settings, &volume.problems),
                ..Default::default()
            }),
        });
        let (entries, next_token) = (entries.collect(), page.next_page_token);
        Ok(Response::new(csi::ListVolumesResponse { entries, next_token }))
    }

    async fn controller_get_volume(
        &self,
        request: Request<csi::ControllerGetVolumeRequest>,
    ) -> Result<Response<csi::ControllerGetVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        let volume = inspect(&call, &request.volume_id).await?;
        Ok(Response::new(csi::ControllerGetVolumeResponse {
            volume: Some(reply::volume(&self.settings, &volume)),
            status: Some(csi::controller_get_volume_response::VolumeStatus {
                volume_condition: reply::condition(&self.settings, &volume.problems),
                ..Default::default()
            }),
        }))
    }

    async fn controller_get_volume_health(
        &self,
        request: Request<csi::ControllerGetVolumeHealthRequest>,
    ) -> Result<Response<csi::ControllerGetVolumeHealthResponse>, Status> {
        translate::health::check_served(&self.settings)?;
        let (call, request) = self.agent.begin(request);
        let id = field::required("volume_id", &request.volume_id)?;
        field::map("secrets", &request.secrets)?;
        let problems = health::problems(&call, Backend::Local.volume(id), "").await?;
        let volume_health = Some(translate::health::volume(id, &problems));
        Ok(Response::new(csi::ControllerGetVolumeHealthResponse { volume_health }))
    }

    async fn controller_list_volume_health(
        &self,
        request: Request<csi::ControllerListVolumeHealthRequest>,
    ) -> Result<Response<csi::ControllerListVolumeHealthResponse>, Status> {
        translate::health::check_served(&self.settings)?;
        let (call, request) = self.agent.begin(request);
        health::list(&call, request).await.map(Response::new)
    }

    async fn get_capacity(
        &self,
        request: Request<csi::GetCapacityRequest>,
    ) -> Result<Response<csi::GetCapacityResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        let available = match Parameters::parse(&request.parameters) {
            Ok(asked) => {
                let status = pool_status(&call, &asked.pool).await?.unwrap_or_default();
                reply::saturating_i64(pool::capacity(&self.settings, &request, &asked, &status))
            }
            // The scheduler shows an error as "not enough free storage". With no limit the claim
            // goes on to CreateVolume, whose refusal becomes an Event that names the parameter.
            Err(_) => i64::MAX,
        };
        Ok(Response::new(csi::GetCapacityResponse {
            available_capacity: available,
            maximum_volume_size: Some(available),
            minimum_volume_size: None,
        }))
    }

    async fn controller_expand_volume(
        &self,
        request: Request<csi::ControllerExpandVolumeRequest>,
    ) -> Result<Response<csi::ControllerExpandVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("ControllerExpandVolume", &request.volume_id, async {
            let size = call_agent!(call.expand_volume(pool::expand(&self.settings, &request)?))?
                .size_bytes;
            let access = request.volume_capability.as_ref().and_then(|c| c.access_type.as_ref());
            let raw = matches!(access, Some(csi::volume_capability::AccessType::Block(_)));
            Ok(csi::ControllerExpandVolumeResponse {
                capacity_bytes: reply::saturating_i64(size),
                node_expansion_required: !raw,
            })
        })
        .await
    }

    async fn create_snapshot(
        &self,
        request: Request<csi::CreateSnapshotRequest>,
    ) -> Result<Response<csi::CreateSnapshotResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("CreateSnapshot", &request.name, async {
            let created =
                call_agent!(call.create_snapshot(pool::snapshot(&self.settings, &request)?))?;
            let snapshot = reply::snapshot(&self.settings, &reply::required(created.snapshot)?);
            Ok(csi::CreateSnapshotResponse { snapshot: Some(snapshot) })
        })
        .await
    }

    async fn delete_snapshot(
        &self,
        request: Request<csi::DeleteSnapshotRequest>,
    ) -> Result<Response<csi::DeleteSnapshotResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("DeleteSnapshot", &request.snapshot_id, async {
            let snapshot_id = field::required("snapshot_id", &request.snapshot_id)?.to_owned();
            field::map("secrets", &request.secrets)?;
            call_agent!(call.delete_snapshot(v1::DeleteSnapshotRequest { snapshot_id }))?;
            Ok(csi::DeleteSnapshotResponse {})
        })
        .await
    }

    async fn list_snapshots(
        &self,
        request: Request<csi::ListSnapshotsRequest>,
    ) -> Result<Response<csi::ListSnapshotsResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        field::optional("snapshot_id", &request.snapshot_id)?;
        field::optional("source_volume_id", &request.source_volume_id)?;
        field::map("secrets", &request.secrets)?;
        let page = call_agent!(call.list_snapshots(v1::ListSnapshotsRequest {
            snapshot_id: request.snapshot_id,
            source_volume_id: request.source_volume_id,
            page_size: field::page_size(request.max_entries)?,
            page_token: request.starting_token,
            allow_partial: false,
        }))?;
        let entries = page.snapshots.iter().map(|snapshot| csi::list_snapshots_response::Entry {
            snapshot: Some(reply::snapshot(&self.settings, snapshot)),
        });
        let (entries, next_token) = (entries.collect(), page.next_page_token);
        Ok(Response::new(csi::ListSnapshotsResponse { entries, next_token }))
    }

    async fn get_snapshot(
        &self,
        request: Request<csi::GetSnapshotRequest>,
    ) -> Result<Response<csi::GetSnapshotResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        let id = field::required("snapshot_id", &request.snapshot_id)?;
        field::map("secrets", &request.secrets)?;
        let filter = v1::ListSnapshotsRequest { snapshot_id: id.to_owned(), ..Default::default() };
        let found = call_agent!(call.list_snapshots(filter))?.snapshots.pop().ok_or_else(|| {
            Status::not_found(format!("no snapshot {id:?} on node {}", self.settings.node_id))
        })?;
        Ok(Response::new(csi::GetSnapshotResponse {
            snapshot: Some(reply::snapshot(&self.settings, &found)),
        }))
    }

    async fn controller_get_capabilities(
        &self,
        _: Request<csi::ControllerGetCapabilitiesRequest>,
    ) -> Result<Response<csi::ControllerGetCapabilitiesResponse>, Status> {
        let capabilities = service_capabilities::controller(&self.settings);
        Ok(Response::new(csi::ControllerGetCapabilitiesResponse { capabilities }))
    }
}
