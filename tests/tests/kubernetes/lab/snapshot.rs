//! VolumeSnapshots, and the stand-in for the snapshot controller and the snapshotter.

use blockagent_proto::id;
use blockagent_tests::cluster::objects::MANAGED_BY;
use blockagent_tests::{Access, retry};
use serde_json::{Value, json};

use super::{Claim, Cluster, NODE, Sidecars};

pub struct Snapshot<'a> {
    cluster: &'a Cluster,
    name: String,
    /// The name of its VolumeSnapshotContent.
    content: String,
    /// Its id, to CSI.
    id: String,
}

impl<'a> Claim<'a> {
    /// Creates `object`, a VolumeSnapshot of this claim, and waits until it is ready.
    pub fn snapshot(&self, object: &Value) -> Snapshot<'a> {
        let Cluster { kubectl, sidecars, .. } = self.cluster;
        let object = kubectl.run_with_input("create -o json", std::slice::from_ref(object)).json();
        let [name, uid] = ["name", "uid"].map(|key| object["metadata"][key].as_str().unwrap());
        let (content, csi_name) = (format!("snapcontent-{uid}"), format!("snapshot-{uid}"));
        let id = id::for_snapshot(&csi_name);
        let snapshot = Snapshot { cluster: self.cluster, name: name.into(), content, id };
        if *sidecars == Sidecars::StandIns {
            snapshot.play_snapshotter(&object, self, &csi_name);
        }
        kubectl.watch("volumesnapshot", name, |it| it["status"]["readyToUse"] == true);
        assert!(snapshot.is_on_node());
        snapshot
    }
}

impl Snapshot<'_> {
    fn is_on_node(&self) -> bool {
        let all = retry(|| self.cluster.local_csi().snapshots()).unwrap();
        all.iter().any(|snapshot| snapshot.snapshot_id == self.id)
    }

    /// Deletes the VolumeSnapshot, and waits until the node's snapshot is deleted too.
    pub fn delete(self) {
        let content = format!("volumesnapshotcontent/{}", self.content);
        self.cluster.kubectl.delete(&format!("volumesnapshot/{}", self.name));
        if self.cluster.sidecars == Sidecars::StandIns {
            self.cluster.local_csi().delete_snapshot(&self.id).unwrap();
            self.cluster.kubectl.delete(&content);
        }
        self.cluster.wait_until_gone(&content);
        assert!(!self.is_on_node());
    }

    fn play_snapshotter(&self, object: &Value, source: &Claim, csi_name: &str) {
        let kubectl = &self.cluster.kubectl;
        let owner =
            json!({"namespace": "default", "name": self.name, "uid": object["metadata"]["uid"]});
        let labels = json!({MANAGED_BY: NODE});
        kubectl.create(&json!({
            "apiVersion": object["apiVersion"], "kind": "VolumeSnapshotContent",
            "metadata": {"name": self.content, "labels": labels},
            "spec": {
                "driver": source.driver.name(), "deletionPolicy": "Delete",
                "volumeSnapshotClassName": object["spec"]["volumeSnapshotClassName"],
                "source": {"volumeHandle": source.id}, "volumeSnapshotRef": owner,
            },
        }));
        let volume = self.cluster.local_csi().volume(&source.id, Access::Block);
        let made = volume.snapshot(csi_name).unwrap();
        let (ready, size) = (made.ready_to_use, made.size_bytes);
        kubectl.patch(
            &format!("volumesnapshotcontent {} --subresource=status", self.content),
            json!({"status": {
                "snapshotHandle": made.snapshot_id, "readyToUse": ready, "restoreSize": size,
            }}),
        );
        kubectl.patch(
            &format!("volumesnapshot {} --subresource=status", self.name),
            json!({"status": {
                "boundVolumeSnapshotContentName": self.content,
                "readyToUse": ready, "restoreSize": size.to_string(),
            }}),
        );
    }
}
