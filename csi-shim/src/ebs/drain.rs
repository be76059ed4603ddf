//! `pre-stop-hook`. If the shim stopped before the other pods of a draining node, their volumes
//! could not be unmounted, and the controller would wait minutes before detaching them by force.

use std::time::Duration;

use super::cluster::{Cluster, Error, NodeSpec};

/// What kubectl, the cluster autoscaler and two generations of Karpenter put on a node they drain.
const DRAIN_TAINTS: [&str; 4] = [
    "node.kubernetes.io/unschedulable",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
];
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Has no deadline of its own: kubelet ends the hook with the pod's grace period.
pub async fn wait_for_detach(cluster: &Cluster) -> Result<(), Error> {
    match retry_api_errors(async || cluster.node().await).await {
        Ok(node) if !is_draining(&node.spec) => {
            tracing::info!("the node is not draining, so there is nothing to wait for");
            Ok(())
        }
        // A node that is already deleted is on its way out too.
        Ok(_) | Err(Error::NoNode(_)) => {
            retry_api_errors(async || wait_for_no_attachments(cluster).await).await
        }
        Err(error) => Err(error),
    }
}

/// Repeats `attempt` for as long as the API server fails. A hook that gave up would stop the shim.
async fn retry_api_errors<T>(attempt: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match attempt().await {
            Err(error @ Error::Failed(..)) => tracing::warn!("{error}; trying again"),
            result => return result,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn is_draining(node: &NodeSpec) -> bool {
    let mut keys = node.taints.iter().filter_map(|taint| taint["key"].as_str());
    node.unschedulable || keys.any(|key| DRAIN_TAINTS.contains(&key))
}

/// A list reads the whole cluster's attachments, so between lists it polls one at a time.
async fn wait_for_no_attachments(cluster: &Cluster) -> Result<(), Error> {
    loop {
        let names = cluster.attachments().await?;
        if names.is_empty() {
            tracing::info!("no volume is attached");
            return Ok(());
        }
        tracing::info!(attachments = ?names, "waiting for volumes to be detached");
        for name in &names {
            while cluster.has_attachment(name).await? {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }
}
