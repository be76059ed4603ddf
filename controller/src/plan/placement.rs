//! A restore or a clone can be made only on its source's node, which the scheduler does not know.

use std::collections::HashMap;

use blockagent_proto::size::Size;

use super::{Action, Change, Plan, View};
use crate::cluster::{Claim, Pod};

pub fn plan<'a>(view: &View<'a>, plan: &mut Plan<'a>) {
    let cluster = view.cluster;
    let mut room = HashMap::<&str, HashMap<&str, u64>>::new();
    for capacity in cluster.capacities.values() {
        // While a shim's pod is replaced, a node can have two.
        let bytes = room.entry(&capacity.class).or_default().entry(&capacity.node).or_default();
        *bytes = capacity.bytes.max(*bytes);
    }
    for claim in cluster.pending_claims() {
        let room = room.get(claim.class.as_str());
        match cluster.source_node(claim) {
            Some(node) => place(view, claim, node, room, plan),
            None => check_pool(view, claim, room, plan),
        }
    }
    for pod in cluster.pods.values() {
        check_pod(view, pod, plan);
    }
}

/// No other node can serve the claim, so it is sent even to one that cannot do so now. There it
/// waits, where it would otherwise go round every node in the cluster.
fn place<'a>(
    view: &View<'a>,
    claim: &'a Claim,
    id: &'a str,
    room: Option<&HashMap<&str, u64>>,
    plan: &mut Plan<'a>,
) {
    let (target, name) = (&claim.meta, view.node_name(id));
    if claim.selected_node.as_deref() != Some(name) {
        let message = format!("Selected node {name}, which holds this claim's source.");
        plan.actions.push(Action {
            target,
            change: Change::SelectNode(name),
            message,
            lost_node: None,
        });
    }
    let Some(node) = view.node(id) else {
        let message = format!(
            "The source is on node {name}, which is no longer in the cluster. Bring the node back \
             under that name, or delete this claim and use another source."
        );
        return plan.report(target, "SourceNodeGone", id, message);
    };
    if node.is_cordoned {
        let message = format!(
            "The source is on node {name}, which is cordoned, and no other node can run this \
             claim's pod. To let it start, run: kubectl uncordon {name}"
        );
        plan.report(target, "SourceNodeCordoned", id, message);
    }
    let free = room.and_then(|room| node.ids().find_map(|id| room.get(id)));
    if free.is_some_and(|&free| free < claim.bytes) {
        let message = format!(
            "The source is on node {name}, which has no room for {} of StorageClass {}. Free some \
             space there; `blockctl pools` on the node shows how much it has.",
            Size(claim.bytes),
            claim.class
        );
        plan.report(target, "SourceNodeFull", id, message);
    }
}

/// A node that lacks a pool reports no room in it, so the scheduler calls a mistyped name "not
/// enough free storage".
fn check_pool<'a>(
    view: &View<'a>,
    claim: &'a Claim,
    room: Option<&HashMap<&str, u64>>,
    plan: &mut Plan<'a>,
) {
    let Some(class) = view.cluster.class(&claim.class) else { return };
    if !class.pool_parameters.is_empty()
        && room.is_some_and(|room| room.values().all(|&free| free == 0))
    {
        let message = format!(
            "No node has any room for StorageClass {}, which asks for {}. Either no node has such a \
             pool, or all that do are full; `blockctl pools` on a node lists its pools.",
            claim.class,
            class.pool_parameters.join(" and ")
        );
        plan.report(&claim.meta, "NoMatchingPool", "", message);
    }
}

fn check_pod<'a>(view: &View<'a>, pod: &'a Pod, plan: &mut Plan<'a>) {
    let cluster = view.cluster;
    let mut places = pod.claims.iter().filter_map(|key| {
        let claim = cluster.claims.get(key)?;
        let node = match claim.volume {
            Some(_) => &cluster.volume_of(claim)?.node,
            None => cluster.class(&claim.class).and(cluster.source_node(claim))?,
        };
        Some((&key.name, view.node_name(node)))
    });
    let Some((claim, node)) = places.next() else { return };
    if let Some((other_claim, other_node)) = places.find(|(_, other)| *other != node) {
        let message = format!(
            "No node can run this pod: claim {claim} or its source is on node {node}, and claim \
             {other_claim} or its source is on node {other_node}. Use volumes and sources that \
             share a node."
        );
        plan.report(&pod.meta, "VolumesOnDifferentNodes", "", message);
    }
}
