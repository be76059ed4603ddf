//! Everything that the verdict needs to know about a device, as plain data.

use std::fs::File;
use std::io;

use uuid::Uuid;

use super::direct_file::DirectFile;
use super::refusal::Refusal;
use super::scan::Scan;
use super::signature::{self, Signature};
use super::{Error, History, Intent, ext, marker, xfs};
use crate::device::BlockDevice;

/// It exists only if every read succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence {
    pub(super) signatures: Vec<Signature>,
    pub(super) marker: Option<Intent>,
    pub(super) contents: Contents,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// An image with no data extents.
    Holes,
    /// A whole primary superblock.
    Finished(Superblock),
    /// `unfinished_xfs` is the UUID in a primary that mkfs.xfs has yet to complete.
    Other { unfinished_xfs: Option<Uuid>, scan: Scan },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Superblock {
    Ext(ext::Superblock),
    Xfs(xfs::Superblock),
}

impl Superblock {
    /// The primary, if its checksum holds.
    pub(super) fn read(raw: &DirectFile) -> io::Result<Option<Self>> {
        // An XFS sector can be as large as this.
        let head = raw.read(0, 32 << 10)?;
        let xfs = xfs::Superblock::parse(&head).filter(|it| it.checksum_ok);
        let ext = head.get(ext::SUPERBLOCK_AT..).and_then(ext::Superblock::parse);
        Ok(xfs.map(Self::Xfs).or(ext.filter(|it| it.checksum_ok).map(Self::Ext)))
    }

    pub fn has_errors(&self) -> bool {
        matches!(self, Self::Ext(superblock) if superblock.has_errors)
    }

    /// Only for ext, whose journal e2fsck would otherwise replay.
    pub fn needs_replay(&self) -> bool {
        matches!(self, Self::Ext(superblock) if superblock.needs_replay)
    }
}

impl Evidence {
    pub fn of_holes() -> Self {
        Self { signatures: Vec::new(), marker: None, contents: Contents::Holes }
    }

    /// Gathers the evidence for `device` by reading `data`: the device itself, or the image behind it.
    pub fn of_device(device: &BlockDevice, data: &File, history: History) -> Result<Self, Error> {
        Self::gather(data, history.formatting)
            .map_err(|cause| Error::Unreadable { device: device.stable_path.clone(), cause })
    }

    /// Only reads. `recorded` is the format that the volume's record says was begun.
    pub fn gather(device: &File, recorded: Option<Intent>) -> io::Result<Self> {
        let raw = DirectFile::reader(device)?;
        let primary = Superblock::read(&raw)?;
        let signatures = signature::find(device, &raw)?;
        let marker = marker::read(&raw)?;
        let unfinished_xfs = match primary {
            Some(Superblock::Xfs(superblock)) if superblock.in_progress => Some(superblock.uuid),
            Some(whole) => {
                return Ok(Self { signatures, marker, contents: Contents::Finished(whole) });
            }
            None => None,
        };
        let intent = recorded.or(marker);
        let mut scan = Scan::take(&raw, marker.map(|_| marker::offset(raw.size)), intent)?;
        if intent.is_some_and(|intent| intent.filesystem.is_ext()) {
            scan.read_journal(&raw)?;
        }
        Ok(Self { signatures, marker, contents: Contents::Other { unfinished_xfs, scan } })
    }

    pub fn has_marker(&self) -> bool {
        self.marker.is_some()
    }

    /// What is there, a phrase each.
    pub fn describe(&self) -> Vec<String> {
        let mut found: Vec<_> = self.signatures.iter().map(Signature::to_string).collect();
        found.extend(
            self.marker.map(|it| format!("the marker of an unfinished {} format", it.filesystem)),
        );
        match &self.contents {
            Contents::Other { scan, .. } => {
                let backup = scan.backups.first();
                found.extend(backup.map(|(offset, backup)| Refusal::name_backup(*offset, backup)));
                found.extend(scan.data.first().map(|offset| format!("data at byte {offset}")));
                found.extend(scan.noise.map(|offset| format!("random bytes at byte {offset}")));
            }
            Contents::Finished(_) if found.is_empty() => found.push("a superblock".into()),
            Contents::Finished(_) | Contents::Holes => {}
        }
        found
    }
}
