//! Bounds a server's connections without letting idle ones keep a caller out.
//!
//! A connection is busy from the last byte of a request to the last byte of its reply, and idle at
//! all other times, even with half a request sent. Only busy ones count towards the limit, and only
//! idle ones are closed to make room.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokio::sync::Notify;

/// How many connections may be open beyond `max_busy`. A new connection is not evicted until this
/// many newer ones have arrived, which gives it time to send a request.
const SPARE_CONNECTIONS: usize = 32;

/// Identifies a connection within one [`ConnectionLimit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    /// Idle, with a request that has begun to arrive.
    Receiving,
    Busy,
}

struct Connection {
    activity: Activity,
    /// When `activity` last changed.
    since: Instant,
    has_been_busy: bool,
    task: Option<Waker>,
}

#[derive(Default)]
struct Table {
    open: HashMap<ConnectionId, Connection>,
    next_id: u64,
}

impl Table {
    fn longest_idle(
        &self,
        among: impl Fn(ConnectionId, &Connection) -> bool,
    ) -> Option<ConnectionId> {
        let idle = self.open.iter().filter(|(_, it)| it.activity != Activity::Busy);
        let candidates = idle.filter(|&(&id, it)| among(id, it));
        candidates.map(|(&id, it)| (it.since, id)).min().map(|(_, id)| id)
    }

    /// Prefers connections that never made a call, since a CSI sidecar exits if it loses its own.
    fn next_to_close(&self) -> Option<ConnectionId> {
        let unused = self.open.values().filter(|it| !it.has_been_busy).count();
        self.longest_idle(|_, it| unused <= SPARE_CONNECTIONS || !it.has_been_busy)
    }

    fn close(&mut self, id: ConnectionId) {
        if let Some(task) = self.open.remove(&id).and_then(|it| it.task) {
            task.wake();
        }
    }
}

pub struct ConnectionLimit {
    max_busy: usize,
    table: Mutex<Table>,
    changed: Notify,
}

impl ConnectionLimit {
    pub fn new(max_busy: usize) -> Arc<Self> {
        Arc::new(Self { max_busy, table: Mutex::default(), changed: Notify::new() })
    }

    /// Makes room for a connection that was just accepted. `None` if too many are busy.
    pub async fn try_admit(self: &Arc<Self>) -> Option<Slot> {
        // The other connections first read what has arrived, or close if they were told to.
        tokio::task::yield_now().await;
        let mut table = self.table();
        let busy = table.open.values().filter(|it| it.activity == Activity::Busy).count();
        if busy >= self.max_busy {
            return None;
        }
        if table.open.len() >= self.max_busy + SPARE_CONNECTIONS {
            let idle = table.next_to_close()?;
            table.close(idle);
        }
        let id = ConnectionId(table.next_id);
        table.next_id += 1;
        let (activity, since) = (Activity::Idle, Instant::now());
        table.open.insert(id, Connection { activity, since, has_been_busy: false, task: None });
        Some(Slot { limit: Arc::clone(self), id })
    }

    /// Like `try_admit`, but waits while too many are busy.
    pub async fn admit(self: &Arc<Self>) -> Slot {
        loop {
            let changed = self.changed.notified();
            match self.try_admit().await {
                Some(slot) => return slot,
                None => changed.await,
            }
        }
    }

    /// Closes the idle connection that has left a request half sent for longest, if there is one
    /// other than `caller`.
    pub fn close_stalled(&self, caller: ConnectionId) -> bool {
        let mut table = self.table();
        let stalled =
            table.longest_idle(|id, it| id != caller && it.activity == Activity::Receiving);
        stalled.map(|id| table.close(id)).is_some()
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A permit for one connection. It is released when dropped, or when the connection is evicted.
pub struct Slot {
    limit: Arc<ConnectionLimit>,
    id: ConnectionId,
}

impl Slot {
    pub(crate) fn id(&self) -> ConnectionId {
        self.id
    }

    pub(crate) fn set_activity(&self, activity: Activity) {
        let mut table = self.limit.table();
        if let Some(it) = table.open.get_mut(&self.id).filter(|it| it.activity != activity) {
            (it.activity, it.since) = (activity, Instant::now());
            it.has_been_busy |= activity == Activity::Busy;
            self.limit.changed.notify_waiters();
        }
    }

    /// Ready once the connection must close to make room.
    pub(crate) fn poll_evicted(&self, cx: &Context<'_>) -> Poll<()> {
        match self.limit.table().open.get_mut(&self.id) {
            Some(connection) => {
                connection.task = Some(cx.waker().clone());
                Poll::Pending
            }
            None => Poll::Ready(()),
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.limit.table().open.remove(&self.id);
        self.limit.changed.notify_waiters();
    }
}

#[cfg(test)]
#[path = "connections_tests.rs"]
mod tests;
