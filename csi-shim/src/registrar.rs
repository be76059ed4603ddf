//! Registration with kubelet, in place of the node-driver-registrar sidecar.
//!
//! Kubelet registers every socket that it finds when it starts or sees appear, tries again after a
//! failure, and deregisters a socket that goes. So restarts on either side need nothing from us.

use std::io;
use std::path::Path;
use std::sync::Arc;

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

pub struct Registrar {
    info: PluginInfo,
    last_error: watch::Sender<Option<String>>,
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
        Ok(Self { info, last_error: watch::Sender::new(None) })
    }

    pub fn serve(
        self: Arc<Self>,
        dir: &Path,
        stopped: watch::Receiver<()>,
    ) -> io::Result<impl Future<Output = io::Result<()>> + use<>> {
        let path = dir.join(format!("{}-reg.sock", self.info.name));
        let routes = Routes::new(RegistrationServer::from_arc(self));
        let server = socket::serve(&path, routes, MAX_BUSY_CONNECTIONS, stopped)?;
        tracing::info!(socket = ?path, "waiting for kubelet");
        Ok(server)
    }

    /// Why kubelet's last attempt failed, if it did.
    pub fn last_error(&self) -> Option<String> {
        self.last_error.borrow().clone()
    }
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(self.info.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        let last_error = (!status.plugin_registered).then(|| {
            format!(
                "kubelet did not register the driver, and will try again: {:?}. If {} is not the \
                 CSI socket's path on the host, give that with --kubelet-registration-path",
                status.error, self.info.endpoint
            )
        });
        match &last_error {
            Some(last_error) => tracing::error!("{last_error}"),
            None => tracing::info!("registered with kubelet"),
        }
        self.last_error.send_replace(last_error);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
