//! `blockagent-csi` translates CSI calls into the agent's. It keeps no state, touches no device
//! and needs no privilege.

#![forbid(unsafe_code)]

mod agent;
mod controller;
mod driver;
mod ebs;
mod flags;
mod health;
mod http;
mod identity;
mod node;
mod registrar;
mod settings;
mod socket;
mod translate;

use std::alloc::System;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use blockagent_csi::csi::controller_server::ControllerServer;
use blockagent_csi::csi::identity_server::IdentityServer;
use blockagent_csi::csi::node_server::NodeServer;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::service::Routes;
use zeroizing_alloc::ZeroAlloc;

use crate::agent::Agent;
use crate::driver::Driver;
use crate::ebs::{Cluster, NodeInfoSource};
use crate::flags::{Command, Flags};
use crate::identity::ProbeLog;
use crate::registrar::Registrar;
use crate::settings::Backend;

/// A passphrase passes through the buffers of the HTTP/2 and gRPC libraries, which wipe nothing.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

/// How long calls in progress get after a signal. The agent finishes their work regardless, and
/// the caller's retry collects the result.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Kubelet makes a connection for each call. With the shim's other sockets, this fits in the usual
/// limit of 1,024 descriptors.
const MAX_BUSY_CONNECTIONS: usize = 512;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    start_logging(&flags);
    let result = match (flags.command, &flags.endpoint) {
        (None | Some(Command::Node), Some(endpoint)) => serve(&flags, endpoint).await,
        _ => pre_stop_hook(&flags).await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn start_logging(flags: &Flags) {
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    if flags.logs_json() {
        log.json().flatten_event(true).init();
    } else {
        log.with_ansi(io::stderr().is_terminal()).init();
    }
}

async fn pre_stop_hook(flags: &Flags) -> io::Result<()> {
    let unnamed = || io::Error::other("set CSI_NODE_NAME, or --node-name, to this node's name");
    ebs::wait_for_detach(&Cluster::new(flags).ok_or_else(unnamed)?).await.map_err(io::Error::other)
}

async fn serve(flags: &Flags, endpoint: &Path) -> io::Result<()> {
    // Before any socket exists, so that no signal leaves one behind.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let settings = flags.settings().map_err(io::Error::other)?;
    let is_ebs = settings.backend == Backend::Ebs;
    let ebs = is_ebs.then(|| NodeInfoSource::new(flags)).transpose().map_err(io::Error::other)?;
    let agent = Agent::new(&flags.agent_socket);
    let driver = Arc::new(Driver { settings, agent, ebs, probe_log: ProbeLog::default() });
    if let ignored @ [_, ..] = &flags.ignored()[..] {
        tracing::info!("these flags have no effect: {}", ignored.join(" "));
    }
    if is_ebs {
        ebs::log_ignored_variables();
    }
    if flags.metrics_need_tls() {
        tracing::error!("{}", http::NO_TLS);
    }

    // Each server is a task that runs until `stop` is dropped. If one ends early, all do.
    let (stop, stopped) = watch::channel(());
    let mut servers = JoinSet::new();
    servers.spawn(socket::serve(
        endpoint,
        csi_routes(&driver),
        MAX_BUSY_CONNECTIONS,
        stopped.clone(),
    )?);
    tracing::info!(
        driver = %flags.backend().driver_name(),
        version = %env!("CARGO_PKG_VERSION"),
        ?endpoint,
        agent_socket = ?flags.agent_socket,
        "serving CSI"
    );
    let host_path = flags.kubelet_registration_path.as_deref().unwrap_or(endpoint);
    let registrar = Arc::new(Registrar::new(flags.backend(), host_path)?);
    if let Some(address) = flags.http_endpoint {
        http::start(address, flags.metrics_need_tls(), driver.clone(), registrar.clone()).await?;
    }
    // Last, since kubelet calls the CSI socket as soon as this one appears.
    if let Some(dir) = &flags.registration_dir {
        servers.spawn(registrar.serve(dir, stopped)?);
    }
    if let (Some(source), Some(cluster)) = (&driver.ebs, Cluster::new(flags)) {
        tokio::spawn(ebs::remove_startup_taint(cluster, driver.agent.clone(), source.attach_limit));
    }

    let result = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        Some(ended) = servers.join_next() => ended?,
    };
    tracing::info!("stopping; mounted volumes are not affected");
    drop(stop);
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, servers.join_all()).await;
    result
}

fn csi_routes(driver: &Arc<Driver>) -> Routes {
    let routes = Routes::new(IdentityServer::from_arc(driver.clone()))
        .add_service(NodeServer::from_arc(driver.clone()));
    match driver.settings.backend {
        Backend::Local => routes.add_service(ControllerServer::from_arc(driver.clone())),
        Backend::Disk | Backend::Ebs => routes,
    }
}
