//! The EBS node plugin's dealings with Kubernetes.

use std::collections::HashMap;

use blockagent_tests::csi::node_client::NodeClient;
use blockagent_tests::*;
use serde_json::{Value, json};

use super::api_server::ApiServer;
use super::{Pod, wait_for_log};

const NODE: &str = "/api/v1/nodes/n1";
const CSI_NODE: &str = "/apis/storage.k8s.io/v1/csinodes/n1";
const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
const DRIVER: &str = "ebs.csi.aws.com";
const IN_CLUSTER: &str = "--kubeconfig=kubeconfig --node-name=n1";

fn cluster(pod: &Pod, taints: &[&str]) -> ApiServer {
    let api = ApiServer::start(&pod.dir.join("kubeconfig"));
    let taints: Vec<Value> = taints.iter().map(|key| taint(key)).collect();
    let metadata = json!({"name": "n1", "labels": {"topology.kubernetes.io/zone": "eu-west-1b"}});
    let spec = json!({"providerID": "aws:///eu-west-1b/i-0abc", "taints": taints});
    api.put(NODE, json!({"metadata": metadata, "spec": spec}));
    api
}

fn taint(key: &str) -> Value {
    json!({"key": key, "effect": "NoExecute", "timeAdded": "2026-01-02T03:04:05Z"})
}

fn info(pod: &Pod) -> Result<csi::NodeGetInfoResponse, Status> {
    pod.csi.socket.node(csi::NodeGetInfoRequest {}, NodeClient::node_get_info)
}

fn described(id: &str, zone: Option<&str>, limit: i64) -> csi::NodeGetInfoResponse {
    let mut segments = HashMap::from([("kubernetes.io/os".to_owned(), "linux".to_owned())]);
    for key in ["topology.kubernetes.io/zone", "topology.ebs.csi.aws.com/zone"] {
        segments.extend(zone.map(|zone| (key.to_owned(), zone.to_owned())));
    }
    let accessible_topology = Some(csi::Topology { segments });
    csi::NodeGetInfoResponse {
        node_id: id.into(),
        max_volumes_per_node: limit,
        accessible_topology,
    }
}

#[test]
fn with_the_ebs_charts_arguments_the_node_is_described_from_its_object() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let _api = cluster(&pod, &[]);
    let mut command = pod.command(
        "node --kubeconfig=kubeconfig --reserved-volume-attachments=3 --legacy-xfs=true --v=2 \
         --csi-mount-point-prefix=/x/ --metadata-sources=imds,kubernetes --logging-format=text",
    );
    let shim = pod.start_command(command.env("CSI_NODE_NAME", "n1"));
    assert_eq!(info(&pod).unwrap(), described("i-0abc", Some("eu-west-1b"), 24));
    assert_mentions(&shim.log(), &["no effect", "--metadata-sources"]);
}

#[test]
fn with_the_facts_in_flags_the_node_is_described_without_kubernetes() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    cluster(&pod, &[]).state().failing = Some(500);
    let all = format!("--zone=z1 --volume-attach-limit=7 {IN_CLUSTER}");
    for (flags, zone, limit) in [("", None, 26), (all.as_str(), Some("z1"), 7)] {
        let _shim = pod.start(&format!("--backend=ebs --node-id=i-1 {flags}"));
        assert_eq!(info(&pod).unwrap(), described("i-1", zone, limit));
    }
}

#[test]
fn a_node_that_cannot_be_described_says_why_and_is_described_once_it_can_be() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    Output::of(&mut pod.command("node")).failure(&["--node-id", "CSI_NODE_NAME"]);
    let without_account = pod.start("node --node-name=n1");
    info(&pod).refused(Code::Unavailable, &["service account", "--kubeconfig"]);
    drop(without_account);

    let api = cluster(&pod, &[]);
    let _shim = pod.start(&format!("node {IN_CLUSTER}"));
    api.state().failing = Some(403);
    info(&pod).refused(Code::Unavailable, &["get nodes", "ClusterRole"]);
    api.state().failing = None;
    api.state().objects.clear();
    info(&pod).refused(Code::Unavailable, &["no node \"n1\""]);
    api.put(NODE, json!({"spec": {}}));
    info(&pod).refused(Code::FailedPrecondition, &["providerID", "--node-id"]);
    api.put(NODE, json!({"spec": {"providerID": "aws:////i-2"}}));
    info(&pod).refused(Code::FailedPrecondition, &["topology.kubernetes.io/zone", "--zone"]);
    api.put(NODE, json!({"spec": {"providerID": "aws:///z2/i-2"}}));
    assert_eq!(info(&pod).unwrap(), described("i-2", Some("z2"), 26));
}

#[test]
fn the_startup_taint_goes_once_the_node_is_ready_and_no_other_taint_does() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let api = cluster(&pod, &["before", "ebs.csi.aws.com/agent-not-ready"]);
    let other = json!({"name": "other", "allocatable": {"count": 1}});
    api.put(CSI_NODE, json!({"spec": {"drivers": [other, {"name": DRIVER}]}}));
    let shim = pod.start(&format!("node {IN_CLUSTER}"));
    wait_for_log(&shim, "kubelet has not registered");
    let ours = json!({"name": DRIVER, "allocatable": {"count": 26}});
    api.put(CSI_NODE, json!({"spec": {"drivers": [ours]}}));
    wait_for_log(&shim, "cannot reach blockagent");
    assert_eq!(api.count("PATCH"), 0);

    api.state().before_patch =
        Some(|node| node["spec"]["taints"].as_array_mut().unwrap().push(taint("meanwhile")));
    node.start_agent();
    wait_for_log(&shim, "removed the taint");
    assert_eq!(api.count("PATCH"), 2);
    let taints = api.state().objects[NODE]["spec"]["taints"].clone();
    assert_eq!(taints, json!([taint("before"), taint("meanwhile")]));
}

fn attach(api: &ApiServer, name: &str, node: &str, attacher: &str) -> String {
    let path = format!("{ATTACHMENTS}/{name}");
    let spec = json!({"nodeName": node, "attacher": attacher});
    api.put(&path, json!({"metadata": {"name": name}, "spec": spec}));
    path
}

#[test]
fn the_pre_stop_hook_waits_only_on_a_draining_node_and_only_for_its_own_attachments() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let api = cluster(&pod, &["dedicated"]);
    // Enough that ours is not on the first page.
    (0..600).for_each(|n| drop(attach(&api, &format!("a{n}"), "n2", DRIVER)));
    attach(&api, "b", "n1", "another.driver");
    let ours = attach(&api, "c", "n1", DRIVER);
    let hook = || pod.command(&format!("pre-stop-hook {IN_CLUSTER}"));
    Output::of(&mut hook()).success();
    api.state().failing = Some(403);
    Output::of(&mut hook()).failure(&["get nodes", "ClusterRole"]);
    api.state().failing = None;

    let draining = json!({"spec": {"taints": [taint("karpenter.sh/disrupted")]}});
    for object in [Some(draining), None] {
        api.state().objects.remove(NODE);
        api.state().objects.extend(object.map(|object| (NODE.to_owned(), object)));
        api.state().requests.clear();
        attach(&api, "c", "n1", DRIVER);
        api.state().failing = Some(503);
        let mut waiting = pod.spawn(&mut hook());
        waiting.wait_until("a first request that fails", || api.count("GET") >= 1);
        api.state().failing = None;
        let polls = || api.count(&format!("GET {ours}"));
        waiting.wait_until("a poll", || polls() >= 1);
        api.state().failing = Some(503);
        waiting.wait_until("a poll that fails", || polls() >= 2);
        api.state().failing = None;
        waiting.wait_until("a poll after the failure", || polls() >= 3);
        api.state().objects.remove(&ours);
        assert!(waiting.wait().success(), "{}", waiting.log());
    }
}
