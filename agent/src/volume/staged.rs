//! The record of a staged volume and its publications.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Volume;
use crate::backing::{DEFAULT_POOL, HistoryKey, ObjectName};
use crate::device::{DeviceInstance, DeviceNode, DeviceNumber, crypt};
use crate::filesystem::Filesystem;
use crate::id::VolumeId;
use crate::limits::Limits;
use crate::mount::Mounted;
use crate::store;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    pub id: VolumeId,
    /// The pool that it is from. `None` for a disk, and for the default pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The top of its stack.
    pub device: DeviceInstance,
    /// If it is encrypted: the device with the LUKS header, of which `device` shows the inside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub luks_device: Option<DeviceInstance>,
    /// The backing's whole device.
    pub disk: DeviceNumber,
    pub partition: u32,
    /// The staging path.
    pub path: Option<PathBuf>,
    /// The agent made the staging folder, and so removes it.
    pub made_path: bool,
    /// `None` for raw block.
    pub filesystem: Option<Filesystem>,
    /// The mount options. `None` if someone else mounted it.
    pub options: Option<Vec<String>>,
    pub read_only: bool,
    /// See [`HistoryKey::file`].
    #[serde(rename = "mark")]
    pub history_file: Option<String>,
    /// An expansion was refused while it was published. The next publish that is its only one grows it.
    #[serde(rename = "growth_due")]
    pub growth_deferred: bool,
    /// The device's counters at the stage. A loop device keeps those of its earlier users.
    pub counters_before: Vec<u64>,
    /// Those that the kernel is to have. The backing keeps them for the next stage.
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// By target path.
    pub publications: BTreeMap<PathBuf, Publication>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    pub read_only: bool,
    /// No other target may have the volume meanwhile.
    pub exclusive: bool,
    /// The mount options. `None` if someone else mounted it.
    pub options: Option<Vec<String>>,
    pub pod: Option<ObjectName>,
    /// The read-only view, at a read-only raw block target.
    pub view: Option<DeviceNumber>,
}

impl store::Format for Staged {
    const VERSION: u32 = 2;

    /// A release that knows only version 1 could not close an encrypted volume.
    fn version(&self) -> u32 {
        if self.luks_device.is_some() { 2 } else { 1 }
    }
}

impl Staged {
    /// A record of a writable raw block volume with no staging path. The caller fills in the rest.
    pub fn new(volume: Volume<'_>, node: &DeviceNode) -> Self {
        let luks_device = crypt::luks_device(volume.id, node);
        let storage = luks_device.as_ref().unwrap_or(node);
        Self {
            id: volume.id.clone(),
            pool: volume.pool_name().filter(|name| name != DEFAULT_POOL),
            device: node.instance(),
            disk: storage.whole().number,
            partition: storage.partition_number(),
            luks_device: luks_device.as_ref().map(DeviceNode::instance),
            limits: Limits::default(),
            path: None,
            made_path: false,
            filesystem: None,
            options: None,
            read_only: false,
            history_file: None,
            growth_deferred: false,
            counters_before: node.counters().unwrap_or_default(),
            publications: BTreeMap::new(),
        }
    }

    /// The top of its stack, unless that or the device beneath it has gone.
    pub fn node(&self) -> Option<DeviceNode> {
        let node = self.storage_node()?;
        if self.luks_device.is_some() { self.device.node() } else { Some(node) }
    }

    /// The backing's device, or a partition of it.
    pub fn storage(&self) -> &DeviceInstance {
        self.luks_device.as_ref().unwrap_or(&self.device)
    }

    /// That device, unless it has gone.
    pub fn storage_node(&self) -> Option<DeviceNode> {
        self.storage().node().filter(|node| node.size() > 0)
    }

    pub fn device_path(&self) -> PathBuf {
        self.device.last_seen().path()
    }

    /// Its device and one of its paths, for a message.
    pub fn describe_location(&self) -> String {
        let path = self.publications.keys().next().or(self.path.as_ref());
        let path = path.map(|path| format!(" at {}", path.display())).unwrap_or_default();
        format!("{}{path}", self.device.last_seen())
    }

    /// Whether `path` is its staging path or one of its targets.
    pub fn is_at(&self, path: &Path) -> bool {
        self.path.as_deref() == Some(path) || self.publications.contains_key(path)
    }

    pub fn history_key(&self) -> HistoryKey<'_> {
        HistoryKey { id: &self.id, file: self.history_file.as_deref() }
    }

    /// Whether the record says that `mounted` is what should be at `path`.
    pub fn matches_mount(&self, path: &Path, mounted: Mounted) -> bool {
        let view = self.publications.get(path).and_then(|publication| publication.view);
        self.is_at(path)
            && match mounted {
                Mounted::Filesystem(number) => {
                    self.filesystem.is_some() && number == self.device.number
                }
                Mounted::Device(number) => {
                    self.filesystem.is_none() && number == view.unwrap_or(self.device.number)
                }
                Mounted::RemovedDevice => self.filesystem.is_none(),
                Mounted::Foreign => false,
            }
    }
}
