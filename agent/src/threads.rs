//! A bounded number of threads, for reads that may hang.

use std::sync::Arc;

use tokio::sync::Semaphore;

#[derive(Clone)]
pub struct Threads(Arc<Semaphore>);

impl Threads {
    pub fn new(most: usize) -> Self {
        Self(Arc::new(Semaphore::new(most)))
    }

    pub fn has_idle_thread(&self) -> bool {
        self.0.available_permits() > 0
    }

    /// Waits for a thread, which stays taken until `work` ends, even if the caller gives up. `None`
    /// if `work` panics.
    pub fn run<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let thread = Arc::clone(&self.0).acquire_owned();
        async {
            let thread = thread.await;
            tokio::task::spawn_blocking(move || (work(), drop(thread)).0).await.ok()
        }
    }
}
