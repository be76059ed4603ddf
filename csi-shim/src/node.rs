//! CSI's Node service.

use blockagent_csi::csi;
use blockagent_proto::v1;
use tonic::{Code, Request, Response, Status};

use crate::agent::{Call, call_agent, logged};
use crate::driver::Driver;
use crate::health;
use crate::translate::{self, ebs, expand, field, reply, service_capabilities, stage};

impl Driver {
    /// Validates the id and the path of a call that has no `publish_context`, and resolves a
    /// `local-ebs://` id to the real volume.
    async fn volume_at(
        &self,
        call: &Call<'_>,
        id: &str,
        (path_field, path): (&str, &str),
    ) -> Result<Option<v1::VolumeRef>, Status> {
        field::required("volume_id", id)?;
        field::path(path_field, path)?;
        self.resolve(call, id, path).await.map(Some)
    }

    async fn resolve(
        &self,
        call: &Call<'_>,
        id: &str,
        path: &str,
    ) -> Result<v1::VolumeRef, Status> {
        let backend = self.settings.backend;
        if !ebs::is_node_local_id(backend, id) {
            return Ok(backend.volume(id));
        }
        let disks = v1::ListVolumesRequest { kind: backend.kind().into(), ..Default::default() };
        let volumes = call_agent!(call.list_volumes(disks))?.volumes;
        if let Some(real) = ebs::volume_mounted_at(&volumes, path).filter(|_| !path.is_empty()) {
            return Ok(backend.volume(real));
        }
        let devices = call_agent!(call.list_devices(v1::ListDevicesRequest {}))?.devices;
        Ok(backend.volume(ebs::volume_by_attach_name(&devices, id).unwrap_or(id)))
    }

    /// The paths are only hints, as the volume's stage or publish may have failed. They find a
    /// volume that another driver mounted, or that has a `local-ebs://` id.
    async fn problems(
        &self,
        call: &Call<'_>,
        request: &csi::NodeGetVolumeHealthRequest,
    ) -> Result<Vec<v1::Problem>, Status> {
        let id = field::required("volume_id", &request.volume_id)?;
        field::optional_absolute_path("volume_publish_path", &request.volume_publish_path)?;
        field::optional_absolute_path("staging_target_path", &request.staging_target_path)?;
        let paths = [&request.volume_publish_path, &request.staging_target_path];
        for path in paths.into_iter().filter(|path| !path.is_empty()) {
            let found = health::problems(call, self.resolve(call, id, path).await?, path).await;
            if !is_not_found(&found) {
                return found;
            }
        }
        health::problems(call, self.resolve(call, id, "").await?, "").await
    }

    async fn expand_at(
        &self,
        call: &Call<'_>,
        request: &csi::NodeExpandVolumeRequest,
        path: &str,
    ) -> Result<v1::ExpandVolumeResponse, Status> {
        let expand = expand::request(&self.settings, request)?;
        let volume = self.volume_at(call, &request.volume_id, ("volume_path", path)).await?;
        call_agent!(call.expand_volume(v1::ExpandVolumeRequest {
            volume,
            path: path.to_owned(),
            ..expand
        }))
    }
}

fn is_not_found<T>(result: &Result<T, Status>) -> bool {
    result.as_ref().is_err_and(|status| status.code() == Code::NotFound)
}

fn log_warnings(id: &str, warnings: &[String]) {
    for warning in warnings {
        tracing::warn!(subject = ?id, ?warning, "the call succeeded with a warning");
    }
}

#[tonic::async_trait]
impl csi::node_server::Node for Driver {
    async fn node_stage_volume(
        &self,
        request: Request<csi::NodeStageVolumeRequest>,
    ) -> Result<Response<csi::NodeStageVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("NodeStageVolume", &request.volume_id, async {
            let stage = stage::stage(&self.settings, &request)?;
            let call = call.for_stage(Some(&stage)).await?;
            let staged = call_agent!(call.stage_volume(stage))?;
            log_warnings(&request.volume_id, &staged.warnings);
            Ok(csi::NodeStageVolumeResponse {})
        })
        .await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<csi::NodeUnstageVolumeRequest>,
    ) -> Result<Response<csi::NodeUnstageVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        let (id, staging_path) = (request.volume_id, request.staging_target_path);
        logged("NodeUnstageVolume", &id, async {
            let volume = self.volume_at(&call, &id, ("staging_target_path", &staging_path)).await?;
            call_agent!(call.unstage_volume(v1::UnstageVolumeRequest { volume, staging_path }))?;
            Ok(csi::NodeUnstageVolumeResponse {})
        })
        .await
    }

    async fn node_publish_volume(
        &self,
        request: Request<csi::NodePublishVolumeRequest>,
    ) -> Result<Response<csi::NodePublishVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("NodePublishVolume", &request.volume_id, async {
            let publish = stage::publish(&self.settings, &request)?;
            let call = call.for_stage(publish.stage.as_ref()).await?;
            let published = call_agent!(call.publish_volume(publish))?;
            log_warnings(&request.volume_id, &published.warnings);
            Ok(csi::NodePublishVolumeResponse {})
        })
        .await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<csi::NodeUnpublishVolumeRequest>,
    ) -> Result<Response<csi::NodeUnpublishVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        let (id, target_path) = (request.volume_id, request.target_path);
        logged("NodeUnpublishVolume", &id, async {
            let volume = self.volume_at(&call, &id, ("target_path", &target_path)).await?;
            call_agent!(call.unpublish_volume(v1::UnpublishVolumeRequest { volume, target_path }))?;
            Ok(csi::NodeUnpublishVolumeResponse {})
        })
        .await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<csi::NodeGetVolumeStatsRequest>,
    ) -> Result<Response<csi::NodeGetVolumeStatsResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        let path = request.volume_path;
        let volume = self.volume_at(&call, &request.volume_id, ("volume_path", &path)).await?;
        let found = call_agent!(call.inspect_volume(v1::InspectVolumeRequest { volume, path }))?;
        Ok(Response::new(reply::stats(&self.settings, &reply::required(found.volume)?)))
    }

    async fn node_get_volume_health(
        &self,
        request: Request<csi::NodeGetVolumeHealthRequest>,
    ) -> Result<Response<csi::NodeGetVolumeHealthResponse>, Status> {
        translate::health::check_served(&self.settings)?;
        let (call, request) = self.agent.begin(request);
        let problems = self.problems(&call, &request).await?;
        let volume_health = Some(translate::health::volume(&request.volume_id, &problems));
        Ok(Response::new(csi::NodeGetVolumeHealthResponse { volume_health }))
    }

    async fn node_get_storage_health(
        &self,
        request: Request<csi::NodeGetStorageHealthRequest>,
    ) -> Result<Response<csi::NodeGetStorageHealthResponse>, Status> {
        translate::health::check_served(&self.settings)?;
        let (call, request) = self.agent.begin(request);
        field::map("secrets", &request.secrets)?;
        let backend_health = health::storage(&call, self.settings.backend.kind()).await?;
        Ok(Response::new(csi::NodeGetStorageHealthResponse { backend_health }))
    }

    async fn node_expand_volume(
        &self,
        request: Request<csi::NodeExpandVolumeRequest>,
    ) -> Result<Response<csi::NodeExpandVolumeResponse>, Status> {
        let (call, request) = self.agent.begin(request);
        logged("NodeExpandVolume", &request.volume_id, async {
            let mut grown = self.expand_at(&call, &request, &request.volume_path).await;
            if let Some(path) = expand::fallback_path(&request).filter(|_| is_not_found(&grown)) {
                let at_staging_path = self.expand_at(&call, &request, path).await;
                if !is_not_found(&at_staging_path) {
                    grown = at_staging_path;
                }
            }
            let size = grown.map_err(|status| expand::failure(&request, status))?.size_bytes;
            Ok(csi::NodeExpandVolumeResponse { capacity_bytes: reply::saturating_i64(size) })
        })
        .await
    }

    async fn node_get_capabilities(
        &self,
        _: Request<csi::NodeGetCapabilitiesRequest>,
    ) -> Result<Response<csi::NodeGetCapabilitiesResponse>, Status> {
        Ok(Response::new(csi::NodeGetCapabilitiesResponse {
            capabilities: service_capabilities::node(&self.settings),
        }))
    }

    async fn node_get_info(
        &self,
        _: Request<csi::NodeGetInfoRequest>,
    ) -> Result<Response<csi::NodeGetInfoResponse>, Status> {
        if let Some(source) = &self.ebs {
            return source.node_info().await.map(Response::new);
        }
        Ok(Response::new(csi::NodeGetInfoResponse {
            node_id: self.settings.node_id.clone(),
            max_volumes_per_node: 0,
            accessible_topology: self.settings.topology(),
        }))
    }
}
