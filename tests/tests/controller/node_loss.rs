//! A node whose Node object is deleted.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use crate::proxy::Proxy;
use crate::support::*;

/// One of each thing that can wait for a node, on the node `lost`, which is not in the cluster.
fn cluster_with_a_lost_node() -> NodelessCluster {
    let cluster = NodelessCluster::start();
    let kubectl = &cluster.kubectl;
    kubectl.install_snapshot_types();
    let [volume, claim_of_bare_pod] = volume_and_claim("scratch", DISPOSABLE, "lost");
    let amid_snapshot = ["snapshot.storage.kubernetes.io/pvc-as-source-protection"];
    let objects = [
        [disposable_class(), node("spare")],
        [capacity("spare", DISPOSABLE, "1Ti"), capacity("spare", CLASS, "1Ti")],
        volume_and_claim("data-cache-0", DISPOSABLE, "lost"),
        volume_and_claim("data-db-0", CLASS, "lost"),
        volume_and_claim("deleted", CLASS, "lost"),
        [volume, claim_of_bare_pod.with(&["metadata", "finalizers"], amid_snapshot)],
        snapshot_and_content("kept", "lost"),
        snapshot_and_content("deleted", "lost"),
    ];
    kubectl.create_all(&objects.concat());
    wait_until_bound(kubectl);
    kubectl.create_all(&[
        stateful_set("cache", DISPOSABLE),
        stateful_set("db", CLASS),
        pod("bare", &["scratch"]),
    ]);
    kubectl.run("delete --wait=false pvc/deleted volumesnapshot/deleted volumesnapshotcontent/content-deleted");
    wait_until("the StatefulSets' pods", || all(kubectl, "pods").len() == 3);
    kubectl.watch("pv", "pv-deleted", |volume| volume["status"]["phase"] == "Released");
    cluster
}

fn names(kubectl: &Kubectl, kinds: &str) -> Vec<String> {
    all(kubectl, kinds).into_keys().collect()
}

/// Whether the controller has done its part. Kubernetes removes its own finalizer a moment later.
fn is_cleaned_up(kubectl: &Kubectl) -> bool {
    let mut left = all(kubectl, "pv,volumesnapshots,volumesnapshotcontents");
    left.retain(|_, object| {
        object["metadata"]["finalizers"] != json!(["kubernetes.io/pv-protection"])
    });
    left.keys().eq(["content-kept", "kept", "pv-data-db-0"])
}

/// What opted in runs again on another node, and the rest is as it was.
fn assert_started_afresh(kubectl: &Kubectl) {
    wait_until("the volumes to go", || names(kubectl, "pv") == ["pv-data-db-0"]);
    kubectl.watch("pvc", "data-cache-0", |claim| selected_node(claim) == Some("spare"));
    kubectl.create(&volume("data-cache-0", DISPOSABLE, "spare"));
    kubectl.watch("pod", "cache-0", |pod| pod["spec"]["nodeName"] == "spare");
    assert_eq!(names(kubectl, "pods"), ["cache-0", "db-0"]);
    assert_eq!(names(kubectl, "pvc"), ["data-cache-0", "data-db-0"]);
    for kept in [
        "pvc/data-db-0",
        "pv/pv-data-db-0",
        "volumesnapshot/kept",
        "volumesnapshotcontent/content-kept",
    ] {
        let metadata = &kubectl.get(kept)["metadata"];
        assert!(
            metadata["deletionTimestamp"].is_null() && metadata["finalizers"].is_array(),
            "{metadata}"
        );
    }
    assert_eq!(kubectl.get("pvc/data-db-0")["spec"]["volumeName"], "pv-data-db-0");
}

/// The objects that the controller has asked to change, in order.
fn changed(cluster: &NodelessCluster) -> Vec<String> {
    let requests = cluster.control_plane.controller_requests().into_iter();
    let changes = requests.filter(|it| it["verb"] == "patch" || it["verb"] == "delete");
    changes.map(|it| it["objectRef"]["name"].as_str().unwrap().to_owned()).collect()
}

/// Has a running controller let go of a snapshot on a node that never was. That shows that a whole
/// grace period has passed.
fn outlast_a_grace_period(kubectl: &Kubectl) {
    let [_, content] = snapshot_and_content("witness", "never");
    kubectl.create(&content);
    kubectl.delete("volumesnapshotcontent/content-witness");
}

#[test]
fn a_lost_node_is_reported_and_then_cleaned_up_with_every_right_of_the_role() {
    let cluster = cluster_with_a_lost_node();
    let kubectl = &cluster.kubectl;

    let patient = cluster.controller("1h");
    let reports: [(&str, &[&str]); 7] = [
        ("pod/db-0", &["data-db-0", "node lost", "delete the claim"]),
        ("pvc/data-db-0", &["bring the node back"]),
        ("pod/cache-0", &["gone for 1h", "deleted"]),
        ("pvc/data-cache-0", &["gone for 1h", "deleted"]),
        ("pv/pv-deleted", &["gone for 1h", "removed"]),
        ("volumesnapshot/deleted", &["gone for 1h", "removed"]),
        ("volumesnapshot/kept", &["bring the node back"]),
    ];
    reports
        .into_iter()
        .for_each(|(object, words)| expect_event(kubectl, object, "NodeGone", words));
    for (kind, count) in
        [("Pod", 3), ("PersistentVolumeClaim", 3), ("PersistentVolume", 1), ("VolumeSnapshot", 2)]
    {
        assert_eq!(
            patient.problems(&[("reason", "NodeGone"), ("kind", kind), ("node", "lost")]),
            count,
            "{kind}"
        );
    }
    assert_eq!(changed(&cluster), [""; 0]);
    drop(patient);

    let controller = cluster.controller("1s");
    wait_until("the clean-up", || is_cleaned_up(kubectl));
    assert_started_afresh(kubectl);
    wait_until("only what is kept to be reported", || controller.problems(&[]) == 3);
    let events = kubectl.run("get events --field-selector=reason=DeletedAfterNodeLoss");
    assert_mentions(
        &events,
        &["persistentvolumeclaim/data-cache-0", "pod/bare", "persistentvolume/pv-deleted"],
    );

    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let requests = cluster.control_plane.controller_requests().into_iter();
    let used: BTreeSet<_> = requests
        .map(|it| {
            [&it["objectRef"]["apiGroup"], &it["objectRef"]["resource"], &it["verb"]].map(text)
        })
        .collect();
    let mut allowed = BTreeSet::new();
    for rule in kubectl.get(&format!("clusterrole/{CONTROLLER}"))["rules"].as_array().unwrap() {
        let [groups, resources, verbs] =
            ["apiGroups", "resources", "verbs"].map(|key| rule[key].as_array().unwrap());
        for (group, resource) in
            groups.iter().flat_map(|group| resources.iter().map(move |it| (group, it)))
        {
            allowed.extend(verbs.iter().map(|verb| [group, resource, verb].map(text)));
        }
    }
    assert_eq!(used, allowed);
}

#[test]
fn a_clean_up_killed_at_each_step_stops_if_the_node_returns_and_ends_if_it_does_not() {
    let cluster = cluster_with_a_lost_node();
    let kubectl = &cluster.kubectl;
    // Cordoned, so that the pods go on waiting, and with no label, as before its shim has started.
    let returned = node("lost")
        .with(&["spec", "unschedulable"], true)
        .with(&["metadata", "labels"], json!({}));

    let mut steps = 0;
    loop {
        let before = changed(&cluster).len();
        kubectl.create(&returned);
        let controller = cluster.controller("1s");
        outlast_a_grace_period(kubectl);
        drop(controller);
        let mut since = changed(&cluster).split_off(before);
        since.dedup();
        assert_eq!(since, ["content-witness"], "after {steps} steps");
        kubectl.delete("node/lost");
        if is_cleaned_up(kubectl) {
            break;
        }

        let mut command = cluster.controller_command("1s");
        let mut doomed = Controller::start(command.env("BLOCKAGENT_CRASH_AFTER_ACTION", "1"));
        assert_eq!(doomed.process.wait().signal(), Some(Signal::KILL.as_raw()));
        steps += 1;
        assert!(steps < 20, "the clean-up does not end: {:?}", changed(&cluster));
    }
    // Two claims, a claim's finalizer, a pod, two steps for each of three volumes, a snapshot and
    // its content. The StatefulSet may get to its own pod first.
    assert!(steps >= 12, "{:?}", changed(&cluster));
    assert_started_afresh(kubectl);
}

#[test]
fn a_node_that_is_not_ready_or_returns_in_time_keeps_its_claims() {
    let cluster = NodelessCluster::start();
    let kubectl = &cluster.kubectl;
    kubectl.install_snapshot_types();
    let unreachable = json!([{"type": "Ready", "status": "Unknown"}]);
    kubectl.create_all(&[
        disposable_class(),
        node("back"),
        node("sick").with(&["status", "conditions"], unreachable),
    ]);
    for name in ["back", "sick", "unseen"] {
        kubectl.create_all(&volume_and_claim(&format!("on-{name}"), DISPOSABLE, name));
    }
    wait_until_bound(kubectl);

    let controller = cluster.controller("1h");
    let is_reported = || controller.problems(&[("node", "back")]) == 1;
    for _ in 0..2 {
        kubectl.delete("node/back");
        wait_until("the loss to be seen", is_reported);
        kubectl.create(&node("back"));
        wait_until("the return to be seen", || !is_reported());
    }
    assert_eq!(controller.process.log().matches(r#"period starts node="back""#).count(), 2);
    drop(controller);

    // While it may not ask for the node, the controller cannot take a step, though one is due.
    let role = format!("clusterrole/{CONTROLLER}");
    let rules = kubectl.get(&role)["rules"].take();
    let without_get: Value =
        serde_json::from_str(&rules.to_string().replace(r#""get","#, "")).unwrap();
    kubectl.patch(&role, json!({"rules": without_get}));
    let proxy = Proxy::start(&cluster.kubeconfig);
    let mut command = cluster.controller_command("1s");
    let controller = Controller::start(command.arg("--kubeconfig").arg(&proxy.kubeconfig));
    let has_logged = |text| controller.process.log().contains(text);
    wait_until("a step to be due", || {
        has_logged("cannot change PersistentVolumeClaim default/on-unseen")
    });
    // Its watch never tells it of this return.
    proxy.stall_open_connections();
    kubectl.create(&node("unseen"));
    kubectl.patch(&role, json!({"rules": rules}));
    wait_until("the controller to ask", || has_logged(r#"is back node="unseen""#));
    drop(controller);

    let _controller = cluster.controller("1s");
    outlast_a_grace_period(kubectl);
    assert_eq!(BTreeSet::from_iter(changed(&cluster)), ["content-witness".into()].into());
    assert_eq!(names(kubectl, "pvc"), ["on-back", "on-sick", "on-unseen"]);
}
