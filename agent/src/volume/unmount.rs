//! Unmounts a volume, and nothing that belongs to someone else.

use std::path::Path;

use super::views::Views;
use super::{Error, Staged, Volume};
use crate::device::{DeviceNode, crypt};
use crate::mount::{ConfinedPath, Mounted, PathState};
use crate::{crash, sys};

/// Unmounts the staging path, and removes it if the agent made it. Returns whether it was mounted.
pub fn staging_path(
    volume: Volume<'_>,
    staged: Option<&Staged>,
    at: Option<&ConfinedPath>,
) -> Result<bool, Error> {
    let Some(at) = at else { return Ok(false) };
    let unmounted = all_at(volume, staged, at, true)?;
    crash::point("unstage.unmounted");
    if staged.is_some_and(|staged| staged.made_path) {
        at.remove_if_empty()?;
        crash::point("unstage.removed");
    }
    Ok(unmounted)
}

/// Unmounts everything at a path, where other drivers have been known to stack mounts. Returns
/// whether there was anything. With `thaw`, a frozen filesystem is thawed first.
pub fn all_at(
    volume: Volume<'_>,
    staged: Option<&Staged>,
    at: &ConfinedPath,
    thaw: bool,
) -> Result<bool, Error> {
    let mut unmounted = false;
    while let PathState::Mount(mounted) = at.state()? {
        if !is_allowed(volume, staged, at.path(), mounted) {
            return Err(Error::NotOurs(at.path().into()));
        }
        // A filesystem that is unmounted while frozen keeps its device, with no way to thaw it.
        if let Mounted::Filesystem(device) = mounted
            && let Some(mount) = thaw.then(|| at.open_mount(device).ok()).flatten()
            && sys::fs::thaw(mount.dir()).unwrap_or(false)
        {
            tracing::warn!(volume_id = %volume.id, "thawed its filesystem in order to unmount it");
            crash::point("unstage.thawed");
        }
        at.unmount()?;
        unmounted = true;
    }
    Ok(unmounted)
}

/// Whether `mounted` may be unmounted: it is this volume's, or its device has gone and no other
/// volume's record has the path.
pub fn is_allowed(
    volume: Volume<'_>,
    staged: Option<&Staged>,
    path: &Path,
    mounted: Mounted,
) -> bool {
    let Volume { id, backing, shared, .. } = volume;
    let is_no_other_volumes = || shared.registry.volume_at(path).is_none_or(|other| other == *id);
    let is_view = |node: &DeviceNode| {
        let views = Views::of(volume).find(None);
        views.is_ok_and(|views| views.iter().any(|view| view.node.number == node.number))
    };
    staged.is_some_and(|staged| staged.matches_mount(path, mounted))
        || match mounted {
            Mounted::Foreign => false,
            Mounted::RemovedDevice => is_no_other_volumes(),
            Mounted::Filesystem(number) | Mounted::Device(number) => {
                match DeviceNode::numbered(number).filter(|node| node.size() > 0) {
                    Some(node) => {
                        backing.is_device_of(id, &node)
                            || crypt::is_device_of(id, &node)
                            || is_view(&node)
                    }
                    None => is_no_other_volumes(),
                }
            }
        }
}
