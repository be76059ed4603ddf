//! Volumes and snapshots that are image files.
//!
//! Each is a folder named after its id, which holds `image` and `record.json`. It is built as
//! `.tmp-<id>` and renamed when whole, and it is renamed back to be deleted. So a folder with its
//! real name is complete, and any other is rubbish.

mod btrfs;
mod copy;
mod draft;
mod features;
mod headroom;
mod identity;
mod image;
mod loops;
#[cfg(test)]
mod property_tests;
mod record;
mod remove;
mod space;
mod writers;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use blockagent_proto::size::Size;

pub use copy::{Progress, TRIAL_BYTES};
pub use draft::Draft;
pub use identity::UnavailableCause;
pub use image::Image;
pub use record::{ObjectName, Purpose, Record};
pub use space::Space;

use self::features::Features;
use self::identity::IdentityState;
use crate::daemon::config;
use crate::device::{self, DeviceNode};
use crate::id::{Kind, VolumeId};
use crate::store::{self, Durability};
use crate::sys::{Doing, Failure, if_exists};
use crate::{crash, lock};

const DRAFT_PREFIX: &str = ".tmp-";
const MAX_ENTRIES: usize = 10_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the pool at {dir} is unavailable: {cause}. {}", cause.fix())]
    Unavailable { dir: PathBuf, cause: Box<UnavailableCause> },
    #[error(
        "the pool has room for {}, and this needs {}. Ask for less, enlarge its filesystem, or \
         delete volumes or snapshots that are no longer needed. pool.reserve and pool.overcommit in \
         the agent's config set the limit", Size(*available), Size(*needed)
    )]
    NoRoom { needed: u64, available: u64 },
    #[error(
        "the pool's filesystem is full, down to its reserve. Run blockctl trim, enlarge it, or \
         delete volumes or snapshots that are no longer needed"
    )]
    Full,
    #[error(
        "the pool's filesystem is read-only. See the kernel's log for why, and mount it writable"
    )]
    ReadOnly,
    #[error(
        "the pool has {MAX_ENTRIES} volumes and snapshots, which is the limit. Delete some that are no longer needed"
    )]
    TooMany,
    #[error("the pool's filesystem cannot hold a file of {}. Ask for less", Size(*.0))]
    TooLarge(u64),
    #[error("the image {0} is missing. Put it back, or restore it from a backup")]
    ImageMissing(PathBuf),
    #[error(
        "the image {path} has {size} bytes, but was made with {made}. Keep a copy of it, and restore \
         it from a backup"
    )]
    ImageShort { path: PathBuf, size: u64, made: u64 },
    #[error(
        "the record {0} is missing. Restore it from a backup. The image beside it still holds the \
         data, so keep that"
    )]
    RecordMissing(PathBuf),
    #[error(
        "someone else has attached the image to {device}, so it was left alone. Once they have \
         finished, losetup -j {image} shows their device, and losetup -d detaches it"
    )]
    AttachedByOthers { device: DeviceNode, image: PathBuf },
    #[error(
        "{by} has the image {path} open for writing, so it was left alone. Wait for that to finish"
    )]
    OpenForWriting { path: PathBuf, by: String },
    #[error("the copy was stopped")]
    Stopped,
    #[error(transparent)]
    Loop(#[from] device::loops::Error),
    #[error(transparent)]
    Record(#[from] store::Error),
    #[error(transparent)]
    System(#[from] Failure),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub record: Record,
    /// The image's length. The record has only the size at creation.
    pub size: u64,
    pub allocated: u64,
}

pub struct Pool {
    pub config: config::Pool,
    /// For listing and accounting. An operation reads its own entry from the disk.
    index: Mutex<Index>,
    features: Mutex<Option<Features>>,
    state: Mutex<IdentityState>,
    /// Where `state_dir` keeps the pool's identity.
    expected_path: PathBuf,
    /// A killed agent may hold the folder's lock until its hung device answers.
    predecessor_is_stuck: bool,
    /// The very opens that our loop devices hold, through which the kernel tells at once that an
    /// image has no other.
    attached_files: Mutex<HashMap<VolumeId, Arc<File>>>,
}

#[derive(Default)]
struct Index {
    /// `None` for a folder whose record cannot be read.
    entries: BTreeMap<VolumeId, Option<Entry>>,
    /// What work under way will add.
    reserved: space::SpaceNeeded,
    /// What all work that has ended was to write. It wraps.
    released_bytes: u64,
}

impl Pool {
    /// Touches nothing in the pool: its first call does.
    pub fn new(config: &config::Pool, state_dir: &Path, predecessor_is_stuck: bool) -> Self {
        Self {
            config: config.clone(),
            index: Mutex::default(),
            features: Mutex::default(),
            state: Mutex::default(),
            expected_path: state_dir.join("pools/default.json"),
            predecessor_is_stuck,
            attached_files: Mutex::default(),
        }
    }

    /// Reads the folder into the ledger, and clears what a crash left there.
    fn load(&self) -> Result<(), Failure> {
        *lock(&self.features) = None;
        // Work that began before the pool went away may still have its draft.
        let is_idle = lock(&self.index).reserved == space::SpaceNeeded::default();
        let mut entries = BTreeMap::new();
        let listing = || format!("list {}", self.config.dir.display());
        for child in fs::read_dir(&self.config.dir).doing(listing())? {
            let name = child.doing(listing())?.file_name().to_string_lossy().into_owned();
            let id = VolumeId::new(name.trim_start_matches(DRAFT_PREFIX));
            let mut load = || -> Result<(), Error> {
                if name.starts_with(DRAFT_PREFIX) {
                    return Ok(if is_idle { self.discard_draft(&id) } else { Ok(()) }?);
                }
                let entry = entries.entry(id.clone()).or_default();
                *entry = self.read(&id)?;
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
        if let Err(error) = self.protect_attached_images() {
            tracing::error!("{error}");
        }
        Ok(())
    }

    /// For the operation whose turn it is on `id`.
    pub fn get(&self, id: &VolumeId) -> Result<Option<Entry>, Error> {
        let read = self.peek(id);
        let entries = &mut lock(&self.index).entries;
        match &read {
            Err(Error::Unavailable { .. }) => None,
            Ok(None) => entries.remove(id),
            Ok(entry) => entries.insert(id.clone(), entry.clone()),
            Err(_) => entries.insert(id.clone(), entries.get(id).cloned().flatten()),
        };
        read
    }

    /// For anyone else. The size is zero if the image is missing.
    pub fn peek(&self, id: &VolumeId) -> Result<Option<Entry>, Error> {
        if id.kind() == Kind::Disk {
            return Ok(None);
        }
        self.check_present()?;
        match self.read(id) {
            Ok(Some(entry)) => Ok(Some(entry)),
            // The pool may have gone just now.
            missing_or_failed => self.check_present().and(missing_or_failed),
        }
    }

    fn read(&self, id: &VolumeId) -> Result<Option<Entry>, Error> {
        let (folder, path) = (self.folder(id), self.record_path(id));
        let stat = |path: &Path| {
            if_exists(fs::metadata(path)).doing(format_args!("examine {}", path.display()))
        };
        let Some(record) = store::read(&path)? else {
            // The second look is for a folder that was renamed into place just now.
            return match stat(&folder)?.is_some() && stat(&path)?.is_none() {
                true => Err(Error::RecordMissing(path)),
                false => Ok(None),
            };
        };
        let (size, allocated) = stat(&self.image_path(id))?.map_or((0, 0), |it| image::sizes(&it));
        Ok(Some(Entry { record, size, allocated }))
    }

    /// As last seen, without touching the disk.
    pub fn cached(&self, id: &VolumeId) -> Option<Entry> {
        lock(&self.index).entries.get(id).cloned().flatten()
    }

    pub fn contains(&self, id: &VolumeId) -> bool {
        lock(&self.index).entries.contains_key(id)
    }

    /// In order.
    pub fn ids(&self, kind: Kind) -> Vec<VolumeId> {
        lock(&self.index).entries.keys().filter(|id| id.kind() == kind).cloned().collect()
    }

    /// Writes the record if `change` alters it. Returns once the record is on disk.
    pub fn update(
        &self,
        id: &VolumeId,
        entry: &mut Entry,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Failure> {
        let mut record = entry.record.clone();
        change(&mut record);
        if record != entry.record {
            store::write(&self.record_path(id), &record, Durability::Durable)?;
            crash::point("pool.record_updated");
            entry.record = record;
            self.note(id, entry);
        }
        store::ensure_durable(&self.record_path(id))
    }

    /// Returns whether there was anything to delete.
    pub fn delete(&self, id: &VolumeId) -> Result<bool, Error> {
        let exists = self.get(id)?.is_some();
        let folder = self.folder(id);
        if exists {
            self.discard_draft(id)?;
            fs::rename(&folder, self.draft_folder(id))
                .doing(format_args!("remove {}", folder.display()))?;
            lock(&self.index).entries.remove(id);
            crash::point("pool.delete_renamed");
            store::sync_parent(&folder, Durability::Durable)?;
        }
        // An earlier call may have got no further than the rename.
        store::ensure_durable(&folder)?;
        self.discard_draft(id)?;
        Ok(exists)
    }

    fn note(&self, id: &VolumeId, entry: &Entry) {
        lock(&self.index).entries.insert(id.clone(), Some(entry.clone()));
    }

    fn folder(&self, id: &VolumeId) -> PathBuf {
        self.config.dir.join(id.file_name())
    }

    fn draft_folder(&self, id: &VolumeId) -> PathBuf {
        self.config.dir.join(format!("{DRAFT_PREFIX}{}", id.file_name()))
    }

    fn record_path(&self, id: &VolumeId) -> PathBuf {
        self.folder(id).join("record.json")
    }

    fn image_path(&self, id: &VolumeId) -> PathBuf {
        self.folder(id).join("image")
    }
}
