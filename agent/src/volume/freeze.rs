//! Freezes a filesystem for a copy, for a bounded time. The intent is recorded first, so that
//! whoever comes after a crash can thaw it.
//!
//! The snapshotter retries for ever. So a copy that cannot fit is refused before any freeze, and one
//! that failed while frozen is refused until something has made it more likely to succeed.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Error;
use super::copy::CopyRequest;
use super::member::Member;
use crate::backing::{self, COPY_SAMPLE_BYTES};
use crate::device::{BlockDevice, DeviceInstance};
use crate::id::VolumeId;
use crate::mount::{OpenMount, table};
use crate::store::{self, Durability};
use crate::sys::{self, Failure, IoContext};
use crate::{crash, lock};

#[derive(Serialize, Deserialize)]
struct FrozenRecord {
    id: VolumeId,
    device: DeviceInstance,
}

impl store::Format for FrozenRecord {
    const VERSION: u32 = 1;
}

/// The bytes a second that any disk can copy. Data that fits the limit at this rate needs no estimate.
const MIN_COPY_RATE: f64 = (16 << 20) as f64;
/// An estimate is rough, so a copy is refused only if it would take this many times the limit.
const ESTIMATE_MARGIN: u32 = 2;

/// A copy that is about to freeze its source.
pub struct CopyAttempt {
    /// Where it is recorded if it fails.
    path: PathBuf,
    /// How long the source may stay frozen.
    pub(super) limit: Duration,
    conditions: CopyConditions,
}

/// What decides whether a copy ends in time.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct CopyConditions {
    limit_seconds: f64,
    data_bytes: u64,
    shares_blocks: bool,
    /// Whether a live copy could be tried.
    #[serde(default)]
    is_traced: bool,
}

impl CopyConditions {
    /// A little less data does not count: a filesystem in use always varies by that much.
    fn are_better_than(self, earlier: Self) -> bool {
        self.limit_seconds > earlier.limit_seconds
            || self.data_bytes < earlier.data_bytes / 4 * 3
            || self.shares_blocks && !earlier.shares_blocks
            || self.is_traced && !earlier.is_traced
    }
}

#[derive(Serialize, Deserialize)]
struct FailedCopy {
    conditions: CopyConditions,
    error: String,
}

impl store::Format for FailedCopy {
    const VERSION: u32 = 1;
}

pub struct Freezer {
    dir: PathBuf,
    failed_dir: PathBuf,
    stopping: Mutex<bool>,
    wake: Condvar,
}

impl Freezer {
    pub fn new(private_dir: &Path) -> Self {
        Self {
            dir: private_dir.join("frozen"),
            failed_dir: private_dir.join("failed-copies"),
            stopping: Mutex::new(false),
            wake: Condvar::new(),
        }
    }

    /// Thaws what an earlier agent left frozen.
    pub fn thaw_left_frozen(&self) -> Result<(), Failure> {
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

    pub(super) fn is_stopping(&self) -> bool {
        *lock(&self.stopping)
    }

    /// Fails if the copies have failed before or, unless they are live, would together outlast the
    /// freeze. `None` if nothing is mounted.
    pub(super) fn check_copy_can_succeed(
        &self,
        copy_id: &VolumeId,
        members: &[Member<'_>],
        is_live: bool,
    ) -> Result<Option<CopyAttempt>, Error> {
        let mounted = members.iter().filter(|it| it.mount.is_some());
        let pools = mounted.filter_map(|it| it.request.volume.named_pool);
        let Some(limit) = pools.map(|pool| pool.freeze_limit).min() else { return Ok(None) };
        let sum_of_data = |copies: &[CopyRequest<'_>]| -> Result<u64, Failure> {
            copies.iter().map(|it| it.source.data_bytes()).sum()
        };
        let (cloned, copied): (Vec<_>, Vec<_>) =
            members.iter().map(|it| it.request).partition(|it| it.draft.shares_blocks());
        let (limit_seconds, data_bytes) = (limit.as_secs_f64(), sum_of_data(&copied)?);
        let tracer = &members[0].request.volume.shared.registry.tracer;
        let conditions = CopyConditions {
            limit_seconds,
            data_bytes: data_bytes + sum_of_data(&cloned)?,
            shares_blocks: copied.is_empty(),
            is_traced: members
                .iter()
                .flat_map(|it| &it.storage)
                .all(|it| tracer.can_watch_writes(it)),
        };
        let path = self.failed_path(copy_id);
        if let Some(failed) = store::read::<FailedCopy>(&path)?
            && !conditions.are_better_than(failed.conditions)
        {
            return Err(Error::CopyFailedBefore(failed.error));
        }
        if !is_live
            && data_bytes > COPY_SAMPLE_BYTES
            && data_bytes as f64 > limit_seconds * MIN_COPY_RATE
        {
            let estimates = copied.iter().map(|it| it.draft.estimate_copy_time(it.source));
            let needed = estimates.sum::<Result<Duration, _>>()?;
            if needed > limit * ESTIMATE_MARGIN {
                return Err(Error::TooLargeToFreeze {
                    data_bytes,
                    needed_seconds: needed.as_secs_f64(),
                    limit_seconds,
                });
            }
        }
        Ok(Some(CopyAttempt { path, limit, conditions }))
    }

    /// Drops the record of a failed copy into `id`.
    pub fn forget_failed_copy(&self, id: &VolumeId) -> Result<(), Failure> {
        store::remove(&self.failed_path(id), Durability::Volatile).map(drop)
    }

    /// Runs `copy` while the filesystem is frozen. Returns `None`, without running it, if the
    /// filesystem has shut down or someone else has frozen it.
    pub(super) fn run_frozen<T>(
        &self,
        id: &VolumeId,
        device: &BlockDevice,
        mount: &OpenMount,
        attempt: &CopyAttempt,
        copy: impl FnOnce(&dyn Fn() -> bool) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        if self.is_stopping() {
            return Err(Error::Stopping);
        }
        let path = self.dir.join(format!("{}.json", id.file_name()));
        store::write(
            &path,
            &FrozenRecord { id: id.clone(), device: device.node.instance() },
            Durability::Volatile,
        )?;
        crash::point("freeze.recorded");
        if let Err(error) = sys::fs::freeze(mount.dir()) {
            store::remove(&path, Durability::Volatile)?;
            return match error.raw_os_error() {
                Some(libc::EBUSY | libc::EIO) => Ok(None),
                _ => Err(Failure::new("freeze the source", error).into()),
            };
        }
        crash::point("freeze.frozen");

        let (copied, thawing) = (AtomicBool::new(false), AtomicBool::new(false));
        // The thaw has a thread of its own, since the copy may be stuck in the kernel.
        let thaw_in_time = || {
            let is_needed = |stopping: &mut bool| !*stopping && !copied.load(SeqCst);
            drop(self.wake.wait_timeout_while(lock(&self.stopping), attempt.limit, is_needed));
            let in_time = copied.load(SeqCst);
            thawing.store(true, SeqCst);
            sys::fs::thaw(mount.dir()).map(|was_frozen| (in_time, was_frozen))
        };
        let (result, thawed) = thread::scope(|scope| {
            let Ok(timer) =
                thread::Builder::new().name("thaw".into()).spawn_scoped(scope, thaw_in_time)
            else {
                return (
                    Err(backing::Error::CopyStopped.into()),
                    sys::fs::thaw(mount.dir()).map(|_| (false, true)),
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
        store::remove(&path, Durability::Volatile)?;

        let error = match result {
            _ if !in_time && self.is_stopping() => return Err(Error::Stopping),
            _ if !in_time => Error::FreezeExpired(attempt.limit.as_secs_f64()),
            Ok(_) if !was_frozen => return Err(Error::Torn),
            Err(error @ Error::Backing(backing::Error::System(_))) => error,
            // A lack of space needs no record: the next attempt is refused before its freeze.
            result => return result.map(Some),
        };
        let failed = FailedCopy { conditions: attempt.conditions, error: error.to_string() };
        store::make_folder(&self.failed_dir, 0o700)?;
        store::write(&attempt.path, &failed, Durability::Volatile)?;
        Err(error)
    }

    fn failed_path(&self, id: &VolumeId) -> PathBuf {
        self.failed_dir.join(format!("{}.json", id.file_name()))
    }
}

/// Removes the record only once the filesystem is known not to be frozen.
fn thaw_recorded(path: &Path) -> Result<(), Error> {
    if let Some(FrozenRecord { id, device }) = store::read(path)?
        && let Some(node) = device.node()
    {
        match table::open_any(node.number)? {
            Some(mount) if sys::fs::thaw(mount.dir()).doing(format_args!("thaw {id}"))? => {
                tracing::warn!(volume_id = %id, "thawed the filesystem that a copy had frozen");
                crash::point("freeze.abandoned_thawed");
            }
            // A frozen filesystem keeps its device busy even with no mount left.
            None if !BlockDevice::open(&node)?.can_open_exclusively()? => {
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
    store::remove(path, Durability::Volatile)?;
    Ok(())
}
