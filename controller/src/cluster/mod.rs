//! What the controller knows of the cluster. Objects keep only the fields that it uses, which is
//! what keeps it small.

mod claims;
mod kind;
mod meta;
mod nodes;
mod quantity;
mod snapshots;

use std::collections::BTreeMap;

use kube::api::DynamicObject;

pub use self::claims::{Claim, Pod, SELECTED_NODE, Source, Volume};
pub use self::kind::Kind;
pub use self::meta::{Key, Meta};
pub use self::nodes::{Capacity, Class, Node, ON_NODE_LOSS, OnNodeLoss};
pub use self::snapshots::{Content, MANAGED_BY, Snapshot};

pub type Table<T> = BTreeMap<Key, T>;

#[derive(Default)]
pub struct Cluster {
    pub nodes: Table<Node>,
    pub classes: Table<Class>,
    pub capacities: Table<Capacity>,
    pub claims: Table<Claim>,
    pub volumes: Table<Volume>,
    pub pods: Table<Pod>,
    pub snapshots: Table<Snapshot>,
    pub contents: Table<Content>,
}

/// A kind of object that the controller keeps a table of.
pub trait Object: PartialEq + Send + Sized + 'static {
    const KIND: Kind;

    /// `None` for an object that is none of the controller's business.
    fn parse(object: &DynamicObject) -> Option<Self>;

    fn table(cluster: &mut Cluster) -> &mut Table<Self>;
}

impl Cluster {
    /// The class of this name, if it is our driver's.
    pub fn class(&self, name: &str) -> Option<&Class> {
        self.classes.get(&Key::global(name))
    }

    /// The claim's volume, if it is bound to one of ours.
    pub fn volume_of(&self, claim: &Claim) -> Option<&Volume> {
        self.volumes.get(&Key::global(claim.volume.as_ref()?))
    }

    /// The volume's own claim: not a later one of the same name, nor one that took another volume.
    pub fn claim_of(&self, volume: &Volume) -> Option<&Claim> {
        let (key, uid) = volume.claim.as_ref()?;
        let claim = self.claims.get(key).filter(|claim| claim.meta.uid == *uid)?;
        (claim.volume.as_ref() == Some(&volume.meta.key.name)).then_some(claim)
    }

    pub fn content_of(&self, snapshot: &Snapshot) -> Option<&Content> {
        self.contents.get(&Key::global(&snapshot.content))
    }

    pub fn snapshot_of(&self, content: &Content) -> Option<&Snapshot> {
        let snapshot = self.snapshots.get(&content.snapshot)?;
        (snapshot.content == content.meta.key.name).then_some(snapshot)
    }

    /// The claims of our classes that still need a volume.
    pub fn pending_claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values().filter(|claim| {
            claim.volume.is_none()
                && !claim.meta.is_terminating()
                && self.class(&claim.class).is_some()
        })
    }

    /// The id of the node that holds the source of a restore or a clone, once that is known.
    pub fn source_node(&self, claim: &Claim) -> Option<&str> {
        match claim.source.as_ref()? {
            Source::Claim(key) => Some(&self.volume_of(self.claims.get(key)?)?.node),
            Source::Snapshot(key) => self.content_of(self.snapshots.get(key)?)?.node.as_deref(),
        }
    }
}
