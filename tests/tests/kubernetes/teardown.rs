//! Teardown on a node where other pods can see kubelet's folder.

use blockagent_tests::{Access, MIB, cases, data};
use serde_json::json;

use crate::lab::{self, Driver, NODE, Pod};

cases!(a_log_collector_with_a_copy_of_kubelets_mounts_does_not_keep_a_volume_on_the_node:
    ebs = Driver::Ebs, pool = Driver::Local);
fn a_log_collector_with_a_copy_of_kubelets_mounts_does_not_keep_a_volume_on_the_node(
    driver: Driver,
) {
    let cluster = lab::shared();
    let claim = cluster.claim(driver, Access::EXT4, 32 * MIB);
    let writer = claim.start_writer();

    // With no mount propagation, it keeps the mounts that there were when it started.
    let staging = format!("{}/globalmount", data::hash(claim.id.as_bytes()));
    let script = format!(
        "trap 'exit 0' TERM; grep -q {staging} /proc/mounts; echo has a copy
         while grep -q {staging} /proc/mounts; do sleep 2; done; echo lost it
         sleep 3600 & wait"
    );
    let mut collector = claim.pod(&script);
    collector["spec"]["volumes"] =
        json!([{"name": "data", "hostPath": {"path": "/var/lib/kubelet"}}]);
    let collector = Pod::create(&cluster, collector);
    collector.wait_for_text("has a copy");

    writer.stop();
    claim.delete();
    collector.wait_for_text("lost it");
    collector.delete();
}

cases!(a_leftover_sub_path_is_named_to_kubelet_and_keeps_the_volume_in_use_until_it_goes:
    ebs = Driver::Ebs, pool = Driver::Local);
fn a_leftover_sub_path_is_named_to_kubelet_and_keeps_the_volume_in_use_until_it_goes(
    driver: Driver,
) {
    let cluster = lab::shared();
    let claim = cluster.claim(driver, Access::EXT4, 32 * MIB);
    let writer = claim.start_writer();
    let hash = data::hash(claim.id.as_bytes());
    let dir = format!("/var/lib/kubelet/plugins/kubernetes.io/csi/{}/{hash}", driver.name());
    // Kubelet removes this file once the unstage is OK.
    let is_staged = || cluster.guest.succeeds(format!("test -e {dir}/vol_data.json"));

    // Not beneath `pods`, where kubelet could remove the folder before it is mounted on.
    let leftover = format!("/var/lib/kubelet/sub-path-{hash}");
    let part = format!("{dir}/globalmount/part");
    cluster.guest.run(format!("mkdir {part} {leftover} && mount --bind {part} {leftover}"));

    writer.stop();
    let named = format!("journalctl -u kubelet | grep 'still in use.*{leftover}'");
    lab::wait_for("kubelet to log the holder", || cluster.guest.succeeds(&named).then_some(()));
    assert!(is_staged());
    // This list holds back the detach, and has only volumes that are attached.
    let in_use = cluster.kubectl.get(&format!("node {NODE}"))["status"]["volumesInUse"].to_string();
    assert_eq!(in_use.contains(&claim.id), driver == Driver::Ebs, "{in_use}");

    cluster.guest.run(format!("umount {leftover} && rmdir {leftover}"));
    lab::wait_for("kubelet to repeat the unstage", || (!is_staged()).then_some(()));
    claim.delete();
}
