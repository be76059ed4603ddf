//! Teardown on a node where other pods can see kubelet's folder.

use blockagent_tests::{Access, MIB, cases, data};
use serde_json::json;

use crate::lab::{self, Driver, Pod};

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
