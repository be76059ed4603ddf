//! The EBS node plugin's dealings with Kubernetes.

use std::collections::HashMap;

use blockagent_tests::csi::node_client::NodeClient;
use blockagent_tests::process::Daemon;
use blockagent_tests::*;
use serde_json::{Value, json};

use super::api_server::ApiServer;
use super::relay::{HTTP, http_address};
use super::{Pod, wait_for_log};

const NODE: &str = "/api/v1/nodes/n1";
const CSI_NODE: &str = "/apis/storage.k8s.io/v1/csinodes/n1";
const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
const DRIVER: &str = "ebs.csi.aws.com";
const TAINT: &str = "ebs.csi.aws.com/agent-not-ready";
const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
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

fn label(api: &ApiServer, key: &str, value: &str) {
    api.state().objects.get_mut(NODE).unwrap()["metadata"]["labels"][key] = value.into();
}

/// A shim whose only requests are NodeGetInfo's.
fn start_without_taint_watcher(pod: &Pod, flags: &str) -> Daemon {
    let mut command = pod.command(&format!("node {IN_CLUSTER} {flags}"));
    pod.start_command(command.env("DISABLE_TAINT_WATCHER", "true"))
}

fn limit(pod: &Pod) -> i64 {
    info(pod).unwrap().max_volumes_per_node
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
    let api = cluster(&pod, &[]);
    label(&api, INSTANCE_TYPE, "m7i.16xlarge");
    // Every value of the chart is set. It has one of these two flags at most.
    for (flag, limit) in [("--reserved-volume-attachments=3", 45), ("--volume-attach-limit=9", 9)] {
        let mut command = pod.command(&format!(
            "node {flag} {HTTP} --metadata-sources=imds,kubernetes --legacy-xfs=true \
             --csi-mount-point-prefix=/var/lib/kubelet/plugins/kubernetes.io/csi/ebs.csi.aws.com/ \
             --logging-format=json --v=7 --enable-otel-tracing=true --kubeconfig=kubeconfig"
        ));
        let proxy = "http://user:secret@127.0.0.1:1";
        command.envs([
            ("CSI_ENDPOINT", "unix:/csi/csi.sock"),
            ("CSI_NODE_NAME", "n1"),
            ("HTTP_PROXY", proxy),
            ("HTTPS_PROXY", proxy),
            ("NO_PROXY", "127.0.0.1"),
            ("OTEL_SERVICE_NAME", "ebs-csi-node"),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1"),
            ("AWS_USE_FIPS_ENDPOINT", "true"),
            ("GODEBUG", "fips140=on"),
            ("DISABLE_TAINT_WATCHER", "true"),
        ]);
        let shim = pod.start_command(&mut command);
        assert_eq!(info(&pod).unwrap(), described("i-0abc", Some("eu-west-1b"), limit));

        let log = shim.log();
        let message = |line| serde_json::from_str::<Value>(line).unwrap()["message"].to_string();
        let messages: String = log.lines().map(message).collect();
        assert_mentions(&messages, &["no effect", "--metadata-sources", "HTTPS_PROXY", "FIPS 140"]);
        assert!(!log.contains("secret") && !log.contains("--logging-format"), "{log}");
    }
}

#[test]
fn metrics_that_were_to_have_tls_are_not_served_but_volumes_are() {
    let node = Node::start();
    let shim = node.shim(&format!("node {HTTP} --metrics-cert-file=/c --metrics-key-file=/k"));
    let address = http_address(&shim.process);
    let (status, body) = http_get(address, "/metrics");
    assert_eq!(status, 503, "{body}");
    for text in [body, shim.process.log()] {
        assert_mentions(&text, &["/metrics is off", "--metrics-cert-file"]);
    }
    assert_eq!(http_get(address, "/healthz").0, 200);
    assert!(shim.is_ready());
}

#[test]
fn repeated_calls_read_the_node_once() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let api = cluster(&pod, &[]);
    label(&api, INSTANCE_TYPE, "d3.8xlarge");
    let _shim = start_without_taint_watcher(&pod, "--node-cache-seconds=3600");
    assert_eq!([(); 5].map(|()| limit(&pod)), [2; 5]);
    assert_eq!(api.state().requests, [format!("GET {NODE}")]);
}

#[test]
fn the_limit_follows_the_nodes_labels_and_outlasts_the_api_server() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let api = cluster(&pod, &[]);
    label(&api, INSTANCE_TYPE, "m5d.4xlarge");
    let shim = start_without_taint_watcher(&pod, "--node-cache-seconds=1");
    assert_eq!(limit(&pod), 24);
    label(&api, "ebs.csi.aws.com/enis-count", "3");
    label(&api, "ebs.csi.aws.com/non-csi-ebs-volumes-count", "1");
    wait_until("the new limit", || limit(&pod) == 21);

    let assert_last_answer_until = |warning: &str| {
        wait_until(warning, || {
            assert_eq!(info(&pod).unwrap(), described("i-0abc", Some("eu-west-1b"), 21));
            shim.log().contains(warning)
        });
    };
    api.state().failing = Some(503);
    assert_last_answer_until("the API server answered 503");
    api.state().failing = None;
    // The server answers nothing while its state is locked.
    let hang = api.state();
    assert_last_answer_until("did not answer in time");
    drop(hang);
    label(&api, "ebs.csi.aws.com/enis-count", "1");
    wait_until("the limit after the outage", || limit(&pod) == 23);
}

#[test]
fn with_the_id_and_zone_in_flags_the_node_is_needed_only_to_correct_the_limit() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let api = cluster(&pod, &[]);
    label(&api, INSTANCE_TYPE, "m7i.large");
    api.state().failing = Some(403);
    let shim = start_without_taint_watcher(&pod, "--node-id=i-1 --zone=z1 --node-cache-seconds=0");
    assert_eq!(info(&pod).unwrap(), described("i-1", Some("z1"), 26));
    assert_mentions(&shim.log(), &["the attach limit is a guess", "get nodes"]);
    api.state().failing = None;
    assert_eq!(info(&pod).unwrap(), described("i-1", Some("z1"), 31));
}

#[test]
fn a_node_with_all_of_an_outposts_labels_has_them_in_its_topology() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let api = cluster(&pod, &[]);
    let _shim = start_without_taint_watcher(&pod, "--node-cache-seconds=0");
    let mut expected = described("i-0abc", Some("eu-west-1b"), 26);
    let mut outpost = HashMap::new();
    for (part, value) in
        [("partition", "aws"), ("region", "eu-west-1"), ("account-id", "1"), ("outpost-id", "op-1")]
    {
        assert_eq!(info(&pod).unwrap(), expected);
        let key = format!("topology.ebs.csi.aws.com/{part}");
        label(&api, &key, value);
        outpost.insert(key, value.to_owned());
    }
    expected.accessible_topology.as_mut().unwrap().segments.extend(outpost);
    assert_eq!(info(&pod).unwrap(), expected);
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
    let api = cluster(&pod, &["before", TAINT]);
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

#[test]
fn the_startup_taint_stays_if_the_watcher_is_disabled() {
    let node = Node::start();
    let pod = Pod::new(&node);
    let api = cluster(&pod, &[TAINT]);
    api.put(CSI_NODE, json!({"spec": {"drivers": [{"name": DRIVER}]}}));
    let disabled = start_without_taint_watcher(&pod, "--volume-attach-limit=0");
    wait_for_log(&disabled, "is left alone");
    drop(disabled);
    assert_eq!(api.count(""), 0);

    // An empty value does not disable it. With no limit, the CSINode has no count to wait for.
    let mut command = pod.command(&format!("node {IN_CLUSTER} --volume-attach-limit=0"));
    let shim = pod.start_command(command.env("DISABLE_TAINT_WATCHER", ""));
    wait_for_log(&shim, "removed the taint");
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
