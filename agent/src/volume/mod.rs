//! The operations on volumes. Each is blocking code, run in its volume's turn by the [`Queue`].
//!
//! ```text
//!            create             stage               publish
//! (nothing) ────────▶ present ─────────▶ staged ─────────────▶ published
//!           ◀────────         ◀─────────        ◀─────────────
//!            delete            unstage             unpublish
//! ```
//!
//! Records say what was asked for; the kernel says what is so. A record is written before the mount
//! that it describes, so whatever a crash leaves can be found.

pub mod backing;
pub mod copy;
pub mod error;
pub mod freeze;
pub mod fsck;
pub mod full_pool;
pub mod growth;
pub mod health;
pub mod host_use;
pub mod mounts;
pub mod pool_reader;
pub mod prepare;
pub mod problem;
pub mod registry;
pub mod stack;
pub mod views;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use error::Error;
pub use freeze::Freezer;
pub use health::Report;
pub use problem::{Problem, Reason};
pub use registry::Staged;

use self::fsck::FailedChecks;
use self::pool_reader::PoolReader;
use self::registry::Registry;
use crate::backing::disk::history::HistoryFiles;
use crate::backing::images::Pool;
use crate::daemon::config::{self, Config};
use crate::device::Inventory;
use crate::device::loops;
use crate::id::VolumeId;
use crate::latency::Tracer;
use crate::mount::MountRoots;
use crate::ops::HealthCache;
use crate::ops::Trimmer;
use crate::ops::queue::Queue;
use crate::sys::Failure;
use crate::tool::Tools;
use crate::volume::views::Views;

pub struct Volumes {
    pub queue: Queue,
    pub pool: Pool,
    pub inventory: Arc<Inventory>,
    pub tools: Tools,
    pub roots: MountRoots,
    pub freezer: Freezer,
    pub registry: Registry,
    pub marks: HistoryFiles,
    pub looks: HealthCache,
    pub pool_reader: PoolReader,
    pub failed_checks: FailedChecks,
    pub trimmer: Trimmer,
    pub filesystem: config::Filesystem,
    pub runtime_dir: PathBuf,
}

/// How an operation went.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub changed: bool,
    pub formatted: bool,
    /// What went wrong without failing it.
    pub warnings: Vec<String>,
}

impl Outcome {
    pub fn changed(changed: bool) -> Self {
        Self { changed, ..Self::default() }
    }

    /// Keeps a failure as a warning. Returns whether there was none.
    pub fn tolerate<T>(&mut self, what: &str, result: Result<T, impl std::fmt::Display>) -> bool {
        result.map_err(|error| self.warnings.push(format!("{what}: {error}"))).is_ok()
    }
}

impl Volumes {
    /// The caller must be the only agent on the config's folders, apart from a killed one that is
    /// stuck in the kernel.
    pub fn open(config: &Config, predecessor_is_stuck: bool) -> Result<Self, Failure> {
        let private = config.private_dir();
        let freezer = Freezer::new(&private, Duration::from_secs_f64(config.pool.freeze_seconds));
        // First, since writers are blocked until this is done.
        freezer.thaw_abandoned()?;
        loops::remove_leftovers();
        Ok(Self {
            queue: Queue::default(),
            pool: Pool::new(&config.pool, &config.state_dir, predecessor_is_stuck),
            inventory: Inventory::start(&config.devices.link_dir, &config.devices.allow)?,
            tools: Tools::new(private.join("tools"), config.tools.memory_limit)?,
            roots: MountRoots(config.mount_roots.clone()),
            freezer,
            registry: Registry::open(&private, Tracer::start(config.metrics.trace_latency))?,
            marks: HistoryFiles::new(config.state_dir.join("disks")),
            looks: HealthCache::default(),
            pool_reader: PoolReader::default(),
            failed_checks: FailedChecks::default(),
            trimmer: Trimmer::new(config.trim.interval),
            filesystem: config.filesystem.clone(),
            runtime_dir: config.runtime_dir.clone(),
        })
    }

    /// Every staged volume, as recorded.
    pub fn staged(&self) -> Vec<Staged> {
        self.registry.all()
    }

    pub fn tracer(&self) -> &Tracer {
        &self.registry.tracer
    }

    /// Renews the marks of staged disks, and drops those that have expired.
    pub fn expire_histories(&self) {
        let in_use: Vec<_> = self.staged().into_iter().filter_map(|staged| staged.mark).collect();
        if let Err(error) = self.marks.tend(&in_use) {
            tracing::error!("{error}");
        }
    }

    pub fn views(&self, id: &VolumeId) -> Views {
        Views::new(&self.runtime_dir, id)
    }
}
