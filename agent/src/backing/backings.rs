//! The node's backings, and which of them a volume belongs to.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::disk::Disks;
use super::{Backing, Error, Pool, Unavailable};
use crate::id::{Kind, VolumeId};
use crate::threads::Threads;

const MAX_READER_THREADS: usize = 4;
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// So that only the first caller waits long for a hung pool.
const READ_TIMEOUT_WHILE_HUNG: Duration = Duration::from_millis(200);
const POOL_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Backings {
    pub disks: Disks,
    pub pool: Box<dyn Pool>,
    pool_readers: Threads,
    /// A read of the pool has timed out, and none has ended since.
    pool_is_hung: AtomicBool,
}

impl Backings {
    pub fn new(disks: Disks, pool: Box<dyn Pool>) -> Self {
        let pool_readers = Threads::new(MAX_READER_THREADS);
        Self { disks, pool, pool_readers, pool_is_hung: AtomicBool::new(false) }
    }

    /// The pool that holds, or would hold, this volume or snapshot. `None` for a disk.
    pub fn pool_of(&self, id: &VolumeId) -> Option<&dyn Pool> {
        match id.kind() {
            Kind::Pool | Kind::Snapshot => Some(&*self.pool),
            Kind::Disk => None,
        }
    }

    pub fn of(&self, id: &VolumeId) -> &dyn Backing {
        self.pool_of(id).map_or(&self.disks, |pool| pool)
    }

    /// Signals whenever a block device appears, changes or goes.
    pub fn device_changes(&self) -> watch::Receiver<()> {
        self.disks.inventory.changes()
    }

    /// Runs `read` on another thread if the pool is present. Returns even if the pool's disk hangs.
    pub async fn read_pool<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&dyn Pool) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let is_hung = self.pool_is_hung.load(Relaxed);
        let limit = if is_hung { READ_TIMEOUT_WHILE_HUNG } else { READ_TIMEOUT };
        let backings = Arc::clone(self);
        let answer = self.pool_readers.run(move || {
            let answer = backings.pool.check_present().and_then(|()| read(&*backings.pool));
            backings.pool_is_hung.store(false, Relaxed);
            answer
        });
        timeout(limit, answer).await.ok().flatten().unwrap_or_else(|| {
            self.pool_is_hung.store(true, Relaxed);
            Err(Unavailable::hung(self.pool.location()).into())
        })
    }

    /// Fails unless the volume's backing is present, and so can say whether the volume exists.
    pub async fn check_present(self: &Arc<Self>, id: &VolumeId) -> Result<(), Error> {
        match self.pool_of(id) {
            Some(_) => self.read_pool(|_| Ok(())).await,
            None => Ok(()),
        }
    }

    /// Loads the pool if it has just appeared, closes it if it has gone, and does its upkeep.
    pub async fn refresh_pool(self: &Arc<Self>) {
        // The pool logs when it goes and returns, and the doctor reports any other fault.
        drop(self.read_pool(|pool| pool.maintain()).await);
    }

    /// Never returns.
    pub async fn watch_pool(self: Arc<Self>) {
        loop {
            sleep(POOL_CHECK_INTERVAL).await;
            self.refresh_pool().await;
        }
    }
}
