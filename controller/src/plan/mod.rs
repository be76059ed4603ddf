//! Decides what to change and what to report. It is a pure function of the cluster's state, so a
//! controller that was killed halfway finds the rest of the work by itself.

mod labels;
mod node_loss;
mod placement;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use self::view::View;
use crate::cluster::{Cluster, Meta, Node};

#[derive(Default)]
pub struct Plan<'a> {
    /// The most urgent first.
    pub actions: Vec<Action<'a>>,
    pub problems: Vec<Problem<'a>>,
    /// The ids of the nodes that are gone and that something waits for.
    pub lost_nodes: BTreeSet<&'a str>,
}

pub struct Action<'a> {
    pub target: &'a Meta,
    pub change: Change<'a>,
    /// For the Event, once it is done.
    pub message: String,
    /// A node that must still be gone when the change is made.
    pub lost_node: Option<NodeRef<'a>>,
}

#[derive(Debug, Hash)]
pub enum Change<'a> {
    SelectNode(&'a str),
    UnselectNode,
    AddNodeLabel(&'a str),
    Delete,
    KeepFinalizers(Vec<&'a str>),
}

/// Something that only a person, or time, can put right.
pub struct Problem<'a> {
    pub target: &'a Meta,
    pub reason: &'static str,
    /// The id of the node that it is about, or nothing.
    pub node: &'a str,
    pub message: String,
}

/// A node, as a volume or a snapshot knows it.
#[derive(Clone, Copy)]
pub struct NodeRef<'a> {
    pub id: &'a str,
    /// The name that its claim selected, which differs from an id set with `--node-id`.
    pub name: Option<&'a str>,
}

pub fn plan<'a>(
    cluster: &'a Cluster,
    grace_period: Duration,
    is_grace_over: &dyn Fn(&str) -> bool,
) -> Plan<'a> {
    let (view, mut plan) = (View::new(cluster), Plan::default());
    placement::plan(&view, &mut plan);
    labels::plan(&view, &mut plan);
    node_loss::plan(&view, grace_period, is_grace_over, &mut plan);
    plan
}

impl Change<'_> {
    /// The reason of its Event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::SelectNode(_) => "NodeSelected",
            Self::UnselectNode => "NodeUnselected",
            Self::AddNodeLabel(_) => "NodeLabelAdded",
            Self::Delete => "DeletedAfterNodeLoss",
            Self::KeepFinalizers(_) => "FinalizersRemoved",
        }
    }
}

impl Hash for Action<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.target.uid, &self.change).hash(state);
    }
}

impl Hash for Problem<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.target.uid, self.reason, &self.message).hash(state);
    }
}

impl<'a> Plan<'a> {
    fn report(&mut self, target: &'a Meta, reason: &'static str, node: &'a str, message: String) {
        self.problems.push(Problem { target, reason, node, message });
    }
}

impl NodeRef<'_> {
    pub fn is(self, node: &Node) -> bool {
        node.ids().any(|id| id == self.id) || self.name == Some(&node.name)
    }
}
