//! A real Kubernetes control plane, and calls to it.

pub mod objects;

mod control_plane;
mod controller;
mod kubectl;
mod snapshot_types;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, thread};

pub use self::control_plane::{ControlPlane, SERVICE_IP};
pub use self::controller::{CONTROLLER, Controller, NodelessCluster};
pub use self::kubectl::{Kubectl, condition};

/// How long anything may take. A pod on an emulated node of a busy machine starts very slowly.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(480);

/// The one node that has credentials, for a kubelet in the guest.
pub const NODE: &str = "guest";

pub fn program(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("{name} is not on PATH; `make test-kubernetes` installs it"))
}

/// Polls slowly, since each look takes time from the emulated node.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        thread::sleep(Duration::from_secs(1));
    }
}
