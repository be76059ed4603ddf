//! What the tests ask of a cluster.

use std::collections::BTreeMap;

pub use blockagent_tests::cluster::objects::*;
pub use blockagent_tests::cluster::{CONTROLLER, Controller, Kubectl, NodelessCluster};
pub use blockagent_tests::{assert_mentions, wait_for, wait_until};
pub use serde_json::{Value, json};

/// The objects of a kind, by name.
pub fn all(kubectl: &Kubectl, kind: &str) -> BTreeMap<String, Value> {
    let Value::Array(items) = kubectl.get(kind)["items"].take() else { panic!("not a list") };
    let name = |item: &Value| item["metadata"]["name"].as_str().unwrap().to_owned();
    items.into_iter().map(|item| (name(&item), item)).collect()
}

pub fn selected_node(claim: &Value) -> Option<&str> {
    claim["metadata"]["annotations"][SELECTED_NODE].as_str()
}

#[track_caller]
pub fn wait_until_bound(kubectl: &Kubectl) {
    let is_bound = |volume: &Value| volume["status"]["phase"] == "Bound";
    wait_until("every volume to be bound", || all(kubectl, "pv").values().all(is_bound));
}

/// Waits for one of the controller's Events, found by the object's uid as `kubectl describe` does,
/// and checks its message.
#[track_caller]
pub fn expect_event(kubectl: &Kubectl, object: &str, reason: &str, words: &[&str]) {
    let uid = kubectl.get(object)["metadata"]["uid"].as_str().unwrap().to_owned();
    let events = format!(
        "events --field-selector=source={CONTROLLER},reason={reason},involvedObject.uid={uid}"
    );
    let event =
        wait_for(&format!("{reason} on {object}"), || all(kubectl, &events).into_values().next());
    assert_mentions(event["message"].as_str().unwrap(), words);
}
