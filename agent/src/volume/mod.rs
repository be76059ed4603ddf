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
mod error;
mod expand;
mod freeze;
mod looks;
mod marks;
mod owner;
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

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use error::Error;
pub use freeze::Freezer;
pub use problem::{Problem, Reason};
pub use registry::Staged;
pub use report::Report;

use self::looks::Looks;
use self::marks::Marks;
use self::queue::Queue;
use self::registry::Registry;
use crate::config::{self, Config};
use crate::device::Inventory;
use crate::id::VolumeId;
use crate::latency::Tracer;
use crate::mount::Roots;
use crate::pool::Pool;
use crate::pool::views::Views;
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
    /// The caller must be the only agent on the config's folders.
    pub fn open(config: &Config) -> Result<Self, Failure> {
        let private = config.private_dir();
        let freezer = Freezer::new(&private, Duration::from_secs_f64(config.pool.freeze_seconds));
        // First, since writers are blocked until this is done.
        freezer.thaw_abandoned()?;
        Ok(Self {
            queue: Queue::default(),
            pool: Pool::open(&config.pool)?,
            inventory: Inventory::start(&config.devices)?,
            tools: Tools::new(private.join("tools"), config.tools.memory_limit)?,
            roots: Roots(config.mount_roots.clone()),
            freezer,
            registry: Registry::open(&private, Tracer::start(config.metrics.trace_latency))?,
            marks: Marks::open(config.state_dir.join("disks"))?,
            looks: Looks::default(),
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
