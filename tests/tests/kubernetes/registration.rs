//! What a node gets from the shims' pods, and how little those pods get from the node.

use blockagent_tests::{SHIM_UID, assert_mentions, cases};
use serde_json::{Value, json};

use crate::lab::{self, Driver, INSTANCE, NODE, ZONE, restarts};

#[test]
fn kubelet_registers_both_drivers_in_the_csinode() {
    let cluster = lab::shared();
    let mut node = cluster.kubectl.get(&format!("csinode {NODE}"));
    let drivers = node["spec"]["drivers"].as_array_mut().unwrap();
    drivers.sort_by_key(|driver| driver["name"].to_string());
    let zones = ["topology.ebs.csi.aws.com/zone", "topology.kubernetes.io/zone"];
    // An m7i.16xlarge has 48 slots, and its root disk takes one.
    let ebs = json!({
        "name": "ebs.csi.aws.com", "nodeID": INSTANCE, "allocatable": {"count": 47},
        "topologyKeys": ["kubernetes.io/os", zones[0], zones[1]],
    });
    let key = "local.blockagent.io/node";
    let local = json!({"name": "local.blockagent.io", "nodeID": NODE, "topologyKeys": [key]});
    assert_eq!(*drivers, [ebs, local]);

    let labels = &cluster.kubectl.get(&format!("node {NODE}"))["metadata"]["labels"];
    assert_eq!([&labels[zones[0]], &labels[key]], [ZONE, NODE]);
}

#[test]
fn a_registration_that_failed_is_repeated_without_a_restart() {
    let cluster = lab::exclusive();
    // Without the right to read its Node, a new shim cannot answer NodeGetInfo.
    let role = format!("clusterrole {}", Driver::Ebs.instance());
    let rules = cluster.kubectl.get(&role)["rules"].take();
    cluster.kubectl.patch(&role, json!({"rules": []}));
    let old = cluster.shim(Driver::Ebs);
    let (container, next) = (old.container(), restarts(&old.object()).map(|count| count + 1));
    cluster.guest.run(format!("ctr --namespace k8s.io task kill --signal KILL {container}"));
    lab::wait_for("two failed registrations", || {
        (old.log().matches("kubelet did not register the driver").count() >= 2).then_some(())
    });

    cluster.kubectl.patch(&role, json!({"rules": rules}));
    cluster.shim_where(Driver::Ebs, |pod| restarts(pod) == next);
    let node = cluster.kubectl.get(&format!("csinode {NODE}"));
    assert_mentions(&node["spec"]["drivers"].to_string(), &["ebs.csi.aws.com", INSTANCE]);
}

#[test]
fn both_drivers_offer_to_take_an_selinux_context_as_a_mount_option() {
    let cluster = lab::shared();
    for driver in Driver::BOTH {
        let object = cluster.kubectl.get(&format!("csidriver {}", driver.name()));
        assert_eq!(object["spec"]["seLinuxMount"], true);
    }
}

#[test]
fn the_start_up_taint_is_removed_and_no_other() {
    let cluster = lab::shared();
    let keys = |node: &Value| -> Vec<Value> {
        node["spec"]["taints"].as_array().unwrap().iter().map(|it| it["key"].clone()).collect()
    };
    assert!(keys(&cluster.new_node).contains(&"ebs.csi.aws.com/agent-not-ready".into()));
    assert_eq!(keys(&cluster.kubectl.get(&format!("node {NODE}"))), ["someone-elses"]);
}

cases!(the_running_shim_has_no_privilege: ebs = Driver::Ebs, local = Driver::Local);
fn the_running_shim_has_no_privilege(driver: Driver) {
    let cluster = lab::shared();
    let container = cluster.shim(driver).container();
    let pid = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/init.pid");
    let look = |script: &str| cluster.guest.run(format!("cd /proc/$(cat {pid}); {script}"));

    let ids = format!("Uid:\t{SHIM_UID}\t{SHIM_UID}");
    let none = ["CapEff:\t0000000000000000", "CapBnd:\t0000000000000000"];
    assert_mentions(
        &look("cat status"),
        &[&ids, none[0], none[1], "NoNewPrivs:\t1", "Seccomp:\t2"],
    );
    assert_eq!(look("find root/dev/ -type b"), "");
    let mounts = look("cat mountinfo");
    assert_mentions(&mounts, &[" / / ro,", " /run/blockagent ro"]);
    for mount in mounts.lines().filter(|mount| !mount.contains(" / / ")) {
        assert!(!mount.contains(" shared:") && !mount.contains(" master:"), "{mount}");
    }
    let token = look("ls root/var/run/secrets/kubernetes.io/serviceaccount/").contains("token");
    assert_eq!(token, driver == Driver::Ebs);
}

cases!(the_pod_monitors_port_serves_the_agents_metrics: ebs = Driver::Ebs, local = Driver::Local);
fn the_pod_monitors_port_serves_the_agents_metrics(driver: Driver) {
    let cluster = lab::shared();
    let pod = cluster.shim(driver).object();
    let port = &pod["spec"]["containers"][0]["ports"][0];
    assert_eq!(port["name"], "http");
    let address = format!("{}:{}", pod["status"]["podIP"].as_str().unwrap(), port["containerPort"]);
    // While other tests start their pods, the agent can miss a scrape's deadline.
    let page = lab::wait_for("a scrape", || {
        let scrape =
            cluster.guest.start(format!("busybox wget -qO- http://{address}/metrics")).wait();
        (scrape.status == 0).then_some(scrape.stdout)
    });
    assert_mentions(&page, &["# TYPE blockagent_"]);
}
