//! Serves gRPC on a Unix socket, and removes the socket afterwards.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockagent_proto::connections::ConnectionLimit;
use blockagent_proto::transport::{self, LimitedStream};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::Routes;
use tonic::transport::Server;

/// Whoever can connect acts with the shim's rights: root, and sidecars in the shim's group.
const MODE: u32 = 0o660;

struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // One that stays is replaced at the next start.
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Listens at once. The future serves until the sender of `stopped` is dropped. A new
/// connection waits while `max_busy` others have calls under way.
pub fn serve(
    path: &Path,
    routes: Routes,
    max_busy: usize,
    mut stopped: watch::Receiver<()>,
) -> io::Result<impl Future<Output = io::Result<()>> + use<>> {
    let listener = transport::listen(path, MODE).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::NotFound => "; make its folder first",
            ErrorKind::PermissionDenied => "; let this user write to its folder",
            ErrorKind::InvalidInput => "; use a path of at most 107 bytes",
            _ => "",
        };
        io::Error::other(format!("cannot listen at {}: {error}{fix}", path.display()))
    })?;
    let file = SocketFile(path.to_owned());
    let accepted = UnixListenerStream::new(UnixListener::from_std(listener)?);
    let limit = ConnectionLimit::new(max_busy);
    let connections = accepted.then(move |stream| {
        let limit = Arc::clone(&limit);
        async move { io::Result::Ok(LimitedStream::new(stream?, limit.admit().await)) }
    });
    let shutdown = async move {
        let _ = stopped.changed().await;
        // While we still listen, so that the file cannot yet be a successor's.
        drop(file);
    };
    let server = Server::builder().add_routes(routes);
    Ok(async {
        server.serve_with_incoming_shutdown(connections, shutdown).await.map_err(io::Error::other)
    })
}
