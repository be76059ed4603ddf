//! A restore or a clone can be made only on its source's node, which the scheduler does not know.

use std::collections::HashMap;

use blockagent_proto::size::Size;

use super::{Action, Change, Plan, View};
use crate::cluster::{Claim, Meta, Node, Pod};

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
        match (cluster.source_node(claim), &claim.selected_node) {
            (Some(node), _) => place(view, claim, node, room, plan),
            // The source has been deleted, and no provisioner is left there to say so.
            (None, Some(node)) if claim.source.is_some() && view.node(node).is_none() => {
                report_gone(claim, node, plan);
            }
            (None, _) => check_pool(view, claim, room, plan),
        }
    }
    for pod in cluster.pods.values() {
        check_pod(view, pod, plan);
    }
}

/// No other node can serve the claim, so it is sent even to one that cannot do so now. A full
/// node releases it again, and so each placement there is another try.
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
    let Some(node) = view.node(id) else { return report_gone(claim, id, plan) };
    if node.is_cordoned {
        report_cordoned(target, claim, node, id, plan);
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

fn report_gone<'a>(claim: &'a Claim, id: &'a str, plan: &mut Plan<'a>) {
    let message = format!(
        "The source was on node {id}, which is no longer in the cluster. Bring the node back under \
         that name, or delete this claim and use another source."
    );
    plan.report(&claim.meta, "SourceNodeGone", id, message);
}

fn report_cordoned<'a>(
    target: &'a Meta,
    claim: &Claim,
    node: &Node,
    id: &'a str,
    plan: &mut Plan<'a>,
) {
    let message = format!(
        "Claim {claim} has to be on its source's node, {node}, which is cordoned. To let a pod use \
         it, run: kubectl uncordon {node}",
        claim = claim.meta.key.name,
        node = node.name
    );
    plan.report(target, "SourceNodeCordoned", id, message);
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
    let with_node = |key| {
        let claim = cluster.claims.get(key)?;
        let id = match claim.volume {
            Some(_) => &cluster.volume_of(claim)?.node,
            None => cluster.class(&claim.class).and(cluster.source_node(claim))?,
        };
        Some((claim, id))
    };
    let claims = Vec::from_iter(pod.claims.iter().filter_map(with_node));
    // A cordon stops no provisioner, so the claim is soon bound and only the pod is left waiting.
    if let Some(&(claim, id)) = claims.iter().find(|(claim, _)| claim.source.is_some())
        && let Some(node) = view.node(id).filter(|node| node.is_cordoned)
    {
        report_cordoned(&pod.meta, claim, node, id, plan);
    }
    let mut places = claims.iter().map(|(claim, id)| (&claim.meta.key.name, view.node_name(id)));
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
