//! VolumeSnapshots and their contents.

use blockagent_proto::LOCAL_DRIVER;
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::meta::{reference, text};
use super::{Cluster, Key, Kind, Meta, Object, Table};

/// On a VolumeSnapshotContent: the node whose snapshotter looks after it.
pub const MANAGED_BY: &str = "snapshot.storage.kubernetes.io/managed-by";

/// A VolumeSnapshot of any driver, which has a content.
#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub meta: Meta,
    pub content: String,
}

impl Object for Snapshot {
    const KIND: Kind = Kind::Snapshot;

    fn parse(object: &DynamicObject) -> Option<Self> {
        let bound = text(&object.data["status"]["boundVolumeSnapshotContentName"]);
        let content =
            bound.or(text(&object.data["spec"]["source"]["volumeSnapshotContentName"]))?;
        Some(Self { meta: Meta::new(Self::KIND, object), content })
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.snapshots
    }
}

/// One of our driver's VolumeSnapshotContents.
#[derive(Debug, PartialEq)]
pub struct Content {
    pub meta: Meta,
    /// Its `MANAGED_BY` label.
    pub node: Option<String>,
    pub snapshot: Key,
    pub handle: Option<String>,
    /// The handle of the volume that it is taken from, unless it was imported.
    pub source_handle: Option<String>,
}

impl Object for Content {
    const KIND: Kind = Kind::Content;

    fn parse(object: &DynamicObject) -> Option<Self> {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        (spec["driver"] == LOCAL_DRIVER).then(|| Self {
            meta: Meta::new(Self::KIND, object),
            node: object.labels().get(MANAGED_BY).filter(|node| !node.is_empty()).cloned(),
            snapshot: reference(&spec["volumeSnapshotRef"]).unwrap_or_default(),
            handle: text(&status["snapshotHandle"]).or(text(&spec["source"]["snapshotHandle"])),
            source_handle: text(&spec["source"]["volumeHandle"]),
        })
    }

    fn table(cluster: &mut Cluster) -> &mut Table<Self> {
        &mut cluster.contents
    }
}
