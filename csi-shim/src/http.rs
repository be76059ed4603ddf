//! `--http-endpoint`: a health check, and the agent's metrics for this backend's volumes. A cluster
//! scrapes these, so that the root daemon need not face the network.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use blockagent_proto::http::{self, Page};
use blockagent_proto::v1;

use crate::agent::call_agent;
use crate::driver::Driver;
use crate::registrar::Registrar;

/// Under Prometheus's default timeout, so that a scrape fails with a reason.
const AGENT_TIMEOUT: Duration = Duration::from_secs(8);

/// Refusing to start would stop the node's mounts, and plain HTTP would expose what TLS was to hide.
pub const NO_TLS: &str = "/metrics is off: the shim cannot serve TLS, which --metrics-cert-file and \
    --metrics-key-file ask for. Leave them out to serve plain HTTP, on loopback behind a TLS proxy \
    if need be";

/// Listens, and serves in a task for as long as the shim runs.
pub async fn start(
    address: SocketAddr,
    metrics_need_tls: bool,
    driver: Arc<Driver>,
    registrar: Arc<Registrar>,
) -> io::Result<()> {
    let listener = http::bind_endpoint(address).await?;
    tracing::info!(address = %listener.local_addr()?, "serving HTTP");
    let page = move |path| page(path, metrics_need_tls, driver.clone(), registrar.clone());
    tokio::spawn(http::serve(listener, page));
    Ok(())
}

async fn page(
    path: String,
    metrics_need_tls: bool,
    driver: Arc<Driver>,
    registrar: Arc<Registrar>,
) -> Page {
    let call = driver.agent.with_timeout(AGENT_TIMEOUT);
    let page = match path.as_str() {
        "/healthz" => {
            let probe = call.probe(driver.settings.backend).await;
            probe.map(|_| registrar.last_error().map_or(Page::Healthy, Page::Unavailable))
        }
        "/metrics" if metrics_need_tls => Ok(Page::Unavailable(NO_TLS.to_owned())),
        "/metrics" => {
            let request = v1::GetMetricsRequest { kind: driver.settings.backend.kind().into() };
            call_agent!(call.get_metrics(request)).map(|reply| Page::Metrics(reply.text))
        }
        _ => Ok(Page::NotFound("Try /metrics or /healthz.")),
    };
    page.unwrap_or_else(|status| Page::Unavailable(status.message().to_owned()))
}
