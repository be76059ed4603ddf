//! An image's loop device, which is found by the image's inode and never by its number.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::error::ImageError;
use super::{ImagePool, btrfs};
use crate::backing::{Error, PoolEntry};
use crate::device::loops::{self, Settings, Status, backing_path};
use crate::device::{BlockDevice, DeviceNode};
use crate::id::{VolumeId, digest};
use crate::sys::{self, Failure, IoContext};
use crate::{crash, lock};

const TAG_PREFIX: &str = "blockagent:";

impl ImagePool {
    /// The volume's loop device, attached if it has none. `last_seen` spares a search.
    pub(super) fn attach_loop(
        &self,
        id: &VolumeId,
        entry: &PoolEntry,
        last_seen: Option<&DeviceNode>,
    ) -> Result<BlockDevice, Error> {
        let image = self.open_for_writing(id, entry)?;
        let record = &entry.record;
        let device = match self.find_loop(id, Some(&image), last_seen)? {
            Some((device, status)) if is_tagged(&status) && is_on(&status, &image) => {
                let kept = sys::loops::cancel_detach(&device.file, &status);
                kept.doing(format_args!("keep {} attached", device.node))?;
                crash::point("loop.kept");
                device
            }
            // The image was replaced under its old loop device.
            Some((device, status)) if is_tagged(&status) => {
                return Err(loops::Error::StillInUse(device.node).into());
            }
            Some((device, _)) => {
                return Err(ImageError::AttachedByOthers {
                    device: device.node,
                    image: self.image_path(id),
                }
                .into());
            }
            None => {
                let settings = Settings {
                    sector_size: record.sector_size,
                    read_only: false,
                    direct_io: !btrfs::copies_on_write(&image),
                    tag: self.tag(id),
                };
                let device = loops::attach(&image, &settings, record.preallocated)?;
                lock(&self.attached_files).insert(id.clone(), Arc::new(image));
                device
            }
        };
        if record.preallocated {
            // A discard would punch a hole in the image.
            loops::disable_discard(&device.node)?;
        }
        Ok(BlockDevice { stable_path: self.image_path(id), ..device })
    }

    /// Needs neither the record nor the image. Also returns whether the device is ours to detach.
    pub(super) fn find_loop_without_record(
        &self,
        id: &VolumeId,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<(BlockDevice, bool)>, Failure> {
        let image = self.open_if_present(id).ok().flatten();
        if let Some((device, status)) = self.find_loop(id, image.as_ref(), last_seen)? {
            return Ok(Some((device, is_tagged(&status))));
        }
        // On a pool that has shut down, the kernel tells only the image's path. Such a device is of
        // no use to anyone, and keeps the pool from being mounted anew.
        let (path, mut nodes) = (self.image_path(id), Vec::from_iter(last_seen.cloned()));
        nodes.retain(|node| backing_path(node).is_some_and(|it| it.contains(id.as_str())));
        if image.is_none() {
            let is_on_path = |node: &DeviceNode| backing_path(node).is_some_and(|it| path == *it);
            nodes.extend(loops::all_attached()?.into_iter().filter(is_on_path));
        }
        let is_dead = |device: &BlockDevice| {
            sys::loops::status(&device.file).is_err_and(|error| sys::loops::is_backing_dead(&error))
        };
        Ok(nodes.iter().flat_map(BlockDevice::open).find(is_dead).map(|device| (device, true)))
    }

    /// A loop device that has the volume's tag, or is attached to `image`.
    pub(super) fn find_loop(
        &self,
        id: &VolumeId,
        image: Option<&File>,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<(BlockDevice, Status)>, Failure> {
        let tag = self.tag(id);
        let is_ours =
            |status: &Status| status.tag() == tag || image.is_some_and(|it| is_on(status, it));
        if let Some(found) = loops::open_first_matching(last_seen.cloned(), is_ours)? {
            return Ok(Some(found));
        }
        if image.is_some_and(sys::fs::is_sole_opener) {
            return Ok(None);
        }
        // Opening a stuck device can block, so the likely ones come first.
        let (named, others): (Vec<_>, Vec<_>) = loops::all_attached()?
            .into_iter()
            .partition(|node| backing_path(node).is_some_and(|path| path.contains(id.as_str())));
        loops::open_first_matching(
            named.into_iter().chain(others.into_iter().filter(|_| image.is_some())),
            is_ours,
        )
    }

    /// The kernel keeps this as the device's file name, so it is known as ours even with no image.
    fn tag(&self, id: &VolumeId) -> String {
        format!("{TAG_PREFIX}{}:{id}", digest(self.settings.dir.as_os_str().as_encoded_bytes()))
    }
}

/// Whether an agent attached it. Any other is an operator's, who may be repairing the image.
pub(super) fn is_tagged(status: &Status) -> bool {
    status.tag().starts_with(TAG_PREFIX)
}

pub(super) fn is_on(status: &Status, image: &File) -> bool {
    image.metadata().is_ok_and(|file| status.backing() == (file.dev(), file.ino()))
}
