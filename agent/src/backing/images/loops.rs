//! An image's loop device, which is found by the image's inode and never by its number.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::{Entry, Error, Image, Pool};
use crate::device::loops::{self, Settings, Status, backing_path};
use crate::device::{BlockDevice, DeviceNode};
use crate::id::{VolumeId, digest};
use crate::sys::{self, Doing, Failure};
use crate::{crash, lock};

const TAG_PREFIX: &str = "blockagent:";

impl Pool {
    /// The volume's loop device, attached if it has none. `last_seen` spares a search.
    pub fn attach(
        &self,
        id: &VolumeId,
        entry: &Entry,
        last_seen: Option<&DeviceNode>,
    ) -> Result<BlockDevice, Error> {
        let image = self.image(id, entry)?;
        let record = &entry.record;
        let device = match self.find(id, Some(&image), last_seen)? {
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
                return Err(Error::AttachedByOthers {
                    device: device.node,
                    image: self.image_path(id),
                });
            }
            None => {
                let settings = Settings {
                    sector_size: record.sector_size,
                    read_only: false,
                    direct_io: !image.copies_on_write(),
                    tag: self.tag(id),
                };
                let device = loops::attach(&image.file, &settings, record.preallocated)?;
                lock(&self.attached_files).insert(id.clone(), Arc::new(image.file));
                device
            }
        };
        if record.preallocated {
            // A discard would punch a hole in the image.
            loops::disable_discard(&device.node)?;
        }
        Ok(BlockDevice { stable_path: self.image_path(id), ..device })
    }

    /// Any loop device that the volume has. This needs neither its record nor its image.
    pub fn attached(
        &self,
        id: &VolumeId,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<BlockDevice>, Failure> {
        let found = self.find_without_record(id, last_seen)?;
        if found.is_none() {
            // Someone else has detached it.
            lock(&self.attached_files).remove(id);
        }
        Ok(found.map(|(device, _)| device))
    }

    /// For a caller that has the image open, which would otherwise look like a loop device's hold.
    pub fn attached_to(
        &self,
        id: &VolumeId,
        image: &Image,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<BlockDevice>, Failure> {
        Ok(self.find(id, Some(image), last_seen)?.map(|(device, _)| device))
    }

    pub fn is_loop_of(&self, id: &VolumeId, node: &DeviceNode) -> bool {
        self.attached(id, Some(node)).is_ok_and(|found| found.is_some_and(|it| it.node == *node))
    }

    /// Returns whether there was a device to detach.
    pub fn release(&self, id: &VolumeId, last_seen: Option<&DeviceNode>) -> Result<bool, Error> {
        lock(&self.attached_files).remove(id);
        match self.find_without_record(id, last_seen)? {
            Some((device, true)) => Ok(loops::detach(device).map(|()| true)?),
            _ => Ok(false),
        }
    }

    /// Also returns whether the device is ours to detach.
    fn find_without_record(
        &self,
        id: &VolumeId,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<(BlockDevice, bool)>, Failure> {
        let image = self.open_if_present(id).ok().flatten();
        if let Some((device, status)) = self.find(id, image.as_ref(), last_seen)? {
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

    pub(super) fn find(
        &self,
        id: &VolumeId,
        image: Option<&Image>,
        last_seen: Option<&DeviceNode>,
    ) -> Result<Option<(BlockDevice, Status)>, Failure> {
        let tag = self.tag(id);
        let is_ours =
            |status: &Status| status.tag() == tag || image.is_some_and(|it| is_on(status, it));
        if let Some(found) = loops::open_first(last_seen.cloned(), is_ours)? {
            return Ok(Some(found));
        }
        if image.is_some_and(|image| sys::fs::is_sole_opener(&image.file)) {
            return Ok(None);
        }
        // Opening a stuck device can block, so the likely ones come first.
        let (named, others): (Vec<_>, Vec<_>) = loops::all_attached()?
            .into_iter()
            .partition(|node| backing_path(node).is_some_and(|path| path.contains(id.as_str())));
        loops::open_first(
            named.into_iter().chain(others.into_iter().filter(|_| image.is_some())),
            is_ours,
        )
    }

    /// Kept by the kernel, so that a device can be told as ours even if its image has gone.
    fn tag(&self, id: &VolumeId) -> String {
        format!("{TAG_PREFIX}{}:{id}", digest(self.config.dir.as_os_str().as_encoded_bytes()))
    }
}

/// Otherwise it is an operator's, who may be repairing the image.
pub(super) fn is_tagged(status: &Status) -> bool {
    status.tag().starts_with(TAG_PREFIX)
}

pub(super) fn is_on(status: &Status, image: &Image) -> bool {
    image.file.metadata().is_ok_and(|file| status.backing() == (file.dev(), file.ino()))
}
