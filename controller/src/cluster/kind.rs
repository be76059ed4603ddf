//! The kinds of object, as the API server names them.

use kube::api::{ApiResource, GroupVersionKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Node,
    Class,
    Capacity,
    Claim,
    Volume,
    Pod,
    Snapshot,
    Content,
}

const STORAGE: &str = "storage.k8s.io";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io";

impl Kind {
    pub const ALL: [Self; 8] = {
        use Kind::*;
        [Node, Class, Capacity, Claim, Volume, Pod, Snapshot, Content]
    };

    fn group_name_and_plural(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Node => ("", "Node", "nodes"),
            Self::Class => (STORAGE, "StorageClass", "storageclasses"),
            Self::Capacity => (STORAGE, "CSIStorageCapacity", "csistoragecapacities"),
            Self::Claim => ("", "PersistentVolumeClaim", "persistentvolumeclaims"),
            Self::Volume => ("", "PersistentVolume", "persistentvolumes"),
            Self::Pod => ("", "Pod", "pods"),
            Self::Snapshot => (SNAPSHOTS, "VolumeSnapshot", "volumesnapshots"),
            Self::Content => (SNAPSHOTS, "VolumeSnapshotContent", "volumesnapshotcontents"),
        }
    }

    pub fn name(self) -> &'static str {
        self.group_name_and_plural().1
    }

    pub fn resource(self) -> ApiResource {
        let (group, name, plural) = self.group_name_and_plural();
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", name), plural)
    }

    /// Whether a cluster may lack this kind altogether.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::Snapshot | Self::Content)
    }
}
