//! CSI's Identity service.

use std::sync::{Mutex, PoisonError};

use blockagent_csi::csi;
use tonic::{Request, Response, Status};

use crate::driver::Driver;
use crate::translate::service_capabilities;

/// Logs why Probe answers "not ready", once for each reason: a waiting sidecar asks every second.
#[derive(Default)]
pub struct ProbeLog {
    last_reason: Mutex<Option<String>>,
}

impl ProbeLog {
    fn record(&self, reason: Option<&str>) {
        let mut last_reason = self.last_reason.lock().unwrap_or_else(PoisonError::into_inner);
        if last_reason.as_deref() == reason {
            return;
        }
        match reason {
            Some(reason) => tracing::warn!(?reason, "Probe: not ready"),
            None => tracing::info!("Probe: ready"),
        }
        *last_reason = reason.map(str::to_owned);
    }
}

#[tonic::async_trait]
impl csi::identity_server::Identity for Driver {
    async fn get_plugin_info(
        &self,
        _: Request<csi::GetPluginInfoRequest>,
    ) -> Result<Response<csi::GetPluginInfoResponse>, Status> {
        Ok(Response::new(csi::GetPluginInfoResponse {
            name: self.settings.backend.driver_name().to_owned(),
            vendor_version: env!("CARGO_PKG_VERSION").to_owned(),
            ..Default::default()
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<csi::GetPluginCapabilitiesRequest>,
    ) -> Result<Response<csi::GetPluginCapabilitiesResponse>, Status> {
        let capabilities = service_capabilities::plugin(&self.settings);
        Ok(Response::new(csi::GetPluginCapabilitiesResponse { capabilities }))
    }

    /// Never fails: a sidecar exits on an error, but waits for a driver that is not ready.
    async fn probe(
        &self,
        request: Request<csi::ProbeRequest>,
    ) -> Result<Response<csi::ProbeResponse>, Status> {
        let (call, _) = self.agent.begin(request);
        let result = call.probe(self.settings.backend).await;
        self.probe_log.record(result.as_ref().err().map(Status::message));
        Ok(Response::new(result.unwrap_or(csi::ProbeResponse { ready: Some(false) })))
    }
}
