//! Registration with kubelet, in place of the node-driver-registrar sidecar.
//!
//! Kubelet registers every socket that it finds when it starts or sees appear, and deregisters a
//! socket that goes. So restarts on either side need nothing from us. But before 1.36 it takes a
//! failed registration for done, and only a new socket makes it try again.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use blockagent_csi::registration::registration_server::{Registration, RegistrationServer};
use blockagent_csi::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::settings::Backend;
use crate::socket;

/// Only kubelet calls, and each answer is immediate.
const MAX_BUSY_CONNECTIONS: usize = 16;

const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// After this long with no result, kubelet has missed the socket or its notification was lost. It
/// allows NodeGetInfo two minutes, and its own back-off is about as long.
const RESULT_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Default)]
enum Phase {
    /// The socket is new, or kubelet has called GetInfo.
    #[default]
    AwaitingResult,
    Failed,
    Registered,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// How often the socket has been made again since the last success.
    retries: u32,
    last_error: Option<String>,
}

pub struct Registrar {
    info: PluginInfo,
    state: watch::Sender<State>,
    result_timeout: Duration,
}

impl Registrar {
    /// `endpoint` is the CSI socket as kubelet sees it.
    pub fn new(backend: Backend, endpoint: &Path) -> io::Result<Self> {
        let info = PluginInfo {
            r#type: "CSIPlugin".to_owned(),
            name: backend.driver_name().to_owned(),
            endpoint: std::path::absolute(endpoint)?.to_string_lossy().into_owned(),
            supported_versions: vec!["1.0.0".to_owned()],
        };
        Ok(Self { info, state: watch::Sender::default(), result_timeout: RESULT_TIMEOUT })
    }

    /// Listens at once. The future serves until the sender of `stopped` is dropped.
    pub fn serve(
        self: Arc<Self>,
        dir: &Path,
        stopped: watch::Receiver<()>,
    ) -> io::Result<impl Future<Output = io::Result<()>> + use<>> {
        let path = dir.join(format!("{}-reg.sock", self.info.name));
        let routes = Routes::new(RegistrationServer::from_arc(self.clone()));
        let listen = move || {
            socket::serve(&path, routes.clone(), MAX_BUSY_CONNECTIONS, stopped.clone())
                .inspect(|_| tracing::info!(socket = ?path, "waiting for kubelet"))
        };
        let mut server = listen()?;
        Ok(async move {
            loop {
                // Dropping the server removes its socket.
                tokio::select! {
                    ended = server => return ended,
                    () = self.wait_until_retry_is_due() => self.begin_retry(),
                }
                server = listen()?;
            }
        })
    }

    /// Each call from kubelet starts the wait again, so one that retries by itself is left to it.
    async fn wait_until_retry_is_due(&self) {
        let mut changes = self.state.subscribe();
        loop {
            let wait = match *changes.borrow_and_update() {
                State { phase: Phase::AwaitingResult, .. } => self.result_timeout,
                State { phase: Phase::Failed, retries, .. } => backoff(retries),
                State { phase: Phase::Registered, .. } => Duration::MAX,
            };
            if tokio::time::timeout(wait, changes.changed()).await.is_err() {
                return;
            }
        }
    }

    fn begin_retry(&self) {
        self.state.send_modify(|state| {
            if let Phase::AwaitingResult = state.phase {
                let error = format!(
                    "kubelet has not reported on the registration in {:?}. Check that it runs, and \
                     that --registration-dir is beneath its plugins_registry",
                    self.result_timeout
                );
                tracing::warn!("{error}");
                state.last_error = Some(error);
            }
            state.phase = Phase::AwaitingResult;
            state.retries = state.retries.saturating_add(1);
            tracing::info!(retry = state.retries, "making the registration socket again");
        });
    }

    /// Why the last attempt failed, if it did.
    pub fn last_error(&self) -> Option<String> {
        self.state.borrow().last_error.clone()
    }
}

fn backoff(retries: u32) -> Duration {
    INITIAL_BACKOFF.saturating_mul(2_u32.saturating_pow(retries)).min(MAX_BACKOFF)
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        self.state.send_modify(|state| state.phase = Phase::AwaitingResult);
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        self.state.send_modify(|state| {
            if status.plugin_registered {
                tracing::info!("registered with kubelet");
                *state = State { phase: Phase::Registered, retries: 0, last_error: None };
                return;
            }
            let error = format!(
                "kubelet did not register the driver: {:?}. If {} is not the CSI socket's path on \
                 the host, give that with --kubelet-registration-path",
                status.error, self.info.endpoint
            );
            tracing::error!(retry_in = ?backoff(state.retries), "{error}");
            state.phase = Phase::Failed;
            state.last_error = Some(error);
        });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[cfg(test)]
#[path = "registrar_tests.rs"]
mod tests;
