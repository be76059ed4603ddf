//! One of the node's pools, with what the agent keeps for every type of pool.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Catalog, Error, Fault, Pool, PoolEntry};
use crate::id::VolumeId;
use crate::sys::Failure;
use crate::threads::Threads;

const MAX_READER_THREADS: usize = 4;
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// So that only the first caller waits long for a hung pool.
const READ_TIMEOUT_WHILE_HUNG: Duration = Duration::from_millis(200);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct NamedPool {
    pub name: String,
    pub storage: Arc<dyn Pool>,
    /// How long one of its volumes may stay frozen for a copy.
    pub freeze_limit: Duration,
    /// Only a pool on disks has one.
    catalog: Option<Catalog>,
    readers: Threads,
    /// A read has timed out, and none has ended since.
    is_hung: AtomicBool,
}

/// Whether a pool has a volume or snapshot.
#[derive(PartialEq)]
pub(super) enum Answer {
    Yes,
    No,
    CannotSay,
}

impl NamedPool {
    pub fn new(
        name: &str,
        storage: Arc<dyn Pool>,
        freeze_limit: Duration,
        catalog: Option<Catalog>,
    ) -> Self {
        let (readers, is_hung) = (Threads::new(MAX_READER_THREADS), AtomicBool::new(false));
        Self { name: name.into(), storage, freeze_limit, catalog, readers, is_hung }
    }

    /// Its volumes and snapshots, lost ones included, in no order and perhaps twice. Never hangs.
    pub fn ids(&self) -> Vec<VolumeId> {
        self.storage.ids().into_iter().chain(self.catalog.iter().flat_map(Catalog::ids)).collect()
    }

    /// Whether it is known to have, or to have lost, this volume or snapshot. Never hangs.
    pub fn knows(&self, id: &VolumeId) -> bool {
        self.storage.exists(id) || self.catalog.as_ref().is_some_and(|it| it.contains(id))
    }

    /// The entry as last read, or else what is remembered of it. Never hangs.
    pub fn last_entry(&self, id: &VolumeId) -> Option<PoolEntry> {
        self.storage.cached_entry(id).or_else(|| {
            let record = self.catalog.as_ref()?.record(id)?;
            Some(PoolEntry { record, size: 0, allocated: 0 })
        })
    }

    /// Fails if the pool had this volume or snapshot, and is known to have it no longer.
    pub fn check_not_lost(&self, id: &VolumeId) -> Result<(), Error> {
        let is_listed = || self.catalog.as_ref().is_some_and(|it| it.contains(id));
        let is_missing = || !self.storage.exists(id) && is_listed();
        // The check may be what loads the pool.
        let can_tell =
            || self.storage.check_present().is_ok() || self.storage.has_lost_everything();
        match is_missing() && can_tell() && is_missing() {
            true => Err(Error::Lost { pool: self.name.clone() }),
            false => Ok(()),
        }
    }

    /// Notes that it has a new volume or snapshot, which from now on can be reported lost.
    pub fn remember(&self, id: &VolumeId) -> Result<(), Failure> {
        self.catalog.as_ref().map_or(Ok(()), |catalog| catalog.add(&*self.storage, id))
    }

    /// For one that has been deleted. Returns whether it was remembered.
    pub fn forget(&self, id: &VolumeId) -> Result<bool, Failure> {
        self.catalog.as_ref().map_or(Ok(false), |catalog| catalog.remove(id))
    }

    /// Reads the pool, unless it is known to hang.
    pub(super) fn ask_for(&self, id: &VolumeId) -> Answer {
        if self.is_hung.load(Relaxed) {
            return Answer::CannotSay;
        }
        match self.storage.describe(id) {
            (None, faults) if faults.is_empty() => Answer::No,
            (None, faults) if matches!(faults[..], [Fault::PoolUnavailable(_)]) => {
                if self.storage.may_have_volumes() { Answer::CannotSay } else { Answer::No }
            }
            _ => Answer::Yes,
        }
    }

    /// Runs `read` on another thread if the pool is present. Returns even if the pool's disk hangs.
    pub async fn read<T: Send + 'static>(
        self: Arc<Self>,
        read: impl FnOnce(&dyn Pool) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let limit = if self.is_hung.load(Relaxed) { READ_TIMEOUT_WHILE_HUNG } else { READ_TIMEOUT };
        let pool = Arc::clone(&self);
        let answer = self.readers.run(move || {
            let answer = pool.storage.check_present().and_then(|()| read(&*pool.storage));
            pool.is_hung.store(false, Relaxed);
            answer
        });
        timeout(limit, answer).await.ok().flatten().unwrap_or_else(|| {
            self.is_hung.store(true, Relaxed);
            Err(super::Unavailable::hung(self.storage.title()).into())
        })
    }

    /// Loads the pool if it has just appeared, closes it if it has gone, and does its upkeep.
    pub async fn refresh(self: Arc<Self>) {
        let pool = Arc::clone(&self);
        let upkeep = move |storage: &dyn Pool| {
            // The disks may have come from another node.
            let ids = pool.catalog.iter().flat_map(|_| storage.ids());
            let remembered = ids.into_iter().try_for_each(|id| pool.remember(&id));
            storage.maintain().and(Ok(remembered?))
        };
        // The pool logs when it goes and returns, and the doctor reports any other fault.
        drop(self.read(upkeep).await);
    }

    /// Never returns.
    pub async fn watch(self: Arc<Self>) {
        loop {
            sleep(CHECK_INTERVAL).await;
            Arc::clone(&self).refresh().await;
        }
    }
}
