//! How long each lost node has been gone.
//!
//! This is kept only in memory. A controller that was not watching cannot know that the node did
//! not come back meanwhile, so it starts counting again.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

/// After longer than this without a watch on nodes, one may have come and gone unseen.
const MAX_GAP: Duration = Duration::from_secs(60);

pub struct Grace {
    pub period: Duration,
    gone_since: HashMap<String, Instant>,
}

impl Grace {
    pub fn new(period: Duration) -> Self {
        Self { period, gone_since: HashMap::new() }
    }

    pub fn is_over(&self, node: &str, now: Instant) -> bool {
        self.gone_since.get(node).is_some_and(|&since| now - since >= self.period)
    }

    /// Counts for these nodes, and stops for all others.
    pub fn count(&mut self, lost_nodes: &BTreeSet<&str>, now: Instant) {
        self.gone_since.retain(|node, _| lost_nodes.contains(node.as_str()));
        for &node in lost_nodes {
            self.gone_since.entry(node.to_owned()).or_insert_with(|| {
                tracing::warn!(node, "this node is gone, and its grace period starts");
                now
            });
        }
    }

    /// Even a node that is back for a moment gets a whole new period.
    pub fn saw<'a>(&mut self, nodes: impl IntoIterator<Item = &'a str>) {
        if self.gone_since.is_empty() {
            return;
        }
        for node in nodes.into_iter().filter(|&node| self.gone_since.remove(node).is_some()) {
            tracing::info!(node, "this node is back");
        }
    }

    /// Nodes could not be watched for this long.
    pub fn missed(&mut self, gap: Duration) {
        if gap > MAX_GAP {
            self.gone_since.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_starts_again_if_the_node_was_back_or_may_have_been() {
        type Halfway = fn(&mut Grace, Instant);
        let cases: [(Halfway, u32); 6] = [
            (|_, _| {}, 60),
            (|grace, _| grace.saw(["other"]), 60),
            (|grace, _| grace.missed(MAX_GAP), 60),
            (|grace, _| grace.saw(["other", "a"]), 90),
            (|grace, _| grace.missed(2 * MAX_GAP), 90),
            (|grace, now| grace.count(&BTreeSet::new(), now), 90),
        ];
        let (start, minute) = (Instant::now(), Duration::from_secs(60));
        for (index, (halfway, end)) in cases.into_iter().enumerate() {
            let mut grace = Grace::new(60 * minute);
            grace.count(&["a"].into(), start);
            halfway(&mut grace, start + 30 * minute);
            grace.count(&["a"].into(), start + 30 * minute);
            let is_over = |minutes| grace.is_over("a", start + minutes * minute);
            assert_eq!([is_over(end - 1), is_over(end)], [false, true], "case {index}");
            assert!(!grace.is_over("other", start + 100 * minute));
        }
    }
}
