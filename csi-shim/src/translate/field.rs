//! Checks of single fields, with CSI's size limits. Each refusal names the field and the fix.

use std::collections::HashMap;
use std::fmt::Display;

use blockagent_csi::csi;
use blockagent_proto::v1;
use tonic::Status;

const MAX_STRING_BYTES: usize = 128;
const MAX_MAP_BYTES: usize = 4096;

pub type Map = HashMap<String, String>;

pub fn invalid(field: &str, problem: impl Display) -> Status {
    Status::invalid_argument(format!("{field} {problem}"))
}

pub fn missing(field: &str) -> Status {
    invalid(field, "is missing; set it in the request")
}

/// A caller's text, escaped and cut short enough for a status or a log line.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(MAX_STRING_BYTES) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn check_length(field: &str, bytes: usize, limit: usize) -> Result<(), Status> {
    if bytes > limit {
        return Err(invalid(field, format!("is {bytes} bytes; shorten it to at most {limit}")));
    }
    Ok(())
}

pub fn optional(field: &str, value: &str) -> Result<(), Status> {
    check_length(field, value.len(), MAX_STRING_BYTES)
}

pub fn required<'a>(field: &str, value: &'a str) -> Result<&'a str, Status> {
    if value.is_empty() {
        return Err(missing(field));
    }
    optional(field, value).map(|()| value)
}

/// CSI allows any character in a name but the control characters that are not common whitespace.
pub fn name(value: &str) -> Result<String, Status> {
    let banned = |c: &char| c.is_control() && !matches!(c, '\t' | '\n' | '\r');
    match required("name", value)?.chars().find(banned) {
        Some(c) => Err(invalid("name", format!("has the control character {c:?}; remove it"))),
        None => Ok(value.to_owned()),
    }
}

/// Paths have no size limit in CSI, and which ones are allowed is for the agent to say.
pub fn path(field: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() { Err(missing(field)) } else { Ok(()) }
}

pub fn optional_absolute_path(field: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() || value.starts_with('/') {
        return Ok(());
    }
    Err(invalid(field, format!("is {}; give an absolute path, or none", quote(value))))
}

pub fn map(field: &str, map: &Map) -> Result<(), Status> {
    check_length(field, map.iter().map(|(key, value)| key.len() + value.len()).sum(), MAX_MAP_BYTES)
}

pub fn list(field: &str, items: &[String]) -> Result<(), Status> {
    check_length(field, items.iter().map(String::len).sum(), MAX_MAP_BYTES)
}

/// A key of the map `field` that is true or false, and false when absent.
pub fn boolean(field: &str, map: &Map, key: &str) -> Result<bool, Status> {
    let Some(value) = map.get(key) else { return Ok(false) };
    value.to_ascii_lowercase().parse().map_err(|_| {
        invalid(field, format!("has {key} = {}; write \"true\" or \"false\"", quote(value)))
    })
}

/// The Kubernetes object that two keys name.
pub fn object(map: &Map, namespace_key: &str, name_key: &str) -> Option<v1::ObjectName> {
    Some(v1::ObjectName {
        namespace: map.get(namespace_key)?.clone(),
        name: map.get(name_key)?.clone(),
    })
}

pub fn range(range: Option<csi::CapacityRange>) -> Result<Option<v1::SizeRange>, Status> {
    let Some(range) = range else { return Ok(None) };
    let bytes = |field, value: i64| {
        u64::try_from(value).map_err(|_| invalid(field, "is negative; give a size in bytes, or 0"))
    };
    let required_bytes = bytes("capacity_range.required_bytes", range.required_bytes)?;
    let limit_bytes = bytes("capacity_range.limit_bytes", range.limit_bytes)?;
    if limit_bytes != 0 && limit_bytes < required_bytes {
        let problem = "is less than required_bytes; raise it, or leave it at 0";
        return Err(invalid("capacity_range.limit_bytes", problem));
    }
    Ok(Some(v1::SizeRange { required_bytes, limit_bytes }))
}

pub fn page_size(max_entries: i32) -> Result<u32, Status> {
    u32::try_from(max_entries).map_err(|_| invalid("max_entries", "is negative; use 0 for all"))
}
