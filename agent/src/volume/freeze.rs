//! Freezes a filesystem for a copy, for a bounded time. The intent is recorded first, so that
//! whoever comes after a crash can thaw it.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Error;
use crate::device::{BlockDevice, Instance};
use crate::id::VolumeId;
use crate::mount::{MountRoot, table};
use crate::store::{self, Sync};
use crate::sys::{self, Doing, Failure};
use crate::{crash, lock, pool};

#[derive(Serialize, Deserialize)]
struct Frozen {
    id: VolumeId,
    device: Instance,
}

pub struct Freezer {
    dir: PathBuf,
    limit: Duration,
    stopping: Mutex<bool>,
    wake: Condvar,
}

impl Freezer {
    pub fn new(private_dir: &Path, limit: Duration) -> Self {
        Self {
            dir: private_dir.join("frozen"),
            limit,
            stopping: Mutex::new(false),
            wake: Condvar::new(),
        }
    }

    /// Thaws what an earlier agent left frozen.
    pub fn thaw_abandoned(&self) -> Result<(), Failure> {
        for path in store::open_folder(&self.dir)? {
            if let Err(error) = thaw_recorded(&path) {
                tracing::error!("{error}");
            }
        }
        Ok(())
    }

    /// Ends every freeze now, and allows no more.
    pub fn stop(&self) {
        *lock(&self.stopping) = true;
        self.wake.notify_all();
    }

    /// Runs `copy` while the filesystem is frozen. Returns false, without running it, if the
    /// filesystem has shut down or someone else has frozen it.
    pub(super) fn hold_still(
        &self,
        id: &VolumeId,
        device: &BlockDevice,
        root: &MountRoot,
        copy: impl FnOnce(&dyn Fn() -> bool) -> Result<(), pool::Error>,
    ) -> Result<bool, Error> {
        // Writers go on during this, which leaves less for the freeze to flush.
        let _ = rustix::fs::syncfs(root.dir());
        if *lock(&self.stopping) {
            return Err(Error::Stopping);
        }
        let path = self.dir.join(format!("{}.json", id.file_name()));
        store::write(
            &path,
            &Frozen { id: id.clone(), device: device.node.instance() },
            Sync::Volatile,
        )?;
        crash::point("freeze.recorded");
        if let Err(error) = sys::fs::freeze(root.dir()) {
            store::remove(&path, Sync::Volatile)?;
            return match error.raw_os_error() {
                Some(libc::EBUSY | libc::EIO) => Ok(false),
                _ => Err(Failure::new("freeze the source", error).into()),
            };
        }
        crash::point("freeze.frozen");

        let (copied, thawing) = (AtomicBool::new(false), AtomicBool::new(false));
        // The thaw has a thread of its own, since the copy may be stuck in the kernel.
        let thaw_in_time = || {
            let is_needed = |stopping: &mut bool| !*stopping && !copied.load(SeqCst);
            drop(self.wake.wait_timeout_while(lock(&self.stopping), self.limit, is_needed));
            let in_time = copied.load(SeqCst);
            thawing.store(true, SeqCst);
            sys::fs::thaw(root.dir()).map(|was_frozen| (in_time, was_frozen))
        };
        let (result, thawed) = thread::scope(|scope| {
            let Ok(timer) =
                thread::Builder::new().name("thaw".into()).spawn_scoped(scope, thaw_in_time)
            else {
                return (
                    Err(pool::Error::Stopped),
                    sys::fs::thaw(root.dir()).map(|_| (false, true)),
                );
            };
            let result = copy(&|| !thawing.load(SeqCst));
            let waiting = lock(&self.stopping);
            copied.store(true, SeqCst);
            drop(waiting);
            self.wake.notify_all();
            (result, timer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (in_time, was_frozen) = thawed.doing("thaw the source")?;
        crash::point("freeze.thawed");
        store::remove(&path, Sync::Volatile)?;

        match result {
            _ if !in_time && *lock(&self.stopping) => Err(Error::Stopping),
            _ if !in_time => Err(Error::FreezeExpired(self.limit.as_secs_f64())),
            Ok(()) if !was_frozen => Err(Error::Torn),
            result => Ok(result.map(|()| true)?),
        }
    }
}

/// Removes the record only once the filesystem is known not to be frozen.
fn thaw_recorded(path: &Path) -> Result<(), Error> {
    if let Some(Frozen { id, device }) = store::read(path)?
        && let Some(node) = device.node()
    {
        match table::open_any(node.number)? {
            Some(root) if sys::fs::thaw(root.dir()).doing(format_args!("thaw {id}"))? => {
                tracing::warn!(volume_id = %id, "thawed the filesystem that a copy had frozen");
                crash::point("freeze.abandoned_thawed");
            }
            // A frozen filesystem keeps its claim on the device even with no mount left.
            None if !BlockDevice::open(&node)?.is_unclaimed()? => {
                tracing::error!(
                    volume_id = %id,
                    "a copy may have left the filesystem on {node} frozen, and no mount of it can \
                     be reached. Uncover one or mount it, then run blockagent --thaw"
                );
                return Ok(());
            }
            _ => {}
        }
    }
    store::remove(path, Sync::Volatile)?;
    Ok(())
}
