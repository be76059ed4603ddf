//! What waits for a node whose Node object is gone. A node's conditions play no part.
//!
//! ```text
//! claim  --(its class opts in, or a user)-->  deleted  -->  its waiting pods deleted
//!        -->  volume Released  --(reclaim policy Delete)-->  deleted  -->  finalizer removed
//! ```
//!
//! Each step waits for the grace period. The volume goes last, because it alone says that the
//! claim was on the lost node. For the same reason a snapshot goes before its content.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::{Action, Change, NodeRef, Plan, View};
use crate::cluster::{Claim, Content, Key, Meta, ON_NODE_LOSS, OnNodeLoss, Volume};

// These are the finalizers that wait, directly or not, for a sidecar on the node. Kubernetes' own
// and any others are left to their owners.
const CLAIM_FINALIZERS: [&str; 2] = [
    "snapshot.storage.kubernetes.io/pvc-as-source-protection",
    "provisioner.storage.kubernetes.io/cloning-protection",
];
const VOLUME_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
const RESTORE_FINALIZER: &str =
    "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
const SNAPSHOT_FINALIZERS: [&str; 3] = [
    "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection",
    "snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection",
    RESTORE_FINALIZER,
];
const CONTENT_FINALIZER: &str =
    "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";

pub fn plan<'a>(
    view: &View<'a>,
    grace_period: Duration,
    is_grace_over: &dyn Fn(&str) -> bool,
    plan: &mut Plan<'a>,
) {
    let cluster = view.cluster;
    let period = humantime::format_duration(grace_period).to_string();
    let mut if_lost = |node: NodeRef<'a>, handle: &dyn Fn(&mut Loss<'a, '_>)| {
        if view.is_gone(node) {
            plan.lost_nodes.insert(node.id);
            handle(&mut Loss {
                view,
                plan,
                node,
                period: &period,
                is_grace_over: is_grace_over(node.id),
            });
        }
    };
    for volume in cluster.volumes.values() {
        let claim = cluster.claim_of(volume);
        let name = claim.and_then(|claim| claim.selected_node.as_deref());
        if_lost(NodeRef { id: &volume.node, name }, &|loss| match claim {
            Some(claim) => loss.bound_claim(claim, volume),
            None => loss.unclaimed_volume(volume),
        });
    }
    for claim in cluster.pending_claims() {
        if let (None, Some(id)) = (&claim.source, &claim.selected_node) {
            if_lost(NodeRef { id, name: None }, &|loss| loss.pending_claim(claim));
        }
    }
    for content in cluster.contents.values() {
        if let Some(id) = &content.node {
            if_lost(NodeRef { id, name: None }, &|loss| loss.snapshot(content));
        }
    }
    for class in cluster.classes.values() {
        if let OnNodeLoss::Invalid(text) = &class.on_node_loss {
            let message = format!(
                "{ON_NODE_LOSS} is {text:?}, so claims are kept. Write \"delete\" or \"keep\"."
            );
            plan.report(&class.meta, "InvalidAnnotation", "", message);
        }
    }
}

/// The planning for one object on a lost node.
struct Loss<'a, 'p> {
    view: &'p View<'a>,
    plan: &'p mut Plan<'a>,
    node: NodeRef<'a>,
    period: &'p str,
    /// Whether the grace period is over.
    is_grace_over: bool,
}

impl<'a> Loss<'a, '_> {
    fn bound_claim(&mut self, claim: &'a Claim, volume: &'a Volume) {
        let (meta, period, opts_in) = (&claim.meta, self.period, self.opts_in(&volume.class));
        let clone = self.view.pending_copy_of(meta).filter(|_| opts_in || meta.is_terminating());
        let outlook = if let Some(clone) = clone {
            // A clone names its source, and so would be made from the empty claim that replaces it.
            held_by(clone)
        } else if meta.is_terminating() {
            self.remove_finalizers(meta, &CLAIM_FINALIZERS);
            if opts_in {
                self.delete_pods(&meta.key, meta.deleted_at);
            }
            "The claim is being deleted.".to_owned()
        } else if opts_in {
            let why =
                format!("Deleted, as StorageClass {} asks with {ON_NODE_LOSS}.", volume.class);
            self.act(meta, Change::Delete, &why);
            format!(
                "Once the node has been gone for {period}, the claim and its pods are deleted, as \
                 its StorageClass asks."
            )
        } else {
            "Bring the node back under that name. Or, to give up the data and start afresh, \
             delete the claim and then its pods."
                .to_owned()
        };
        self.report(meta, "The volume", &outlook);
        for pod in self.view.waiting_pods(&meta.key) {
            self.report(&pod.meta, &format!("The volume of claim {}", meta.key.name), &outlook);
        }
    }

    fn unclaimed_volume(&mut self, volume: &'a Volume) {
        let meta = &volume.meta;
        let will_be_removed = meta.is_terminating() || (volume.is_released && !volume.is_retained);
        let outlook = match will_be_removed {
            true => self.removal(),
            false => "Bring the node back under that name, or delete this object.".to_owned(),
        };
        self.report(meta, "The volume", &outlook);

        if let Some((claim, _)) = &volume.claim
            && volume.is_released
            && self.opts_in(&volume.class)
            && !self.view.cluster.claims.contains_key(claim)
            && self.delete_pods(claim, volume.phase_changed_at)
        {
            return;
        }
        if meta.is_terminating() && !volume.is_bound {
            self.remove_finalizers(meta, &[VOLUME_FINALIZER]);
        } else if will_be_removed && !meta.is_terminating() {
            self.act(meta, Change::Delete, "Deleted, as its reclaim policy asks.");
        }
    }

    /// It was scheduled there, but has no volume yet and so nothing to lose.
    fn pending_claim(&mut self, claim: &'a Claim) {
        let outlook =
            format!("Once the node has been gone for {}, another is chosen.", self.period);
        self.report(&claim.meta, "The volume that is to be made", &outlook);
        self.act(&claim.meta, Change::UnselectNode, "The scheduler may choose another node.");
    }

    fn snapshot(&mut self, content: &'a Content) {
        let snapshot = self.view.cluster.snapshot_of(content).map(|snapshot| &snapshot.meta);
        let seen_by_user = snapshot.unwrap_or(&content.meta);
        // A content that is deleted by itself waits for its snapshot, on any node.
        let outlook = if !seen_by_user.is_terminating() {
            "Bring the node back under that name, or delete this object.".to_owned()
        } else if let Some(restore) = self.view.pending_copy_of(seen_by_user) {
            held_by(restore)
        } else {
            // The snapshot controller deletes the content, unless its policy is to retain it.
            let waiting_for_node: &[_] = match content.meta.is_terminating() {
                true => &SNAPSHOT_FINALIZERS,
                false => &[RESTORE_FINALIZER],
            };
            if !snapshot.is_some_and(|snapshot| self.remove_finalizers(snapshot, waiting_for_node))
            {
                self.remove_finalizers(&content.meta, &[CONTENT_FINALIZER]);
            }
            self.removal()
        };
        self.report(seen_by_user, "The snapshot", &outlook);
    }

    fn opts_in(&self, class: &str) -> bool {
        self.view.cluster.class(class).is_some_and(|class| class.on_node_loss == OnNodeLoss::Delete)
    }

    fn removal(&self) -> String {
        format!("Once the node has been gone for {}, this object is removed.", self.period)
    }

    /// Returns whether there are any. A later pod is spared: it may be a replacement that waits for
    /// someone to make the claim again, and deleting it would only bring another.
    fn delete_pods(&mut self, claim: &Key, claim_deleted_at: Option<Timestamp>) -> bool {
        let view = self.view;
        let stuck = view.waiting_pods(claim).filter(|pod| Some(pod.created_at) <= claim_deleted_at);
        let why = format!("Deleted, since its claim {} was on that node.", claim.name);
        stuck.map(|pod| self.act(&pod.meta, Change::Delete, &why)).count() > 0
    }

    /// Returns whether the object is being deleted and has any of them.
    fn remove_finalizers(&mut self, target: &'a Meta, names: &[&str]) -> bool {
        let finalizers = target.finalizers.iter().map(String::as_str);
        let (removed, kept): (Vec<_>, _) = finalizers.partition(|name| names.contains(name));
        let is_held = target.is_terminating() && !removed.is_empty();
        if is_held {
            let done =
                format!("Removed the finalizers that waited for it: {}.", removed.join(", "));
            self.act(target, Change::KeepFinalizers(kept), &done);
        }
        is_held
    }

    fn act(&mut self, target: &'a Meta, change: Change<'a>, done: &str) {
        if self.is_grace_over {
            let message =
                format!("Node {} has been gone for {} or more. {done}", self.node.id, self.period);
            self.plan.actions.push(Action { target, change, message, lost_node: Some(self.node) });
        }
    }

    fn report(&mut self, target: &'a Meta, what: &str, outlook: &str) {
        let node = self.node.id;
        let message =
            format!("{what} is on node {node}, which is no longer in the cluster. {outlook}");
        self.plan.report(target, "NodeGone", node, message);
    }
}

fn held_by(copy: &Claim) -> String {
    format!("It is kept for as long as it is the source of {}. Delete that claim.", copy.meta)
}
