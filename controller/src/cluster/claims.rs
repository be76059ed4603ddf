//! Claims, their volumes, and the pods that wait for them.

use blockagent_proto::{LOCAL_DRIVER, LOCAL_TOPOLOGY_KEY};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use super::meta::{reference, text};
use super::{Cluster, Key, Kind, Meta, Object, Table, quantity};

/// On a claim: the node whose provisioner is to make its volume. The scheduler follows it.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// A PersistentVolumeClaim of any driver, since its class may not exist yet.
#[derive(Debug, PartialEq)]
pub struct Claim {
    pub meta: Meta,
    pub class: String,
    pub bytes: u64,
    pub source: Option<Source>,
    pub selected_node: Option<String>,
    pub volume: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Source {
    Claim(Key),
    Snapshot(Key),
}

impl Object for Claim {
    const KIND: Kind = Kind::Claim;

    fn parse(object: &DynamicObject) -> Option<Self> {
        let (meta, spec) = (Meta::new(Self::KIND, object), &object.data["spec"]);
        let source = spec.get("dataSourceRef").or(spec.get("dataSource")).and_then(|source| {
            let namespace = text(&source["namespace"]).unwrap_or(meta.key.namespace.clone());
            let key = Key { namespace, name: text(&source["name"])? };
            match source["kind"].as_str()? {
                "PersistentVolumeClaim" => Some(Source::Claim(key)),
                "VolumeSnapshot" => Some(Source::Snapshot(key)),
                _ => None,
            }
        });
        // Old charts still name the class this way, and then it wins.
        let annotated = object.annotations().get("volume.beta.kubernetes.io/storage-class");
        let request = spec["resources"]["requests"]["storage"].as_str();
        Some(Self {
            meta,
            class: annotated.cloned().or(text(&spec["storageClassName"])).unwrap_or_default(),
            bytes: request.and_then(quantity::bytes).unwrap_or(0),
            source,
            selected_node: object.annotations().get(SELECTED_NODE).cloned(),
            volume: text(&spec["volumeName"]),
        })
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.claims
    }
}

/// One of our driver's PersistentVolumes.
#[derive(Debug, PartialEq)]
pub struct Volume {
    pub meta: Meta,
    pub class: String,
    pub handle: String,
    /// Its node's id.
    pub node: String,
    /// Its claim's key and uid.
    pub claim: Option<(Key, String)>,
    pub is_bound: bool,
    /// Whether it has had a claim, which is now gone.
    pub is_released: bool,
    pub phase_changed_at: Option<Timestamp>,
    /// Whether its reclaim policy keeps it when its claim is gone.
    pub is_retained: bool,
}

impl Object for Volume {
    const KIND: Kind = Kind::Volume;

    fn parse(object: &DynamicObject) -> Option<Self> {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        if spec["csi"]["driver"] != LOCAL_DRIVER {
            return None;
        }
        let claim = &spec["claimRef"];
        Some(Self {
            meta: Meta::new(Self::KIND, object),
            class: text(&spec["storageClassName"]).unwrap_or_default(),
            handle: text(&spec["csi"]["volumeHandle"])?,
            node: only_node(&spec["nodeAffinity"]["required"]["nodeSelectorTerms"])?,
            claim: reference(claim).zip(text(&claim["uid"])),
            is_bound: status["phase"] == "Bound",
            is_released: status["phase"] == "Released" || status["phase"] == "Failed",
            phase_changed_at: status["lastPhaseTransitionTime"]
                .as_str()
                .and_then(|it| it.parse().ok()),
            is_retained: spec["persistentVolumeReclaimPolicy"] != "Delete",
        })
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.volumes
    }
}

/// The one node that an affinity allows. A volume that someone has allowed on several has none.
fn only_node(terms: &Value) -> Option<String> {
    let [term] = terms.as_array()?.as_slice() else { return None };
    let mut expressions = term["matchExpressions"].as_array()?.iter();
    let ours = expressions.find(|it| it["key"] == LOCAL_TOPOLOGY_KEY && it["operator"] == "In")?;
    let [node] = ours["values"].as_array()?.as_slice() else { return None };
    text(node)
}

/// A pod that has claims, and waits for a node.
#[derive(Debug, PartialEq)]
pub struct Pod {
    pub meta: Meta,
    pub created_at: Timestamp,
    pub claims: Vec<Key>,
}

impl Object for Pod {
    const KIND: Kind = Kind::Pod;

    fn parse(object: &DynamicObject) -> Option<Self> {
        let (meta, spec) = (Meta::new(Self::KIND, object), &object.data["spec"]);
        let claim_name = |volume: &Value| match volume.get("ephemeral") {
            Some(_) => Some(format!("{}-{}", meta.key.name, volume["name"].as_str()?)),
            None => text(&volume["persistentVolumeClaim"]["claimName"]),
        };
        let names = spec["volumes"].as_array()?.iter().filter_map(claim_name);
        let claims: Vec<_> = names.map(|name| Key::new(&meta.key.namespace, &name)).collect();
        let is_waiting = text(&spec["nodeName"]).is_none() && !meta.is_terminating();
        let created_at = object.creation_timestamp()?.0;
        (is_waiting && !claims.is_empty()).then_some(Self { meta, created_at, claims })
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.pods
    }
}
