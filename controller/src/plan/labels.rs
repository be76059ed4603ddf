//! A node's snapshotter sees only the VolumeSnapshotContents that are labelled with its name. The
//! label is missing if the snapshot controller runs without `--enable-distributed-snapshotting`,
//! or if a backup tool has copied the content.

use std::collections::HashMap;

use blockagent_proto::id::MAX_LABEL_VALUE;

use super::{Action, Change, Plan, View};
use crate::cluster::MANAGED_BY;

pub fn plan<'a>(view: &View<'a>, plan: &mut Plan<'a>) {
    let cluster = view.cluster;
    let mut unlabelled =
        cluster.contents.values().filter(|content| content.node.is_none()).peekable();
    if unlabelled.peek().is_none() {
        return;
    }
    let volumes = cluster.volumes.values().map(|volume| (&volume.handle, &volume.node));
    let contents =
        cluster.contents.values().filter_map(|it| it.handle.as_ref().zip(it.node.as_ref()));
    let nodes_by_handle: HashMap<_, _> = volumes.chain(contents).collect();

    for content in unlabelled {
        let (target, name) = (&content.meta, &content.meta.key.name);
        let seen_by_user = cluster.snapshot_of(content).map_or(target, |snapshot| &snapshot.meta);
        let mut handles = content.handle.iter().chain(&content.source_handle);
        let Some(&id) = handles.find_map(|handle| nodes_by_handle.get(handle)) else {
            let message = format!(
                "VolumeSnapshotContent {name} does not say which node holds it, so it cannot be \
                 restored or deleted. Find the node with `blockctl snapshots`, then run: kubectl \
                 label volumesnapshotcontent {name} {MANAGED_BY}=NODE"
            );
            plan.report(seen_by_user, "SnapshotNodeUnknown", "", message);
            continue;
        };
        let node = view.node_name(id);
        if node.len() > MAX_LABEL_VALUE {
            let message = format!(
                "The volume is on node {node}. csi-snapshotter finds its work by a label with the \
                 node's name, and a label cannot hold one this long. Clone the claim instead."
            );
            plan.report(seen_by_user, "NodeNameTooLong", id, message);
        } else {
            let message = format!(
                "Added the missing label {MANAGED_BY}={node}, without which no node looks after \
                 this snapshot. The snapshot controller adds it to those that it makes if it runs \
                 with --enable-distributed-snapshotting."
            );
            plan.actions.push(Action {
                target,
                change: Change::AddNodeLabel(node),
                message,
                lost_node: None,
            });
        }
    }
}
