//! The daemon that owns a node's block-device operations. `docs/design.md` explains the folders,
//! each of which uses only those below it.

mod api;
mod backing;
mod check;
mod crash;
mod daemon;
mod device;
mod doctor;
mod encryption;
mod filesystem;
mod id;
mod latency;
mod limits;
mod metrics;
mod mount;
mod ops;
#[cfg(test)]
mod property;
mod store;
#[cfg(test)]
mod structure_tests;
mod sys;
mod threads;
mod tool;
mod volume;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use daemon::main;

/// Locks a mutex even if a thread panicked while holding it, so that one operation's panic does not
/// fail all later ones. No table behind these mutexes is ever left half-changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
