//! Lifts the taint that keeps pods off a new node until its volumes can be mounted.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::cluster::{self, Cluster};
use crate::agent::Agent;
use crate::settings::Backend;

const TAINT: &str = "ebs.csi.aws.com/agent-not-ready";

/// A provisioner can add the taint after the node, and this pod, have started.
const WATCH_FOR: Duration = Duration::from_secs(600);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// Pods wait for the taint to go, so look more often while it is there.
const LONGEST_PAUSE_TAINTED: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const AGENT_DEADLINE: Duration = Duration::from_secs(10);

/// `volume_limit` is what NodeGetInfo reports, where zero is no limit.
pub async fn remove_startup_taint(cluster: Cluster, agent: Agent, volume_limit: u32) {
    let (started, mut pause, mut last_said) = (Instant::now(), FIRST_PAUSE, None);
    loop {
        let (longest, news) = match attempt(&cluster, &agent, volume_limit).await {
            Ok(None) if started.elapsed() > WATCH_FOR => return,
            Ok(None) => (LONGEST_PAUSE, None),
            Ok(Some(why)) => {
                (LONGEST_PAUSE_TAINTED, Some(format!("keeping the taint {TAINT}: {why}")))
            }
            Err(error) => (LONGEST_PAUSE, Some(format!("to remove any start-up taint: {error}"))),
        };
        if let Some(news) = news.as_ref().filter(|_| news != last_said) {
            tracing::warn!("{news}");
        }
        last_said = news;
        tokio::time::sleep(pause.min(longest)).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Says why the taint has to stay, or `None` if the node is without it now.
async fn attempt(
    cluster: &Cluster,
    agent: &Agent,
    volume_limit: u32,
) -> Result<Option<String>, cluster::Error> {
    let taints = cluster.node().await?.spec.taints;
    let kept: Vec<&Value> = taints.iter().filter(|taint| taint["key"] != TAINT).collect();
    if kept.len() == taints.len() {
        return Ok(None);
    }
    // Until the count is there, the scheduler takes the node to have room for any number.
    let limited = volume_limit > 0;
    let entry = cluster.registration().await?;
    if !entry.is_some_and(|entry| !limited || entry["allocatable"]["count"].is_number()) {
        return Ok(Some("kubelet has not registered the driver yet".to_owned()));
    }
    if let Err(status) = agent.within(AGENT_DEADLINE).probe(Backend::Ebs).await {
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
