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

mod backing;
mod check;
mod copy;
mod error;
mod expand;
mod freeze;
mod full_pool;
mod growth;
mod host_use;
mod looks;
mod maintenance;
mod marks;
mod owner;
mod pool_reader;
mod prepare;
mod problem;
mod provision;
mod publish;
pub mod queue;
mod registry;
mod repair;
mod report;
pub mod request;
mod stack;
mod stage;
mod teardown;
mod trim;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use error::Error;
pub use freeze::Freezer;
pub use problem::{Problem, Reason};
pub use registry::Staged;
pub use report::Report;

use self::check::FailedChecks;
use self::looks::Looks;
use self::marks::Marks;
use self::pool_reader::PoolReader;
use self::queue::Queue;
use self::registry::Registry;
use self::trim::Trimmer;
use crate::config::{self, Config};
use crate::device::Inventory;
use crate::id::VolumeId;
use crate::latency::Tracer;
use crate::mount::Roots;
use crate::pool::views::Views;
use crate::pool::{Pool, loops};
use crate::sys::Failure;
use crate::tool::Tools;

pub struct Volumes {
    pub queue: Queue,
    pub pool: Pool,
    pub inventory: Arc<Inventory>,
    pub tools: Tools,
    pub roots: Roots,
    pub freezer: Freezer,
    registry: Registry,
    marks: Marks,
    looks: Looks,
    pool_reader: PoolReader,
    failed_checks: FailedChecks,
    trimmer: Trimmer,
    filesystem: config::Filesystem,
    runtime_dir: PathBuf,
}

/// How an operation went.
#[derive(Clone, Debug, Default)]
pub struct Done {
    pub changed: bool,
    pub formatted: bool,
    /// What went wrong without failing it.
    pub warnings: Vec<String>,
}

impl Done {
    fn changed(changed: bool) -> Self {
        Self { changed, ..Self::default() }
    }

    /// Keeps a failure as a warning. Returns whether there was none.
    fn tolerate<T>(&mut self, what: &str, result: Result<T, impl std::fmt::Display>) -> bool {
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
            inventory: Inventory::start(&config.devices)?,
            tools: Tools::new(private.join("tools"), config.tools.memory_limit)?,
            roots: Roots(config.mount_roots.clone()),
            freezer,
            registry: Registry::open(&private, Tracer::start(config.metrics.trace_latency))?,
            marks: Marks::new(config.state_dir.join("disks")),
            looks: Looks::default(),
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
    pub fn tend_marks(&self) {
        let in_use: Vec<_> = self.staged().into_iter().filter_map(|staged| staged.mark).collect();
        if let Err(error) = self.marks.tend(&in_use) {
            tracing::error!("{error}");
        }
    }

    fn views(&self, id: &VolumeId) -> Views {
        Views::new(&self.runtime_dir, id)
    }
}
