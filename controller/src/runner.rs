//! The loop: take in the cluster's changes, plan, act, report.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, sleep, sleep_until};

use crate::api::{self, Api, Severity};
use crate::cluster::{Cluster, Kind, Meta, Node};
use crate::crash;
use crate::grace::Grace;
use crate::metrics::Metrics;
use crate::pacing::{Attempts, Reports};
use crate::plan::{Action, Problem, plan};
use crate::watch::Update;

/// These two keep a long clean-up from delaying a restore, and the plan from going stale.
const MAX_ACTIONS_IN_A_PASS: usize = 20;
const MAX_REPORTS_IN_A_PASS: usize = 10;
/// A pause lets a burst of changes share a pass. It is longer where a plan takes longer, so that a
/// large, busy cluster does not keep the controller planning.
const MIN_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_FOR_PLANNING: u32 = 30;
/// How often a plan that is not empty is made again though nothing has changed.
const TICK: Duration = Duration::from_secs(1);

pub struct Runner {
    api: Api,
    metrics: Metrics,
    grace: Grace,
    attempts: Attempts,
    reports: Reports,
    planning_time: Duration,
    /// The kinds whose tables are not current, since when, and why.
    stale: BTreeMap<Kind, (Instant, String)>,
}

impl Runner {
    pub fn new(api: Api, metrics: Metrics, grace_period: Duration) -> Self {
        let unread =
            |kind: Kind| (kind, (Instant::now(), format!("reading {}", kind.resource().plural)));
        Self {
            api,
            metrics,
            grace: Grace::new(grace_period),
            attempts: Attempts::default(),
            reports: Reports::default(),
            planning_time: Duration::ZERO,
            stale: Kind::ALL.map(unread).into(),
        }
    }

    pub async fn run(mut self, mut updates: Receiver<Update>) {
        let (mut cluster, mut batch) = (Cluster::default(), Vec::new());
        let mut next_tick = None;
        loop {
            tokio::select! {
                biased;
                _ = updates.recv_many(&mut batch, usize::MAX) => {}
                () = sleep_until(next_tick.unwrap_or_else(Instant::now)), if next_tick.is_some() => {}
            }
            let mut is_due = next_tick.is_some_and(|tick| Instant::now() >= tick);
            for update in batch.drain(..) {
                is_due |= self.take_in(update, &mut cluster);
            }
            if !is_due {
                continue;
            }
            // An empty table would pass for a cluster that has lost everything.
            let waiting = self.stale.values().next().map(|(_, why)| why.clone());
            let has_work = waiting.is_none() && self.pass(&cluster).await;
            self.metrics.set_waiting(waiting);
            next_tick = has_work.then(|| Instant::now() + TICK);
            sleep((PAUSE_FOR_PLANNING * self.planning_time).clamp(MIN_PAUSE, TICK)).await;
        }
    }

    /// Returns whether the update calls for a new plan.
    fn take_in(&mut self, Update { kind, failure, apply }: Update, cluster: &mut Cluster) -> bool {
        let has_changed = apply(cluster);
        if let Some(why) = failure {
            self.stale.entry(kind).or_insert((Instant::now(), String::new())).1 = why;
        } else if let Some((since, _)) = self.stale.remove(&kind) {
            if kind == Kind::Node {
                self.grace.missed(since.elapsed());
            }
            if self.stale.is_empty() {
                let (nodes, claims) = (cluster.nodes.len(), cluster.claims.len());
                tracing::info!(nodes, claims, "watching the cluster");
            }
        }
        if has_changed && kind == Kind::Node {
            self.grace.saw(cluster.nodes.values().flat_map(Node::ids));
        }
        has_changed
    }

    /// Returns whether the plan had anything in it.
    async fn pass(&mut self, cluster: &Cluster) -> bool {
        let now = Instant::now();
        let plan = plan(cluster, self.grace.period, &|node| self.grace.is_over(node, now));
        self.grace.count(&plan.lost_nodes, now);
        self.metrics.set_problems(&plan.problems);
        self.planning_time = now.elapsed();

        self.attempts.forget_old(now);
        let due = plan.actions.iter().filter(|action| self.attempts.is_due(action, now));
        for action in due.take(MAX_ACTIONS_IN_A_PASS).collect::<Vec<_>>() {
            self.act(action).await;
        }
        for problem in self.reports.take_due(&plan.problems, MAX_REPORTS_IN_A_PASS, now) {
            let Problem { target, reason, message, .. } = problem;
            if !self.announce(target, Severity::Warning, reason, message).await {
                self.reports.retry(problem, Instant::now());
            }
        }
        !(plan.actions.is_empty() && plan.problems.is_empty())
    }

    async fn act(&mut self, action: &Action<'_>) {
        let Action { target, change, message, .. } = action;
        let result = self.attempt(action).await;
        let is_news = self.attempts.record(action, result.is_ok(), Instant::now());
        match result {
            Ok(()) => {
                self.metrics.count(action, "ok");
                if is_news {
                    self.announce(target, Severity::Normal, change.reason(), message).await;
                }
                crash::after_action();
            }
            // The change that got in the way is about to bring a new plan.
            Err(api::Error::Conflict | api::Error::NotFound) => {
                self.metrics.count(action, "outdated")
            }
            Err(error) => {
                self.metrics.count(action, "error");
                tracing::warn!(reason = change.reason(), "cannot change {target}: {error}");
            }
        }
    }

    async fn attempt(&mut self, action: &Action<'_>) -> Result<(), api::Error> {
        if let Some(node) = action.lost_node {
            if self.api.has_node(node).await? {
                self.grace.saw([node.id]);
            }
            // An earlier action of this pass may have found the node back.
            if !self.grace.is_over(node.id, Instant::now()) {
                return Err(api::Error::Conflict);
            }
        }
        self.api.change(action.target, &action.change).await
    }

    /// Logs, and returns whether the Event was posted too.
    async fn announce(
        &self,
        target: &Meta,
        severity: Severity,
        reason: &str,
        message: &str,
    ) -> bool {
        match severity {
            Severity::Normal => tracing::info!(reason, "{target}: {message}"),
            Severity::Warning => tracing::warn!(reason, "{target}: {message}"),
        }
        match self.api.post_event(target, severity, reason, message).await {
            Ok(()) => true,
            Err(error) => {
                tracing::warn!("cannot post an Event about {target}: {error}");
                false
            }
        }
    }
}
