//! The node's own list of what a pool on disks holds. It is kept in `state_dir`, so it outlasts the
//! disks, and a volume that went with them is reported lost and not as one that never was.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::{Pool, Record};
use crate::id::VolumeId;
use crate::store::{self, Durability};
use crate::sys::Failure;
use crate::{crash, lock};

pub struct Catalog {
    dir: PathBuf,
    /// Each record as it was when it was listed. `None` if it cannot be read.
    records: Mutex<BTreeMap<VolumeId, Option<Record>>>,
    /// Held while a file is written or removed.
    writing: Mutex<()>,
}

impl Catalog {
    /// A fault in `state_dir` is logged, since the pool's volumes must stay usable.
    pub fn open(state_dir: &Path, pool: &str) -> Self {
        let dir = state_dir.join(format!("pools/{pool}.volumes"));
        let paths = store::open_folder(&dir).inspect_err(|error| tracing::error!("{error}"));
        let read = |path: PathBuf| {
            let id = VolumeId::new(path.file_stem().unwrap_or_default().to_string_lossy());
            (id, store::read(&path).ok().flatten())
        };
        let records = Mutex::new(paths.into_iter().flatten().map(read).collect());
        Self { dir, records, writing: Mutex::default() }
    }

    pub fn ids(&self) -> Vec<VolumeId> {
        lock(&self.records).keys().cloned().collect()
    }

    pub fn contains(&self, id: &VolumeId) -> bool {
        lock(&self.records).contains_key(id)
    }

    pub fn record(&self, id: &VolumeId) -> Option<Record> {
        lock(&self.records).get(id).cloned().flatten()
    }

    /// Lists the volume or snapshot, if the pool has it. Returns once that is durable.
    pub fn add(&self, pool: &dyn Pool, id: &VolumeId) -> Result<(), Failure> {
        if self.contains(id) {
            return Ok(());
        }
        // With this held, a delete cannot end between the look and the write.
        let _writing = lock(&self.writing);
        if let Some(entry) = pool.cached_entry(id) {
            store::make_folder(&self.dir, 0o700)?;
            store::write(&self.path(id), &entry.record, Durability::Durable)?;
            lock(&self.records).insert(id.clone(), Some(entry.record));
            crash::point("lvm.listed");
        }
        Ok(())
    }

    /// Returns whether it was listed.
    pub fn remove(&self, id: &VolumeId) -> Result<bool, Failure> {
        let _writing = lock(&self.writing);
        if self.contains(id) {
            store::remove(&self.path(id), Durability::Durable)?;
        }
        Ok(lock(&self.records).remove(id).is_some())
    }

    fn path(&self, id: &VolumeId) -> PathBuf {
        self.dir.join(format!("{}.json", id.file_name()))
    }
}
