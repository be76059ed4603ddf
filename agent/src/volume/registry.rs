//! What is staged and published in this boot: in memory, and in `runtime_dir` for the next agent.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::Staged;
use crate::device::{DeviceNode, DeviceNumber};
use crate::id::VolumeId;
use crate::latency::Tracer;
use crate::store::{self, Durability};
use crate::sys::{Failure, IoContext};
use crate::{backing, crash, lock};

pub struct Registry {
    /// Traces a volume for as long as it has a record here.
    pub tracer: Tracer,
    staged_dir: PathBuf,
    unstaged_dir: PathBuf,
    failed_writes_dir: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    staged: BTreeMap<VolumeId, Staged>,
    /// Whole devices that an operation is working on, and that may have no record yet.
    locked_devices: HashMap<DeviceNumber, VolumeId>,
    /// Staged volumes to which a write has failed since their stage.
    failed_writes: HashSet<VolumeId>,
}

/// Keeps a device from being used under a second id, from [`Self::acquire`] until it is dropped.
pub struct DeviceLock<'a> {
    registry: &'a Registry,
    id: &'a VolumeId,
    held: Cell<Option<DeviceNumber>>,
}

impl DeviceLock<'_> {
    /// Fails if another volume is staged on the whole device, or has locked it.
    pub fn acquire(&self, disk: &DeviceNode) -> Result<(), backing::Error> {
        let mut state = lock(&self.registry.state);
        let is_other = |it: &&Staged| {
            it.disk == disk.number && it.id != *self.id && it.storage_node().is_some()
        };
        let staged = state.staged.values().find(is_other).map(|staged| &staged.id);
        if let Some(other) = staged.or(state.locked_devices.get(&disk.number)) {
            return Err(backing::Error::UsedUnderOtherId {
                disk: disk.clone(),
                other: other.clone(),
            });
        }
        state.locked_devices.insert(disk.number, self.id.clone());
        self.held.set(Some(disk.number));
        Ok(())
    }
}

impl Drop for DeviceLock<'_> {
    fn drop(&mut self) {
        if let Some(number) = self.held.get() {
            lock(&self.registry.state).locked_devices.remove(&number);
        }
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
        state.staged.values().for_each(|staged| tracer.trace(&staged.id, &staged.device));
        let has_failed = |id: &&VolumeId| failed_writes_dir.join(id.file_name()).exists();
        state.failed_writes = state.staged.keys().filter(has_failed).cloned().collect();
        Ok(Self { tracer, staged_dir, unstaged_dir, failed_writes_dir, state: Mutex::new(state) })
    }

    /// Fails if the volume has a record that cannot be read, so that it is not overwritten.
    pub fn get(&self, id: &VolumeId) -> Result<Option<Staged>, store::Error> {
        self.cached(id).map_or_else(|| store::read(&self.path(id)), |staged| Ok(Some(staged)))
    }

    /// As [`Self::get`], but from memory alone.
    pub fn cached(&self, id: &VolumeId) -> Option<Staged> {
        lock(&self.state).staged.get(id).cloned()
    }

    /// The pool that the volume was staged from. `None` if it is not staged.
    pub fn pool_of(&self, id: &VolumeId) -> Option<String> {
        let state = lock(&self.state);
        Some(state.staged.get(id)?.pool.as_deref().unwrap_or(backing::DEFAULT_POOL).into())
    }

    pub fn all(&self) -> Vec<Staged> {
        lock(&self.state).staged.values().cloned().collect()
    }

    pub fn with_limits(&self) -> Vec<Staged> {
        lock(&self.state).staged.values().filter(|it| !it.limits.is_empty()).cloned().collect()
    }

    pub fn ids(&self) -> Vec<VolumeId> {
        lock(&self.state).staged.keys().cloned().collect()
    }

    /// The volume whose record has this path.
    pub fn volume_at(&self, path: &Path) -> Option<VolumeId> {
        lock(&self.state).staged.values().find(|it| it.is_at(path)).map(|it| it.id.clone())
    }

    /// Writes only if something has changed.
    pub fn save(&self, staged: &Staged) -> Result<(), Failure> {
        if lock(&self.state).staged.get(&staged.id) != Some(staged) {
            store::write(&self.path(&staged.id), staged, Durability::Volatile)?;
            lock(&self.state).staged.insert(staged.id.clone(), staged.clone());
            self.tracer.trace(&staged.id, &staged.device);
            crash::point("registry.saved");
        }
        Ok(())
    }

    /// Logs a failure to write, since teardown must work on a full disk. The next agent then finds
    /// an old record, and corrects it from the mount table.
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
        self.tracer.stop_tracing(id);
        if lock(&self.state).failed_writes.remove(id) {
            store::remove(&self.failed_writes_dir.join(id.file_name()), Durability::Volatile)?;
        }
        crash::point("registry.removed");
        Ok(removed || known)
    }

    /// Whether a write has failed since the volume was staged.
    pub fn has_failed_writes(&self, id: &VolumeId) -> bool {
        if self.tracer.has_seen_writes_fail(id) {
            self.record_failed_writes(id);
        }
        lock(&self.state).failed_writes.contains(id)
    }

    /// The tracer's counts end with the agent, so this records its failed writes for the next one.
    pub fn save_failed_writes(&self) {
        for id in self.ids() {
            self.has_failed_writes(&id);
        }
    }

    /// The record is an empty file, which even a full folder has room for.
    pub fn record_failed_writes(&self, id: &VolumeId) {
        // Under the lock, so that no such file outlasts an unstage.
        let mut state = lock(&self.state);
        if state.staged.contains_key(id) && state.failed_writes.insert(id.clone()) {
            tracing::error!(volume_id = %id, "writes to it have failed");
            if let Err(error) = File::create(self.failed_writes_dir.join(id.file_name())) {
                tracing::warn!(volume_id = %id, "cannot note that for the next agent: {error}");
            }
        }
    }

    /// A lock that holds no device yet.
    pub fn device_lock<'a>(&'a self, id: &'a VolumeId) -> DeviceLock<'a> {
        DeviceLock { registry: self, id, held: Cell::new(None) }
    }

    /// Whether it was unstaged in this boot, in which case a publish must not stage it again.
    pub fn was_unstaged(&self, id: &VolumeId) -> bool {
        self.unstaged_dir.join(id.file_name()).exists()
    }

    /// Sets or clears the flag that keeps a publish from mounting an unstaged volume again. It lasts
    /// until a reboot.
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
