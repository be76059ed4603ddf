//! The EBS plugin's conventions: its `volume_context` keys and its `local-ebs://` ids.

use std::path::Path;

use blockagent_proto::size;
use blockagent_proto::v1::{self, Filesystem};
use tonic::Status;

use super::field::{self, Map, invalid, quote};
use crate::settings::Backend;

const CONTEXT: &str = "volume_context";
const NODE_LOCAL_ID_PREFIX: &str = "local-ebs://";

/// An id such as `local-ebs://dev/xvdbf` stands for a different volume on each node.
pub fn is_node_local_id(backend: Backend, id: &str) -> bool {
    backend == Backend::Ebs && id.starts_with(NODE_LOCAL_ID_PREFIX)
}

/// For stage and publish, `publish_context` says which volume a `local-ebs://` id stands for.
pub fn resolve_volume_id<'a>(
    backend: Backend,
    id: &'a str,
    publish_context: &'a Map,
) -> Result<&'a str, Status> {
    if !is_node_local_id(backend, id) {
        return Ok(id);
    }
    let Some(real) = publish_context.get("volumeID") else {
        let problem = format!("has no volumeID, which {id:?} needs; attach it with the controller");
        return Err(invalid("publish_context", problem));
    };
    field::required("publish_context.volumeID", real)
}

/// Other calls have no context, so their `local-ebs://` id means the volume mounted at their path.
pub fn volume_mounted_at<'a>(volumes: &'a [v1::Volume], path: &str) -> Option<&'a str> {
    let is_there = |staging: &v1::Staging| {
        let targets = staging.publications.iter().map(|publication| &publication.path);
        targets.chain([&staging.path]).any(|known| Path::new(known) == Path::new(path))
    };
    let found = volumes.iter().find(|volume| volume.staging.as_ref().is_some_and(is_there));
    found.map(|volume| volume.id.as_str())
}

/// For a mount that the EBS plugin made, a guess by attach name. It picks no disk to mount, and
/// the agent acts only if the call's path really holds that volume.
pub fn volume_by_attach_name<'a>(devices: &'a [v1::Device], alias: &str) -> Option<&'a str> {
    let name = Path::new(alias.strip_prefix(NODE_LOCAL_ID_PREFIX)?).file_name()?;
    let mut named = devices.iter().filter(|device| !device.id.is_empty() && !device.linked);
    let found = named.find(|device| Path::new(&device.attach_name).file_name() == Some(name));
    found.map(|device| device.id.as_str())
}

pub fn partition(context: &Map) -> Result<u32, Status> {
    let Some(value) = context.get("partition") else { return Ok(0) };
    value.parse().map_err(|_| {
        let fix = "give the partition's number, or 0 for the whole disk";
        invalid(CONTEXT, format!("has partition = {}; {fix}", quote(value)))
    })
}

/// Refuses what the EBS plugin refuses at every stage, whether or not it would format.
pub fn check_format_keys(context: &Map, filesystem: Filesystem) -> Result<(), Status> {
    const ANY: [&str; 2] = ["blocksize", "inodesize"];
    const EXT: [&str; 2] = ["bytesperinode", "numberofinodes"];
    const EXT4: [&str; 3] = ["ext4bigalloc", "ext4clustersize", "ext4encryptionsupport"];
    let (name, unfit) = match filesystem {
        Filesystem::Xfs => ("xfs", [&EXT[..], &EXT4].concat()),
        Filesystem::Ext3 => ("ext3", EXT4.to_vec()),
        Filesystem::Ext4 | Filesystem::Unspecified => ("ext4", Vec::new()),
    };
    if let Some(key) = unfit.into_iter().find(|&key| context.contains_key(key)) {
        let problem = format!("has {key}, which does not apply to {name}; remove it, or use ext4");
        return Err(invalid(CONTEXT, problem));
    }
    for key in [&ANY[..], &EXT, &EXT4].concat() {
        let is_plain = |value: &&String| value.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if let Some(value) = context.get(key).filter(|value| !is_plain(value)) {
            let problem = format!("has {key} = {}; use only letters and digits", quote(value));
            return Err(invalid(CONTEXT, problem));
        }
    }
    Ok(())
}

pub fn format_options(context: &Map) -> Result<v1::FormatOptions, Status> {
    Ok(v1::FormatOptions {
        block_size: number(context, "blocksize")?,
        inode_size: number(context, "inodesize")?,
        bytes_per_inode: number(context, "bytesperinode")?,
        inode_count: number(context, "numberofinodes")?,
        bigalloc: field::boolean(CONTEXT, context, "ext4bigalloc")?,
        cluster_size: number(context, "ext4clustersize")?,
        encryption: field::boolean(CONTEXT, context, "ext4encryptionsupport")?,
        legacy_xfs: false,
    })
}

/// The EBS plugin hands these to mkfs as they are, so `4k` is in use.
fn number<T: TryFrom<u64> + Default>(context: &Map, key: &str) -> Result<T, Status> {
    let Some(value) = context.get(key) else { return Ok(T::default()) };
    let parsed = size::parse(value).ok().and_then(|n| T::try_from(n).ok());
    parsed.ok_or_else(|| {
        invalid(CONTEXT, format!("has {key} = {}; write a number such as 4096 or 4k", quote(value)))
    })
}
