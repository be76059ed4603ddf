//! What is staged and published in this boot: in memory, and in `runtime_dir` for the next agent.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::Error;
use crate::backing::images::ObjectName;
use crate::device::{DeviceInstance, DeviceNode, DeviceNumber};
use crate::filesystem::Filesystem;
use crate::id::VolumeId;
use crate::latency::Tracer;
use crate::store::{self, Durability};
use crate::sys::{Doing, Failure};
use crate::{crash, lock};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    pub id: VolumeId,
    pub device: DeviceInstance,
    /// The whole disk, if `device` is a partition.
    pub disk: DeviceNumber,
    pub partition: u32,
    pub path: Option<PathBuf>,
    /// The agent made the staging folder, and so removes it.
    pub made_path: bool,
    /// `None` for raw block.
    pub filesystem: Option<Filesystem>,
    /// `None` if someone else mounted it.
    pub options: Option<Vec<String>>,
    pub read_only: bool,
    /// The name of a disk's used mark.
    pub mark: Option<String>,
    /// An offline resize waits for the next publish that has no other target.
    pub growth_due: bool,
    /// The device's counters at the stage. A loop device keeps those of its earlier users.
    pub counters_before: Vec<u64>,
    pub publications: BTreeMap<PathBuf, Publication>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    pub read_only: bool,
    pub exclusive: bool,
    /// `None` if someone else mounted it.
    pub options: Option<Vec<String>>,
    pub pod: Option<ObjectName>,
    /// The loop device at a read-only raw target.
    pub view: Option<DeviceNumber>,
}

impl store::Format for Staged {
    const VERSION: u32 = 1;
}

impl Staged {
    /// Raw, writable and at no path, until the caller says otherwise.
    pub fn on(id: &VolumeId, node: &DeviceNode) -> Self {
        Self {
            id: id.clone(),
            device: node.instance(),
            disk: node.whole().number,
            partition: node.partition_number(),
            path: None,
            made_path: false,
            filesystem: None,
            options: None,
            read_only: false,
            mark: None,
            growth_due: false,
            counters_before: node.counters().unwrap_or_default(),
            publications: BTreeMap::new(),
        }
    }

    /// The device, unless it has gone.
    pub fn node(&self) -> Option<DeviceNode> {
        self.device.node().filter(|node| node.size() > 0)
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

    pub fn is_at(&self, path: &Path) -> bool {
        self.path.as_deref() == Some(path) || self.publications.contains_key(path)
    }
}

pub struct Registry {
    /// Follows a volume for as long as it has a record here.
    pub tracer: Tracer,
    staged_dir: PathBuf,
    unstaged_dir: PathBuf,
    failed_writes_dir: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    staged: BTreeMap<VolumeId, Staged>,
    /// Disks that an operation is working on, and that may have no record yet.
    claims: HashMap<DeviceNumber, VolumeId>,
    /// Staged volumes to which a write has failed since their stage.
    failed_writes: HashSet<VolumeId>,
}

/// Keeps a disk from being used under a second id.
pub struct Claim<'a>(&'a Registry, DeviceNumber);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).claims.remove(&self.1);
    }
}

impl Registry {
    pub fn open(private_dir: &Path, tracer: Tracer) -> Result<Self, Failure> {
        let (staged_dir, unstaged_dir) = (private_dir.join("staged"), private_dir.join("unstaged"));
        let failed_writes_dir = private_dir.join("failed-writes");
        store::make_folder(&unstaged_dir, 0o700)?;
        store::make_folder(&failed_writes_dir, 0o700)?;
        let mut state = State::default();
        for path in store::open_folder(&staged_dir)? {
            match store::read::<Staged>(&path) {
                Ok(staged) => state.staged.extend(staged.map(|it| (it.id.clone(), it))),
                Err(error) => tracing::error!("{error}"),
            }
        }
        state.staged.values().for_each(|staged| tracer.follow(&staged.id, &staged.device));
        let has_failed = |id: &&VolumeId| failed_writes_dir.join(id.file_name()).exists();
        state.failed_writes = state.staged.keys().filter(has_failed).cloned().collect();
        Ok(Self { tracer, staged_dir, unstaged_dir, failed_writes_dir, state: Mutex::new(state) })
    }

    /// Fails if the volume has a record that cannot be read, so that it is not overwritten.
    pub fn get(&self, id: &VolumeId) -> Result<Option<Staged>, store::Error> {
        self.peek(id).map_or_else(|| store::read(&self.path(id)), |staged| Ok(Some(staged)))
    }

    pub fn peek(&self, id: &VolumeId) -> Option<Staged> {
        lock(&self.state).staged.get(id).cloned()
    }

    pub fn all(&self) -> Vec<Staged> {
        lock(&self.state).staged.values().cloned().collect()
    }

    pub fn ids(&self) -> Vec<VolumeId> {
        lock(&self.state).staged.keys().cloned().collect()
    }

    /// The volume whose record has this path.
    pub fn owner(&self, path: &Path) -> Option<VolumeId> {
        lock(&self.state).staged.values().find(|it| it.is_at(path)).map(|it| it.id.clone())
    }

    /// Writes only if something has changed.
    pub fn save(&self, staged: &Staged) -> Result<(), Failure> {
        if lock(&self.state).staged.get(&staged.id) != Some(staged) {
            store::write(&self.path(&staged.id), staged, Durability::Volatile)?;
            lock(&self.state).staged.insert(staged.id.clone(), staged.clone());
            self.tracer.follow(&staged.id, &staged.device);
            crash::point("registry.saved");
        }
        Ok(())
    }

    /// For teardown, which must work on a full disk. The next agent reads the truth from the kernel.
    pub fn save_if_possible(&self, staged: &Staged) {
        if let Err(error) = self.save(staged) {
            tracing::warn!(volume_id = %staged.id, "{error}");
            lock(&self.state).staged.insert(staged.id.clone(), staged.clone());
        }
    }

    /// Returns whether there was a record.
    pub fn remove(&self, id: &VolumeId) -> Result<bool, Failure> {
        let removed = store::remove(&self.path(id), Durability::Volatile)?;
        let known = lock(&self.state).staged.remove(id).is_some();
        self.tracer.forget(id);
        if lock(&self.state).failed_writes.remove(id) {
            store::remove(&self.failed_writes_dir.join(id.file_name()), Durability::Volatile)?;
        }
        crash::point("registry.removed");
        Ok(removed || known)
    }

    /// Whether a write has failed since the volume was staged.
    pub fn has_failed_writes(&self, id: &VolumeId) -> bool {
        if self.tracer.has_seen_writes_fail(id) {
            self.note_failed_writes(id);
        }
        lock(&self.state).failed_writes.contains(id)
    }

    /// The note is an empty file, which even a full folder has room for.
    pub fn note_failed_writes(&self, id: &VolumeId) {
        // Under the lock, so that no note outlasts an unstage.
        let mut state = lock(&self.state);
        if state.staged.contains_key(id) && state.failed_writes.insert(id.clone()) {
            tracing::error!(volume_id = %id, "writes to it have failed");
            if let Err(error) = File::create(self.failed_writes_dir.join(id.file_name())) {
                tracing::warn!(volume_id = %id, "cannot note that for the next agent: {error}");
            }
        }
    }

    pub fn claim(&self, disk: &DeviceNode, id: &VolumeId) -> Result<Claim<'_>, Error> {
        let mut state = lock(&self.state);
        let is_rival = |it: &&Staged| it.disk == disk.number && it.id != *id && it.node().is_some();
        let rival = state.staged.values().find(is_rival).map(|staged| &staged.id);
        if let Some(other) = rival.or(state.claims.get(&disk.number)) {
            return Err(Error::Alias { disk: disk.clone(), other: other.clone() });
        }
        state.claims.insert(disk.number, id.clone());
        Ok(Claim(self, disk.number))
    }

    /// Whether a publish must not stage it again.
    pub fn was_unstaged(&self, id: &VolumeId) -> bool {
        self.unstaged_dir.join(id.file_name()).exists()
    }

    pub fn set_unstaged(&self, id: &VolumeId, unstaged: bool) -> Result<(), Failure> {
        let path = self.unstaged_dir.join(id.file_name());
        if !unstaged {
            if store::remove(&path, Durability::Volatile)? {
                crash::point("registry.unstage_forgotten");
            }
            return Ok(());
        }
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.map(drop).doing(format_args!("create {}", path.display())),
        }
    }

    fn path(&self, id: &VolumeId) -> PathBuf {
        self.staged_dir.join(format!("{}.json", id.file_name()))
    }
}
