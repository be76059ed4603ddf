//! Restores and clones.

use blockagent_tests::{Access, MIB};
use serde_json::json;

use crate::lab::{self, Driver, each};

#[test]
fn a_restore_and_a_clone_with_no_affinity_are_sent_to_their_sources_node_and_have_its_data() {
    let cluster = lab::shared();
    let source = cluster.claim(Driver::Local, Access::EXT4, 32 * MIB);
    let written = source.run("head -c 1000000 /dev/urandom >/data/noise; md5sum /data/noise");
    source.release();
    let snapshot = source.snapshot(&json!({
        "apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshot",
        "metadata": {"name": source.name},
        "spec": {
            "volumeSnapshotClassName": "blockagent-local",
            "source": {"persistentVolumeClaimName": source.name},
        },
    }));

    let origins = [
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": source.name}),
        json!({"kind": "PersistentVolumeClaim", "name": source.name}),
    ];
    let cluster = &*cluster;
    each(origins, |origin| {
        let mut object = cluster.claim_object("blockagent-local", Access::EXT4, 32 * MIB);
        object["spec"]["dataSource"] = origin;
        let copy = cluster.create_claim(Driver::Local, &object);
        // It has no pod yet, so this is the controller's choice and not the scheduler's.
        copy.wait_for_node();
        assert_eq!(copy.run("md5sum /data/noise"), written);
        copy.delete();
    });
    snapshot.delete();
    source.delete();
    cluster.assert_nothing_was_forbidden();
}
