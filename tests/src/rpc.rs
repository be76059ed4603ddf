//! Blocking gRPC calls over a Unix socket.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use tokio::runtime::Runtime;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use crate::WAIT_TIMEOUT;
use crate::csi::controller_client::ControllerClient;
use crate::csi::identity_client::IdentityClient;
use crate::csi::node_client::NodeClient;

pub use blockagent_proto::Client as AgentClient;

/// Makes each call on a new connection, as kubelet does. A call is a request and the client's
/// method for it: `socket.node(request, NodeClient::node_get_info)`.
#[derive(Clone, Debug)]
pub struct Socket {
    pub path: PathBuf,
    pub deadline: Duration,
}

impl Socket {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), deadline: WAIT_TIMEOUT }
    }

    /// The same socket, with another deadline for each call.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline, ..self.clone() }
    }

    pub fn identity<Q, R>(
        &self,
        request: Q,
        method: impl AsyncFnOnce(&mut IdentityClient<Channel>, Request<Q>) -> Reply<R>,
    ) -> Result<R, Status> {
        self.call(IdentityClient::new, request, method)
    }

    pub fn controller<Q, R>(
        &self,
        request: Q,
        method: impl AsyncFnOnce(&mut ControllerClient<Channel>, Request<Q>) -> Reply<R>,
    ) -> Result<R, Status> {
        self.call(ControllerClient::new, request, method)
    }

    pub fn node<Q, R>(
        &self,
        request: Q,
        method: impl AsyncFnOnce(&mut NodeClient<Channel>, Request<Q>) -> Reply<R>,
    ) -> Result<R, Status> {
        self.call(NodeClient::new, request, method)
    }

    pub fn agent<Q, R>(
        &self,
        request: Q,
        method: impl AsyncFnOnce(&mut AgentClient, Request<Q>) -> Reply<R>,
    ) -> Result<R, Status> {
        self.call(AgentClient::new, request, method)
    }

    /// A call to any service.
    pub fn call<C, Q, R>(
        &self,
        client: fn(Channel) -> C,
        request: Q,
        method: impl AsyncFnOnce(&mut C, Request<Q>) -> Reply<R>,
    ) -> Result<R, Status> {
        let mut request = Request::new(request);
        request.set_timeout(self.deadline);
        // A thread keeps its runtime, as kubelet does, unless the connection would linger in it.
        thread_local!(static IDLE: Cell<Option<Runtime>> = const { Cell::new(None) });
        let runtime = IDLE.take().unwrap_or_else(runtime);
        let is_idle = || runtime.metrics().num_alive_tasks() == 0;
        let reply = runtime.block_on(async {
            let mut client = client(blockagent_proto::transport::channel(&self.path));
            let reply = method(&mut client, request).await.map(Response::into_inner);
            drop(client);
            for _ in (0..8).take_while(|_| !is_idle()) {
                tokio::task::yield_now().await;
            }
            reply
        });
        IDLE.set(is_idle().then_some(runtime));
        reply
    }
}

type Reply<R> = Result<Response<R>, Status>;

pub(crate) fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
