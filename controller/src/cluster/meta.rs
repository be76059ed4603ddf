//! The fields that every object has.

use std::fmt;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;

use super::Kind;

/// An object's namespace, which is empty if its kind has none, and its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn global(name: &str) -> Self {
        Self::new("", name)
    }

    pub fn of(object: &DynamicObject) -> Self {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        Self { namespace: text(&object.metadata.namespace), name: text(&object.metadata.name) }
    }
}

/// What it takes to change an object, or to post an Event about it.
#[derive(Debug, PartialEq)]
pub struct Meta {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
    pub version: String,
    pub deleted_at: Option<Timestamp>,
    pub finalizers: Vec<String>,
}

impl Meta {
    pub(super) fn new(kind: Kind, object: &DynamicObject) -> Self {
        Self {
            kind,
            key: Key::of(object),
            uid: object.uid().unwrap_or_default(),
            version: object.resource_version().unwrap_or_default(),
            deleted_at: object.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            finalizers: object.finalizers().to_vec(),
        }
    }

    pub fn is_terminating(&self) -> bool {
        self.deleted_at.is_some()
    }
}

impl fmt::Display for Meta {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Key { namespace, name } = &self.key;
        let slash = if namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {namespace}{slash}{name}", self.kind.name())
    }
}

/// As in Go, an empty string is the same as none.
pub(super) fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

pub(super) fn reference(value: &Value) -> Option<Key> {
    Some(Key { namespace: text(&value["namespace"])?, name: text(&value["name"])? })
}
