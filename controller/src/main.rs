//! `blockagent-controller` sends restores and clones to their source's node, and cleans up after
//! nodes that are gone. It calls only the API server, and keeps no state that a restart needs.
//!
//! `watch` keeps a `Cluster` current, `plan` decides from it, and `runner` carries the plan out.

#![forbid(unsafe_code)]

mod api;
mod cluster;
mod crash;
mod flags;
mod grace;
mod metrics;
mod pacing;
mod plan;
mod runner;
mod watch;

use std::error::Error;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use blockagent_proto::http;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::api::Api;
use crate::flags::Flags;
use crate::metrics::Metrics;
use crate::runner::Runner;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .with_ansi(io::stderr().is_terminal())
        .init();
    match serve(flags).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(flags: Flags) -> Result<(), Box<dyn Error>> {
    // A container's first process ignores a signal that it does not handle.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let api = Api::new(flags.kubeconfig.as_deref()).await?;
    let metrics = Metrics::new();
    if let Some(address) = flags.http_endpoint {
        let listener = http::bind_endpoint(address).await?;
        tracing::info!(address = %listener.local_addr()?, "serving HTTP");
        let metrics = metrics.clone();
        tokio::spawn(http::serve(listener, move |path| std::future::ready(metrics.page(&path))));
    }
    let grace_period = flags.node_loss_grace_period;
    tracing::info!(
        version = %env!("CARGO_PKG_VERSION"),
        node_loss_grace_period = %humantime::format_duration(grace_period),
        "reading the cluster"
    );
    let updates = watch::start(&api);
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = Runner::new(api, metrics, grace_period).run(updates) => {}
    }
    tracing::info!("stopping; volumes and running pods are not affected");
    Ok(())
}
