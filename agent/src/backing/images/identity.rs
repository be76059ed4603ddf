//! Proves that the folder at `pool.dir` is this node's pool. With its filesystem unmounted, the same path is an empty
//! folder on another disk, where a delete would find nothing and a create would make an empty twin.
//!
//! So the pool has a UUID, both in its folder and in `state_dir`, and every call compares them. An
//! empty folder on the system's own filesystem gets one only with its first volume. Until then there
//! is nothing to lose, and an operator may still mount a disk there.
//!
//! A pool on disks of its own needs no UUID here, since its volume group has one.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::ImagePool;
use crate::backing::{DEFAULT_POOL, Error, Pool, Unavailable};
use crate::id::{Kind, VolumeId};
use crate::lock;
use crate::store::{self, Durability};
use crate::sys::{self, Failure, IoContext, if_exists};

const HOW_TO_RESTORE: &str = "Mount its filesystem or restore the folder, which needs no restart. Only if \
     its disk has been replaced for good, run blockctl accept-pool";

/// Why the pool is unavailable.
#[derive(Debug, thiserror::Error)]
pub(super) enum UnavailableCause {
    #[error("the folder is missing")]
    NoFolder,
    #[error("the folder is not the pool, as it lacks the pool's identity.json")]
    NoIdentity,
    #[error("the folder holds another pool, {found}, and this node's is {expected}")]
    OtherPool { expected: Uuid, found: Uuid },
    #[error(transparent)]
    Disks(Error),
    #[error("another agent is using it")]
    Locked,
    #[error(transparent)]
    Record(#[from] store::Error),
    #[error(transparent)]
    System(#[from] Failure),
}

impl UnavailableCause {
    fn fix(&self) -> &'static str {
        match self {
            Self::Locked => "Stop that agent, or give this one another pool.dir",
            Self::System(_) | Self::Record(store::Error::System(_)) => {
                "Check its disk and the kernel's log. A filesystem that has shut down works again \
                 once it is mounted anew, which needs no restart"
            }
            _ => HOW_TO_RESTORE,
        }
    }
}

/// `identity.json`, in the pool's folder.
#[derive(Serialize, Deserialize)]
struct Identity {
    uuid: Uuid,
}

impl store::Format for Identity {
    const VERSION: u32 = 1;
}

/// The identity that `state_dir` expects the pool to have. It applies only while `pool.dir` is unchanged.
#[derive(Serialize, Deserialize)]
struct ExpectedIdentity {
    uuid: Uuid,
    dir: PathBuf,
}

impl store::Format for ExpectedIdentity {
    const VERSION: u32 = 1;
}

/// A folder's device and inode.
type FolderId = (u64, u64);

#[derive(Default)]
pub(super) struct IdentityState {
    /// `None` until the pool has an identity.
    uuid: Option<Uuid>,
    /// `state_dir` has `uuid`.
    is_recorded: bool,
    /// `state_dir` has been read, and a new pool's folder made.
    is_initialized: bool,
    /// Serves as the identity of a pool that has no room for `identity.json`.
    fallback_id: Option<FolderId>,
    /// The folder that the index describes, and the handle that locks it. The handle keeps the
    /// filesystem from being unmounted, so it is closed while the pool is unavailable.
    open: Option<(FolderId, File)>,
    is_reported_absent: bool,
}

impl ImagePool {
    /// Fails unless the folder is the pool. Loads a pool that has just appeared, and logs changes.
    pub(super) fn check_identity(&self) -> Result<(), UnavailableCause> {
        let state = &mut *lock(&self.identity);
        let result = self.verify(state);
        if result.is_err() {
            state.open = None;
        }
        match (&result, std::mem::replace(&mut state.is_reported_absent, result.is_err())) {
            // The group logs its own faults.
            (Err(UnavailableCause::Disks(_)), _) => {}
            (Err(cause), false) => tracing::error!("{}", self.explain(cause)),
            (Ok(()), true) if self.on_disks.is_none() => {
                tracing::info!(pool = self.settings.name, "the pool is available again");
            }
            _ => {}
        }
        result
    }

    pub(super) fn unavailable(&self, cause: UnavailableCause) -> Error {
        match cause {
            UnavailableCause::Disks(error) => error,
            cause => self.explain(&cause).into(),
        }
    }

    fn explain(&self, cause: &UnavailableCause) -> Unavailable {
        let mut fix = cause.fix().to_owned();
        if fix == HOW_TO_RESTORE && self.settings.name != DEFAULT_POOL {
            fix += &format!(" {}", self.settings.name);
        }
        Unavailable { pool: self.title(), cause: cause.to_string(), fix, is_hung: false }
    }

    /// Makes `state_dir` expect whatever is at `pool.dir` now. See [`Pool::accept_replacement`].
    pub(super) fn replace_identity(&self, dry_run: bool) -> Result<Vec<String>, Error> {
        let Err(cause) = self.check_identity() else { return Ok(Vec::new()) };
        let is_corrupt = |error: &store::Error| matches!(error, store::Error::Corrupt { .. });
        match &cause {
            UnavailableCause::NoFolder
            | UnavailableCause::NoIdentity
            | UnavailableCause::OtherPool { .. } => {}
            UnavailableCause::Record(error) if is_corrupt(error) => {}
            _ => return Err(self.unavailable(cause)),
        }
        let dir = &self.settings.dir;
        let names = if_exists(fs::read_dir(dir)).doing(format_args!("list {}", dir.display()))?;
        let ids = names
            .into_iter()
            .flatten()
            .flatten()
            .map(|it| VolumeId::new(it.file_name().to_string_lossy()));
        let count = ids.filter(|id| id.kind() != Kind::Disk).count();
        let mut facts = vec![
            format!("{}: {cause}", dir.display()),
            format!("volumes and snapshots there now: {count}"),
        ];
        if self.is_on_system_filesystem() {
            facts
                .push("it is on the node's root or state filesystem, not on one of its own".into());
        }
        if !dry_run {
            let state = &mut *lock(&self.identity);
            store::make_folder(dir, 0o700)?;
            let uuid = match store::read::<Identity>(&self.identity_path()) {
                Err(error) if is_corrupt(&error) => None,
                read => read?.map(|it| it.uuid),
            };
            // Nothing changes in memory unless both records are written.
            let mut accepted = IdentityState {
                is_initialized: true,
                is_reported_absent: true,
                ..IdentityState::default()
            };
            self.write_identity(&mut accepted, uuid)?;
            *state = accepted;
        }
        Ok(facts)
    }

    /// Gives the pool an identity if it has none. No volume is ever created in a pool without one.
    pub(super) fn require_identity(&self) -> Result<(), Error> {
        self.check_present()?;
        let state = &mut *lock(&self.identity);
        match state.uuid {
            None if self.on_disks.is_none() => Ok(self.write_identity(state, None)?),
            _ => Ok(()),
        }
    }

    pub(super) fn has_identity(&self) -> bool {
        self.on_disks.is_some() || lock(&self.identity).uuid.is_some()
    }

    /// Whether it shares the filesystem of `/` or of `state_dir`.
    pub(super) fn is_on_system_filesystem(&self) -> bool {
        [Path::new("/"), &self.expected_path()]
            .into_iter()
            .any(|path| self.shares_filesystem_with(path))
    }

    /// A path that does not exist yet counts as where it would be made.
    pub(super) fn shares_filesystem_with(&self, path: &Path) -> bool {
        let of = |path: &Path| path.ancestors().find_map(|it| sys::fs::filesystem_id(it).ok());
        of(path) == of(&self.settings.dir)
    }

    fn verify(&self, state: &mut IdentityState) -> Result<(), UnavailableCause> {
        let dir = &self.settings.dir;
        if let Some(filesystem) = &self.on_disks {
            if self.has_lost_everything() {
                lock(&self.index).entries.clear();
            }
            filesystem.check_mounted().map_err(UnavailableCause::Disks)?;
            return self.open_folder(state, self.folder_id()?);
        }
        if !state.is_initialized {
            let expected = store::read::<ExpectedIdentity>(&self.expected_path())?;
            state.uuid = expected.filter(|it| it.dir == *dir).map(|it| it.uuid);
            state.is_recorded = state.uuid.is_some();
            if !state.is_recorded {
                store::make_folder(dir, 0o700)?;
            }
            state.is_initialized = true;
        }
        let folder_id = self.folder_id()?;
        let uuid = store::read::<Identity>(&self.identity_path())?.map(|it| it.uuid);
        match (state.uuid, uuid) {
            (Some(expected), Some(found)) if expected != found => {
                return Err(UnavailableCause::OtherPool { expected, found });
            }
            (Some(_), None) => return Err(UnavailableCause::NoIdentity),
            (None, None) if state.fallback_id.is_some_and(|it| it != folder_id) => {
                return Err(UnavailableCause::NoIdentity);
            }
            _ => {}
        }

        self.open_folder(state, folder_id)?;
        let needs_identity = || {
            uuid.is_some()
                || !lock(&self.index).entries.is_empty()
                || !self.is_on_system_filesystem()
        };
        // A full pool or `state_dir` must still serve its volumes. The next call tries again.
        if !state.is_recorded
            && needs_identity()
            && let Err(error) = self.write_identity(state, uuid)
            && state.fallback_id.replace(folder_id).is_none()
        {
            tracing::warn!("the pool's identity is not recorded yet: {error}");
        }
        Ok(())
    }

    fn folder_id(&self) -> Result<FolderId, UnavailableCause> {
        let dir = &self.settings.dir;
        let folder =
            if_exists(fs::metadata(dir)).doing(format_args!("examine {}", dir.display()))?;
        folder.map(|it| (it.dev(), it.ino())).ok_or(UnavailableCause::NoFolder)
    }

    /// Locks and loads the folder, unless it is the one that is open.
    fn open_folder(
        &self,
        state: &mut IdentityState,
        folder_id: FolderId,
    ) -> Result<(), UnavailableCause> {
        if state.open.as_ref().is_none_or(|(open, _)| *open != folder_id) {
            state.open = None;
            let handle = self.lock_folder()?;
            self.load()?;
            state.open = Some((folder_id, handle));
        }
        Ok(())
    }

    /// `found` is the identity that the folder has already.
    fn write_identity(
        &self,
        state: &mut IdentityState,
        found: Option<Uuid>,
    ) -> Result<(), Failure> {
        let (uuid, dir) = (found.unwrap_or_else(Uuid::new_v4), self.settings.dir.clone());
        store::ensure_durable(&dir)?;
        match found {
            Some(_) => store::ensure_durable(&self.identity_path())?,
            None => store::write(&self.identity_path(), &Identity { uuid }, Durability::Durable)?,
        }
        state.uuid = Some(uuid);
        self.expected_path().parent().map_or(Ok(()), |it| store::make_folder(it, 0o700))?;
        store::write(&self.expected_path(), &ExpectedIdentity { uuid, dir }, Durability::Durable)?;
        state.is_recorded = true;
        Ok(())
    }

    fn lock_folder(&self) -> Result<File, UnavailableCause> {
        let dir = &self.settings.dir;
        let handle = File::open(dir).doing(format_args!("open {}", dir.display()))?;
        let locked =
            sys::retry_while_busy(|| handle.try_lock().or(Err(ErrorKind::ResourceBusy.into())));
        if locked.is_ok() || self.predecessor_is_stuck {
            Ok(handle)
        } else {
            Err(UnavailableCause::Locked)
        }
    }

    fn expected_path(&self) -> PathBuf {
        self.state_dir.join(format!("pools/{}.json", self.settings.name))
    }

    fn identity_path(&self) -> PathBuf {
        self.settings.dir.join("identity.json")
    }
}
