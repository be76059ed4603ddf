//! Authorizes callers by their uid (`SO_PEERCRED`), and limits their connections and calls.
//!
//! Root, the allowed uids and everyone else each have their own budget, so that none of them can
//! crowd out another.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blockagent_proto::connections::ConnectionLimit;
use blockagent_proto::transport::{ConnectionInfo, LimitedStream};
use tokio::net::UnixListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status};

use crate::lock;

const MAX_BUSY_CONNECTIONS: usize = 128;
/// Low, because every call from a uid that is not allowed is refused at once.
const MAX_BUSY_UNAUTHORIZED_CONNECTIONS: usize = 16;
const MAX_CALLS: usize = 1024;
/// Permits beyond `MAX_CALLS`. A call that evicts a stalled connection needs one, because that
/// connection's calls release their permits only a moment after it closes.
const SPARE_CALLS: usize = 32;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// An admitted call. It counts against its caller's budget until this drops.
#[derive(Clone)]
pub struct Caller {
    pub uid: u32,
    _slot: Arc<OwnedSemaphorePermit>,
}

struct Budget {
    connections: Arc<ConnectionLimit>,
    calls: Arc<Semaphore>,
}

pub struct AccessControl {
    allowed_uids: Vec<u32>,
    root: Budget,
    allowed: Budget,
    unauthorized: Budget,
    last_warning: Mutex<Option<Instant>>,
}

impl AccessControl {
    pub fn new(allowed_uids: &[u32]) -> Self {
        let budget = |connections, calls| Budget {
            connections: ConnectionLimit::new(connections),
            calls: Arc::new(Semaphore::new(calls + SPARE_CALLS)),
        };
        Self {
            allowed_uids: allowed_uids.to_vec(),
            root: budget(MAX_BUSY_CONNECTIONS, MAX_CALLS),
            allowed: budget(MAX_BUSY_CONNECTIONS, MAX_CALLS),
            unauthorized: budget(MAX_BUSY_UNAUTHORIZED_CONNECTIONS, 0),
            last_warning: Mutex::default(),
        }
    }

    /// Accepts connections for ever, and closes at once those whose budget is all in use by calls.
    pub fn accept(
        self: &Arc<Self>,
        listener: UnixListener,
    ) -> ReceiverStream<io::Result<LimitedStream>> {
        let (accepted, connections) = mpsc::channel(1);
        let access = Arc::clone(self);
        tokio::spawn(async move {
            while !accepted.is_closed() {
                match access.accept_one(&listener).await {
                    Ok(Some(stream)) => drop(accepted.send(Ok(stream)).await),
                    Ok(None) => {}
                    Err(error) => {
                        tracing::error!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        });
        ReceiverStream::new(connections)
    }

    pub fn admit(&self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let connection = request.extensions().get::<ConnectionInfo>();
        let uid = connection.and_then(|it| it.uid).unwrap_or(u32::MAX);
        let budget = self.budget(uid).ok_or_else(|| {
            Status::permission_denied(format!(
                "uid {uid} may not call the agent. Call as root, or add it to allowed_uids in the agent's config."
            ))
        })?;
        let has_room = budget.calls.available_permits() > SPARE_CALLS
            || connection.is_some_and(|it| budget.connections.close_stalled(it.id));
        let slot = Arc::clone(&budget.calls).try_acquire_owned().ok().filter(|_| has_room);
        let slot = slot.ok_or_else(|| {
            Status::unavailable(format!(
                "{MAX_CALLS} calls are under way, which is the limit; try again."
            ))
        })?;
        request.extensions_mut().insert(Caller { uid, _slot: Arc::new(slot) });
        Ok(request)
    }

    async fn accept_one(&self, listener: &UnixListener) -> io::Result<Option<LimitedStream>> {
        let (stream, _) = listener.accept().await?;
        let uid = stream.peer_cred()?.uid();
        let is_authorized = self.budget(uid).is_some();
        let budget = self.budget(uid).unwrap_or(&self.unauthorized);
        let slot = budget.connections.try_admit().await;
        if slot.is_none() {
            self.warn(uid, "closed a connection, as its caller has too many with calls under way");
        } else if !is_authorized {
            self.warn(uid, "a uid that is not in allowed_uids has connected");
        }
        // Any local user can connect, so only those who may call get to reach our HPACK decoder.
        let wrap =
            if is_authorized { LimitedStream::new } else { LimitedStream::without_rewriting };
        Ok(slot.map(|slot| wrap(stream, slot)))
    }

    /// Rate-limited, because any local user can connect, and must not be able to fill the log.
    fn warn(&self, uid: u32, what: &str) {
        let mut last = lock(&self.last_warning);
        if last.is_none_or(|last| last.elapsed() > WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!(uid, "{what}");
        }
    }

    fn budget(&self, uid: u32) -> Option<&Budget> {
        match uid {
            0 => Some(&self.root),
            _ => self.allowed_uids.contains(&uid).then_some(&self.allowed),
        }
    }
}
