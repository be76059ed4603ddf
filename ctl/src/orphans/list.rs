//! Reads kubectl's list. Whatever it lacks would pass for an orphan, so a doubtful one is refused.

use std::collections::HashSet;
use std::time::SystemTime;

use blockagent_proto::{LOCAL_DRIVER, id};
use serde_json::Value;

use super::Kind;

/// What the cluster knows.
#[derive(Debug, Default)]
pub struct ClusterList {
    /// The kinds of which it has any object, of any driver.
    pub kinds: HashSet<Kind>,
    /// The ids of this driver's volumes and snapshots, on all nodes.
    pub ids: HashSet<String>,
    /// When its newest object was made. The list is no older than that, whatever its file says.
    pub newest: Option<SystemTime>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ListError {
    #[error("it is empty, so kubectl has probably failed")]
    NoInput,
    #[error("it ends in the middle of its JSON")]
    Truncated,
    #[error("it is not JSON in UTF-8, as it would be with -o json")]
    NotJson,
    #[error("it is not one valid JSON document: {0}")]
    Malformed(String),
    #[error("it is not a list with items; a single object says nothing about the others")]
    NotAList,
    #[error("it has a continue token, so it is only one page of the list")]
    OnePage,
    #[error("it has the kind {0:?}, which is neither PersistentVolume nor VolumeSnapshotContent")]
    OtherKind(String),
    #[error("its item {0} has no {1}, so something has left out fields")]
    MissingField(usize, &'static str),
}

pub fn parse(bytes: &[u8]) -> Result<ClusterList, ListError> {
    let document = json(String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}'))?;
    let items = document["items"].as_array().ok_or(ListError::NotAList)?;
    let metadata = &document["metadata"];
    if text(&metadata["continue"]).is_some() || metadata["remainingItemCount"].as_u64() > Some(0) {
        return Err(ListError::OnePage);
    }
    // The API server's own lists name the kind once, as in PersistentVolumeList.
    let kind_of_list = document["kind"].as_str().and_then(|kind| kind.strip_suffix("List"));
    let mut list = ClusterList::default();
    for (item, number) in items.iter().zip(1..) {
        let missing = |field| ListError::MissingField(number, field);
        let kind = text(&item["kind"]).or(kind_of_list.filter(|it| !it.is_empty()));
        let (kind, ids) = match kind.ok_or(missing("kind"))? {
            "PersistentVolume" => (Kind::Volume, volume_ids(item)),
            "VolumeSnapshotContent" => (Kind::Snapshot, snapshot_ids(item)),
            other => return Err(ListError::OtherKind(other.chars().take(64).collect())),
        };
        list.kinds.insert(kind);
        let created = text(&item["metadata"]["creationTimestamp"]);
        list.newest = list.newest.max(created.and_then(|it| humantime::parse_rfc3339(it).ok()));
        list.ids.extend(ids.map_err(missing)?);
    }
    Ok(list)
}

fn json(text: &str) -> Result<Value, ListError> {
    match text.trim_start().chars().next() {
        None => Err(ListError::NoInput),
        Some('{' | '[') => serde_json::from_str(text).map_err(|error| match error.is_eof() {
            true => ListError::Truncated,
            false => ListError::Malformed(error.to_string()),
        }),
        Some(_) => Err(ListError::NotJson),
    }
}

/// The error is the name of a field that is missing.
fn volume_ids(volume: &Value) -> Result<Vec<String>, &'static str> {
    let spec = volume["spec"].as_object().ok_or("spec")?;
    let Some(csi) = spec.get("csi") else { return Ok(Vec::new()) };
    if text(&csi["driver"]).ok_or("spec.csi.driver")? != LOCAL_DRIVER {
        return Ok(Vec::new());
    }
    Ok(vec![text(&csi["volumeHandle"]).ok_or("spec.csi.volumeHandle")?.to_owned()])
}

fn snapshot_ids(content: &Value) -> Result<Vec<String>, &'static str> {
    let spec = &content["spec"];
    if text(&spec["driver"]).ok_or("spec.driver")? != LOCAL_DRIVER {
        return Ok(Vec::new());
    }
    let handles = [&content["status"]["snapshotHandle"], &spec["source"]["snapshotHandle"]];
    let mut ids: Vec<_> = handles.into_iter().filter_map(text).map(str::to_owned).collect();
    if ids.is_empty() {
        // It is still being taken, under the name that csi-snapshotter derives from this uid.
        let uid = text(&spec["volumeSnapshotRef"]["uid"]).ok_or("spec.volumeSnapshotRef.uid")?;
        ids.push(id::for_snapshot(&format!("snapshot-{uid}")));
    }
    Ok(ids)
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn list(items: Value) -> String {
        json!({"kind": "List", "metadata": {"resourceVersion": ""}, "items": items}).to_string()
    }

    fn volume(driver: &str, id: &str) -> Value {
        json!({"kind": "PersistentVolume", "spec": {"csi": {"driver": driver, "volumeHandle": id}}})
    }

    fn content(spec: Value, status: Value) -> Value {
        json!({"kind": "VolumeSnapshotContent", "spec": spec, "status": status})
    }

    #[test]
    fn only_this_drivers_objects_give_ids_and_a_snapshot_in_progress_gives_its_future_one() {
        let ours = |field: &str, value: Value| json!({"driver": LOCAL_DRIVER, field: value});
        let items = json!([
            volume(LOCAL_DRIVER, "a"),
            volume("ebs.csi.aws.com", "foreign"),
            {"kind": "PersistentVolume", "spec": {"nfs": {}}},
            content(ours("source", json!({"volumeHandle": "gone"})), json!({"snapshotHandle": "b"})),
            content(ours("source", json!({"snapshotHandle": "c"})), Value::Null),
            content(ours("volumeSnapshotRef", json!({"uid": "7"})), Value::Null),
            content(json!({"driver": "other"}), json!({"snapshotHandle": "foreign"})),
        ]);
        let wanted = ["a", "b", "c", &id::for_snapshot("snapshot-7")].map(str::to_owned);
        assert_eq!(parse(list(items).as_bytes()).unwrap().ids, wanted.into());
    }

    #[test]
    fn a_list_may_have_a_byte_order_mark_and_crlf() {
        let text = list(json!([volume(LOCAL_DRIVER, "a")])).replace(',', ",\r\n");
        let marked = format!("\u{feff}{text}\r\n");
        let raw = text.replace(r#""kind":"PersistentVolume","#, "");
        let raw = raw.replace("List", "PersistentVolumeList");
        let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(parse(&utf16).unwrap_err(), ListError::NotJson);
        for text in [text, marked, raw] {
            assert_eq!(parse(text.as_bytes()).unwrap().ids, ["a".to_owned()].into());
        }
    }

    #[test]
    fn a_list_that_may_lack_something_is_refused() {
        let paged = |metadata| json!({"metadata": metadata, "items": []}).to_string();
        let cases = [
            ("\u{feff} \r\n".to_owned(), ListError::NoInput),
            ("apiVersion: v1\nitems: []".into(), ListError::NotJson),
            ("NAME   CAPACITY".into(), ListError::NotJson),
            ("[]".into(), ListError::NotAList),
            (volume(LOCAL_DRIVER, "a").to_string(), ListError::NotAList),
            (paged(json!({"continue": "x"})), ListError::OnePage),
            (paged(json!({"remainingItemCount": 3})), ListError::OnePage),
            (list(json!([{"kind": "Pod"}])), ListError::OtherKind("Pod".into())),
            (list(json!([7])), ListError::MissingField(1, "kind")),
            (list(json!([{"kind": "PersistentVolume"}])), ListError::MissingField(1, "spec")),
            (
                list(json!([volume(LOCAL_DRIVER, "a"), volume(LOCAL_DRIVER, "")])),
                ListError::MissingField(2, "spec.csi.volumeHandle"),
            ),
        ];
        for (text, error) in cases {
            assert_eq!(parse(text.as_bytes()).unwrap_err(), error, "{text}");
        }
        let whole = list(json!([volume(LOCAL_DRIVER, "a")]));
        for length in 1..whole.len() {
            assert_eq!(parse(&whole.as_bytes()[..length]).unwrap_err(), ListError::Truncated);
        }
        assert!(matches!(parse(whole.repeat(2).as_bytes()), Err(ListError::Malformed(_))));
    }
}
