//! A CSI client that plays the sidecars' part. [`Volume`](crate::Volume) plays kubelet's.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use tonic::Status;

use crate::csi::controller_client::ControllerClient;
use crate::csi::identity_client::IdentityClient;
use crate::csi::{self, volume_capability, volume_content_source};
use crate::{MIB, Socket};

pub use crate::csi::volume_capability::access_mode::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Block,
    /// Holds CSI's `fs_type`.
    Filesystem(&'static str),
}

impl Access {
    pub const EXT4: Self = Self::Filesystem("ext4");
    pub const EXT3: Self = Self::Filesystem("ext3");
    pub const XFS: Self = Self::Filesystem("xfs");

    /// A size that is quick to work with and still fits the filesystem.
    pub fn small_size(self) -> u64 {
        if self == Self::XFS { 320 * MIB } else { 32 * MIB }
    }

    pub fn capability(self, mode: Mode, mount_flags: &[String]) -> csi::VolumeCapability {
        use volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
        let access_type = match self {
            Self::Block => AccessType::Block(BlockVolume {}),
            Self::Filesystem(name) => AccessType::Mount(MountVolume {
                fs_type: name.into(),
                mount_flags: mount_flags.into(),
                ..Default::default()
            }),
        };
        csi::VolumeCapability {
            access_type: Some(access_type),
            access_mode: Some(AccessMode { mode: mode.into() }),
        }
    }
}

/// What a new volume starts with.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    Empty,
    /// Empty, with all its space allocated.
    Preallocated,
    Snapshot(&'a str),
    Volume(&'a str),
}

#[derive(Clone, Debug)]
pub struct Csi {
    /// For calls that have no method here.
    pub socket: Socket,
    /// Stands for /var/lib/kubelet.
    pub kubelet_dir: PathBuf,
    /// The StorageClass's, for creating volumes and asking for capacity.
    pub parameters: HashMap<String, String>,
}

impl Csi {
    pub fn new(socket: impl Into<PathBuf>, kubelet_dir: impl Into<PathBuf>) -> Self {
        Self {
            socket: Socket::new(socket),
            kubelet_dir: kubelet_dir.into(),
            parameters: HashMap::new(),
        }
    }

    /// The same client, for a StorageClass with one more parameter.
    pub fn with_parameter(&self, key: &str, value: &str) -> Self {
        let mut copy = self.clone();
        copy.parameters.insert(key.into(), value.into());
        copy
    }

    /// The same client, with another deadline for each call.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { socket: self.socket.with_deadline(deadline), ..self.clone() }
    }

    /// Fails unless the driver answers and is ready.
    pub fn probe(&self) -> Result<csi::ProbeResponse, Status> {
        let reply = self.socket.identity(csi::ProbeRequest {}, IdentityClient::probe)?;
        if reply.ready == Some(false) {
            return Err(Status::unavailable("Probe says that the driver is not ready"));
        }
        Ok(reply)
    }

    /// Probe's answer. Panics if the call fails.
    #[track_caller]
    pub fn is_ready(&self) -> bool {
        self.socket.identity(csi::ProbeRequest {}, IdentityClient::probe).unwrap().ready.unwrap()
    }

    pub fn create_with(
        &self,
        mut request: csi::CreateVolumeRequest,
    ) -> Result<csi::Volume, Status> {
        request.parameters.extend(self.parameters.clone());
        Ok(self.socket.controller(request, ControllerClient::create_volume)?.volume.unwrap())
    }

    pub fn create_request(
        source: Source,
        name: &str,
        size: u64,
        access: Access,
    ) -> csi::CreateVolumeRequest {
        use volume_content_source::{SnapshotSource, Type, VolumeSource};
        let content = match source {
            Source::Empty | Source::Preallocated => None,
            Source::Snapshot(id) => Some(Type::Snapshot(SnapshotSource { snapshot_id: id.into() })),
            Source::Volume(id) => Some(Type::Volume(VolumeSource { volume_id: id.into() })),
        };
        let preallocate = matches!(source, Source::Preallocated)
            .then(|| ("preallocate".to_owned(), "true".to_owned()));
        csi::CreateVolumeRequest {
            name: name.into(),
            capacity_range: Some(at_least(size)),
            volume_capabilities: vec![access.capability(Mode::SingleNodeMultiWriter, &[])],
            parameters: preallocate.into_iter().collect(),
            volume_content_source: content.map(|it| csi::VolumeContentSource { r#type: Some(it) }),
            ..Default::default()
        }
    }

    pub fn volumes(&self) -> Result<Vec<csi::Volume>, Status> {
        let request = csi::ListVolumesRequest::default();
        let reply = self.socket.controller(request, ControllerClient::list_volumes)?;
        Ok(reply.entries.into_iter().map(|entry| entry.volume.unwrap()).collect())
    }

    pub fn snapshots(&self) -> Result<Vec<csi::Snapshot>, Status> {
        let request = csi::ListSnapshotsRequest::default();
        let reply = self.socket.controller(request, ControllerClient::list_snapshots)?;
        Ok(reply.entries.into_iter().map(|entry| entry.snapshot.unwrap()).collect())
    }

    pub fn delete_snapshot(&self, id: &str) -> Result<(), Status> {
        let request = csi::DeleteSnapshotRequest { snapshot_id: id.into(), ..Default::default() };
        self.socket.controller(request, ControllerClient::delete_snapshot).map(drop)
    }

    /// The room for a volume that is [`Source::Empty`] or [`Source::Preallocated`].
    pub fn capacity(&self, source: Source) -> Result<u64, Status> {
        let mut parameters = Self::create_request(source, "", 0, Access::Block).parameters;
        parameters.extend(self.parameters.clone());
        let request = csi::GetCapacityRequest { parameters, ..Default::default() };
        let reply = self.socket.controller(request, ControllerClient::get_capacity)?;
        Ok(reply.available_capacity.try_into().unwrap())
    }
}

pub(crate) fn at_least(size: u64) -> csi::CapacityRange {
    csi::CapacityRange { required_bytes: size.try_into().unwrap(), limit_bytes: 0 }
}
