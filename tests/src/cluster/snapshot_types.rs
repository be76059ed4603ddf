//! The three snapshot types, with no schema: the API server keeps whatever it is given.

use serde_json::{Value, json};

use super::{Kubectl, condition};

const GROUP: &str = "snapshot.storage.k8s.io";

impl Kubectl {
    /// Returns once the API server serves them.
    pub fn install_snapshot_types(&self) {
        let types = [
            ("VolumeSnapshot", "volumesnapshots", "Namespaced"),
            ("VolumeSnapshotContent", "volumesnapshotcontents", "Cluster"),
            ("VolumeSnapshotClass", "volumesnapshotclasses", "Cluster"),
        ];
        self.run_with_input("apply", &types.map(definition)).success();
        for (_, plural, _) in types {
            let is_served = |crd: &Value| condition(crd, "Established")["status"] == "True";
            self.watch("crd", &format!("{plural}.{GROUP}"), is_served);
        }
    }
}

fn definition((kind, plural, scope): (&str, &str, &str)) -> Value {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{plural}.{GROUP}"),
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": GROUP, "scope": scope, "names": {"kind": kind, "plural": plural},
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}},
            }],
        },
    })
}
