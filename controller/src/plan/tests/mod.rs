//! Each case is a few objects as the API server gives them, and the plan as lines of text.

mod labels;
mod node_loss;
mod placement;

use blockagent_proto::{LOCAL_DRIVER, LOCAL_TOPOLOGY_KEY};
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::*;
use crate::cluster::*;

const NOON: &str = "2030-01-01T12:00:00Z";

/// The plan's actions and then its problems, while grace periods run.
fn planned(objects: &[Value]) -> Vec<String> {
    lines(objects, false, true)
}

/// The plan's actions, once every grace period is over.
fn done_after_grace(objects: &[Value]) -> Vec<String> {
    lines(objects, true, false)
}

fn lines(objects: &[Value], is_grace_over: bool, with_problems: bool) -> Vec<String> {
    fn add<T: Object>(cluster: &mut Cluster, object: &DynamicObject) {
        if object.types.as_ref().is_some_and(|types| types.kind == T::KIND.name()) {
            T::table(cluster).extend(T::parse(object).map(|parsed| (Key::of(object), parsed)));
        }
    }
    let adders = [
        add::<Node>,
        add::<Class>,
        add::<Capacity>,
        add::<Claim>,
        add::<Volume>,
        add::<Pod>,
        add::<Snapshot>,
        add::<Content>,
    ];
    let mut cluster = Cluster::default();
    for object in objects {
        let object = serde_json::from_value(object.clone()).unwrap();
        adders.iter().for_each(|add| add(&mut cluster, &object));
    }
    let plan = plan(&cluster, Duration::from_secs(60), &|_| is_grace_over);
    let actions = plan.actions.iter().map(|it| format!("{}: {:?}", it.target.key.name, it.change));
    let problems = plan.problems.iter().map(|it| format!("{}: {}", it.target.key.name, it.reason));
    actions.chain(problems.filter(|_| with_problems)).collect()
}

trait Edit: Sized {
    /// Sets the field at a path of keys.
    fn with(self, path: &[&str], value: impl Into<Value>) -> Self;

    fn deleted(self, finalizers: &[&str]) -> Self {
        self.with(&["metadata", "deletionTimestamp"], NOON)
            .with(&["metadata", "finalizers"], finalizers)
    }

    fn selected(self, node: &str) -> Self {
        self.with(&["metadata", "annotations", SELECTED_NODE], node)
    }
}

impl Edit for Value {
    fn with(mut self, path: &[&str], value: impl Into<Value>) -> Self {
        *path.iter().fold(&mut self, |parent, key| &mut parent[key]) = value.into();
        self
    }
}

fn object(kind: Kind, name: &str) -> Value {
    let is_namespaced = matches!(kind, Kind::Claim | Kind::Pod | Kind::Snapshot | Kind::Capacity);
    let metadata = json!({
        "name": name, "namespace": is_namespaced.then_some("shop"), "uid": format!("uid-{name}"),
        "creationTimestamp": NOON,
    });
    json!({"apiVersion": kind.resource().api_version, "kind": kind.name(), "metadata": metadata})
}

fn node(name: &str) -> Value {
    object(Kind::Node, name)
}

fn node_with_id(name: &str, id: &str) -> Value {
    node(name).with(&["metadata", "labels", LOCAL_TOPOLOGY_KEY], id)
}

fn class() -> Value {
    object(Kind::Class, "local").with(&["provisioner"], LOCAL_DRIVER)
}

fn claim(name: &str) -> Value {
    let spec = json!({"storageClassName": "local", "resources": {"requests": {"storage": "1Gi"}}});
    object(Kind::Claim, name).with(&["spec"], spec)
}

fn copy(name: &str, kind: Kind, source: &str) -> Value {
    claim(name).with(&["spec", "dataSource"], json!({"kind": kind.name(), "name": source}))
}

fn bound_claim(name: &str) -> Value {
    claim(name).with(&["spec", "volumeName"], format!("pv-{name}"))
}

fn volume(claim: &str, node: &str) -> Value {
    let on_node = json!({"key": LOCAL_TOPOLOGY_KEY, "operator": "In", "values": [node]});
    let spec = json!({
        "storageClassName": "local", "persistentVolumeReclaimPolicy": "Delete",
        "csi": {"driver": LOCAL_DRIVER, "volumeHandle": format!("pool-{claim}")},
        "claimRef": {"namespace": "shop", "name": claim, "uid": format!("uid-{claim}")},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
    });
    object(Kind::Volume, &format!("pv-{claim}"))
        .with(&["spec"], spec)
        .with(&["status", "phase"], "Bound")
}

fn pod(name: &str, claims: &[&str]) -> Value {
    let volumes = claims.iter().map(|claim| json!({"persistentVolumeClaim": {"claimName": claim}}));
    object(Kind::Pod, name).with(&["spec", "volumes"], Vec::from_iter(volumes))
}

fn snapshot(name: &str) -> Value {
    object(Kind::Snapshot, name)
        .with(&["status", "boundVolumeSnapshotContentName"], format!("content-{name}"))
}

fn content(snapshot: &str, node: Option<&str>) -> Value {
    let spec = json!({"driver": LOCAL_DRIVER, "volumeSnapshotRef": {"namespace": "shop", "name": snapshot}});
    let labels = node.map(|node| json!({MANAGED_BY: node}));
    object(Kind::Content, &format!("content-{snapshot}"))
        .with(&["spec"], spec)
        .with(&["metadata", "labels"], labels)
}

const NOTHING: [&str; 0] = [];
