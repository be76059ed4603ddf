//! Removes the taint that keeps pods off a new node until its volumes can be mounted.

use std::env;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::attach_limit::AttachLimit;
use super::cluster::{self, Cluster};
use crate::agent::Agent;
use crate::settings::Backend;

const TAINT: &str = "ebs.csi.aws.com/agent-not-ready";

/// A provisioner can add the taint after the node, and this pod, have started.
const WATCH_DURATION: Duration = Duration::from_secs(600);
const INITIAL_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Pods wait for the taint to go, so poll more often while it is there.
const MAX_POLL_INTERVAL_WHILE_TAINTED: Duration = Duration::from_secs(4);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
const AGENT_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn remove_startup_taint(cluster: Cluster, agent: Agent, limit: AttachLimit) {
    // As in the EBS plugin, any value turns it off, even `false`.
    if env::var_os("DISABLE_TAINT_WATCHER").is_some_and(|value| !value.is_empty()) {
        tracing::info!("DISABLE_TAINT_WATCHER is set, so the taint {TAINT} is left alone");
        return;
    }
    let (started, mut interval, mut last_warning) = (Instant::now(), INITIAL_POLL_INTERVAL, None);
    loop {
        let (max_interval, warning) = match try_remove_taint(&cluster, &agent, limit).await {
            Ok(None) if started.elapsed() > WATCH_DURATION => return,
            Ok(None) => (MAX_POLL_INTERVAL, None),
            Ok(Some(why)) => {
                (MAX_POLL_INTERVAL_WHILE_TAINTED, Some(format!("keeping the taint {TAINT}: {why}")))
            }
            Err(error) => {
                (MAX_POLL_INTERVAL, Some(format!("to remove any start-up taint: {error}")))
            }
        };
        if let Some(warning) = warning.as_ref().filter(|_| warning != last_warning) {
            tracing::warn!("{warning}");
        }
        last_warning = warning;
        tokio::time::sleep(interval.min(max_interval)).await;
        interval = (interval * 2).min(MAX_POLL_INTERVAL);
    }
}

/// Says why the taint has to stay, or `None` if the node is without it now.
async fn try_remove_taint(
    cluster: &Cluster,
    agent: &Agent,
    limit: AttachLimit,
) -> Result<Option<String>, cluster::Error> {
    let taints = cluster.node().await?.spec.taints;
    let kept: Vec<&Value> = taints.iter().filter(|taint| taint["key"] != TAINT).collect();
    if kept.len() == taints.len() {
        return Ok(None);
    }
    // Until the count is there, the scheduler takes the node to have room for any number.
    let limited = !limit.is_unlimited();
    let entry = cluster.registration().await?;
    if !entry.is_some_and(|entry| !limited || entry["allocatable"]["count"].is_number()) {
        return Ok(Some("kubelet has not registered the driver yet".to_owned()));
    }
    if let Err(status) = agent.with_timeout(AGENT_TIMEOUT).probe(Backend::Ebs).await {
        return Ok(Some(status.message().to_owned()));
    }
    // The test fails the patch if someone else has changed the list, rather than undo their change.
    let patch = json!([
        {"op": "test", "path": "/spec/taints", "value": taints},
        {"op": "replace", "path": "/spec/taints", "value": kept},
    ]);
    if let Err(error) = cluster.patch_node(&patch).await {
        return Ok(Some(error.to_string()));
    }
    tracing::info!("removed the taint {TAINT}");
    Ok(None)
}
