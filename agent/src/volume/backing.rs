//! From a volume's id to an open block device. Beyond here, disks and pool volumes are alike.

use super::registry::Claim;
use super::{Error, Problem, Staged, Volumes};
use crate::backing::disk::history;
use crate::backing::images::Entry;
use crate::device::loops;
use crate::device::{BlockDevice, DeviceNode, Disk, DiskKind};
use crate::filesystem::History;
use crate::id::{Kind, VolumeId};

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
}

impl Volumes {
    pub fn entry(&self, id: &VolumeId) -> Result<Entry, Error> {
        self.pool.get(id)?.filter(|_| id.kind() == Kind::Pool).ok_or(Error::NoSuchVolume)
    }

    pub fn attach(
        &self,
        id: &VolumeId,
        entry: Entry,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Backing<'_>, Error> {
        let device = self.pool.attach(id, &entry, last_seen)?;
        if device.node.size() < entry.size {
            loops::refresh_size(&device)?;
        }
        Ok(Backing { device, whole: None, origin: Origin::Pool(entry), _claim: None })
    }

    pub fn open_disk(&self, id: &VolumeId, partition: u32) -> Result<Backing<'_>, Error> {
        let disk = self.inventory.find(id)?;
        let opened = disk.open()?;
        let claim = self.registry.claim(&disk.node, id)?;
        let (device, whole) = match partition {
            0 => (opened, None),
            _ => (disk.open_partition(partition)?, Some(opened)),
        };
        let (mark, is_ebs) =
            (history_file_name(id, Some(&disk), partition), disk.identity.kind == DiskKind::Ebs);
        Ok(Backing { device, whole, origin: Origin::Disk { mark, is_ebs }, _claim: Some(claim) })
    }

    /// The very device that was staged, whatever its id leads to by now.
    pub fn open_staged(&self, staged: &Staged) -> Result<BlockDevice, Error> {
        let gone = || Error::Unhealthy(Problem::disk_gone(staged));
        let node = staged.node().ok_or_else(gone)?;
        let device = match BlockDevice::open(&node) {
            Err(error) if error.is_absent() => return Err(gone()),
            opened => opened?,
        };
        staged.node().map(|_| device).ok_or_else(gone)
    }

    pub fn history(&self, origin: &Origin) -> Result<History, Error> {
        Ok(match origin {
            Origin::Pool(entry) => entry.record.history,
            Origin::Disk { mark, .. } => self.marks.read(mark)?,
        })
    }

    /// Returns once the changed history is on disk.
    pub fn change_history(
        &self,
        id: &VolumeId,
        origin: &mut Origin,
        change: impl FnOnce(&mut History),
    ) -> Result<(), Error> {
        let mut history = self.history(origin)?;
        change(&mut history);
        match origin {
            Origin::Pool(entry) => {
                self.pool.update(id, entry, |record| record.history = history)?
            }
            Origin::Disk { mark, .. } => self.marks.write(mark, history)?,
        }
        Ok(())
    }

    pub fn origin_of(&self, staged: &Staged) -> Result<Origin, Error> {
        Ok(match &staged.mark {
            Some(mark) => Origin::Disk { mark: mark.clone(), is_ebs: false },
            None => Origin::Pool(self.entry(&staged.id)?),
        })
    }

    pub fn mark_used(&self, staged: &Staged) -> Result<(), Error> {
        let used = |it: &mut History| (it.used, it.formatting) = (true, None);
        self.change_history(&staged.id, &mut self.origin_of(staged)?, used)
    }

    /// Fails if the volume is an image that someone else is writing to.
    pub fn check_no_other_writer(&self, id: &VolumeId) -> Result<(), Error> {
        Ok(if id.kind() == Kind::Disk { Ok(()) } else { self.pool.check_no_other_writer(id) }?)
    }
}

pub fn history_file_name(id: &VolumeId, disk: Option<&Disk>, partition: u32) -> String {
    history::name(disk.and_then(|disk| disk.identity.id.as_ref()).unwrap_or(id), partition)
}
