//! One operation at a time for each volume, and volumes in parallel.
//!
//! ```text
//! call ──▶ the same request is running, and no other waits? ──yes──▶ join ──┐
//!                             │ no                                          ▼
//!                             └──▶ wait for the lock ──▶ run on a thread ──▶ result
//! ```
//!
//! A call that gives up while it waits for the lock leaves no trace. Work that has started keeps
//! the lock until it ends, whether or not anyone still waits for it.
//!
//! A burst of calls takes turns for a few threads. Work that turns out slow gives up its turn and
//! keeps its thread, so a hung volume holds up no other. Each pool has turns of its own.

use std::any::Any;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{OwnedMutexGuard, Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::backing::Progress;
use crate::id::VolumeId;
use crate::{lock, threads};

const MAX_WAITERS: usize = 8;
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const TURNS: usize = 24;
const LONGEST_TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("another operation on {id} is pending ({operation}); try again when it has ended")]
    Busy { id: VolumeId, operation: &'static str },
    #[error("the {0} is still running, and goes on. Repeat the call to wait for its result")]
    StillRunning(&'static str),
    #[error("the {0} ended without a result, which is a bug. The agent's log has the details")]
    Lost(&'static str),
}

/// It has no `Debug`, since its request may hold a passphrase.
#[derive(Clone)]
pub struct Job {
    pub operation: &'static str,
    pub id: VolumeId,
    /// The name in the request, for one that creates.
    pub name: String,
    /// The pool in the request, for one that creates a volume.
    pub pool: Option<String>,
    /// Whatever else it copies or makes, whose locks it takes too.
    pub others: Vec<VolumeId>,
    /// The request's bytes, which tell whether two calls are the same.
    pub request: Vec<u8>,
}

impl Job {
    /// A job that the agent starts by itself.
    pub fn internal(operation: &'static str, id: &VolumeId) -> Self {
        Self {
            operation,
            id: id.clone(),
            name: String::new(),
            pool: None,
            others: Vec::new(),
            request: Vec::new(),
        }
    }
}

pub struct Running {
    pub job: Job,
    pub started: Instant,
    pub progress: Progress,
    result: watch::Receiver<Option<Arc<dyn Any + Send + Sync>>>,
    /// The work's thread owns them.
    slots: Weak<Mutex<Vec<QueueSlot>>>,
}

#[derive(Default)]
pub struct Queue {
    volumes: Arc<VolumeQueues>,
    /// By the pool's name. The volumes that are in no pool share one entry.
    turns: Mutex<HashMap<Option<String>, Arc<Semaphore>>>,
}

type VolumeQueues = Mutex<HashMap<VolumeId, VolumeQueue>>;

#[derive(Default)]
struct VolumeQueue {
    volume_lock: Arc<tokio::sync::Mutex<()>>,
    /// How many calls wait for the lock or hold it.
    slots: usize,
    running: Option<Arc<Running>>,
}

/// A call's slot in a volume's queue, held while waiting and while running.
struct QueueSlot {
    queues: Arc<VolumeQueues>,
    id: VolumeId,
    volume_lock: Option<OwnedMutexGuard<()>>,
}

impl Queue {
    /// Runs `work` on a thread with the volume's lock held, or joins the same request if it is
    /// running. Jobs with the same operation must have the same type of result.
    pub async fn run<T: Clone + Send + Sync + 'static>(
        &self,
        job: &Job,
        pool: Option<String>,
        deadline: Option<Instant>,
        work: impl FnOnce(&Progress) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let running = match self.joinable(job) {
            Some(running) => running,
            None => self.start(job, pool, deadline, work).await?,
        };
        let mut result = running.result.clone();
        let finished = result.wait_for(Option::is_some);
        let finished = match deadline {
            Some(deadline) => {
                timeout_at(deadline, finished).await.or(Err(Error::StillRunning(job.operation)))?
            }
            None => finished.await,
        };
        let result = finished.ok().and_then(|result| result.as_ref()?.downcast_ref().cloned());
        result.ok_or(Error::Lost(job.operation))
    }

    /// The operation that holds the volume's lock.
    pub fn running_on(&self, id: &VolumeId) -> Option<Arc<Running>> {
        lock(&self.volumes).get(id)?.running.clone()
    }

    /// For the work that holds the volume's lock, once it has no more need of any of its locks.
    pub fn unlock_early(&self, id: &VolumeId) {
        if let Some(slots) = self.running_on(id).and_then(|running| running.slots.upgrade()) {
            lock(&slots).clear();
        }
    }

    /// All running operations, oldest first.
    pub fn running(&self) -> Vec<Arc<Running>> {
        let own = |(id, queue): (&VolumeId, &VolumeQueue)| {
            queue.running.clone().filter(|it| it.job.id == *id)
        };
        let mut all: Vec<_> = lock(&self.volumes).iter().filter_map(own).collect();
        all.sort_by_key(|running| running.started);
        all
    }

    /// The running job, if it is identical and no other call is queued. Otherwise a stage could join
    /// an earlier stage, return OK, and then be undone by a queued unstage.
    fn joinable(&self, job: &Job) -> Option<Arc<Running>> {
        let queues = lock(&self.volumes);
        let running = queues.get(&job.id).filter(|queue| queue.slots == 1)?.running.as_ref()?;
        let same = running.job.operation == job.operation && running.job.request == job.request;
        same.then(|| Arc::clone(running))
    }

    async fn start<T: Send + Sync + 'static>(
        &self,
        job: &Job,
        pool: Option<String>,
        deadline: Option<Instant>,
        work: impl FnOnce(&Progress) -> T + Send + 'static,
    ) -> Result<Arc<Running>, Error> {
        let longest = Instant::now() + LOCK_TIMEOUT;
        let deadline = deadline.map_or(longest, |deadline| deadline.min(longest));
        let slots = self.lock_all(job, deadline).await?;

        let (finish, result) = watch::channel(None);
        let (started, progress) = (Instant::now(), Progress::default());
        let slots = Arc::new(Mutex::new(slots));
        let running = Arc::new(Running {
            job: job.clone(),
            started,
            progress,
            result,
            slots: Arc::downgrade(&slots),
        });
        for slot in &*lock(&slots) {
            lock(&self.volumes).entry(slot.id.clone()).or_default().running =
                Some(Arc::clone(&running));
        }
        let working = Arc::clone(&running);
        let work = move || {
            let result = work(&working.progress);
            // This comes first, so that a call made after the answer does not join work that is over.
            drop(slots);
            finish.send_replace(Some(Arc::new(result)));
        };
        let new_turns = || Arc::new(Semaphore::new(TURNS));
        let turns = Arc::clone(lock(&self.turns).entry(pool).or_insert_with(new_turns));
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            drop(timeout(LONGEST_TURN, threads::spawn(work)).await);
        });
        Ok(running)
    }

    /// Holds no lock while it waits for another, so that a busy volume delays no other through it.
    async fn lock_all(&self, job: &Job, deadline: Instant) -> Result<Vec<QueueSlot>, Error> {
        let ids = BTreeSet::from_iter(job.others.iter().chain([&job.id]));
        let mut awaited = &job.id;
        loop {
            let mut slots = vec![self.lock_volume(awaited, deadline).await?];
            let mut others = ids.iter().filter(|&&id| id != awaited);
            match others.find(|id| self.lock_if_free(id).map(|slot| slots.push(slot)).is_none()) {
                Some(busy) => awaited = busy,
                None => return Ok(slots),
            }
        }
    }

    fn lock_if_free(&self, id: &VolumeId) -> Option<QueueSlot> {
        let mut queues = lock(&self.volumes);
        let queue = queues.entry(id.clone()).or_default();
        let volume_lock = Some(Arc::clone(&queue.volume_lock).try_lock_owned().ok()?);
        queue.slots += 1;
        Some(QueueSlot { queues: Arc::clone(&self.volumes), id: id.clone(), volume_lock })
    }

    async fn lock_volume(&self, id: &VolumeId, deadline: Instant) -> Result<QueueSlot, Error> {
        let busy = || {
            let operation = self.running_on(id).map_or("waiting", |running| running.job.operation);
            Error::Busy { id: id.clone(), operation }
        };
        let (volume_lock, slots) = {
            let mut queues = lock(&self.volumes);
            let queue = queues.entry(id.clone()).or_default();
            queue.slots += 1;
            (Arc::clone(&queue.volume_lock), queue.slots)
        };
        let mut slot =
            QueueSlot { queues: Arc::clone(&self.volumes), id: id.clone(), volume_lock: None };
        if slots > MAX_WAITERS + 1 {
            return Err(busy());
        }
        slot.volume_lock =
            Some(timeout_at(deadline, volume_lock.lock_owned()).await.map_err(|_| busy())?);
        Ok(slot)
    }
}

impl Drop for QueueSlot {
    fn drop(&mut self) {
        let mut queues = lock(&self.queues);
        let Some(queue) = queues.get_mut(&self.id) else { return };
        queue.slots -= 1;
        if self.volume_lock.is_some() {
            queue.running = None;
        }
        if queue.slots == 0 {
            queues.remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn job(id: &str, request: u8) -> Job {
        Job { request: vec![request], ..Job::internal("stage", &VolumeId::new(id)) }
    }

    #[tokio::test]
    async fn work_outlives_its_call_and_only_the_same_request_gets_its_result() {
        let queue = Queue::default();
        let (release, held) = mpsc::channel();
        let now = || Some(Instant::now());
        let first = queue.run(&job("a", 1), None, now(), move |_| held.recv().unwrap()).await;
        assert!(matches!(first, Err(Error::StillRunning("stage"))));

        let other = queue.run(&job("a", 2), None, now(), |_| 2).await;
        assert!(matches!(other, Err(Error::Busy { .. })));
        let copy = Job { others: vec![VolumeId::new("a")], ..job("b", 1) };
        assert!(matches!(queue.run(&copy, None, now(), |_| 3).await, Err(Error::Busy { .. })));
        assert_eq!(queue.run(&job("b", 1), None, None, |_| 4).await.unwrap(), 4);

        let (same, next) = (job("a", 1), job("a", 2));
        let (joined, waited, behind, _) = tokio::join!(
            biased;
            queue.run(&same, None, None, |_| 5),
            queue.run(&next, None, None, |_| 6),
            queue.run(&same, None, None, |_| 7),
            async { release.send(1) }
        );
        assert_eq!([joined.unwrap(), waited.unwrap(), behind.unwrap()], [1, 6, 7]);
        assert!(lock(&queue.volumes).is_empty());
    }

    #[tokio::test]
    async fn a_job_that_waits_for_one_of_its_volumes_keeps_nobody_from_the_others() {
        let queue = Queue::default();
        let (release, held) = mpsc::channel();
        drop(
            queue
                .run(&job("c", 1), None, Some(Instant::now()), move |_| held.recv().unwrap())
                .await,
        );
        let group = Job { others: ["a", "c"].map(VolumeId::new).into(), ..job("b", 1) };
        let meanwhile = async {
            let results = [
                queue.run(&job("a", 1), None, None, |_| 2).await,
                queue.run(&job("b", 2), None, None, |_| 3).await,
            ];
            release.send(0).unwrap();
            results.map(Result::unwrap)
        };
        let (waited, others) =
            tokio::join!(biased; queue.run(&group, None, None, |_| 1), meanwhile);
        assert_eq!((waited.unwrap(), others), (1, [2, 3]));
        assert!(lock(&queue.volumes).is_empty());
    }

    #[tokio::test]
    async fn work_that_hangs_in_every_turn_holds_up_no_other_pool_and_its_own_only_for_a_while() {
        let queue = Queue::default();
        let hung = Arc::new(std::sync::Barrier::new(2 * TURNS + 1));
        for index in 0..2 * TURNS {
            let (hung, job) = (Arc::clone(&hung), job(&index.to_string(), 1));
            drop(
                queue.run(&job, None, Some(Instant::now()), move |_| hung.wait().is_leader()).await,
            );
        }
        let (own, other) = (job("own", 1), job("other", 1));
        let own = queue.run(&own, None, None, |_| Instant::now());
        let other = queue.run(&other, Some("fast".into()), None, |_| Instant::now());
        let (own, other) = tokio::join!(biased; own, other);
        assert!(other.unwrap() < own.unwrap());
        assert_eq!(queue.running().len(), 2 * TURNS);
        hung.wait();
    }
}
