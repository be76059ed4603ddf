//! The list of disks, and the lookup of a disk by its id.
//!
//! The watcher keeps a list of the disks with hardware behind them. Links are read when asked for.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::disk::{Identity, sanitize};
use super::watcher::Watcher;
use super::{DeviceInstance, DeviceNode, Disk, DiskKind, Error, Ineligible, node, nvme};
use crate::id::{Kind, VolumeId};
use crate::lock;
use crate::sys::{Failure, IoContext, if_exists};

const BY_ID: &str = "/dev/disk/by-id";

type ScanResult = (DeviceInstance, Result<Disk, Ineligible>);

pub struct Inventory {
    link_dir: PathBuf,
    allow: Vec<String>,
    hardware: Mutex<Arc<[ScanResult]>>,
    /// The pool that each of these disks belongs to.
    pool_disks: Mutex<HashMap<VolumeId, String>>,
    changes: watch::Sender<()>,
    pub watcher: Watcher,
}

/// One row of `blockctl devices`. A disk with several ids has a row for each.
pub struct Listing {
    pub id: Option<VolumeId>,
    /// `None` for a link that leads nowhere. The disk may have left since the last scan.
    pub instance: Option<DeviceInstance>,
    pub identity: Identity,
    pub attach_name: Option<String>,
    pub linked: bool,
    pub ineligible: Option<String>,
}

impl Inventory {
    /// Scans the disks once, and changes nothing.
    pub fn scan_once(link_dir: &Path, allow: &[String]) -> Result<Arc<Self>, Failure> {
        let inventory = Self::empty(link_dir, allow);
        inventory.rescan().map(|_| inventory)
    }

    fn empty(link_dir: &Path, allow: &[String]) -> Arc<Self> {
        Arc::new(Self {
            link_dir: link_dir.into(),
            allow: allow.into(),
            hardware: Mutex::default(),
            pool_disks: Mutex::default(),
            changes: watch::Sender::new(()),
            watcher: Watcher::default(),
        })
    }

    /// Scans the disks, and keeps watching them.
    pub fn start(link_dir: &Path, allow: &[String]) -> Result<Arc<Self>, Failure> {
        let inventory = Self::empty(link_dir, allow);
        // Without the folder there are no links, which is no reason not to start.
        drop(fs::create_dir_all(link_dir));
        let watched = Arc::clone(&inventory);
        let rescan = move || {
            watched.rescan().inspect_err(|error| tracing::error!("{error}")).unwrap_or(false)
        };
        let started = inventory.watcher.start(vec![link_dir.into(), BY_ID.into()], rescan);
        started.doing("start the device watcher")?;
        Ok(inventory)
    }

    /// Signals after each block uevent or change of links, once the inventory reflects it.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// The attached disks that have hardware behind them, eligible or not.
    pub fn disks(&self) -> Vec<Disk> {
        let scanned = self.last_scan();
        let disks = scanned.iter().filter_map(|(_, disk)| disk.as_ref().ok());
        disks.filter(|disk| disk.is_current() && disk.node.size() > 0).cloned().collect()
    }

    /// Keeps these disks, and no others of this pool, from being used as volumes.
    pub fn set_disks_of_pool(&self, pool: &str, ids: impl Iterator<Item = VolumeId>) {
        let mut pool_disks = lock(&self.pool_disks);
        pool_disks.retain(|_, owner| owner != pool);
        pool_disks.extend(ids.map(|id| (id, pool.to_owned())));
    }

    /// Whether a link in the link folder leads to the disk.
    pub fn is_linked(&self, disk: &Disk) -> bool {
        let names = node::entries(&self.link_dir).unwrap_or_default();
        let linked =
            names.into_iter().filter_map(|name| self.follow_link(&VolumeId::new(name)).ok()?);
        linked.into_iter().any(|it| it.instance == disk.instance)
    }

    /// The one eligible disk that has this id.
    pub fn find(&self, id: &VolumeId) -> Result<Disk, Error> {
        self.find_among(&self.last_scan(), id)
    }

    fn find_among(&self, scanned: &[ScanResult], id: &VolumeId) -> Result<Disk, Error> {
        let linked = self.follow_link(id)?;
        let mut matches = linked.iter().chain(
            scanned
                .iter()
                .filter_map(|(_, disk)| disk.as_ref().ok())
                .filter(|disk| disk.identity.id.as_ref() == Some(id) && disk.is_current()),
        );
        let absent = || Error::Absent {
            link_dir: self.link_dir.clone(),
            unreadable: scanned.iter().find_map(|(_, disk)| disk.as_ref().err().cloned()),
        };
        let disk = matches.next().ok_or_else(absent)?;
        if let Some(other) = matches.find(|other| other.node != disk.node) {
            return Err(Ineligible::Ambiguous(disk.node.clone(), other.node.clone()).into());
        }
        if let Some(pool) =
            disk.identity.id.as_ref().and_then(|id| lock(&self.pool_disks).get(id).cloned())
        {
            return Err(Ineligible::InPool(disk.node.clone(), pool).into());
        }
        if linked.is_none() && !self.allows(disk) {
            return Err(Ineligible::NotAllowed(disk.node.clone()).into());
        }
        Ok(disk.clone())
    }

    /// Whether `whole` is an eligible disk with this id, even if another has the id too.
    pub fn has_id(&self, whole: &DeviceNode, id: &VolumeId) -> bool {
        let by_identity = |disk: Disk| disk.identity.id.as_ref() == Some(id) && self.allows(&disk);
        self.follow_link(id).is_ok_and(|linked| linked.is_some_and(|disk| disk.node == *whole))
            || self.disk_at(whole).and_then(Result::ok).is_some_and(by_identity)
    }

    pub fn list(&self) -> Vec<Listing> {
        // Every row is judged by the same scan, though the watcher may make another meanwhile.
        let scanned = self.last_scan();
        let listing = |id, disk: Option<&Disk>, linked| self.listing(&scanned, id, disk, linked);
        let links = node::entries(&self.link_dir).unwrap_or_default().into_iter().map(|name| {
            let id = VolumeId::new(name);
            listing(Some(id.clone()), self.follow_link(&id).ok().flatten().as_ref(), true)
        });
        let hardware = scanned.iter().map(|(instance, disk)| match disk {
            Ok(disk) => listing(disk.identity.id.clone(), Some(disk), false),
            Err(reason) => Listing {
                instance: Some(instance.clone()),
                ineligible: Some(reason.to_string()),
                ..listing(None, None, false)
            },
        });
        let mut all: Vec<_> = links.chain(hardware).collect();
        all.sort_by_key(|listing| (listing.id.is_none(), listing.id.clone()));
        // A link that bears its disk's own id adds nothing.
        all.dedup_by(|a, b| a.id == b.id && a.instance == b.instance);
        all
    }

    fn listing(
        &self,
        scanned: &[ScanResult],
        id: Option<VolumeId>,
        disk: Option<&Disk>,
        linked: bool,
    ) -> Listing {
        let instance = disk.map(|disk| disk.instance.clone());
        let ineligible = match id.as_ref().map(|id| self.find_among(scanned, id)) {
            Some(Err(Error::Absent { .. })) if linked => Some("the link leads to no disk".into()),
            Some(found) => found.err().map(|error| error.to_string()),
            None => disk.map(|disk| Ineligible::Anonymous(disk.node.clone()).to_string()),
        };
        let identity = disk.map(|disk| disk.identity.clone()).unwrap_or_default();
        let attach_name = disk.and_then(|disk| disk.attach_name.get().cloned());
        Listing { id, instance, identity, attach_name, linked, ineligible }
    }

    /// Reads the list of disks again, and returns whether it could identify every one. Only one
    /// thread calls this.
    fn rescan(&self) -> Result<bool, Failure> {
        let is_virtual = |name: &str| {
            ["loop", "ram", "zram", "dm-", "md", "sr"].iter().any(|start| name.starts_with(start))
        };
        let mut nodes = DeviceNode::all(|name| !is_virtual(name))?;
        // The paths of a multipath NVMe namespace are hidden behind the one device that is used.
        nodes.retain(|node| node.numeric_attribute("hidden") != Some(1));
        nodes.sort_by(|a, b| a.name.cmp(&b.name));

        let scan = |node: &DeviceNode| {
            let instance = node.instance();
            let disk = self
                .already_identified(&instance)
                .map(Ok)
                .or_else(|| self.identify_new_disk(&instance))?;
            Some((instance, disk))
        };
        let scanned: Arc<[ScanResult]> = nodes.iter().filter_map(scan).collect();
        // For want of descriptors or memory, a disk that is there can look as if it had left.
        let identified = scanned.iter().filter(|(_, disk)| disk.is_ok()).count();
        *lock(&self.hardware) = scanned;
        self.changes.send_replace(());
        Ok(identified == nodes.len())
    }

    fn identify_new_disk(&self, instance: &DeviceInstance) -> Option<Result<Disk, Ineligible>> {
        Some(Disk::read(instance)?.inspect(|disk| {
            if let Some(id) = &disk.identity.id {
                tracing::info!(volume_id = %id, "found {}", disk.node);
            }
            if disk.identity.kind == DiskKind::Ebs {
                let changes = self.changes.clone();
                nvme::read_attach_name_in_background(disk, move || changes.send_replace(()));
            }
        }))
    }

    fn last_scan(&self) -> Arc<[ScanResult]> {
        lock(&self.hardware).clone()
    }

    fn already_identified(&self, instance: &DeviceInstance) -> Option<Disk> {
        let scanned = self.last_scan();
        let (_, disk) = scanned.iter().find(|(known, _)| known == instance)?;
        disk.as_ref().ok().cloned()
    }

    /// `None` if the disk has been detached.
    pub fn disk_at(&self, node: &DeviceNode) -> Option<Result<Disk, Ineligible>> {
        let instance = node.instance();
        self.already_identified(&instance).map(Ok).or_else(|| Disk::read(&instance))
    }

    fn allows(&self, disk: &Disk) -> bool {
        let allowed = |id: &VolumeId| self.allow.iter().any(|p| matches_pattern(p, id.as_str()));
        disk.identity.kind == DiskKind::Ebs || disk.identity.id.as_ref().is_some_and(allowed)
    }

    /// `None` if there is no such link, or its disk is not there yet.
    fn follow_link(&self, id: &VolumeId) -> Result<Option<Disk>, Error> {
        if !id.is_file_name() {
            return Ok(None);
        }
        let link = self.link_dir.join(id.as_str());
        let bad =
            |problem: &str| Ineligible::BadLink { link: link.clone(), problem: problem.into() };
        let examine = |stat| if_exists(stat).doing(format_args!("follow {}", link.display()));

        let Some(entry) = examine(fs::symlink_metadata(&link))? else { return Ok(None) };
        if !entry.is_symlink() || entry.uid() != 0 {
            return Err(bad("is not a symbolic link that root owns").into());
        }
        if id.kind() != Kind::Disk {
            return Err(bad("has a name of the form that the pool's ids have").into());
        }
        let Some(target) = examine(fs::metadata(&link))? else { return Ok(None) };
        if !target.file_type().is_block_device() {
            return Err(bad("does not lead to a block device").into());
        }
        let present = DeviceNode::numbered(target.rdev().into()).filter(|node| node.size() > 0);
        let Some(node) = present else { return Ok(None) };
        if node.partition_number() != 0 {
            return Err(bad(&format!("leads to the partition {node}")).into());
        }
        let Some(disk) = self.disk_at(&node).transpose()? else { return Ok(None) };
        let is_another_ebs_volume = disk.identity.kind == DiskKind::Ebs
            && id.as_str().starts_with("vol-")
            && disk.identity.id.as_ref() != Some(id);
        if is_another_ebs_volume {
            return Err(bad(&format!("leads to {node}, which is another EBS volume")).into());
        }
        let stale = fs::read_link(&link).is_ok_and(|via| is_stale_by_id(&via, &disk.identity));
        Ok((!stale).then_some(disk))
    }
}

/// While udevd is stalled, a by-id link can lead to whichever disk took over the old one's name.
fn is_stale_by_id(via: &Path, identity: &Identity) -> bool {
    let Ok(name) = via.strip_prefix(BY_ID) else { return false };
    let name = sanitize(&name.to_string_lossy()).to_lowercase();
    let wwid = identity.wwid.split_once('.').map_or("", |(_, digits)| digits);
    // udev names these links after the serial or the WWID, which ends with the serial if it is text.
    let suffixes = [&identity.serial, wwid, wwid.split_whitespace().last().unwrap_or_default()];
    let suffixes = suffixes.map(|suffix| sanitize(suffix).to_lowercase());
    let mut suffixes = suffixes.iter().filter(|suffix| !suffix.is_empty()).peekable();
    let is_end_of_name = |suffix: &String| {
        // NVMe links may add the namespace.
        let stem = name.rsplit_once('_').map_or("", |(stem, _)| stem);
        name.ends_with(suffix) || stem.ends_with(suffix)
    };
    suffixes.peek().is_some() && !suffixes.any(is_end_of_name)
}

/// `*` stands for any text.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(start).is_some_and(|text| {
        (0..=text.len()).filter_map(|skip| text.get(skip..)).any(|end| matches_pattern(rest, end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for pattern in ["nvme-S4EV1", "nvme-*", "*", "*S4*1", "nvme-S4EV1*"] {
            assert!(matches_pattern(pattern, "nvme-S4EV1"), "{pattern}");
        }
        for pattern in ["", "nvme-", "virtio-*", "*2", "nvme-S4EV1?"] {
            assert!(!matches_pattern(pattern, "nvme-S4EV1"), "{pattern}");
        }
    }

    #[test]
    fn a_by_id_link_must_name_the_disk_that_it_leads_to() {
        let identity =
            Identity { serial: "disk1".into(), wwid: "eui.0025AB".into(), ..Identity::default() };
        let cases = [
            ("/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_disk1", false),
            ("/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_disk1_1", false),
            ("/dev/disk/by-id/nvme-eui.0025ab", false),
            ("/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_disk12", true),
            ("/dev/disk/by-id/nvme-eui.0025ac", true),
            ("/dev/nvme3n1", false),
        ];
        for (via, stale) in cases {
            assert_eq!(is_stale_by_id(Path::new(via), &identity), stale, "{via}");
        }
        assert!(!is_stale_by_id(Path::new("/dev/disk/by-id/dm-name-a"), &Identity::default()));
    }
}
