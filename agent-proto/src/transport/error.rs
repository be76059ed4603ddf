//! Distinguishes the agent's own errors from the statuses that tonic generates when no reply comes.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::path::Path;

use tonic::{Code, Status};

/// Why a call got no reply. After `TimedOut` or `Lost`, the agent may still have carried it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportError {
    NoSocket,
    NotListening,
    Forbidden,
    BadPath,
    TimedOut,
    Lost,
}

impl TransportError {
    /// Returns `None` if the agent itself sent this status.
    pub fn from_status(status: &Status) -> Option<Self> {
        let message = status.message();
        if status.code() == Code::Cancelled && message == tonic::TimeoutExpired(()).to_string() {
            return Some(Self::TimedOut);
        }
        // Only a status made on this side of the socket has a cause.
        if let Some(cause) = status.source() {
            let mut causes = std::iter::successors(Some(cause), |&cause| cause.source());
            let io = causes.find_map(|cause| cause.downcast_ref::<io::Error>());
            return Some(match io.map(io::Error::kind) {
                Some(ErrorKind::NotFound) => Self::NoSocket,
                Some(ErrorKind::ConnectionRefused) => Self::NotListening,
                Some(ErrorKind::PermissionDenied) => Self::Forbidden,
                Some(ErrorKind::InvalidInput | ErrorKind::NotADirectory) => Self::BadPath,
                _ => Self::Lost,
            });
        }
        // A truncated reply gives a status with no source. The agent itself sends none of these.
        let truncated = match status.code() {
            Code::Unknown | Code::Cancelled => true,
            Code::Internal => {
                ["Missing response message", "Unexpected EOF", "protocol error", "h2 protocol"]
                    .iter()
                    .any(|start| message.starts_with(start))
            }
            _ => false,
        };
        truncated.then_some(Self::Lost)
    }

    #[deprecated(note = "renamed to `from_status`")]
    pub fn of(status: &Status) -> Option<Self> {
        Self::from_status(status)
    }

    /// Says what happened, and what to do about it. `flag` is the calling program's command-line
    /// flag for the socket's path.
    pub fn explain(self, socket: &Path, flag: &str) -> String {
        format!("{}. {}.", self.cause(socket), self.fix(flag))
    }

    fn cause(self, socket: &Path) -> String {
        let why = match self {
            Self::NoSocket => "there is no such socket",
            Self::NotListening => "nothing is listening there",
            Self::Forbidden => "permission denied",
            Self::BadPath => "that path cannot be a socket's",
            Self::TimedOut => "it did not answer in time",
            Self::Lost => "the connection broke before it answered",
        };
        format!("cannot reach blockagent at {}: {why}", socket.display())
    }

    fn fix(self, flag: &str) -> String {
        match self {
            Self::NoSocket | Self::NotListening => format!(
                "Start the agent on this node (systemctl start blockagent), or name its socket \
                 with {flag}"
            ),
            Self::Forbidden => {
                "Let this user write to the socket and enter every folder above it".to_owned()
            }
            Self::BadPath => format!("Give {flag} the socket's own path, of at most 107 bytes"),
            Self::TimedOut | Self::Lost => {
                "Repeat the call, which is safe; if it fails again, see journalctl -u blockagent"
                    .to_owned()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;
    use crate::v1::GetNodeStatusRequest;

    async fn call(socket: &Path) -> Option<TransportError> {
        let mut request = tonic::Request::new(GetNodeStatusRequest::default());
        request.set_timeout(std::time::Duration::from_secs(1));
        TransportError::from_status(
            &crate::client(socket).get_node_status(request).await.unwrap_err(),
        )
    }

    #[tokio::test]
    async fn each_way_of_getting_no_answer_is_told_apart() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("a.sock");
        assert_eq!(call(&socket).await, Some(TransportError::NoSocket));
        assert_eq!(call(&dir.path().join("x".repeat(200))).await, Some(TransportError::BadPath));

        let listener = tokio::net::UnixListener::bind(&socket).unwrap();
        let hang_up = async { listener.accept().await.unwrap().0.read_u8().await.unwrap() };
        assert_eq!(tokio::join!(call(&socket), hang_up).0, Some(TransportError::Lost));
        assert_eq!(call(&socket).await, Some(TransportError::TimedOut));
        drop(listener);
        assert_eq!(call(&socket).await, Some(TransportError::NotListening));
    }

    #[test]
    fn a_reply_that_stops_short_is_not_taken_for_the_agents_own() {
        let cases = [
            (Status::internal("Missing response message."), Some(TransportError::Lost)),
            (Status::unknown("transport error"), Some(TransportError::Lost)),
            (Status::cancelled("operation was canceled"), Some(TransportError::Lost)),
            (Status::internal("vol-1: mkfs.xfs failed"), None),
            (Status::unavailable("vol-1: still in use"), None),
            (Status::deadline_exceeded("vol-1: still copying"), None),
        ];
        for (status, expected) in cases {
            assert_eq!(TransportError::from_status(&status), expected, "{status}");
        }
    }
}
