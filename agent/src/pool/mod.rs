//! Volumes and snapshots that are image files.
//!
//! Each is a folder named after its id, which holds `image` and `record.json`. It is built as
//! `.tmp-<id>` and renamed when whole, and it is renamed back to be deleted. So a folder with its
//! real name is complete, and any other is rubbish.

mod copy;
mod draft;
mod features;
mod image;
pub mod loops;
#[cfg(test)]
mod property_tests;
mod record;
mod space;
pub mod views;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use blockagent_proto::size::Size;

pub use copy::Progress;
pub use draft::Draft;
pub use image::Image;
pub use record::{ObjectName, Purpose, Record};
pub use space::Space;

use self::features::Features;
use crate::device::{self, Node};
use crate::id::{Kind, VolumeId};
use crate::store::{self, Sync};
use crate::sys::{Doing, Failure, found};
use crate::{config, crash, lock};

const DRAFT_PREFIX: &str = ".tmp-";
const MOST_ENTRIES: usize = 10_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the pool has room for {}, and this needs {}. Delete volumes or snapshots, or change \
         pool.reserve or pool.overcommit in the agent's config", Size(*available), Size(*needed)
    )]
    NoRoom { needed: u64, available: u64 },
    #[error(
        "the pool's filesystem is full, down to its reserve. Free some space there, and try again"
    )]
    Full,
    #[error("the pool has {MOST_ENTRIES} volumes and snapshots, which is the limit. Delete some")]
    TooMany,
    #[error("the pool's filesystem cannot hold a file of {}. Ask for less", Size(*.0))]
    TooLarge(u64),
    #[error("the image {0} is missing. Restore it from a backup, or delete the volume")]
    ImageMissing(PathBuf),
    #[error(
        "the image {path} has {size} bytes, but was made with {made}. Restore it from a backup, or \
         delete the volume"
    )]
    ImageShort { path: PathBuf, size: u64, made: u64 },
    #[error("the record {0} is missing. Restore it from a backup, or remove its folder by hand")]
    RecordMissing(PathBuf),
    #[error("someone else has attached the image to {0}. Detach that with losetup -d")]
    AttachedByOthers(Node),
    #[error(
        "{0} is still in use, most likely in another mount namespace or by a process that has it \
         open. Stop that (lsns -t mnt and fuser help to find it), and try again"
    )]
    StillInUse(Node),
    #[error("the copy was stopped")]
    Stopped,
    #[error(transparent)]
    Device(#[from] device::Error),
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
    ledger: Mutex<Ledger>,
    features: OnceLock<Features>,
}

#[derive(Default)]
struct Ledger {
    /// `None` for a folder whose record cannot be read.
    entries: BTreeMap<VolumeId, Option<Entry>>,
    /// What work under way will add.
    promised: space::Charge,
    /// What all work that has ended was to write. It wraps.
    released_bytes: u64,
}

impl Pool {
    /// Clears what a crash left. The caller must be the only agent on this folder.
    pub fn open(config: &config::Pool) -> Result<Self, Failure> {
        let pool =
            Self { config: config.clone(), ledger: Mutex::default(), features: OnceLock::new() };
        loops::remove_leftovers();
        let listing = || format!("list {}", config.dir.display());
        for child in fs::read_dir(&config.dir).doing(listing())? {
            let name = child.doing(listing())?.file_name().to_string_lossy().into_owned();
            let id = VolumeId::new(name.trim_start_matches(DRAFT_PREFIX));
            let cleared = match id.kind() {
                Kind::Disk => continue,
                _ if name.starts_with(DRAFT_PREFIX) => pool.discard_draft(&id).map_err(Error::from),
                _ => pool.get(&id).and_then(|_| {
                    Ok(store::remove(&store::draft_of(&pool.record_path(&id)), Sync::Volatile)
                        .map(drop)?)
                }),
            };
            if let Err(error) = cleared {
                tracing::error!(volume_id = %id, "{error}");
            }
        }
        Ok(pool)
    }

    /// For the operation whose turn it is on `id`.
    pub fn get(&self, id: &VolumeId) -> Result<Option<Entry>, Error> {
        let read = self.peek(id);
        let entries = &mut lock(&self.ledger).entries;
        match &read {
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
        let (folder, path) = (self.folder(id), self.record_path(id));
        let stat = |path: &Path| {
            found(fs::metadata(path)).doing(format_args!("examine {}", path.display()))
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
    pub fn remembered(&self, id: &VolumeId) -> Option<Entry> {
        lock(&self.ledger).entries.get(id).cloned().flatten()
    }

    pub fn contains(&self, id: &VolumeId) -> bool {
        lock(&self.ledger).entries.contains_key(id)
    }

    /// In order.
    pub fn ids(&self, kind: Kind) -> Vec<VolumeId> {
        lock(&self.ledger).entries.keys().filter(|id| id.kind() == kind).cloned().collect()
    }

    /// Writes the record if `change` alters it.
    pub fn update(
        &self,
        id: &VolumeId,
        entry: &mut Entry,
        change: impl FnOnce(&mut Record),
    ) -> Result<(), Failure> {
        let mut record = entry.record.clone();
        change(&mut record);
        if record != entry.record {
            store::write(&self.record_path(id), &record, Sync::Durable)?;
            crash::point("pool.record_updated");
            entry.record = record;
            self.note(id, entry);
        }
        Ok(())
    }

    /// Returns whether there was anything to delete.
    pub fn delete(&self, id: &VolumeId) -> Result<bool, Error> {
        let exists = self.get(id)?.is_some();
        self.discard_draft(id)?;
        if exists {
            let folder = self.folder(id);
            fs::rename(&folder, self.draft_folder(id))
                .doing(format_args!("remove {}", folder.display()))?;
            lock(&self.ledger).entries.remove(id);
            crash::point("pool.delete_renamed");
            store::sync_parent(&folder, Sync::Durable)?;
            self.discard_draft(id)?;
        }
        Ok(exists)
    }

    fn note(&self, id: &VolumeId, entry: &Entry) {
        lock(&self.ledger).entries.insert(id.clone(), Some(entry.clone()));
    }

    fn discard_draft(&self, id: &VolumeId) -> Result<(), Failure> {
        let folder = self.draft_folder(id);
        // XFS frees a deleted file's blocks in the background, but a truncated one's at once. An
        // image that is open is being restored from, and must stay whole.
        if let Ok(image) = fs::File::options().write(true).open(folder.join("image"))
            && fs::metadata(folder.join("image")).is_ok_and(|it| image::is_only_link(&it))
            && crate::sys::fs::is_sole_opener(&image)
        {
            drop(image.set_len(0));
            crash::point("pool.draft_emptied");
        }
        found(fs::remove_dir_all(&folder))
            .map(drop)
            .doing(format_args!("remove {}", folder.display()))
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
