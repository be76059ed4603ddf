//! Whether the host, and not a pod, is using a volume's device.

use std::path::Path;

use super::{Error, Staged, Volumes};
use crate::device::{BlockDevice, DeviceNode};
use crate::mount::table::{self, Entry};

impl BlockDevice {
    /// Fails if any part of this whole disk is mounted, mapped or otherwise claimed.
    pub fn check_unused_by_host(&self) -> Result<(), Error> {
        if self.can_open_exclusively()? {
            return Ok(());
        }
        let (disk, mounts) = (&self.node, table::read().unwrap_or_default());
        let describe = |node: &DeviceNode| {
            let mount = mounts.iter().find(|entry| entry.device == node.number);
            mount.map(|it| mounted_at(node, it)).or_else(|| held(node))
        };
        let unknown = "it is swap, is mounted in another mount namespace, or is open exclusively";
        let holder = [disk].into_iter().chain(&disk.partitions()).find_map(describe);
        Err(Error::HostUses { disk: disk.clone(), holder: holder.unwrap_or(unknown.into()) })
    }
}

impl Volumes {
    /// For a device that has been staged already, which its own filesystem or a pod's LVM may have
    /// claimed. So only what is surely the host's is refused. Returns whether `device` is claimed.
    pub fn check_not_taken_by_host(
        &self,
        device: &BlockDevice,
        staged: &Staged,
    ) -> Result<bool, Error> {
        let is_claimed = !device.can_open_exclusively()?;
        if !is_claimed && staged.partition == 0 {
            return Ok(false);
        }
        let disk = device.node.whole();
        let nodes: Vec<_> = disk.partitions().into_iter().chain([disk.clone()]).collect();
        let node_of = |entry: &Entry| nodes.iter().find(|node| node.number == entry.device);
        let mut mounts = table::read()?;
        mounts.retain(|entry| node_of(entry).is_some());
        // A whole filesystem that no pod has is the host's even beneath a root. A part is a subPath.
        let is_pods =
            |entry: &&Entry| entry.root != Path::new("/") || !staged.publications.is_empty();
        let pods: Vec<_> =
            mounts.iter().filter(is_pods).filter_map(|it| self.roots.beneath(&it.path)).collect();
        // Where kubelet's folder is a shared bind mount, each of its mounts shows at both paths.
        let hosts = mounts.iter().find(|entry| !pods.iter().any(|path| entry.path.ends_with(path)));
        let mapped = || staged.filesystem.and_then(|_| nodes.iter().find_map(held));
        match hosts.and_then(|entry| Some(mounted_at(node_of(entry)?, entry))).or_else(mapped) {
            Some(holder) => Err(Error::HostUses { disk, holder }),
            None => Ok(is_claimed),
        }
    }

    /// A raw volume has no mount that would keep the host away until a pod gets it.
    pub fn check_idle_raw_volume(&self, staged: &Staged) -> Result<(), Error> {
        if staged.filesystem.is_none() && staged.publications.is_empty() {
            self.check_not_taken_by_host(&self.open_staged(staged)?, staged)?;
        }
        Ok(())
    }
}

fn mounted_at(node: &DeviceNode, mount: &Entry) -> String {
    format!("{node} is mounted at {}", mount.path.display())
}

fn held(node: &DeviceNode) -> Option<String> {
    Some(format!("{node} is held by {}", node.holders().first()?))
}
