//! Whether anything on the host is using a device that the agent is about to take.

use super::Error;
use crate::device::{BlockDevice, DeviceNode};
use crate::mount::table::{self, Entry};

/// Fails if any part of this whole device is mounted, mapped or open exclusively.
pub fn check_unused(whole: &BlockDevice) -> Result<(), Error> {
    if whole.can_open_exclusively()? {
        return Ok(());
    }
    Err(Error::UsedByHost { disk: whole.node.clone(), holder: describe_user(&whole.node) })
}

/// Says what has a whole device that cannot be opened exclusively.
pub fn describe_user(disk: &DeviceNode) -> String {
    let mounts = table::read().unwrap_or_default();
    let describe = |node: &DeviceNode| {
        let mount = mounts.iter().find(|entry| entry.device == node.number);
        mount.map(|it| describe_mount(node, it)).or_else(|| describe_holder(node))
    };
    let unknown = "it is swap, is mounted in another mount namespace, or is open exclusively";
    [disk].into_iter().chain(&disk.partitions()).find_map(describe).unwrap_or(unknown.into())
}

pub fn describe_mount(node: &DeviceNode, mount: &Entry) -> String {
    format!("{node} is mounted at {}", mount.path.display())
}

/// Names a device that is stacked on `node`, if there is one.
pub fn describe_holder(node: &DeviceNode) -> Option<String> {
    Some(format!("{node} is held by {}", node.holders().first()?))
}
