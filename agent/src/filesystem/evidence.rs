//! Everything that the verdict needs to know about a device, as plain data.

use std::fs::File;
use std::io;

use super::direct_file::{DirectFile, Mask};
use super::scan::{Backup, Scan};
use super::signature::{self, Signature};
use super::{Error, Filesystem, History, Intent, Superblock, marker};
use crate::device::BlockDevice;

/// What a device holds. There is none unless every read succeeded.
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
    /// A primary superblock that mkfs has finished, and whose checksum holds.
    Finished(Superblock),
    /// `unfinished` is a primary superblock that is still marked as in progress.
    Other { unfinished: Option<Superblock>, scan: Scan },
}

/// The primary superblock of any supported filesystem, if its checksum holds.
pub(super) fn read_primary(device: &DirectFile) -> io::Result<Option<Superblock>> {
    // A superblock's checksum may cover a sector as large as this.
    let head = device.read(0, 32 << 10)?;
    // Should there be two, it hardly matters which is taken: the verdict refuses two signatures.
    Ok(Filesystem::ALL.iter().rev().find_map(|it| it.0.parse_primary(&head)))
}

impl Evidence {
    /// The evidence for an image that has no data at all.
    pub fn of_holes() -> Self {
        Self { signatures: Vec::new(), marker: None, contents: Contents::Holes }
    }

    /// Gathers the evidence for `device` by reading `data`: the device itself, or the image behind it.
    pub fn of_device(device: &BlockDevice, data: &File, history: History) -> Result<Self, Error> {
        Self::gather(data, history.formatting)
            .map_err(|cause| Error::Unreadable { device: device.stable_path.clone(), cause })
    }

    /// As [`Self::of_device`], but what `mask` knows to be no data counts as zeros.
    pub fn of_masked(
        device: &BlockDevice,
        data: &File,
        mask: impl Mask + 'static,
        history: History,
    ) -> Result<Self, Error> {
        DirectFile::reader(data)
            .and_then(|direct| Self::read(data, &direct.masked(mask), history.formatting))
            .map_err(|cause| Error::Unreadable { device: device.stable_path.clone(), cause })
    }

    /// Only reads. `recorded` is the format that the volume's record says was begun.
    pub fn gather(device: &File, recorded: Option<Intent>) -> io::Result<Self> {
        Self::read(device, &DirectFile::reader(device)?, recorded)
    }

    fn read(device: &File, direct: &DirectFile, recorded: Option<Intent>) -> io::Result<Self> {
        let primary = read_primary(direct)?;
        let marker = marker::read(direct)?;
        if let Some(finished) = primary.filter(|it| !it.in_progress) {
            let signatures = signature::find_beside_filesystem(device, direct)?;
            return Ok(Self { signatures, marker, contents: Contents::Finished(finished) });
        }
        let (signatures, intent) = (signature::find(device, direct)?, recorded.or(marker));
        let mut scan = Scan::read(direct, marker.map(|_| marker::offset(direct.size)), intent)?;
        if let Some(Intent { filesystem, .. }) = intent {
            scan.journal =
                filesystem.0.journal_state(direct, scan.backups.first().map(|it| it.offset))?;
        }
        Ok(Self { signatures, marker, contents: Contents::Other { unfinished: primary, scan } })
    }

    pub fn has_marker(&self) -> bool {
        self.marker.is_some()
    }

    pub fn starts_with_noise(&self) -> bool {
        matches!(&self.contents, Contents::Other { scan, .. } if scan.first_noise == Some(0))
    }

    /// What the device holds, a phrase for each finding.
    pub fn describe(&self) -> Vec<String> {
        let mut found: Vec<_> = self.signatures.iter().map(Signature::to_string).collect();
        found.extend(
            self.marker.map(|it| format!("the marker of an unfinished {} format", it.filesystem)),
        );
        match &self.contents {
            Contents::Other { scan, .. } => {
                found.extend(scan.backups.first().map(Backup::to_string));
                found.extend(scan.data.first().map(|offset| format!("data at byte {offset}")));
                found.extend(
                    scan.first_noise.map(|offset| format!("random bytes at byte {offset}")),
                );
            }
            Contents::Finished(_) if found.is_empty() => found.push("a superblock".into()),
            Contents::Finished(_) | Contents::Holes => {}
        }
        found
    }
}
