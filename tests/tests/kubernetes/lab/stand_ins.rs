//! What the provisioner, the resizer and AWS's controller do for a claim.

use std::collections::HashMap;

use blockagent_tests::{Access, Csi, Source, Status};
use serde_json::{Value, json};

use super::claim::bytes;
use super::{Claim, Driver, Kubectl, NODE, ZONE};

impl Claim<'_> {
    /// For `local` the test has only the rights that the manifests give the sidecar.
    fn sidecar(&self, account: &str) -> Kubectl {
        let admin = &self.cluster.kubectl;
        if self.driver == Driver::Local { admin.acting_as(account) } else { admin.clone() }
    }

    /// Its class's parameters.
    fn parameters(&self) -> HashMap<String, String> {
        let class = self.object["spec"]["storageClassName"].as_str().unwrap();
        let mut class = self.cluster.kubectl.get(&format!("storageclass {class}"));
        serde_json::from_value(class["parameters"].take()).unwrap()
    }

    /// Tells the scheduler how much room the node has for the claim's class.
    pub fn play_capacity_publisher(&self) {
        let csi = Csi { parameters: self.parameters(), ..self.cluster.local_csi() };
        let capacity = blockagent_tests::retry(|| csi.capacity(Source::Empty)).unwrap();
        self.sidecar("blockagent-local").create(&json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "CSIStorageCapacity",
            "metadata": {"name": self.name, "namespace": "kube-system"},
            "storageClassName": self.object["spec"]["storageClassName"],
            "nodeTopology": {"matchLabels": {blockagent_proto::LOCAL_TOPOLOGY_KEY: NODE}},
            "capacity": capacity.to_string(),
        }));
    }

    /// Creates the volume and its PersistentVolume, or returns CreateVolume's refusal.
    pub fn play_provisioner(&self) -> Result<(), Status> {
        let (spec, parameters) = (&self.object["spec"], self.parameters());
        let access = match parameters["csi.storage.k8s.io/fstype"].as_str() {
            _ if self.is_block => Access::Block,
            "ext4" => Access::EXT4,
            "xfs" => Access::XFS,
            other => panic!("the stand-in does not know the filesystem {other}"),
        };
        let secret = parameters.get("csi.storage.k8s.io/node-stage-secret-name").cloned();
        let (key, value) = match self.driver {
            Driver::Ebs => ("topology.ebs.csi.aws.com/zone".into(), ZONE.into()),
            Driver::Local => self.create_volume(access, parameters)?,
        };
        let mut source = json!({"driver": self.driver.name(), "volumeHandle": self.id});
        if let Access::Filesystem(filesystem) = access {
            source["fsType"] = filesystem.into();
        }
        if let Some(name) = secret {
            source["nodeStageSecretRef"] = json!({"name": name, "namespace": "default"});
        }
        let place =
            json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]});
        let uid = &self.object["metadata"]["uid"];
        self.sidecar("blockagent-local").create(&json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": self.volume},
            "spec": {
                "storageClassName": spec["storageClassName"], "accessModes": spec["accessModes"],
                "volumeMode": spec["volumeMode"], "capacity": spec["resources"]["requests"],
                "claimRef": {"namespace": "default", "name": self.name, "uid": uid},
                "csi": source, "nodeAffinity": {"required": {"nodeSelectorTerms": [place]}},
            },
        }));
        Ok(())
    }

    /// Returns the key and the value of the volume's topology.
    fn create_volume(
        &self,
        access: Access,
        mut parameters: HashMap<String, String>,
    ) -> Result<(String, String), Status> {
        let spec = &self.object["spec"];
        let source_id = self.source_id(&spec["dataSource"]);
        let source = match &source_id {
            None => Source::Empty,
            Some(id) if spec["dataSource"]["kind"] == "VolumeSnapshot" => Source::Snapshot(id),
            Some(id) => Source::Volume(id),
        };
        parameters.retain(|key, _| !key.starts_with("csi.storage.k8s.io/"));
        for (key, value) in [("namespace", "default"), ("name", &self.name)] {
            parameters.insert(format!("csi.storage.k8s.io/pvc/{key}"), value.into());
        }
        let size = bytes(&spec["resources"]["requests"]["storage"]);
        let request = Csi::create_request(source, &self.volume, size, access);
        let mut made = Csi { parameters, ..self.cluster.local_csi() }.create_with(request)?;
        assert_eq!(made.volume_id, self.id);
        Ok(made.accessible_topology[0].segments.drain().next().unwrap())
    }

    /// The id, to CSI, of the snapshot or the claim that `source` names.
    fn source_id(&self, source: &Value) -> Option<String> {
        let provisioner = self.sidecar("blockagent-local");
        let follow = |kind: &str, name: &Value, pointer: &str| {
            let object = provisioner.get(&format!("{kind} {}", name.as_str().unwrap()));
            object.pointer(pointer).unwrap().clone()
        };
        let id = if source["kind"].as_str()? == "VolumeSnapshot" {
            let pointer = "/status/boundVolumeSnapshotContentName";
            let content = follow("volumesnapshot", &source["name"], pointer);
            follow("volumesnapshotcontent", &content, "/status/snapshotHandle")
        } else {
            let volume = follow("pvc", &source["name"], "/spec/volumeName");
            follow("pv", &volume, "/spec/csi/volumeHandle")
        };
        Some(id.as_str().unwrap().into())
    }

    pub(super) fn play_deletion(&self) {
        if self.driver == Driver::Local {
            self.cluster.local_csi().volume(&self.id, Access::Block).delete().unwrap();
        }
        self.sidecar("blockagent-local").delete(&format!("pv/{}", self.volume));
    }

    pub(super) fn play_resizer(&self) {
        let resizer = self.sidecar("blockagent-local-resizer");
        let size = &resizer.get(&format!("pvc {}", self.name))["spec"]["resources"]["requests"];
        let mark = |step: &str, condition: &str| {
            let status = json!({
                "allocatedResources": size, "allocatedResourceStatuses": {"storage": step},
                "conditions": [{"type": condition, "status": "True"}],
            });
            let claim = format!("pvc {} --subresource=status", self.name);
            self.cluster.kubectl.patch(&claim, json!({"status": status}));
        };
        // kubectl reads a status before it patches it, which the resizer neither does nor may do.
        resizer.run("auth can-i patch pvc --subresource=status");
        mark("ControllerResizeInProgress", "Resizing");
        if let Some(ebs) = &self.ebs {
            self.cluster.guest.grow(ebs, bytes(&size["storage"]));
        }
        resizer.patch(&format!("pv {}", self.volume), json!({"spec": {"capacity": size}}));
        mark("NodeResizePending", "FileSystemResizePending");
    }
}
