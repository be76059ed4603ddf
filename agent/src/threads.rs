//! Threads for work that may hang, and no more of them than there is work under way.
//!
//! tokio starts a thread whenever none is asleep, though many may be awake with nothing to do. In
//! a burst of short jobs that makes several times as many as are needed. So a thread that has
//! finished waits here for a moment, and the next job is handed to it.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;

use crate::lock;

const WAIT_FOR_NEXT_JOB: Duration = Duration::from_millis(100);

/// It calls its argument once the thread is as good as free, before it tells anyone of its end.
type Job = Box<dyn FnOnce(&dyn Fn()) + Send>;

static WAITING: Mutex<Vec<(ThreadId, mpsc::Sender<Job>)>> = Mutex::new(Vec::new());

/// A bounded number of threads.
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
        let permit = Arc::clone(&self.0).acquire_owned();
        async { spawn_holding(permit.await, work).await.ok() }
    }
}

/// Starts `work` at once. The receiver fails if it panics.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> oneshot::Receiver<T> {
    spawn_holding((), work)
}

fn spawn_holding<T: Send + 'static>(
    permit: impl Send + 'static,
    work: impl FnOnce() -> T + Send + 'static,
) -> oneshot::Receiver<T> {
    let (answer, answered) = oneshot::channel();
    let job: Job = Box::new(move |offer_thread| {
        let result = work();
        offer_thread();
        drop(permit);
        drop(answer.send(result));
    });
    let waiting = lock(&WAITING).pop();
    let not_taken = match waiting {
        Some((_, thread)) => thread.send(job).err().map(|refused| refused.0),
        None => Some(job),
    };
    if let Some(job) = not_taken {
        spawn_blocking(move || run_jobs(job));
    }
    answered
}

fn run_jobs(first: Job) {
    let (me, (sender, jobs)) = (thread::current().id(), mpsc::channel());
    let mut next = Some(first);
    while let Some(job) = next {
        job(&|| lock(&WAITING).push((me, sender.clone())));
        next = jobs.recv_timeout(WAIT_FOR_NEXT_JOB).ok().or_else(|| {
            let has_left = lock(&WAITING).extract_if(.., |(id, _)| *id == me).count() > 0;
            // Otherwise someone has just chosen this thread, and the job is on its way.
            if has_left { None } else { jobs.recv().ok() }
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test]
    async fn a_job_that_comes_just_as_a_thread_stops_waiting_is_run() {
        for microseconds in (0..2000).step_by(100) {
            assert_eq!(spawn(move || microseconds).await, Ok(microseconds));
            sleep(WAIT_FOR_NEXT_JOB - Duration::from_micros(microseconds)).await;
        }
    }

    #[tokio::test]
    async fn a_panic_frees_its_thread_and_a_caller_that_gives_up_does_not() {
        let threads = Threads::new(1);
        assert_eq!(threads.run(|| panic!("on purpose")).await, None::<()>);

        let ((release, held), (begin, begun)) = (mpsc::channel::<()>(), oneshot::channel());
        tokio::select! {
            _ = threads.run(move || (begin.send(()), held.recv())) => unreachable!(),
            _ = begun => assert!(!threads.has_idle_thread()),
        }
        assert!(!threads.has_idle_thread());
        drop(release);
        assert_eq!(threads.run(|| 1).await, Some(1));
    }
}
