//! What `--http-endpoint` serves.

use std::collections::HashMap;

use blockagent_proto::http::Page;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use tokio::sync::watch;

use crate::plan::{Action, Problem};

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    problems: IntGaugeVec,
    actions: IntCounterVec,
    ready: IntGauge,
    /// Why the controller does nothing for now, if it does not.
    waiting: watch::Sender<Option<String>>,
}

impl Metrics {
    pub fn new() -> Self {
        let build = || -> prometheus::Result<Self> {
            let help = "Present problems of objects, by the reason of their Event.";
            let problems = Opts::new("blockagent_controller_problems", help);
            let problems = IntGaugeVec::new(problems, &["reason", "kind", "node"])?;
            let help =
                "Changes that the controller has tried to make, by the reason of their Event.";
            let actions = Opts::new("blockagent_controller_actions_total", help);
            let actions = IntCounterVec::new(actions, &["reason", "kind", "result"])?;
            let help = "1 while the controller can watch the cluster. It does nothing otherwise.";
            let ready = IntGauge::new("blockagent_controller_ready", help)?;
            let registry = Registry::new();
            registry.register(Box::new(ready.clone()))?;
            registry.register(Box::new(problems.clone()))?;
            registry.register(Box::new(actions.clone()))?;
            let waiting = watch::Sender::new(Some("starting".to_owned()));
            Ok(Self { registry, problems, actions, ready, waiting })
        };
        build().expect("the metrics' names are valid and distinct")
    }

    pub fn set_waiting(&self, why: Option<String>) {
        self.ready.set(why.is_none().into());
        self.waiting.send_replace(why);
    }

    pub fn set_problems(&self, problems: &[Problem]) {
        let mut counts = HashMap::new();
        for Problem { reason, target, node, .. } in problems {
            *counts.entry([*reason, target.kind.name(), node]).or_insert(0) += 1;
        }
        self.problems.reset();
        for (labels, count) in counts {
            self.problems.with_label_values(&labels).set(count);
        }
    }

    pub fn count(&self, action: &Action, result: &str) {
        let labels = [action.change.reason(), action.target.kind.name(), result];
        self.actions.with_label_values(&labels).inc();
    }

    pub fn page(&self, path: &str) -> Page {
        match path {
            "/healthz" => self.waiting.borrow().clone().map_or(Page::Healthy, Page::Unavailable),
            "/metrics" => TextEncoder
                .encode_to_string(&self.registry.gather())
                .map_or_else(|error| Page::Unavailable(error.to_string()), Page::Metrics),
            _ => Page::NotFound("Try /metrics or /healthz."),
        }
    }
}
