//! Nodes, StorageClasses, and the room that a node has for a class.

use blockagent_proto::{LOCAL_DRIVER, LOCAL_TOPOLOGY_KEY, id};
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::meta::text;
use super::{Cluster, Kind, Meta, Object, Table, quantity};

/// On a StorageClass: `delete` or `keep`.
pub const ON_NODE_LOSS: &str = "local.blockagent.io/on-node-loss";

#[derive(Debug, PartialEq)]
pub struct Node {
    pub name: String,
    /// The id that the shim registered. A node that has just joined has none yet.
    pub label: Option<String>,
    default_id: String,
    pub is_cordoned: bool,
}

impl Node {
    /// Every id by which a volume or a snapshot may mean this node.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        [&self.name, &self.default_id].into_iter().chain(&self.label).map(String::as_str)
    }
}

impl Object for Node {
    const KIND: Kind = Kind::Node;

    fn parse(object: &DynamicObject) -> Option<Self> {
        let name = object.name_any();
        Some(Self {
            label: object.labels().get(LOCAL_TOPOLOGY_KEY).cloned(),
            default_id: id::for_node(&name),
            is_cordoned: object.data["spec"]["unschedulable"] == true,
            name,
        })
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.nodes
    }
}

/// One of our driver's StorageClasses.
#[derive(Debug, PartialEq)]
pub struct Class {
    pub meta: Meta,
    pub on_node_loss: OnNodeLoss,
    /// The parameters that a node's pools may not meet, as text for an Event.
    pub pool_parameters: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum OnNodeLoss {
    Keep,
    Delete,
    /// Taken as `Keep`.
    Invalid(String),
}

impl Object for Class {
    const KIND: Kind = Kind::Class;

    fn parse(object: &DynamicObject) -> Option<Self> {
        let on_node_loss = match object.annotations().get(ON_NODE_LOSS).map(|text| text.trim()) {
            None => OnNodeLoss::Keep,
            Some(text) if text.eq_ignore_ascii_case("keep") => OnNodeLoss::Keep,
            Some(text) if text.eq_ignore_ascii_case("delete") => OnNodeLoss::Delete,
            Some(text) => OnNodeLoss::Invalid(text.chars().take(63).collect()),
        };
        let parameters = object.data["parameters"].as_object().into_iter().flatten();
        let pool_parameters = parameters
            .filter(|(key, _)| ["pool", "sectorsize"].contains(&key.to_lowercase().as_str()))
            .map(|(key, value)| format!("{key}: {value}"))
            .collect();
        let meta = Meta::new(Self::KIND, object);
        let class = Self { meta, on_node_loss, pool_parameters };
        (object.data["provisioner"] == LOCAL_DRIVER).then_some(class)
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.classes
    }
}

/// The largest volume of one class that one node has room for.
#[derive(Debug, PartialEq)]
pub struct Capacity {
    pub class: String,
    pub node: String,
    pub bytes: u64,
}

impl Object for Capacity {
    const KIND: Kind = Kind::Capacity;

    fn parse(DynamicObject { data, .. }: &DynamicObject) -> Option<Self> {
        let size = data["maximumVolumeSize"].as_str().or(data["capacity"].as_str())?;
        Some(Self {
            class: text(&data["storageClassName"])?,
            node: text(&data["nodeTopology"]["matchLabels"][LOCAL_TOPOLOGY_KEY])?,
            bytes: quantity::bytes(size)?,
        })
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.capacities
    }
}
