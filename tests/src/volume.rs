//! One volume as one pod uses it: kubelet's paths and calls, and the pod's reads and writes.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::Status;

use crate::client::at_least;
use crate::csi::controller_client::ControllerClient;
use crate::csi::node_client::NodeClient;
use crate::{Access, Csi, Mode, Source, csi, data};

/// Holds only the arguments of its calls, so a changed copy makes a variant of them.
#[derive(Clone, Debug)]
pub struct Volume {
    pub csi: Csi,
    pub id: String,
    pub access: Access,
    pub mode: Mode,
    pub mount_flags: Vec<String>,
    /// NodePublishVolume's `readonly`. Whether the stage is read-only follows from `mode`.
    pub read_only: bool,
    pub volume_context: HashMap<String, String>,
    pub publish_context: HashMap<String, String>,
    /// The node-stage secret's.
    pub passphrase: Option<String>,
    pub staging: PathBuf,
    pub target: PathBuf,
}

impl Csi {
    /// A handle on a volume that someone else made, such as a disk. Makes no call.
    pub fn volume(&self, id: &str, access: Access) -> Volume {
        Volume::new(self.clone(), id, access)
    }

    pub fn create(&self, name: &str, size: u64, access: Access) -> Result<Volume, Status> {
        self.create_from(Source::Empty, name, size, access)
    }

    pub fn create_from(
        &self,
        source: Source,
        name: &str,
        size: u64,
        access: Access,
    ) -> Result<Volume, Status> {
        let created = self.create_with(Self::create_request(source, name, size, access))?;
        Ok(self.volume(&created.volume_id, access))
    }
}

impl Volume {
    fn new(csi: Csi, id: &str, access: Access) -> Self {
        let hash = data::hash(id.as_bytes());
        let staging = csi.kubelet_dir.join("plugins/kubernetes.io/csi").join(match access {
            Access::Block => format!("volumeDevices/staging/pv-{hash:.12}"),
            Access::Filesystem(_) => format!("driver/{hash}/globalmount"),
        });
        let volume = Self {
            csi,
            id: id.into(),
            access,
            mode: Mode::SingleNodeMultiWriter,
            mount_flags: Vec::new(),
            read_only: false,
            volume_context: HashMap::new(),
            publish_context: HashMap::new(),
            passphrase: None,
            staging,
            target: PathBuf::new(),
        };
        volume.for_pod("first")
    }

    /// A copy with another target.
    pub fn for_pod(&self, pod: &str) -> Self {
        let pv = format!("pv-{:.12}", data::hash(self.id.as_bytes()));
        let target = self.csi.kubelet_dir.join(match self.access {
            Access::Block => format!("plugins/kubernetes.io/csi/volumeDevices/publish/{pv}/{pod}"),
            Access::Filesystem(_) => format!("pods/{pod}/volumes/kubernetes.io~csi/{pv}/mount"),
        });
        Self { target, ..self.clone() }
    }

    pub fn read_only(&self) -> Self {
        Self { read_only: true, ..self.clone() }
    }

    pub fn with_mode(&self, mode: Mode) -> Self {
        Self { mode, ..self.clone() }
    }

    pub fn with_flags(&self, flags: &[&str]) -> Self {
        Self { mount_flags: flags.iter().map(|&flag| flag.into()).collect(), ..self.clone() }
    }

    pub fn with_context(&self, key: &str, value: &str) -> Self {
        let mut copy = self.clone();
        copy.volume_context.insert(key.into(), value.into());
        copy
    }

    /// Also asks for encryption, as a disk needs.
    pub fn encrypted(&self, passphrase: &str) -> Self {
        self.with_passphrase(passphrase).with_context(blockagent_proto::ENCRYPTED_OPTION, "true")
    }

    pub fn with_passphrase(&self, passphrase: &str) -> Self {
        Self { passphrase: Some(passphrase.into()), ..self.clone() }
    }

    pub fn without_passphrase(&self) -> Self {
        Self { passphrase: None, ..self.clone() }
    }

    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { csi: self.csi.with_deadline(deadline), ..self.clone() }
    }

    pub fn capability(&self) -> csi::VolumeCapability {
        self.access.capability(self.mode, &self.mount_flags)
    }

    /// Stages and publishes, or panics.
    #[track_caller]
    pub fn bring_up(&self) {
        self.stage().unwrap();
        self.publish().unwrap();
    }

    /// Unpublishes and unstages, or panics.
    #[track_caller]
    pub fn tear_down(&self) {
        self.unpublish().unwrap();
        self.unstage().unwrap();
    }

    /// Makes the staging folder first, as kubelet does.
    pub fn stage(&self) -> Result<(), Status> {
        make_dir(&self.staging);
        self.csi.socket.node(self.stage_request(), NodeClient::node_stage_volume).map(drop)
    }

    pub fn stage_request(&self) -> csi::NodeStageVolumeRequest {
        csi::NodeStageVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: text(&self.staging),
            volume_capability: Some(self.capability()),
            volume_context: self.volume_context.clone(),
            publish_context: self.publish_context.clone(),
            secrets: self.passphrase.iter().map(|it| ("passphrase".into(), it.clone())).collect(),
        }
    }

    /// Makes the target's parent first, as kubelet does.
    pub fn publish(&self) -> Result<(), Status> {
        make_dir(self.target.parent().unwrap());
        self.csi.socket.node(self.publish_request(), NodeClient::node_publish_volume).map(drop)
    }

    pub fn publish_request(&self) -> csi::NodePublishVolumeRequest {
        csi::NodePublishVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: text(&self.staging),
            target_path: text(&self.target),
            volume_capability: Some(self.capability()),
            readonly: self.read_only,
            volume_context: self.volume_context.clone(),
            publish_context: self.publish_context.clone(),
            ..Default::default()
        }
    }

    pub fn unpublish(&self) -> Result<(), Status> {
        let (volume_id, target_path) = (self.id.clone(), text(&self.target));
        let request = csi::NodeUnpublishVolumeRequest { volume_id, target_path };
        self.csi.socket.node(request, NodeClient::node_unpublish_volume).map(drop)
    }

    pub fn unstage(&self) -> Result<(), Status> {
        let (volume_id, staging_target_path) = (self.id.clone(), text(&self.staging));
        let request = csi::NodeUnstageVolumeRequest { volume_id, staging_target_path };
        self.csi.socket.node(request, NodeClient::node_unstage_volume).map(drop)
    }

    pub fn stats(&self) -> Result<csi::NodeGetVolumeStatsResponse, Status> {
        let request = csi::NodeGetVolumeStatsRequest {
            volume_id: self.id.clone(),
            volume_path: text(&self.target),
            staging_target_path: text(&self.staging),
        };
        self.csi.socket.node(request, NodeClient::node_get_volume_stats)
    }

    /// NodeExpandVolume. Returns the size in the reply.
    pub fn expand(&self, size: u64) -> Result<u64, Status> {
        let request = csi::NodeExpandVolumeRequest {
            volume_id: self.id.clone(),
            volume_path: text(&self.target),
            staging_target_path: text(&self.staging),
            capacity_range: Some(at_least(size)),
            volume_capability: Some(self.capability()),
            ..Default::default()
        };
        let reply = self.csi.socket.node(request, NodeClient::node_expand_volume)?;
        Ok(reply.capacity_bytes.try_into().unwrap())
    }

    pub fn controller_expand(
        &self,
        size: u64,
    ) -> Result<csi::ControllerExpandVolumeResponse, Status> {
        let request = csi::ControllerExpandVolumeRequest {
            volume_id: self.id.clone(),
            capacity_range: Some(at_least(size)),
            volume_capability: Some(self.capability()),
            ..Default::default()
        };
        self.csi.socket.controller(request, ControllerClient::controller_expand_volume)
    }

    pub fn snapshot(&self, name: &str) -> Result<csi::Snapshot, Status> {
        let request = csi::CreateSnapshotRequest {
            name: name.into(),
            source_volume_id: self.id.clone(),
            ..Default::default()
        };
        let reply = self.csi.socket.controller(request, ControllerClient::create_snapshot)?;
        Ok(reply.snapshot.unwrap())
    }

    pub fn delete(&self) -> Result<(), Status> {
        let request = csi::DeleteVolumeRequest { volume_id: self.id.clone(), ..Default::default() };
        self.csi.socket.controller(request, ControllerClient::delete_volume).map(drop)
    }

    /// Where the pod keeps its data: the raw device, or a file in the filesystem.
    pub fn data_path(&self) -> PathBuf {
        match self.access {
            Access::Block => self.target.clone(),
            Access::Filesystem(_) => self.target.join("data"),
        }
    }

    /// Writes at the start of the pod's data, and syncs.
    #[track_caller]
    pub fn write(&self, bytes: &[u8]) {
        data::write_at(&self.data_path(), 0, bytes);
    }

    /// Checks that the pod's data starts with `bytes`.
    #[track_caller]
    pub fn assert_holds(&self, bytes: &[u8]) {
        let found = data::read_at(&self.data_path(), 0, bytes.len() as u64);
        assert!(found == bytes, "{} holds other data than was written", self.id);
    }

    /// The size of the device or the filesystem, as the pod sees it.
    pub fn size_in_pod(&self) -> u64 {
        if self.access == Access::Block {
            return data::size(&self.target);
        }
        let stat = rustix::fs::statvfs(&self.target).unwrap();
        stat.f_blocks * stat.f_frsize
    }
}

/// A dead mount makes `create_dir_all` fail although the folder is there. If it is really missing,
/// the call that follows says so.
fn make_dir(path: &Path) {
    fs::create_dir_all(path).ok();
}

fn text(path: &Path) -> String {
    path.to_str().unwrap().to_owned()
}
