//! Whether a volume's device is in use, and whether that is by the host or by a pod.

use std::path::Path;

use super::{Error, Stack, Staged, Volume, mounts};
use crate::backing::{self, host_use};
use crate::device::DeviceNode;
use crate::mount::table::{self, Entry};

/// The state of a device that the host is not using.
#[derive(Clone, Copy, PartialEq)]
pub enum DeviceUse {
    Free,
    /// As by a filesystem that a pod still has mounted.
    HeldExclusively,
}

/// Fails if the host uses the device that is about to be staged.
pub fn refuse_if_used_by_host(
    stack: &Stack<'_>,
    staged: &Staged,
    is_first: bool,
) -> Result<DeviceUse, Error> {
    // After the first stage, the user may be the volume's own filesystem, or a pod's LVM. The disk of
    // an encrypted volume was checked before it was opened.
    if is_first && !stack.volume.backing.owns_devices() && !stack.is_encrypted() {
        host_use::check_unused(stack.bottom())?;
        return Ok(DeviceUse::Free);
    }
    check_used_only_by_pods(stack, staged)
}

/// Fails if the host has begun to use a staged raw volume that has no target. Nothing holds such a
/// device exclusively.
pub fn check_unpublished_raw_volume(volume: Volume<'_>, staged: &Staged) -> Result<(), Error> {
    if staged.filesystem.is_none() && staged.publications.is_empty() {
        check_used_only_by_pods(&Stack::reopen(volume, staged)?, staged)?;
    }
    Ok(())
}

/// Fails if a device that the agent creates is still attached, with or without a record.
pub fn check_detached(volume: Volume<'_>) -> Result<(), Error> {
    let (Volume { id, backing, .. }, staged) = (volume, volume.staged());
    let last_seen = staged.as_ref().and_then(Staged::storage_node);
    if !backing.owns_devices() || last_seen.is_none() && !backing.exists(id) {
        return Ok(());
    }
    let Some(device) = backing.find_attached(id, last_seen.as_ref())? else { return Ok(()) };
    let may_be_left_over = staged.is_none() && backing.attaches_for_own_work();
    if may_be_left_over && mounts::discover(volume)?.is_none() && backing.release(id, None).is_ok()
    {
        return Ok(());
    }
    Err(Error::InUse(staged.map_or(device.to_string(), |it| it.describe_location())))
}

/// Refuses only what is certainly the host's.
fn check_used_only_by_pods(stack: &Stack<'_>, staged: &Staged) -> Result<DeviceUse, Error> {
    let is_held = !stack.top().can_open_exclusively()?;
    if !is_held && staged.partition == 0 {
        return Ok(DeviceUse::Free);
    }
    let disk = stack.top().node.whole();
    let nodes: Vec<DeviceNode> = disk.partitions().into_iter().chain([disk.clone()]).collect();
    let node_of = |entry: &Entry| nodes.iter().find(|node| node.number == entry.device);
    let mut mounts = table::read()?;
    mounts.retain(|entry| node_of(entry).is_some());

    // A mount of a subdirectory is a subPath. One of the whole filesystem is a pod's only while the
    // volume is published.
    let may_be_a_pods =
        |entry: &&Entry| entry.root != Path::new("/") || !staged.publications.is_empty();
    let roots = &stack.volume.shared.roots;
    let pod_paths: Vec<_> =
        mounts.iter().filter(may_be_a_pods).filter_map(|it| roots.beneath(&it.path)).collect();
    // Where kubelet's folder is a shared bind mount, each of its mounts shows at both paths.
    let host_mount = mounts.iter().find(|it| !pod_paths.iter().any(|path| it.path.ends_with(path)));
    let mounted = host_mount.and_then(|it| Some(host_use::describe_mount(node_of(it)?, it)));
    let mapped =
        || staged.filesystem.and_then(|_| nodes.iter().find_map(host_use::describe_holder));
    match mounted.or_else(mapped) {
        Some(holder) => Err(backing::Error::UsedByHost { disk, holder }.into()),
        None if is_held => Ok(DeviceUse::HeldExclusively),
        None => Ok(DeviceUse::Free),
    }
}
