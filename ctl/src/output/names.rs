//! Display names for the agent's enums and objects, shared by the tables and the JSON.

use blockagent_proto::v1::{
    self, DeviceKind, Filesystem, PoolDiskState, PoolType, Severity, VolumeKind, access, source,
};

use super::quote;

pub fn volume_kind(kind: VolumeKind) -> &'static str {
    match kind {
        VolumeKind::Unspecified => "all",
        VolumeKind::Pool => "pool",
        VolumeKind::Disk => "disk",
    }
}

pub fn device_kind(kind: DeviceKind) -> &'static str {
    match kind {
        DeviceKind::Unspecified => "other",
        DeviceKind::Ebs => "ebs",
        DeviceKind::InstanceStore => "instance-store",
        DeviceKind::Nvme => "nvme",
        DeviceKind::Virtio => "virtio",
        DeviceKind::Scsi => "scsi",
    }
}

/// Empty if it is not known.
pub fn access(access: Option<&v1::Access>) -> &'static str {
    match access.and_then(|access| access.r#type.as_ref()) {
        None => "",
        Some(access::Type::Block(_)) => "block",
        Some(access::Type::Filesystem(mount)) => match mount.filesystem() {
            Filesystem::Unspecified => "filesystem",
            Filesystem::Ext4 => "ext4",
            Filesystem::Ext3 => "ext3",
            Filesystem::Xfs => "xfs",
        },
    }
}

pub fn severity(severity: Severity) -> &'static str {
    match severity {
        Severity::Unspecified => "ok",
        Severity::Warning => "warning",
        Severity::Error => "error",
    }
}

/// Empty for a volume that started empty.
pub fn source_id(pool: &v1::PoolVolume) -> &str {
    match pool.source.as_ref().and_then(|source| source.from.as_ref()) {
        Some(source::From::SnapshotId(id) | source::From::VolumeId(id)) => id,
        None => "",
    }
}

/// Returns `namespace/name`, or an empty string if there is no object.
pub fn object(object: Option<&v1::ObjectName>) -> String {
    object.map(|it| format!("{}/{}", it.namespace, it.name)).unwrap_or_default()
}

/// Returns `namespace/claim`, or an empty string if it was not made for a claim.
pub fn claim(volume: &v1::Volume) -> String {
    object(volume.pool.as_ref().and_then(|pool| pool.claim.as_ref()))
}

/// Empty for a disk.
pub fn pool(volume: &v1::Volume) -> &str {
    volume.pool.as_ref().map_or("", |pool| &pool.pool_name)
}

pub fn pool_type(pool_type: PoolType) -> &'static str {
    match pool_type {
        PoolType::Unspecified | PoolType::Images => "images",
        PoolType::Lvm => "lvm",
    }
}

pub fn pool_disk_state(state: PoolDiskState) -> &'static str {
    match state {
        PoolDiskState::Unspecified => "unknown",
        PoolDiskState::InUse => "in_use",
        PoolDiskState::Missing => "missing",
        PoolDiskState::NotTaken => "not_taken",
    }
}

/// Returns the volume's name, or its id if it has none, quoted if need be.
pub fn label(volume: &v1::Volume) -> String {
    if volume.name.is_empty() { quote::word(&volume.id) } else { quote::name(&volume.name) }
}
