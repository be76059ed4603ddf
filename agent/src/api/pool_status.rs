//! Describes a pool, whether or not it is available.

use std::sync::Arc;

use blockagent_proto::v1 as api;

use super::reply;
use crate::backing::{DiskStatus, Features, NamedPool, PoolDisk, PoolType, Space};

/// Never waits long, and never fails: an error would leave the scheduler with the capacity that it
/// last heard of.
pub async fn describe(pool: Arc<NamedPool>) -> api::GetPoolStatusResponse {
    let read = Arc::clone(&pool).read(|pool| Ok((pool.space()?, pool.features()))).await;
    let figures = match read {
        Ok((space, Ok(features))) => with_features(of_space(space), features),
        Ok((space, Err(error))) => {
            api::GetPoolStatusResponse { trial_error: error.to_string(), ..of_space(space) }
        }
        Err(error) => {
            api::GetPoolStatusResponse { unavailable: error.to_string(), ..Default::default() }
        }
    };
    let layout = pool.storage.layout();
    let pool_type = match layout.pool_type {
        PoolType::Images => api::PoolType::Images,
        PoolType::Lvm => api::PoolType::Lvm,
    };
    api::GetPoolStatusResponse {
        name: pool.name.clone(),
        r#type: pool_type.into(),
        dir: layout.dir.as_deref().map(reply::path).unwrap_or_default(),
        volume_group: layout.volume_group.unwrap_or_default(),
        disks: layout.disks.into_iter().map(disk).collect(),
        ..figures
    }
}

fn of_space(space: Space) -> api::GetPoolStatusResponse {
    api::GetPoolStatusResponse {
        total_bytes: space.total,
        free_bytes: space.free,
        zeroing_bytes: space.zeroing,
        reserve_bytes: space.reserve,
        overcommit: space.overcommit,
        provisioned_bytes: space.provisioned,
        available_bytes: space.available(),
        available_preallocated_bytes: space.available_preallocated(),
        volume_count: space.volumes as u32,
        snapshot_count: space.snapshots as u32,
        ..Default::default()
    }
}

fn with_features(
    status: api::GetPoolStatusResponse,
    features: Features,
) -> api::GetPoolStatusResponse {
    let Features { reflink, direct_io, .. } = features;
    api::GetPoolStatusResponse {
        reflink,
        direct_io,
        sector_sizes: features.sector_sizes(),
        ..status
    }
}

fn disk(PoolDisk { id, node, status }: PoolDisk) -> api::PoolDisk {
    let (state, reason) = match status {
        DiskStatus::InUse => (api::PoolDiskState::InUse, String::new()),
        DiskStatus::Missing => (api::PoolDiskState::Missing, String::new()),
        DiskStatus::NotTaken(reason) => (api::PoolDiskState::NotTaken, reason),
    };
    api::PoolDisk {
        id: id.map(|id| id.as_str().into()).unwrap_or_default(),
        path: node.as_ref().map(ToString::to_string).unwrap_or_default(),
        size_bytes: node.map_or(0, |node| node.size()),
        state: state.into(),
        reason,
    }
}
