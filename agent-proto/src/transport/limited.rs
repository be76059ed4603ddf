//! A gRPC server's connection under a [`ConnectionLimit`](crate::connections::ConnectionLimit).

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

use super::AuthorityRewriter;
use super::calls::CallTracker;
use crate::connections::{ConnectionId, Slot};

/// Reports to its limit whether a call is in progress. Reads and writes fail once it is evicted.
pub struct LimitedStream {
    stream: AuthorityRewriter<UnixStream>,
    calls: CallTracker,
    slot: Slot,
}

/// tonic adds this to the extensions of each request.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionInfo {
    pub id: ConnectionId,
    /// The peer's uid, from `SO_PEERCRED`.
    pub uid: Option<u32>,
}

impl LimitedStream {
    /// For an authorized peer. Any `:authority` is accepted: see [`AuthorityRewriter`].
    pub fn new(stream: UnixStream, slot: Slot) -> Self {
        Self { stream: AuthorityRewriter::new(stream), calls: CallTracker::new(), slot }
    }

    /// For a peer whose calls will all be refused. Its header blocks go to h2 undecoded, and h2
    /// resets a request whose `:authority` is not a valid host.
    pub fn without_rewriting(stream: UnixStream, slot: Slot) -> Self {
        Self { stream: AuthorityRewriter::disabled(stream), calls: CallTracker::new(), slot }
    }

    fn check_slot(&self, cx: &Context<'_>) -> io::Result<()> {
        match self.slot.poll_evicted(cx) {
            Poll::Pending => Ok(()),
            Poll::Ready(()) => {
                Err(io::Error::new(ErrorKind::ConnectionAborted, "closed while idle, to make room"))
            }
        }
    }
}

impl AsyncRead for LimitedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), buf.filled().len());
        this.check_slot(cx)?;
        ready!(Pin::new(&mut this.stream).poll_read(cx, buf))?;
        this.calls.received(&buf.filled()[start..]);
        this.slot.set_activity(this.calls.activity());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for LimitedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.check_slot(cx)?;
        let written = ready!(Pin::new(&mut this.stream).poll_write(cx, buf))?;
        this.calls.sent(&buf[..written]);
        this.slot.set_activity(this.calls.activity());
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl Connected for LimitedStream {
    type ConnectInfo = ConnectionInfo;

    fn connect_info(&self) -> ConnectionInfo {
        let uid = self.stream.connect_info().peer_cred.map(|peer| peer.uid());
        ConnectionInfo { id: self.slot.id(), uid }
    }
}
