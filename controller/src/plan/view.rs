//! Look-ups that span the cluster's tables.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::NodeRef;
use crate::cluster::{Claim, Cluster, Key, Kind, Meta, Node, Pod, Source};

/// The cluster, with the indexes that one plan needs.
pub struct View<'a> {
    pub cluster: &'a Cluster,
    nodes_by_id: HashMap<&'a str, &'a Node>,
    pods_by_claim: HashMap<&'a Key, Vec<&'a Pod>>,
    pending_by_source: HashMap<(Kind, &'a Key), &'a Claim>,
}

impl<'a> View<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let nodes = || cluster.nodes.values();
        let mut nodes_by_id: HashMap<_, _> =
            nodes().flat_map(|node| node.ids().map(move |id| (id, node))).collect();
        // Where one node's label is another's name, the scheduler goes by the label.
        nodes_by_id.extend(nodes().filter_map(|node| Some((node.label.as_deref()?, node))));
        // A node that has joined again has no label until its shim starts.
        for volume in cluster.volumes.values() {
            if let Entry::Vacant(entry) = nodes_by_id.entry(&volume.node)
                && let Some(name) =
                    cluster.claim_of(volume).and_then(|it| it.selected_node.as_ref())
                && let Some(node) = cluster.nodes.get(&Key::global(name))
                && node.label.is_none()
            {
                entry.insert(node);
            }
        }
        let mut pods_by_claim = HashMap::<_, Vec<_>>::new();
        for pod in cluster.pods.values() {
            pod.claims.iter().for_each(|claim| pods_by_claim.entry(claim).or_default().push(pod));
        }
        let by_source = |claim: &'a Claim| match claim.source.as_ref()? {
            Source::Claim(key) => Some(((Kind::Claim, key), claim)),
            Source::Snapshot(key) => Some(((Kind::Snapshot, key), claim)),
        };
        let pending_by_source = cluster.pending_claims().filter_map(by_source).collect();
        Self { cluster, nodes_by_id, pods_by_claim, pending_by_source }
    }

    pub fn node(&self, id: &str) -> Option<&'a Node> {
        self.nodes_by_id.get(id).copied()
    }

    /// The id stands in for the name of a node that is gone. They are nearly always the same.
    pub fn node_name(&self, id: &'a str) -> &'a str {
        self.node(id).map_or(id, |node| &node.name)
    }

    pub fn is_gone(&self, node: NodeRef) -> bool {
        let named = || node.name.and_then(|name| self.cluster.nodes.get(&Key::global(name)));
        self.node(node.id).is_none() && !named().is_some_and(|named| node.is(named))
    }

    /// A pending clone of this claim, or restore of this snapshot.
    pub fn pending_copy_of(&self, source: &'a Meta) -> Option<&'a Claim> {
        self.pending_by_source.get(&(source.kind, &source.key)).copied()
    }

    /// The pods that use this claim and have no node.
    pub fn waiting_pods(&self, claim: &Key) -> impl Iterator<Item = &'a Pod> {
        self.pods_by_claim.get(claim).into_iter().flatten().copied()
    }
}
