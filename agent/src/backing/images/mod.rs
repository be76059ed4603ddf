//! Volumes and snapshots that are image files.
//!
//! Each is a folder named after its id, which holds `image` and `record.json`. It is built as
//! `.tmp-<id>` and renamed when whole, and it is renamed back to be deleted. So a folder with its
//! real name is complete, and any other can be removed. A rollback exchanges the two folders.

mod backing;
mod btrfs;
mod checks;
mod draft;
mod error;
mod features;
mod headroom;
mod identity;
mod image;
mod loops;
mod on_disks;
mod pool;
mod reflink;
mod remove;
mod space;
mod writers;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use self::on_disks::PoolFilesystem;

use self::error::ImageError;
use self::identity::IdentityState;
use super::{Error, Features, MAX_HEALTH_THREADS, Pool, PoolEntry, Record, Reserve};
use crate::id::{Kind, VolumeId};
use crate::store::{self, Durability};
use crate::sys::{Failure, IoContext, if_exists};
use crate::threads::Threads;
use crate::{crash, lock};

const DRAFT_PREFIX: &str = ".tmp-";

/// The pool's name, and the config keys of the same names.
pub struct Settings {
    pub name: String,
    pub dir: PathBuf,
    pub reserve: Reserve,
    pub overcommit: f64,
}

pub struct ImagePool {
    settings: Settings,
    /// What is mounted at the pool's folder, if the agent has made that.
    on_disks: Option<Arc<PoolFilesystem>>,
    state_dir: PathBuf,
    /// For listing and accounting. An operation reads its own entry from the disk.
    index: Mutex<Index>,
    features: Mutex<Option<Features>>,
    identity: Mutex<IdentityState>,
    /// A killed agent may hold the folder's lock until its hung device answers.
    predecessor_is_stuck: bool,
    /// The open files that our loop devices use. A write lease on one tells at once that nobody
    /// else has that image open.
    attached_files: Mutex<HashMap<VolumeId, Arc<File>>>,
    health_threads: Threads,
}

/// The pool's contents, in memory.
#[derive(Default)]
struct Index {
    /// `None` for a folder whose record cannot be read.
    entries: BTreeMap<VolumeId, Option<PoolEntry>>,
    /// The space that running operations have reserved.
    reserved: space::SpaceNeeded,
    /// The sum of all reservations that have ended. A new reservation reads it before and after it
    /// measures the free space, to allow for work that ended in between. Only the difference
    /// matters, so it may wrap.
    released_bytes: u64,
}

impl ImagePool {
    /// Does not touch the pool's folder. That is read by the first call that needs it.
    pub fn new(settings: Settings, state_dir: &Path, predecessor_is_stuck: bool) -> Self {
        Self {
            settings,
            on_disks: None,
            state_dir: state_dir.into(),
            index: Mutex::default(),
            features: Mutex::default(),
            identity: Mutex::default(),
            predecessor_is_stuck,
            attached_files: Mutex::default(),
            health_threads: Threads::new(MAX_HEALTH_THREADS),
        }
    }

    /// The pool is then unavailable whenever `filesystem` is not mounted at its folder.
    pub fn on_disks(self, filesystem: Arc<PoolFilesystem>) -> Self {
        Self { on_disks: Some(filesystem), ..self }
    }

    /// Reads the folder into the index, and clears what a crash left there.
    fn load(&self) -> Result<(), Failure> {
        *lock(&self.features) = None;
        // Work that began before the pool went away may still have its draft.
        let is_idle = lock(&self.index).reserved == space::SpaceNeeded::default();
        let mut entries = BTreeMap::new();
        let listing = || format!("list {}", self.settings.dir.display());
        for child in fs::read_dir(&self.settings.dir).doing(listing())? {
            let name = child.doing(listing())?.file_name().to_string_lossy().into_owned();
            let id = VolumeId::new(name.trim_start_matches(DRAFT_PREFIX));
            let mut load = || -> Result<(), Error> {
                if name.starts_with(DRAFT_PREFIX) {
                    return Ok(if is_idle { self.discard_draft(&id) } else { Ok(()) }?);
                }
                let entry = entries.entry(id.clone()).or_default();
                *entry = self.read_folder(&id)?;
                for unfinished in ["record.draft", btrfs::NEW_IMAGE].into_iter().filter(|_| is_idle)
                {
                    store::remove(&self.folder(&id).join(unfinished), Durability::Volatile)?;
                }
                Ok(())
            };
            if id.kind() != Kind::Disk
                && let Err(error) = load()
            {
                tracing::error!(volume_id = %id, "{error}");
            }
        }
        lock(&self.index).entries = entries;
        if let Err(error) = self.disable_direct_io_without_nocow() {
            tracing::error!("{error}");
        }
        Ok(())
    }

    /// Reads the entry, and updates the index. The caller must hold the volume's lock.
    fn reload_entry(&self, id: &VolumeId) -> Result<Option<PoolEntry>, Error> {
        let read = self.read_entry(id);
        let entries = &mut lock(&self.index).entries;
        match &read {
            Err(Error::Unavailable(_)) => None,
            Ok(None) => entries.remove(id),
            Ok(entry) => entries.insert(id.clone(), entry.clone()),
            Err(_) => entries.insert(id.clone(), entries.get(id).cloned().flatten()),
        };
        read
    }

    /// As [`Self::reload_entry`], for a volume that must exist.
    fn existing_entry(&self, id: &VolumeId) -> Result<PoolEntry, Error> {
        self.reload_entry(id)?.ok_or(Error::NoSuchVolume)
    }

    /// Reads the entry without updating the index, and so needs no lock.
    fn read_entry(&self, id: &VolumeId) -> Result<Option<PoolEntry>, Error> {
        self.check_present()?;
        match self.read_folder(id) {
            Ok(Some(entry)) => Ok(Some(entry)),
            // The pool may have gone just now.
            missing_or_failed => self.check_present().and(missing_or_failed),
        }
    }

    fn read_folder(&self, id: &VolumeId) -> Result<Option<PoolEntry>, Error> {
        let (folder, path) = (self.folder(id), self.record_path(id));
        let stat = |path: &Path| {
            if_exists(fs::metadata(path)).doing(format_args!("examine {}", path.display()))
        };
        let Some(record) = store::read(&path)? else {
            // The second check is for a folder that was renamed into place just now.
            return match stat(&folder)?.is_some() && stat(&path)?.is_none() {
                true => Err(ImageError::RecordMissing(path).into()),
                false => Ok(None),
            };
        };
        let (size, allocated) =
            stat(&self.image_path(id))?.map_or((0, 0), |it| image::length_and_allocated(&it));
        Ok(Some(PoolEntry { record, size, allocated }))
    }

    /// Writes the record if `change` alters it. Returns once the record is on disk.
    fn update_record(
        &self,
        id: &VolumeId,
        entry: &mut PoolEntry,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Failure> {
        let mut record = entry.record.clone();
        change(&mut record);
        if record != entry.record {
            store::write(&self.record_path(id), &record, Durability::Durable)?;
            crash::point("pool.record_updated");
            entry.record = record;
            lock(&self.index).entries.insert(id.clone(), Some(entry.clone()));
        }
        store::ensure_durable(&self.record_path(id))
    }

    fn folder(&self, id: &VolumeId) -> PathBuf {
        self.settings.dir.join(id.file_name())
    }

    fn draft_folder(&self, id: &VolumeId) -> PathBuf {
        self.settings.dir.join(format!("{DRAFT_PREFIX}{}", id.file_name()))
    }

    fn record_path(&self, id: &VolumeId) -> PathBuf {
        self.folder(id).join("record.json")
    }

    fn image_path(&self, id: &VolumeId) -> PathBuf {
        self.folder(id).join("image")
    }
}
