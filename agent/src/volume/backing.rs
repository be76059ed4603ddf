//! From a volume's id to an open block device. Beyond here, disks and pool volumes are alike.

use super::registry::Claim;
use super::{Error, Problem, Staged, Volumes, marks};
use crate::device::{BlockDevice, Disk, DiskKind, Node};
use crate::filesystem::History;
use crate::id::{Kind, VolumeId};
use crate::mount::table;
use crate::pool::{Entry, loops};

pub struct Backing<'a> {
    pub device: BlockDevice,
    /// The disk that `device` is a partition of.
    pub whole: Option<BlockDevice>,
    pub origin: Origin,
    _claim: Option<Claim<'a>>,
}

pub enum Origin {
    Pool(Entry),
    Disk { mark: String, is_ebs: bool },
}

impl Origin {
    pub fn entry(&self) -> Option<&Entry> {
        match self {
            Self::Pool(entry) => Some(entry),
            Self::Disk { .. } => None,
        }
    }
}

impl Backing<'_> {
    pub fn disk(&self) -> &BlockDevice {
        self.whole.as_ref().unwrap_or(&self.device)
    }

    /// Fails if the host has any part of the disk mounted, mapped or otherwise claimed.
    pub fn check_unused_by_host(&self) -> Result<(), Error> {
        let disk = self.disk();
        match disk.is_unclaimed()? {
            true => Ok(()),
            false => Err(Error::HostUses { disk: disk.node.clone(), holder: holder(&disk.node) }),
        }
    }
}

impl Volumes {
    pub(super) fn entry(&self, id: &VolumeId) -> Result<Entry, Error> {
        self.pool.get(id)?.filter(|_| id.kind() == Kind::Pool).ok_or(Error::NoSuchVolume)
    }

    pub(super) fn attach(
        &self,
        id: &VolumeId,
        entry: Entry,
        last_seen: Option<&Node>,
    ) -> Result<Backing<'_>, Error> {
        let device = self.pool.attach(id, &entry, last_seen)?;
        if device.node.size() < entry.size {
            loops::refresh_size(&device)?;
        }
        Ok(Backing { device, whole: None, origin: Origin::Pool(entry), _claim: None })
    }

    pub(super) fn open_disk(&self, id: &VolumeId, partition: u32) -> Result<Backing<'_>, Error> {
        let disk = self.inventory.find(id)?;
        let opened = disk.open()?;
        let claim = self.registry.claim(&disk.node, id)?;
        let (device, whole) = match partition {
            0 => (opened, None),
            _ => (disk.open_partition(partition)?, Some(opened)),
        };
        let (mark, is_ebs) =
            (mark_name(id, Some(&disk), partition), disk.identity.kind == DiskKind::Ebs);
        Ok(Backing { device, whole, origin: Origin::Disk { mark, is_ebs }, _claim: Some(claim) })
    }

    /// The very device that was staged, whatever its id leads to by now.
    pub(super) fn open_staged(&self, staged: &Staged) -> Result<BlockDevice, Error> {
        let gone = || Error::Unhealthy(Problem::disk_gone(staged));
        let node = staged.node().ok_or_else(gone)?;
        let device = match BlockDevice::open(&node) {
            Err(error) if error.is_absence() => return Err(gone()),
            opened => opened?,
        };
        staged.node().map(|_| device).ok_or_else(gone)
    }

    pub(super) fn history(&self, origin: &Origin) -> Result<History, Error> {
        Ok(match origin {
            Origin::Pool(entry) => entry.record.history,
            Origin::Disk { mark, .. } => self.marks.read(mark)?,
        })
    }

    /// Durably.
    pub(super) fn remember(
        &self,
        id: &VolumeId,
        origin: &mut Origin,
        history: History,
    ) -> Result<(), Error> {
        match origin {
            Origin::Pool(entry) => {
                self.pool.update(id, entry, |record| record.history = history)?
            }
            Origin::Disk { mark, .. } => self.marks.write(mark, history)?,
        }
        Ok(())
    }

    pub(super) fn mark_used(&self, staged: &Staged) -> Result<(), Error> {
        let mut origin = match &staged.mark {
            Some(mark) => Origin::Disk { mark: mark.clone(), is_ebs: false },
            None => Origin::Pool(self.entry(&staged.id)?),
        };
        let history = History { used: true, formatting: None, ..self.history(&origin)? };
        self.remember(&staged.id, &mut origin, history)
    }
}

pub fn mark_name(id: &VolumeId, disk: Option<&Disk>, partition: u32) -> String {
    marks::name(disk.and_then(|disk| disk.identity.id.as_ref()).unwrap_or(id), partition)
}

fn holder(disk: &Node) -> String {
    let mounts = table::read().unwrap_or_default();
    let describe = |node: &Node| {
        let mount = mounts.iter().find(|entry| entry.device == node.number);
        let mounted = mount.map(|entry| format!("{node} is mounted at {}", entry.path.display()));
        mounted.or_else(|| Some(format!("{node} is held by {}", node.holders().first()?)))
    };
    let unknown = "it is swap, is mounted in another mount namespace, or is open exclusively";
    [disk].into_iter().chain(&disk.partitions()).find_map(describe).unwrap_or(unknown.into())
}
