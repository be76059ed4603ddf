//! What is staged on this node: its records, its mounts, its health, and the devices beneath it.
//!
//! A record says what was asked for, and the kernel says what is so. A record is written before the
//! mount that it describes, so whatever a crash leaves can be found.

pub mod copy;
pub mod encrypted;
mod error;
mod exports;
mod freeze;
mod fsck;
mod groups;
pub mod growth;
pub mod health;
pub mod holders;
pub mod host_use;
pub mod limits;
mod live_copy;
mod member;
pub mod mounts;
mod outcome;
pub mod prepare;
mod problem;
mod registry;
mod stack;
mod staged;
mod trim_log;
pub mod unmount;
mod views;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use error::Error;
pub use freeze::Freezer;
pub use groups::UnfinishedGroup;
pub use health::Report;
pub use outcome::Outcome;
pub use problem::{Problem, Reason};
pub use registry::Registry;
pub use stack::Stack;
pub use staged::{Publication, Staged};
pub use trim_log::SpaceUse;

use self::exports::Exports;
use self::fsck::FailedRepairs;
use self::groups::UnfinishedGroups;
use self::live_copy::FailedLiveCopies;
use self::trim_log::TrimLog;
use crate::backing::{self, Backing, Backings, NamedPool, Pool};
use crate::id::{Kind, VolumeId};
use crate::mount::MountRoots;
use crate::sys::Failure;
use crate::tool::Tools;

/// The config keys of the same names.
pub struct Settings {
    pub state_dir: PathBuf,
    pub runtime_dir: PathBuf,
    pub never_format: bool,
    /// `None` if the agent never trims by itself.
    pub trim_interval: Option<Duration>,
}

/// The state that all volumes share.
pub struct Volumes {
    pub settings: Settings,
    pub backings: Arc<Backings>,
    pub registry: Arc<Registry>,
    pub roots: MountRoots,
    pub tools: Arc<Tools>,
    pub freezer: Freezer,
    pub trims: TrimLog,
    pub exports: Exports,
    pub unfinished_groups: UnfinishedGroups,
    failed_repairs: FailedRepairs,
    failed_live_copies: FailedLiveCopies,
}

/// One volume or snapshot, which need not exist. This is what an operation works on.
#[derive(Clone, Copy)]
pub struct Volume<'a> {
    pub id: &'a VolumeId,
    pub backing: &'a dyn Backing,
    /// The pool that `backing` is. `None` for a disk.
    pub named_pool: Option<&'a NamedPool>,
    pub shared: &'a Volumes,
}

impl Volumes {
    pub fn new(
        settings: Settings,
        backings: Backings,
        registry: Arc<Registry>,
        roots: MountRoots,
        tools: Arc<Tools>,
        freezer: Freezer,
    ) -> Self {
        Self {
            backings: Arc::new(backings),
            trims: TrimLog::default(),
            exports: Exports::default(),
            unfinished_groups: UnfinishedGroups::open(&settings.state_dir),
            failed_repairs: FailedRepairs::default(),
            failed_live_copies: FailedLiveCopies::default(),
            settings,
            registry,
            roots,
            tools,
            freezer,
        }
    }

    /// Goes by what is known of the id. Never hangs.
    pub fn get<'a>(&'a self, id: &'a VolumeId) -> Volume<'a> {
        self.in_pool(id, self.backings.pool_of(id, self.registry.pool_of(id).as_deref()))
    }

    /// As [`Self::get`], but reads the pools for an id that is not known.
    pub fn find<'a>(&'a self, id: &'a VolumeId) -> Volume<'a> {
        self.in_pool(id, self.backings.search_pool_of(id, self.registry.pool_of(id).as_deref()))
    }

    pub fn in_pool<'a>(
        &'a self,
        id: &'a VolumeId,
        named_pool: Option<&'a NamedPool>,
    ) -> Volume<'a> {
        let backing = named_pool.map_or(&*self.backings.disks as &dyn Backing, |it| &*it.storage);
        Volume { id, backing, named_pool, shared: self }
    }

    /// Drops what is remembered of the failed attempts to make this copy.
    pub fn forget_failed_copy(&self, id: &VolumeId) -> Result<(), Failure> {
        self.failed_live_copies.forget(id);
        self.freezer.forget_failed_copy(id)
    }

    /// Every volume and snapshot that any pool is known to have or to have lost, in order.
    pub fn pool_ids(&self) -> Vec<VolumeId> {
        let ids: BTreeSet<_> = self.backings.pools.iter().flat_map(|pool| pool.ids()).collect();
        ids.into_iter().collect()
    }

    /// The pools' volumes and the staged ones, in order. With a `kind`, only those of that kind.
    pub fn ids(&self, kind: Option<Kind>) -> Vec<VolumeId> {
        let mut ids = self.pool_ids();
        ids.extend(self.registry.ids());
        ids.retain(|id| !id.is_snapshot() && kind.is_none_or(|kind| id.kind() == kind));
        ids.sort();
        ids.dedup();
        ids
    }
}

impl<'a> Volume<'a> {
    /// Its backing, for an operation that only a pool can do.
    pub fn pool(self) -> Result<&'a dyn Pool, backing::Error> {
        Ok(&*self.named_pool.ok_or(backing::Error::NoSuchVolume)?.storage)
    }

    pub fn pool_name(self) -> Option<String> {
        self.named_pool.map(|pool| pool.name.clone())
    }

    /// Fails if it has been lost with its disks, or if two pools have it and it is not staged.
    pub fn check_whereabouts(self) -> Result<(), backing::Error> {
        let Some(pool) = self.named_pool else { return Ok(()) };
        if self.shared.registry.pool_of(self.id).is_none() {
            self.shared.backings.check_in_one_pool(self.id)?;
        }
        pool.check_not_lost(self.id)
    }

    /// Its record in the registry, if it is staged. This reads only memory.
    pub fn staged(self) -> Option<Staged> {
        self.shared.registry.cached(self.id)
    }

    /// What its storage has beyond its size. This reads only memory.
    pub fn header_bytes(self) -> u64 {
        backing::header_bytes(
            self.backing.cached_entry(self.id).is_some_and(|it| it.record.encrypted),
        )
    }

    /// Drops what the agent remembers of the volume's contents, once those have been erased.
    pub fn forget_contents(self) {
        self.shared.trims.forget(self.id);
        self.shared.failed_repairs.forget(self.id);
    }
}
