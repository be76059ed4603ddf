//! `--http-endpoint`: a health check, and the agent's metrics for this backend's volumes. A cluster
//! scrapes these, so that the root daemon need not face the network.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use blockagent_proto::http::{self, Page};
use blockagent_proto::v1;
use tokio::net::TcpListener;

use crate::agent::call_agent;
use crate::driver::Driver;
use crate::registrar::Registrar;

/// Under Prometheus's default timeout, so that a scrape fails with a reason.
const AGENT_TIMEOUT: Duration = Duration::from_secs(8);

/// Listens, and serves in a task for as long as the shim runs.
pub async fn start(
    address: SocketAddr,
    driver: Arc<Driver>,
    registrar: Arc<Registrar>,
) -> io::Result<()> {
    // Every IPv6 address includes every IPv4 one. A kernel without IPv6 has only those.
    let bound = match TcpListener::bind(address).await {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    };
    let listener = bound.map_err(|error| {
        io::Error::other(format!("cannot listen at {address}: {error}; change --http-endpoint"))
    })?;
    tracing::info!(address = %listener.local_addr()?, "serving HTTP");
    tokio::spawn(http::serve(listener, move |path| page(path, driver.clone(), registrar.clone())));
    Ok(())
}

async fn page(path: String, driver: Arc<Driver>, registrar: Arc<Registrar>) -> Page {
    let call = driver.agent.with_timeout(AGENT_TIMEOUT);
    let page = match path.as_str() {
        "/healthz" => {
            let probe = call.probe(driver.settings.backend).await;
            probe.map(|_| registrar.last_error().map_or(Page::Healthy, Page::Unavailable))
        }
        "/metrics" => {
            let request = v1::GetMetricsRequest { kind: driver.settings.backend.kind().into() };
            call_agent!(call.get_metrics(request)).map(|reply| Page::Metrics(reply.text))
        }
        _ => Ok(Page::NotFound("Try /metrics or /healthz.")),
    };
    page.unwrap_or_else(|status| Page::Unavailable(status.message().to_owned()))
}
