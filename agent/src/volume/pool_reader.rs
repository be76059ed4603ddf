//! Reads the pool for a caller that must get an answer even if the pool's disk hangs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::timeout;

use super::Volumes;
use crate::backing::images::{self, Pool, UnavailableCause};
use crate::threads::Threads;

const MAX_THREADS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(10);
/// So that only the first caller waits long for a hung pool.
const TIMEOUT_WHILE_HUNG: Duration = Duration::from_millis(200);

pub struct PoolReader {
    threads: Threads,
    /// A read has timed out, and none has ended since.
    is_hung: AtomicBool,
}

impl Default for PoolReader {
    fn default() -> Self {
        Self { threads: Threads::new(MAX_THREADS), is_hung: AtomicBool::new(false) }
    }
}

impl Volumes {
    /// Runs `read` if the pool is there.
    pub async fn read_pool<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Pool) -> Result<T, images::Error> + Send + 'static,
    ) -> Result<T, images::Error> {
        let (reader, volumes) = (&self.pool_reader, Arc::clone(self));
        let limit = if reader.is_hung.load(Relaxed) { TIMEOUT_WHILE_HUNG } else { TIMEOUT };
        let answer = reader.threads.run(move || {
            let answer = volumes.pool.check_present().and_then(|()| read(&volumes.pool));
            volumes.pool_reader.is_hung.store(false, Relaxed);
            answer
        });
        timeout(limit, answer).await.ok().flatten().unwrap_or_else(|| {
            reader.is_hung.store(true, Relaxed);
            Err(self.pool.unavailable(UnavailableCause::NoAnswer))
        })
    }
}
