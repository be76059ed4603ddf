//! The RPCs. Each checks its request, hands it on, and builds the reply.

use std::sync::Arc;

use blockagent_proto::v1::agent_server::Agent;
use blockagent_proto::v1::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::call::Call;
use super::transfer::Answers;
use super::{Api, pool_status, reply, request, status};
use crate::backing::{Backings, NamedPool};
use crate::id::{Kind, VolumeId};
use crate::ops;
use crate::ops::queue::Job;
use crate::volume::Outcome;

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Agent for Api {
    async fn stage_volume(
        &self,
        request: Request<StageVolumeRequest>,
    ) -> Reply<StageVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let want = request::stage(&request)?;
        let job = call.job("stage", &want.id);
        let Outcome { changed, formatted, warnings, .. } =
            self.run(&call, job, move |it, _| ops::stage(it, &want)).await?;
        Ok(StageVolumeResponse { changed, formatted, warnings }.into())
    }

    async fn unstage_volume(
        &self,
        request: Request<UnstageVolumeRequest>,
    ) -> Reply<UnstageVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let (id, is_possible) = request::reference(request.volume.as_ref())?;
        let (job, path) = (call.job("unstage", &id), request::optional_path(&request.staging_path));
        let work = self.run(&call, job, move |it, _| ops::unstage(it, path.as_deref()));
        Ok(UnstageVolumeResponse { changed: is_possible && work.await?.changed }.into())
    }

    async fn publish_volume(
        &self,
        request: Request<PublishVolumeRequest>,
    ) -> Reply<PublishVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let want = request::publish(&request)?;
        let job = call.job("publish", &want.stage.id);
        let Outcome { changed, warnings, .. } =
            self.run(&call, job, move |it, _| ops::publish(it, &want)).await?;
        Ok(PublishVolumeResponse { changed, warnings }.into())
    }

    async fn unpublish_volume(
        &self,
        request: Request<UnpublishVolumeRequest>,
    ) -> Reply<UnpublishVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let (id, is_possible) = request::reference(request.volume.as_ref())?;
        let (job, target) =
            (call.job("unpublish", &id), request::path("target_path", &request.target_path)?);
        let work = self.run(&call, job, move |it, _| ops::unpublish(it, &target));
        Ok(UnpublishVolumeResponse { changed: is_possible && work.await?.changed }.into())
    }

    async fn expand_volume(
        &self,
        request: Request<ExpandVolumeRequest>,
    ) -> Reply<ExpandVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let want = request::expand(&request)?;
        let id = request::volume(request.volume.as_ref())?;
        if want.retry {
            call.require_root()?;
        }
        let job = call.job("expand", &id);
        let Outcome { changed, value: size_bytes, .. } =
            self.run(&call, job, move |it, _| ops::expand(it, &want)).await?;
        Ok(ExpandVolumeResponse { changed, size_bytes }.into())
    }

    async fn trim_volume(&self, request: Request<TrimVolumeRequest>) -> Reply<TrimVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let id = request::volume(request.volume.as_ref())?;
        let (mut next, mut freed_bytes) = (Some(0u64), 0);
        while let Some(from) = next {
            let job = Job { request: from.to_le_bytes().into(), ..call.job("trim", &id) };
            let trimmed = self.run(&call, job, move |it, _| ops::trim(it, from, 0)).await?.value;
            (next, freed_bytes) = (trimmed.resume_at, freed_bytes + trimmed.freed_bytes);
        }
        Ok(TrimVolumeResponse { changed: freed_bytes > 0, freed_bytes }.into())
    }

    async fn limit_volume(
        &self,
        request: Request<LimitVolumeRequest>,
    ) -> Reply<LimitVolumeResponse> {
        let (call, request) = Call::open(request)?;
        call.require_root()?;
        let (id, want) = (request::volume(request.volume.as_ref())?, request::limit(&request)?);
        let Outcome { changed, warnings, value: limits, .. } =
            self.run(&call, call.job("limit", &id), move |it, _| ops::limit(it, want)).await?;
        Ok(LimitVolumeResponse { changed, limits: reply::limits(limits), warnings }.into())
    }

    async fn inspect_volume(
        &self,
        request: Request<InspectVolumeRequest>,
    ) -> Reply<InspectVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let id = request::volume(request.volume.as_ref())?;
        let report =
            self.runner.inspect(&id, request::optional_path(&request.path), call.deadline).await;
        let report = report.map_err(|error| status::of(&id, &error))?;
        Ok(InspectVolumeResponse { volume: Some(reply::volume(&report)) }.into())
    }

    async fn list_volumes(
        &self,
        request: Request<ListVolumesRequest>,
    ) -> Reply<ListVolumesResponse> {
        let (_call, request) = Call::open(request)?;
        let kind = request::kind("kind", request.kind)?;
        // A list of both kinds still has the disks, and the pools' volumes that are known.
        match kind {
            Some(Kind::Disk) => {}
            Some(_) => self.check_pools(false).await?,
            None => drop(self.check_pools(false).await),
        }
        let ids = self.runner.volumes.ids(kind);
        let (ids, next_page_token) = request::page(ids, request.page_size, &request.page_token)?;
        let volumes = self.runner.reports(ids).await.iter().map(reply::volume).collect();
        Ok(ListVolumesResponse { volumes, next_page_token }.into())
    }

    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Reply<CreateVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let want = request::create(&request)?;
        let id = VolumeId::for_pool_volume(&want.name);
        let others = Vec::from_iter(want.source.clone().filter(|it| it.kind() == Kind::Pool));
        let (name, pool) = (want.name.clone(), Some(want.pool.clone()));
        let job = Job { name, pool, others, ..call.job("create_volume", &id) };
        let Outcome { changed, value: report, .. } =
            self.run(&call, job, move |it, progress| ops::create(it, &want, progress)).await?;
        Ok(CreateVolumeResponse { changed, volume: Some(reply::volume(&report)) }.into())
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Reply<DeleteVolumeResponse> {
        let (call, request) = Call::open(request)?;
        let id = request::id("volume_id", &request.volume_id)?;
        let changed = id.kind() == Kind::Pool && self.delete(&call, "delete_volume", id).await?;
        Ok(DeleteVolumeResponse { changed }.into())
    }

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Reply<CreateSnapshotResponse> {
        let (call, request) = Call::open(request)?;
        let want = request::snapshot(&request)?;
        let (name, others) = (want.name.clone(), vec![want.source.clone()]);
        let job = Job { name, others, ..call.job("create_snapshot", &want.id) };
        let work =
            self.run(&call, job, move |it, progress| ops::snapshot(it.shared, &want, progress));
        let Outcome { changed, value: report, .. } = work.await?;
        Ok(CreateSnapshotResponse { changed, snapshot: Some(reply::snapshot(&report)) }.into())
    }

    async fn create_group_snapshot(
        &self,
        request: Request<CreateGroupSnapshotRequest>,
    ) -> Reply<CreateGroupSnapshotResponse> {
        let (call, request) = Call::open(request)?;
        let group = request::group(&request)?;
        let job = Job {
            name: group[0].name.clone(),
            others: group.iter().flat_map(|it| [it.id.clone(), it.source.clone()]).collect(),
            ..call.job("create_group_snapshot", &group[0].id)
        };
        let work = self
            .run(&call, job, move |it, progress| ops::snapshot_group(it.shared, &group, progress));
        let Outcome { changed, value: reports, .. } = work.await?;
        let snapshots = reports.iter().map(reply::snapshot).collect();
        Ok(CreateGroupSnapshotResponse { changed, snapshots }.into())
    }

    async fn delete_snapshot(
        &self,
        request: Request<DeleteSnapshotRequest>,
    ) -> Reply<DeleteSnapshotResponse> {
        let (call, request) = Call::open(request)?;
        let id = request::id("snapshot_id", &request.snapshot_id)?;
        let changed =
            id.kind() == Kind::Snapshot && self.delete(&call, "delete_snapshot", id).await?;
        Ok(DeleteSnapshotResponse { changed }.into())
    }

    async fn list_snapshots(
        &self,
        request: Request<ListSnapshotsRequest>,
    ) -> Reply<ListSnapshotsResponse> {
        let (_call, request) = Call::open(request)?;
        let (volumes, only) = (&self.runner.volumes, VolumeId::new(&request.snapshot_id));
        match only.is_snapshot() {
            true => {
                self.backings().check_present(&only).await.map_err(|it| status::of_pool(&it))?
            }
            false => self.check_pools(request.allow_partial).await?,
        }
        let passes = |filter: &str, id: Option<&VolumeId>| {
            filter.is_empty() || id.is_some_and(|it| it.as_str() == filter)
        };
        let mut ids = volumes.pool_ids();
        ids.retain(|id| {
            let source = || volumes.get(id).named_pool?.last_entry(id)?.record.source;
            id.is_snapshot()
                && passes(&request.snapshot_id, Some(id))
                && passes(&request.source_volume_id, source().as_ref())
        });
        let (ids, next_page_token) = request::page(ids, request.page_size, &request.page_token)?;
        let snapshots = self.runner.reports(ids).await.iter().map(reply::snapshot).collect();
        Ok(ListSnapshotsResponse { snapshots, next_page_token }.into())
    }

    async fn rollback_volume(
        &self,
        request: Request<RollbackVolumeRequest>,
    ) -> Reply<RollbackVolumeResponse> {
        let (call, request) = Call::open(request)?;
        call.require_root()?;
        let id = request::volume(Some(&VolumeRef {
            id: request.volume_id,
            kind: VolumeKind::Pool.into(),
        }))?;
        let snapshot = request::id("snapshot_id", &request.snapshot_id)?;
        // This is dropped with the call.
        let waiting = Arc::new(());
        let caller = Arc::downgrade(&waiting);
        let work = self.run(&call, call.unshared_job("rollback", &id), move |it, progress| {
            ops::rollback(it, &snapshot, request.dry_run, progress, &|| caller.strong_count() > 0)
        });
        let outcome = work.await.map_err(|status| match status.code() {
            Code::DeadlineExceeded => Status::deadline_exceeded(format!(
                "{id}: the rollback outlasted the call, and stops unless it is past its copy. Repeat it \
                 with a longer deadline, before the volume is used."
            )),
            _ => status,
        });
        Ok(RollbackVolumeResponse { changed: outcome?.changed }.into())
    }

    type ExportVolumeStream = Answers<ExportVolumeResponse>;

    async fn export_volume(
        &self,
        request: Request<Streaming<ExportVolumeRequest>>,
    ) -> Reply<Self::ExportVolumeStream> {
        self.export(request).await.map(Response::new)
    }

    type ImportVolumeStream = Answers<ImportVolumeResponse>;

    async fn import_volume(
        &self,
        request: Request<Streaming<ImportVolumeRequest>>,
    ) -> Reply<Self::ImportVolumeStream> {
        self.import(request).await.map(Response::new)
    }

    async fn list_devices(
        &self,
        request: Request<ListDevicesRequest>,
    ) -> Reply<ListDevicesResponse> {
        let _call = Call::open(request)?;
        Ok(ListDevicesResponse { devices: self.read_off_thread(Self::devices).await? }.into())
    }

    type WatchDevicesStream = ReceiverStream<Result<WatchDevicesResponse, Status>>;

    async fn watch_devices(
        &self,
        request: Request<WatchDevicesRequest>,
    ) -> Reply<Self::WatchDevicesStream> {
        let call = Call::open(request)?;
        let (send, stream) = mpsc::channel(1);
        let (api, mut changes) = (self.clone(), self.backings().device_changes());
        tokio::spawn(async move {
            let (_call, mut last) = (call, None);
            while let Ok(devices) = api.read_off_thread(Self::devices).await {
                if last.replace(devices.clone()).as_ref() != Some(&devices) {
                    drop(send.send(Ok(WatchDevicesResponse { devices })).await);
                }
                tokio::select! {
                    () = send.closed() => break,
                    _ = changes.changed() => {}
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn get_node_status(
        &self,
        request: Request<GetNodeStatusRequest>,
    ) -> Reply<GetNodeStatusResponse> {
        let (_call, request) = Call::open(request)?;
        let of_node = self.read_off_thread(move |api| {
            api.doctor.check_node(&api.runner.volumes, request.recheck)
        });
        let checks = [of_node.await?, self.doctor.check_pools(&self.runner.volumes).await];
        let response = GetNodeStatusResponse {
            checks: checks.into_iter().flatten().map(reply::check).collect(),
            version: env!("CARGO_PKG_VERSION").into(),
            operations: self.runner.queue.running().iter().map(|it| reply::operation(it)).collect(),
            features: [Feature::Encryption, Feature::IoLimits].map(i32::from).into(),
        };
        Ok(response.into())
    }

    async fn get_pool_status(
        &self,
        request: Request<GetPoolStatusRequest>,
    ) -> Reply<GetPoolStatusResponse> {
        let (_call, request) = Call::open(request)?;
        Ok(pool_status::describe(self.pool_named(&request.pool_name)?).await.into())
    }

    async fn list_pools(&self, request: Request<ListPoolsRequest>) -> Reply<ListPoolsResponse> {
        let _call = Call::open(request)?;
        Ok(ListPoolsResponse { pools: self.backings().for_each_pool(pool_status::describe).await }
            .into())
    }

    async fn get_metrics(&self, request: Request<GetMetricsRequest>) -> Reply<GetMetricsResponse> {
        let (_call, request) = Call::open(request)?;
        let text = self.metrics.render(request::kind("kind", request.kind)?).await;
        Ok(GetMetricsResponse { text }.into())
    }

    async fn wipe_volume(&self, request: Request<WipeVolumeRequest>) -> Reply<WipeVolumeResponse> {
        let (call, WipeVolumeRequest { volume, partition, dry_run }) = Call::open(request)?;
        call.require_root()?;
        let id = request::volume(volume.as_ref())?;
        let (job, partition) = (call.job("wipe", &id), request::partition(&id, partition)?);
        let Outcome { changed, value: found, .. } =
            self.run(&call, job, move |it, _| ops::wipe(it, partition, dry_run)).await?;
        Ok(WipeVolumeResponse { changed, found }.into())
    }

    async fn forget_volume(
        &self,
        request: Request<ForgetVolumeRequest>,
    ) -> Reply<ForgetVolumeResponse> {
        let (call, ForgetVolumeRequest { volume, partition, dry_run }) = Call::open(request)?;
        call.require_root()?;
        let id = request::volume(volume.as_ref())?;
        let (job, partition) = (call.job("forget", &id), request::partition(&id, partition)?);
        let Outcome { changed, value: found, .. } =
            self.run(&call, job, move |it, _| ops::clear_used_flag(it, partition, dry_run)).await?;
        Ok(ForgetVolumeResponse { changed, found }.into())
    }

    async fn accept_pool(&self, request: Request<AcceptPoolRequest>) -> Reply<AcceptPoolResponse> {
        let (call, AcceptPoolRequest { dry_run, pool_name }) = Call::open(request)?;
        call.require_root()?;
        let pool = self.pool_named(&pool_name)?;
        let storage = Arc::clone(&pool.storage);
        let found = self.read_off_thread(move |_| storage.accept_replacement(dry_run)).await?;
        let found = found.map_err(|error| status::of_pool(&error))?;
        let changed = !dry_run && !found.is_empty();
        if changed {
            tracing::warn!(
                uid = call.caller.uid,
                pool = pool.name,
                "accepted a new pool: {}",
                found.join("; ")
            );
            pool.refresh().await;
        }
        Ok(AcceptPoolResponse { changed, found }.into())
    }
}

impl Api {
    fn backings(&self) -> &Arc<Backings> {
        &self.runner.volumes.backings
    }

    fn pool_named(&self, name: &str) -> Result<Arc<NamedPool>, Status> {
        let found = self.backings().pool_named(&request::pool_name(name)?).cloned();
        found.map_err(|error| Status::not_found(status::of_pool(&error).message()))
    }

    /// Fails if a pool that may have volumes is unavailable or, with `any_will_do`, if all are.
    async fn check_pools(&self, any_will_do: bool) -> Result<(), Status> {
        let results = self.backings().check_pools().await;
        match any_will_do && results.iter().any(Result::is_ok) {
            true => Ok(()),
            false => {
                results.into_iter().try_for_each(|it| it.map_err(|error| status::of_pool(&error)))
            }
        }
    }

    async fn delete(
        &self,
        call: &Call,
        operation: &'static str,
        id: VolumeId,
    ) -> Result<bool, Status> {
        Ok(self.run(call, call.job(operation, &id), |it, _| ops::delete(it)).await?.changed)
    }

    fn devices(&self) -> Vec<Device> {
        let staged = self.runner.volumes.registry.all();
        self.backings()
            .disks
            .inventory
            .list()
            .into_iter()
            .filter_map(|it| reply::device(it, &staged))
            .collect()
    }
}
