//! A server's connection that accepts any `:authority`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use super::rewrite::Rewriter;

const READ_BYTES: usize = 8 << 10;

/// Wraps an accepted stream, and shows the server `:authority: localhost` in every request.
///
/// On a Unix socket, kubelet's registration and gRPC's C core send the socket's percent-encoded
/// path there. h2 finds that malformed and resets the stream before any layer above can fix it.
pub struct AuthorityRewriter<S> {
    stream: S,
    rewriter: Option<Rewriter>,
    received: Vec<u8>,
    rewritten: Vec<u8>,
}

impl<S> AuthorityRewriter<S> {
    pub fn new(stream: S) -> Self {
        Self { rewriter: Some(Rewriter::new()), ..Self::disabled(stream) }
    }

    /// Passes every byte through unchanged, without parsing it.
    pub(super) fn disabled(stream: S) -> Self {
        Self { stream, rewriter: None, received: Vec::new(), rewritten: Vec::new() }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for AuthorityRewriter<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let Some(rewriter) = &mut this.rewriter else {
            return Pin::new(&mut this.stream).poll_read(cx, buf);
        };
        // Nothing more is read or rewritten until the server has taken what is ready, which is
        // what bounds both buffers.
        while this.rewritten.is_empty() {
            if this.received.is_empty() {
                let mut space = [0; READ_BYTES];
                let mut chunk = ReadBuf::new(&mut space);
                ready!(Pin::new(&mut this.stream).poll_read(cx, &mut chunk))?;
                if chunk.filled().is_empty() {
                    return Poll::Ready(Ok(()));
                }
                this.received.extend_from_slice(chunk.filled());
                // A request may hold a passphrase, and only the heap is wiped when it is freed.
                std::hint::black_box(chunk.filled_mut()).fill(0);
                std::hint::black_box(&space);
            }
            let used = rewriter.step(&this.received, &mut this.rewritten)?;
            this.received.drain(..used);
        }
        let count = buf.remaining().min(this.rewritten.len());
        buf.put_slice(this.rewritten.drain(..count).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for AuthorityRewriter<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl<S: Connected> Connected for AuthorityRewriter<S> {
    type ConnectInfo = S::ConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.stream.connect_info()
    }
}
