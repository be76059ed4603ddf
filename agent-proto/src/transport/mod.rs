//! gRPC over Unix sockets.

mod authority;
mod calls;
mod error;
mod frame;
mod limited;
mod rewrite;

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint};

pub use authority::AuthorityRewriter;
pub use error::TransportError;
pub use limited::{ConnectionInfo, LimitedStream};

#[deprecated(note = "renamed to `AuthorityRewriter`")]
pub type AnyAuthority<S> = AuthorityRewriter<S>;

/// A channel that connects at its first call, and again whenever the connection is lost.
pub fn channel(socket: &Path) -> Channel {
    let socket = socket.to_owned();
    let connect = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { tokio::net::UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    // The connector ignores this address; it only becomes the `:authority`.
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect)
}

/// Listens at `path`, with the permission bits `mode`. Replaces a socket that a dead process left
/// behind, but neither a live one nor any other kind of file.
pub fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            let reason = "a file that is not a socket is in the way; move it, or use another path";
            return Err(io::Error::new(ErrorKind::AlreadyExists, reason));
        }
        if UnixStream::connect(path).is_ok() {
            let reason = "another process is listening there; stop it, or use another path";
            return Err(io::Error::new(ErrorKind::AddrInUse, reason));
        }
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_socket_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("a.sock");
        let live = listen(&socket, 0o600).unwrap();
        assert_eq!(listen(&socket, 0o600).unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(live);
        listen(&socket, 0o600).unwrap();

        let file = dir.path().join("notes");
        fs::write(&file, "keep").unwrap();
        assert_eq!(listen(&file, 0o600).unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(fs::read(&file).unwrap(), b"keep");
    }
}
