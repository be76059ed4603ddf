//! How long each lost node has been gone.
//!
//! This is kept only in memory. A controller that was not watching cannot know that the node did
//! not come back meanwhile, so it starts counting again.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use crate::cluster::{Node, Table};

pub struct Grace {
    pub period: Duration,
    gone_since: HashMap<String, Instant>,
}

impl Grace {
    pub fn new(period: Duration) -> Self {
        Self { period, gone_since: HashMap::new() }
    }

    pub fn is_over(&self, node: &str) -> bool {
        self.gone_since.get(node).is_some_and(|since| since.elapsed() >= self.period)
    }

    /// Starts counting for these nodes, and stops for all others.
    pub fn count(&mut self, lost_nodes: &BTreeSet<&str>) {
        self.gone_since.retain(|node, _| lost_nodes.contains(node.as_str()));
        for &node in lost_nodes {
            self.gone_since.entry(node.to_owned()).or_insert_with(|| {
                tracing::warn!(node, "this node is gone, and volumes or snapshots wait for it");
                Instant::now()
            });
        }
    }

    /// Even a node that is back for a moment gets a whole new period.
    pub fn reset_present(&mut self, nodes: &Table<Node>) {
        if !self.gone_since.is_empty() {
            nodes.values().flat_map(Node::ids).for_each(|id| self.reset(id));
        }
    }

    pub fn reset(&mut self, node: &str) {
        if self.gone_since.remove(node).is_some() {
            tracing::info!(node, "this node is back");
        }
    }

    pub fn reset_all(&mut self) {
        self.gone_since.clear();
    }
}
