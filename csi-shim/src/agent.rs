//! The agent's client. It forwards each CSI call's deadline, and maps errors to CSI status codes.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blockagent_csi::csi;
use blockagent_proto::transport::TransportError;
use blockagent_proto::{Client, deadline, v1};
use tonic::{Request, Response, Status};

use crate::settings::Backend;
use crate::translate::{field, reply};

#[derive(Clone)]
pub struct Agent {
    socket: PathBuf,
    client: Client,
}

impl Agent {
    /// Connects at the first call, and again at the first call after the agent restarts.
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.to_owned(), client: blockagent_proto::client(socket) }
    }

    /// Starts on a CSI request. Its deadline covers every call made through the result.
    pub fn begin<T>(&self, request: Request<T>) -> (Call<'_>, T) {
        let allowed = deadline::time_to_answer(request.metadata());
        let due = allowed.and_then(|allowed| Instant::now().checked_add(allowed));
        (Call { agent: self, client: self.client.clone(), due }, request.into_inner())
    }

    /// For the shim's own calls, which no caller gave a deadline.
    pub fn with_timeout(&self, allowed: Duration) -> Call<'_> {
        Call { agent: self, client: self.client.clone(), due: Some(Instant::now() + allowed) }
    }
}

/// `call_agent!(call.stage_volume(message))` calls the agent and gives its reply.
macro_rules! call_agent {
    ($call:ident . $rpc:ident ($message:expr)) => {
        $call.send($message, |mut client, request| async move { client.$rpc(request).await }).await
    };
}
pub(crate) use call_agent;

pub struct Call<'a> {
    agent: &'a Agent,
    client: Client,
    due: Option<Instant>,
}

impl Call<'_> {
    /// Sends `message` through `rpc`, which picks the client's method.
    pub async fn send<Q, R, F>(
        &self,
        message: Q,
        rpc: impl FnOnce(Client, Request<Q>) -> F,
    ) -> Result<R, Status>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let mut request = Request::new(message);
        if let Some(due) = self.due {
            request.set_timeout(due.saturating_duration_since(Instant::now()).min(MAX_TIMEOUT));
        }
        let reply = rpc(self.client.clone(), request).await;
        reply.map(Response::into_inner).map_err(|status| to_csi_status(&status, &self.agent.socket))
    }

    /// Readies the call for a stage, or for a publish that repeats one.
    pub async fn for_stage(
        mut self,
        stage: Option<&v1::StageVolumeRequest>,
    ) -> Result<Self, Status> {
        if stage.is_some_and(|it| it.encrypted) && !self.has(v1::Feature::Encryption).await? {
            let too_old = "this node's blockagent is too old for encryption; upgrade it";
            return Err(Status::failed_precondition(too_old));
        }
        if stage.is_some_and(|it| it.passphrase.is_some()) {
            // A connection's buffers are freed, and so wiped, only when it closes.
            self.client = blockagent_proto::client(&self.agent.socket);
        }
        Ok(self)
    }

    /// An agent without the feature would ignore the fields that ask for it.
    pub async fn has(&self, feature: v1::Feature) -> Result<bool, Status> {
        let status = call_agent!(self.get_node_status(v1::GetNodeStatusRequest::default()))?;
        Ok(status.features().any(|it| it == feature))
    }

    /// Fails unless the agent answers in time and can serve this backend's volumes.
    pub async fn probe(&self, backend: Backend) -> Result<csi::ProbeResponse, Status> {
        let due = self.due.unwrap_or_else(|| Instant::now() + DEFAULT_PROBE_TIMEOUT);
        let status =
            async { call_agent!(self.get_node_status(v1::GetNodeStatusRequest::default())) };
        // The request's own timeout does not cover the wait for a connection.
        let status = tokio::time::timeout_at(due.into(), status).await.map_err(|_| {
            let message = TransportError::TimedOut.explain(&self.agent.socket, "--agent-socket");
            Status::deadline_exceeded(message)
        })??;
        reply::probe(&status.checks, backend.kind())
    }
}

/// For a Probe that comes with no deadline.
const DEFAULT_PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// A caller can send a `grpc-timeout` so long that tonic would panic when encoding it again.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// With no answer, the work may still be done. Kubelet cleans up after UNAVAILABLE and
/// DEADLINE_EXCEEDED, but after tonic's UNKNOWN or INTERNAL it would assume nothing is mounted.
fn to_csi_status(status: &Status, socket: &Path) -> Status {
    // A new status, because CSI forbids details.
    let Some(error) = TransportError::from_status(status) else {
        return Status::new(status.code(), status.message());
    };
    let message = error.explain(socket, "--agent-socket");
    match error {
        TransportError::TimedOut => Status::deadline_exceeded(message),
        _ => Status::unavailable(message),
    }
}

/// Runs a CSI call that changes something, and logs its result. A request can hold secrets, in
/// its mount flags too, so only `subject`, its id or name, is logged.
pub async fn logged<T>(
    rpc: &'static str,
    subject: &str,
    work: impl Future<Output = Result<T, Status>>,
) -> Result<Response<T>, Status> {
    let started = Instant::now();
    let result = work.await;
    let (subject, ms) = (field::quote(subject), started.elapsed().as_millis());
    match &result {
        Ok(_) => tracing::info!(%subject, ms, "{rpc}"),
        // The message can quote a refused mount flag, and goes to the caller in any case.
        Err(status) if status.code() == tonic::Code::InvalidArgument => {
            tracing::warn!(%subject, ms, code = ?status.code(), "{rpc} failed");
        }
        Err(status) => {
            let (code, error) = (status.code(), status.message());
            tracing::warn!(%subject, ms, ?code, ?error, "{rpc} failed");
        }
    }
    result.map(Response::new)
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[test]
    fn no_answer_never_gets_a_code_that_kubelet_takes_as_final() {
        let cases = [
            (Status::unknown("transport error"), Code::Unavailable),
            (Status::cancelled("connection closed"), Code::Unavailable),
            (Status::internal("h2 protocol error: error reading a body"), Code::Unavailable),
            (Status::cancelled("Timeout expired"), Code::DeadlineExceeded),
        ];
        for (status, code) in cases {
            let relayed = to_csi_status(&status, Path::new("/run/a.sock"));
            assert_eq!(relayed.code(), code);
            assert!(relayed.message().contains("/run/a.sock"));
        }
    }

    #[test]
    fn the_agents_answer_passes_without_details() {
        let status = Status::with_details(Code::Internal, "vol-1: mkfs failed", "x".into());
        let relayed = to_csi_status(&status, Path::new("/run/a.sock"));
        assert_eq!((relayed.code(), relayed.message()), (Code::Internal, "vol-1: mkfs failed"));
        assert!(relayed.details().is_empty());
    }
}
