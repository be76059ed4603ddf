//! Orphans, for people and as JSON. `listed_at` is when the cluster's list was taken.

use serde_json::{Value, json};

use super::text::{age, size};
use super::{quote, table};
use crate::orphans::{Kind, Stored};

fn kind(orphan: &Stored) -> &'static str {
    match orphan.kind {
        Kind::Volume => "volume",
        Kind::Snapshot => "snapshot",
    }
}

pub fn text(orphans: &[Stored], listed_at: i64) -> Vec<String> {
    if orphans.is_empty() {
        return vec!["No orphans.".to_owned()];
    }
    let row = |orphan: &Stored| {
        let notes = [(orphan.is_mounted, "mounted"), (orphan.is_recent(listed_at), "recent")];
        let notes: Vec<_> = notes.iter().filter(|(holds, _)| *holds).map(|it| it.1).collect();
        [
            orphan.id.clone(),
            quote::name(&orphan.name),
            kind(orphan).to_owned(),
            size(orphan.size_bytes),
            size(orphan.allocated_bytes),
            orphan.pool.clone(),
            quote::word(&orphan.claim),
            age(orphan.created_unix_seconds),
            notes.join(","),
        ]
    };
    let heading = ["ID", "NAME", "KIND", "SIZE", "ALLOCATED", "POOL", "CLAIM", "AGE", "NOTE"];
    table::with_heading(heading, orphans.iter().map(row))
}

pub fn json(orphans: &[Stored], listed_at: i64) -> Value {
    let object = |orphan: &Stored| {
        json!({
            "id": orphan.id,
            "name": orphan.name,
            "kind": kind(orphan),
            "size_bytes": orphan.size_bytes,
            "allocated_bytes": orphan.allocated_bytes,
            "pool": orphan.pool,
            "claim": orphan.claim,
            "created_unix_seconds": orphan.created_unix_seconds,
            "mounted": orphan.is_mounted,
            "recent": orphan.is_recent(listed_at),
        })
    };
    orphans.iter().map(object).collect()
}
