//! Builds the agent's parts from the config.

use std::time::Duration;

use super::config::Config;
use crate::backing::disk::Disks;
use crate::backing::images::{self, ImagePool};
use crate::backing::{Backings, Pool};
use crate::device::{Inventory, loops};
use crate::doctor::Doctor;
use crate::latency::Tracer;
use crate::mount::MountRoots;
use crate::sys::Failure;
use crate::tool::Tools;
use crate::volume::{self, Freezer, Registry, Volumes};

/// The caller must be the only agent on the config's folders. `predecessor_is_stuck` says that a
/// killed one is still in the kernel, and so may hold locks.
pub fn open_volumes(config: &Config, predecessor_is_stuck: bool) -> Result<Volumes, Failure> {
    let private = config.private_dir();
    let freezer = Freezer::new(&private, Duration::from_secs_f64(config.pool.freeze_seconds));
    // This comes first, since writers are blocked until it is done.
    freezer.thaw_left_frozen()?;
    loops::remove_leftover_devices();

    let inventory = Inventory::start(&config.devices.link_dir, &config.devices.allow)?;
    let disks = Disks::new(inventory, &config.state_dir);
    let backings = Backings::new(disks, open_pool(config, predecessor_is_stuck));
    let tools = Tools::new(private.join("tools"), config.tools.memory_limit)?;
    let registry = Registry::open(&private, Tracer::start(config.metrics.trace_latency))?;
    let settings = volume::Settings {
        runtime_dir: config.runtime_dir.clone(),
        never_format: config.filesystem.never_format,
        trim_interval: config.trim.interval,
    };
    let roots = MountRoots(config.mount_roots.clone());
    Ok(Volumes::new(settings, backings, registry, roots, tools, freezer))
}

/// The one place that names the pool's type.
fn open_pool(config: &Config, predecessor_is_stuck: bool) -> Box<dyn Pool> {
    let pool = &config.pool;
    let settings = images::Settings {
        dir: pool.dir.clone(),
        reserve: pool.reserve,
        overcommit: pool.overcommit,
    };
    Box::new(ImagePool::new(settings, &config.state_dir, predecessor_is_stuck))
}

pub fn doctor(config: &Config) -> Doctor {
    Doctor {
        socket: config.socket.clone(),
        allowed_uids: config.allowed_uids.clone(),
        mount_roots: config.mount_roots.clone(),
        state_dir: config.state_dir.clone(),
        runtime_dir: config.runtime_dir.clone(),
    }
}
