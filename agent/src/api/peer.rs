//! Who is calling, by the kernel's word, and how much of the agent they may take up.
//!
//! Root, the allowed uids and everyone else each have their own budget, so that none of them can
//! crowd out another.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use blockagent_proto::transport::AnyAuthority;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;
use tonic::{Request, Status};

use crate::lock;

const MOST_CONNECTIONS: usize = 128;
/// They get nothing but PERMISSION_DENIED.
const MOST_CONNECTIONS_OF_STRANGERS: usize = 16;
const MOST_CALLS: usize = 1024;
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Uid(u32);

/// An admitted call. It counts against its caller's budget until this drops.
#[derive(Clone)]
pub struct Caller {
    pub uid: u32,
    _slot: Arc<OwnedSemaphorePermit>,
}

struct Budget {
    connections: Arc<Semaphore>,
    calls: Arc<Semaphore>,
}

pub struct Gate {
    allowed_uids: Vec<u32>,
    root: Budget,
    allowed: Budget,
    strangers: Budget,
    last_warning: Mutex<Option<Instant>>,
}

impl Gate {
    pub fn new(allowed_uids: &[u32]) -> Self {
        let budget = |connections, calls| Budget {
            connections: Arc::new(Semaphore::new(connections)),
            calls: Arc::new(Semaphore::new(calls)),
        };
        Self {
            allowed_uids: allowed_uids.to_vec(),
            root: budget(MOST_CONNECTIONS, MOST_CALLS),
            allowed: budget(MOST_CONNECTIONS, MOST_CALLS),
            strangers: budget(MOST_CONNECTIONS_OF_STRANGERS, 0),
            last_warning: Mutex::default(),
        }
    }

    /// Accepts connections for ever, and closes at once those that are over their budget.
    pub fn accept(
        self: &Arc<Self>,
        listener: UnixListener,
    ) -> ReceiverStream<io::Result<AnyAuthority<Peer>>> {
        let (accepted, connections) = mpsc::channel(1);
        let gate = Arc::clone(self);
        tokio::spawn(async move {
            while !accepted.is_closed() {
                match listener.accept().await.and_then(|(stream, _)| gate.meet(stream)) {
                    Ok(Some(peer)) => drop(accepted.send(Ok(AnyAuthority::new(peer))).await),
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
        let uid = request.extensions().get::<Uid>().map_or(u32::MAX, |uid| uid.0);
        let budget = self.budget(uid).ok_or_else(|| {
            Status::permission_denied(format!(
                "uid {uid} may not call the agent. Call as root, or add it to allowed_uids in the agent's config."
            ))
        })?;
        let slot = Arc::clone(&budget.calls).try_acquire_owned().map_err(|_| {
            Status::unavailable(format!(
                "{MOST_CALLS} calls are under way, which is the limit; try again."
            ))
        })?;
        request.extensions_mut().insert(Caller { uid, _slot: Arc::new(slot) });
        Ok(request)
    }

    fn meet(&self, stream: UnixStream) -> io::Result<Option<Peer>> {
        let uid = stream.peer_cred()?.uid();
        let budget = self.budget(uid).unwrap_or(&self.strangers);
        let slot = Arc::clone(&budget.connections).try_acquire_owned().ok();
        if slot.is_none() {
            self.warn(uid, "closed a connection, as its caller has too many");
        } else if self.budget(uid).is_none() {
            self.warn(uid, "a uid that is not in allowed_uids has connected");
        }
        Ok(slot.map(|slot| Peer { stream, uid: Uid(uid), _slot: slot }))
    }

    /// Any local user can connect, and must not be able to fill the log.
    fn warn(&self, uid: u32, what: &str) {
        let mut last = lock(&self.last_warning);
        if last.is_none_or(|last| last.elapsed() > BETWEEN_WARNINGS) {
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

/// A connection. It counts against its caller's budget until it closes.
pub struct Peer {
    stream: UnixStream,
    uid: Uid,
    _slot: OwnedSemaphorePermit,
}

impl Connected for Peer {
    type ConnectInfo = Uid;

    fn connect_info(&self) -> Uid {
        self.uid
    }
}

impl AsyncRead for Peer {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Peer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
