//! Claims, for which the test does what the sidecars and AWS's controller would.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use blockagent_tests::guest::Target;
use blockagent_tests::{Access, Csi, GIB, MIB, Source, data};
use serde_json::{Value, json};

use super::{Cluster, Driver, Kubectl, NODE, Pod, ZONE, wait_for};

pub struct Claim<'a> {
    cluster: &'a Cluster,
    driver: Driver,
    pub name: String,
    /// The volume's id, to CSI.
    pub id: String,
    pub(super) is_block: bool,
    ebs: Option<Target>,
    is_attached: AtomicBool,
}

impl Cluster {
    /// A bound ReadWriteOnce claim.
    pub fn claim(&self, driver: Driver, access: Access, size: u64) -> Claim<'_> {
        let mode = if access == Access::Block { "Block" } else { "Filesystem" };
        let claim = json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": format!("claim{}", self.guest.next_number())},
            "spec": {
                "storageClassName": driver.instance(), "accessModes": ["ReadWriteOnce"],
                "volumeMode": mode, "resources": {"requests": {"storage": size.to_string()}},
            },
        });
        self.provision(&claim, driver, access, Source::Empty)
    }

    /// Creates the claim, a volume for it and their PersistentVolume.
    pub fn provision(
        &self,
        claim: &Value,
        driver: Driver,
        access: Access,
        from: Source,
    ) -> Claim<'_> {
        let claim =
            self.kubectl.run_with_input("create -o json", std::slice::from_ref(claim)).json();
        let (name, spec) = (claim["metadata"]["name"].as_str().unwrap().to_owned(), &claim["spec"]);
        let size = bytes(&spec["resources"]["requests"]["storage"]);
        let ebs = (driver == Driver::Ebs).then(|| self.guest.ebs(size));
        let (id, key, value) = match &ebs {
            Some(ebs) => (ebs.id.clone(), "topology.ebs.csi.aws.com/zone".into(), ZONE.into()),
            None => {
                let mut request = Csi::create_request(from, &name, size, access);
                request.parameters = self.parameters_for(&name, &spec["storageClassName"]);
                let mut made = self.local_csi().create_with(request).unwrap();
                let (key, value) = made.accessible_topology[0].segments.drain().next().unwrap();
                (made.volume_id, key, value)
            }
        };
        let mut source = json!({"driver": driver.name(), "volumeHandle": id});
        if let Access::Filesystem(filesystem) = access {
            source["fsType"] = filesystem.into();
        }
        let place =
            json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]});
        let is_block = access == Access::Block;
        let made =
            Claim { cluster: self, driver, name, id, is_block, ebs, is_attached: false.into() };
        made.sidecar("blockagent-local").create(&json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": made.volume()},
            "spec": {
                "storageClassName": spec["storageClassName"], "accessModes": spec["accessModes"],
                "volumeMode": spec["volumeMode"], "capacity": spec["resources"]["requests"],
                "claimRef": {"namespace": "default", "name": made.name, "uid": claim["metadata"]["uid"]},
                "csi": source, "nodeAffinity": {"required": {"nodeSelectorTerms": [place]}},
            },
        }));
        made.watch(|claim| claim["status"]["phase"] == "Bound");
        made
    }
}

impl<'a> Claim<'a> {
    fn volume(&self) -> String {
        format!("pv-{}-volume", self.name)
    }

    /// For `local` the test has only the rights that the manifests give the sidecar.
    fn sidecar(&self, account: &str) -> Kubectl {
        let admin = &self.cluster.kubectl;
        if self.driver == Driver::Local { admin.acting_as(account) } else { admin.clone() }
    }

    #[track_caller]
    pub fn watch(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        self.cluster.kubectl.watch("pvc", &self.name, wanted)
    }

    /// The name that Kubernetes gives its VolumeAttachment.
    fn attachment(&self) -> String {
        format!("csi-{}", data::hash(format!("{}{}{NODE}", self.id, self.driver.name()).as_bytes()))
    }

    /// Creates a pod, and hot-plugs an EBS volume when Kubernetes asks for it.
    pub fn start(&self, pod: Value) -> Pod<'a> {
        let Cluster { kubectl, guest, attaching, .. } = self.cluster;
        let pod = Pod::create(self.cluster, pod);
        if let Some(ebs) = &self.ebs
            && !self.is_attached.swap(true, Ordering::Relaxed)
        {
            kubectl.watch("volumeattachment", &self.attachment(), |_| true);
            attaching.lock().map(|_turn| guest.attach(ebs)).unwrap();
            let context = json!({"devicePath": "/dev/xvdaa"});
            kubectl.patch(
                &format!("volumeattachment {} --subresource=status", self.attachment()),
                json!({"status": {"attached": true, "attachmentMetadata": context}}),
            );
        }
        pod
    }

    /// Once its pods are deleted: waits until the node has no mount or loop device of the volume,
    /// and unplugs an EBS volume when Kubernetes asks for that.
    #[track_caller]
    pub fn release(&self) {
        let Cluster { kubectl, guest, .. } = self.cluster;
        let names = [self.volume(), data::hash(self.id.as_bytes()), self.id.clone()];
        wait_for(&format!("the mounts and loop devices of {} to go", self.name), || {
            let held = self.cluster.mounts_and_loops();
            (!names.iter().any(|name| held.contains(name))).then_some(())
        });
        if let Some(ebs) = &self.ebs
            && self.is_attached.swap(false, Ordering::Relaxed)
        {
            let attachment = format!("volumeattachment/{}", self.attachment());
            kubectl.run(&format!("wait --for=delete --timeout=8m {attachment}"));
            guest.detach(ebs);
        }
    }

    /// Releases the volume, and deletes it and its objects.
    #[track_caller]
    pub fn delete(self) {
        self.release();
        self.cluster.kubectl.delete(&format!("pvc/{} pv/{}", self.name, self.volume()));
        if self.driver == Driver::Local {
            self.cluster.local_csi().volume(&self.id, Access::Block).delete().unwrap();
        }
    }

    /// Asks for a new size, as a user does, and does the resizer's part.
    pub fn resize(&self, size: u64) {
        let resources = json!({"requests": {"storage": size.to_string()}});
        let claim = format!("pvc {}", self.name);
        self.cluster.kubectl.patch(&claim, json!({"spec": {"resources": resources}}));
        self.hand_resize_to_kubelet();
    }

    pub fn hand_resize_to_kubelet(&self) {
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
        resizer.patch(&format!("pv {}", self.volume()), json!({"spec": {"capacity": size}}));
        mark("NodeResizePending", "FileSystemResizePending");
    }

    /// Waits until kubelet reports the size, with no condition left.
    #[track_caller]
    pub fn wait_for_size(&self, size: u64) {
        self.watch(|claim| {
            let status = &claim["status"];
            bytes(&status["capacity"]["storage"]) == size && status["conditions"].is_null()
        });
    }
}

impl Cluster {
    /// Its class's parameters and the claim's name, as the provisioner passes them.
    fn parameters_for(&self, claim: &str, class: &Value) -> HashMap<String, String> {
        let class = self.kubectl.get(&format!("storageclass {}", class.as_str().unwrap()));
        let mut parameters: HashMap<String, String> =
            serde_json::from_value(class["parameters"].clone()).unwrap();
        parameters.retain(|key, _| !key.starts_with("csi.storage.k8s.io/"));
        let names = [("namespace", "default"), ("name", claim)];
        parameters
            .extend(names.map(|(key, it)| (format!("csi.storage.k8s.io/pvc/{key}"), it.into())));
        parameters
    }

    /// The node's mount table, the file behind each of its loop devices, and its active logical volumes.
    pub fn mounts_and_loops(&self) -> String {
        self.guest.run(
            "cat /proc/1/mountinfo /sys/block/loop*/loop/backing_file 2>/dev/null || true
             grep -hs -e -pool-- /sys/block/dm-*/dm/name | sed s/--/-/g",
        )
    }
}

/// Reads a quantity.
fn bytes(quantity: &Value) -> u64 {
    let text = quantity.as_str().unwrap();
    let in_units = |(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<u64>().ok()? * unit);
    [("Gi", GIB), ("Mi", MIB), ("", 1)].into_iter().find_map(in_units).unwrap()
}
