//! Objects as kubelet, the stock sidecars and users make them, for a cluster with no real node.

use blockagent_proto::{LOCAL_DRIVER, LOCAL_TOPOLOGY_KEY, id};
use serde_json::{Value, json};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const MANAGED_BY: &str = "snapshot.storage.kubernetes.io/managed-by";

/// The shipped StorageClass.
pub const CLASS: &str = "blockagent-local";
/// The name of [`disposable_class`].
pub const DISPOSABLE: &str = "disposable";

const SNAPSHOT_API: &str = "snapshot.storage.k8s.io/v1";

pub trait Edit {
    /// Sets the field at a path of keys.
    fn with(self, path: &[&str], value: impl Into<Value>) -> Self;
}

impl Edit for Value {
    fn with(mut self, path: &[&str], value: impl Into<Value>) -> Self {
        *path.iter().fold(&mut self, |parent, key| &mut parent[key]) = value.into();
        self
    }
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A Node that is ready, and whose shim has registered.
pub fn node(name: &str) -> Value {
    let room = json!({"cpu": "8", "memory": "32Gi", "pods": "110"});
    let ready = json!([{"type": "Ready", "status": "True"}]);
    object("v1", "Node", name, json!({}))
        .with(&["metadata", "labels", LOCAL_TOPOLOGY_KEY], id::for_node(name))
        .with(&["status"], json!({"capacity": room, "allocatable": room, "conditions": ready}))
}

pub fn capacity(node: &str, class: &str, size: &str) -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "CSIStorageCapacity",
        "metadata": {"name": format!("{class}-{node}")},
        "storageClassName": class, "capacity": size, "maximumVolumeSize": size,
        "nodeTopology": {"matchLabels": {LOCAL_TOPOLOGY_KEY: id::for_node(node)}},
    })
}

/// A class that opts in to losing its claims with their node.
pub fn disposable_class() -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass",
        "metadata": {"name": DISPOSABLE, "annotations": {"local.blockagent.io/on-node-loss": "delete"}},
        "provisioner": LOCAL_DRIVER, "volumeBindingMode": "WaitForFirstConsumer",
    })
}

pub fn claim(name: &str, class: &str) -> Value {
    let spec = json!({
        "storageClassName": class, "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    });
    object("v1", "PersistentVolumeClaim", name, spec)
}

pub fn clone(name: &str, of: &str) -> Value {
    claim(name, CLASS)
        .with(&["spec", "dataSource"], json!({"kind": "PersistentVolumeClaim", "name": of}))
}

pub fn restore(name: &str, of: &str) -> Value {
    let source =
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": of});
    claim(name, CLASS).with(&["spec", "dataSource"], source)
}

/// The PersistentVolume `pv-NAME`, which Kubernetes then binds to the claim `NAME`.
pub fn volume(claim: &str, class: &str, node: &str) -> Value {
    let on_node =
        json!({"key": LOCAL_TOPOLOGY_KEY, "operator": "In", "values": [id::for_node(node)]});
    let spec = json!({
        "storageClassName": class, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
        "persistentVolumeReclaimPolicy": "Delete", "claimRef": {"namespace": "default", "name": claim},
        "csi": {"driver": LOCAL_DRIVER, "volumeHandle": id::for_pool_volume(claim)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
    });
    object("v1", "PersistentVolume", &format!("pv-{claim}"), spec)
        .with(&["metadata", "annotations", "pv.kubernetes.io/provisioned-by"], LOCAL_DRIVER)
        .with(&["metadata", "finalizers"], ["external-provisioner.volume.kubernetes.io/finalizer"])
}

pub fn volume_and_claim(name: &str, class: &str, node: &str) -> [Value; 2] {
    [
        volume(name, class, node),
        claim(name, class).with(&["metadata", "annotations", SELECTED_NODE], node),
    ]
}

pub fn pod(name: &str, claims: &[&str]) -> Value {
    let volume = |claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
    let volumes = Vec::from_iter(claims.iter().map(volume));
    object(
        "v1",
        "Pod",
        name,
        json!({"containers": [{"name": "main", "image": "none"}], "volumes": volumes}),
    )
}

/// Its one pod is `NAME-0`, whose claim is `data-NAME-0`.
pub fn stateful_set(name: &str, class: &str) -> Value {
    let labels = json!({"app": name});
    let spec = json!({
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod(name, &[])["spec"]},
        "volumeClaimTemplates": [claim("data", class)],
    });
    object("apps/v1", "StatefulSet", name, spec)
}

/// A VolumeSnapshot, and its content `content-NAME`.
pub fn snapshot_and_content(name: &str, node: &str) -> [Value; 2] {
    let content_name = format!("content-{name}");
    let source = json!({"source": {"volumeSnapshotContentName": content_name}});
    let snapshot = object(SNAPSHOT_API, "VolumeSnapshot", name, source).with(
        &["metadata", "finalizers"],
        ["snapshot.storage.kubernetes.io/volumesnapshot-bound-protection"],
    );
    let spec = json!({
        "driver": LOCAL_DRIVER, "deletionPolicy": "Delete",
        "source": {"snapshotHandle": id::for_snapshot(name)},
        "volumeSnapshotRef": {"namespace": "default", "name": name},
    });
    let content = object(SNAPSHOT_API, "VolumeSnapshotContent", &content_name, spec)
        .with(&["metadata", "labels", MANAGED_BY], node)
        .with(
            &["metadata", "finalizers"],
            ["snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"],
        );
    [snapshot, content]
}
