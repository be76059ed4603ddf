//! Loop devices. An image has one, which is found by the image's inode and never by its number.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use loopdev::{LoopControl, LoopDevice};

use super::{Entry, Error, Image, Pool};
use crate::device::{self, BlockDevice, Node};
use crate::id::{VolumeId, digest};
use crate::sys::loops::{self, Settings, Status};
use crate::sys::{self, Doing, Failure};
use crate::{crash, lock};

/// A loop device whose queue settings we change is made for the purpose, from this index up, and
/// removed afterwards: the settings would outlive a detach.
const FIRST_PRIVATE_INDEX: u32 = 10_000;
/// Kubelet and others race us for each free device.
const MOST_TRIES: u32 = 20_000;
/// A device's node is missing either because someone has just removed it, or because /dev is not
/// the kernel's.
const MOST_MISSING_NODES: u32 = 8;
const DISCARD_LIMIT: &str = "queue/discard_max_bytes";
const TAG_PREFIX: &str = "blockagent:";

impl Pool {
    /// The volume's loop device, attached if it has none. `last_seen` spares a search.
    pub fn attach(
        &self,
        id: &VolumeId,
        entry: &Entry,
        last_seen: Option<&Node>,
    ) -> Result<BlockDevice, Error> {
        let image = self.image(id, entry)?;
        let record = &entry.record;
        let device = match self.find(id, Some(&image), last_seen)? {
            Some((device, status)) if is_tagged(&status) && is_on(&status, &image) => {
                let kept = loops::cancel_detach(&device.file, &status);
                kept.doing(format_args!("keep {} attached", device.node))?;
                crash::point("loop.kept");
                device
            }
            // The image was replaced under its old loop device.
            Some((device, status)) if is_tagged(&status) => {
                return Err(Error::StillInUse(device.node));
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
                let device = create(&image.file, &settings, record.preallocated)?;
                lock(&self.attached_files).insert(id.clone(), Arc::new(image.file));
                device
            }
        };
        if record.preallocated && is_private(&device.node) {
            // A discard would punch a hole in the image.
            device.node.set(DISCARD_LIMIT, 0)?;
            crash::point("loop.discard_off");
        }
        Ok(BlockDevice { lasting_name: self.image_path(id), ..device })
    }

    /// Any loop device that the volume has. This needs neither its record nor its image.
    pub fn attached(
        &self,
        id: &VolumeId,
        last_seen: Option<&Node>,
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
        last_seen: Option<&Node>,
    ) -> Result<Option<BlockDevice>, Failure> {
        Ok(self.find(id, Some(image), last_seen)?.map(|(device, _)| device))
    }

    pub fn is_loop_of(&self, id: &VolumeId, node: &Node) -> bool {
        self.attached(id, Some(node)).is_ok_and(|found| found.is_some_and(|it| it.node == *node))
    }

    /// Returns whether there was a device to detach.
    pub fn release(&self, id: &VolumeId, last_seen: Option<&Node>) -> Result<bool, Error> {
        lock(&self.attached_files).remove(id);
        match self.find_without_record(id, last_seen)? {
            Some((device, true)) => detach(device).map(|()| true),
            _ => Ok(false),
        }
    }

    /// Also returns whether the device is ours to detach.
    fn find_without_record(
        &self,
        id: &VolumeId,
        last_seen: Option<&Node>,
    ) -> Result<Option<(BlockDevice, bool)>, Failure> {
        let image = self.image_to_read(id).ok().flatten();
        if let Some((device, status)) = self.find(id, image.as_ref(), last_seen)? {
            return Ok(Some((device, is_tagged(&status))));
        }
        // On a pool that has shut down, the kernel tells only the image's path. Such a device is of
        // no use to anyone, and keeps the pool from being mounted anew.
        let (path, mut nodes) = (self.image_path(id), Vec::from_iter(last_seen.cloned()));
        nodes.retain(|node| backing_path(node).is_some_and(|it| it.contains(id.as_str())));
        if image.is_none() {
            let is_on_path = |node: &Node| backing_path(node).is_some_and(|it| path == *it);
            nodes.extend(attached_loops()?.into_iter().filter(is_on_path));
        }
        let is_dead = |device: &BlockDevice| {
            loops::status(&device.file).is_err_and(|error| loops::is_backing_dead(&error))
        };
        Ok(nodes.iter().flat_map(BlockDevice::open).find(is_dead).map(|device| (device, true)))
    }

    pub(super) fn find(
        &self,
        id: &VolumeId,
        image: Option<&Image>,
        last_seen: Option<&Node>,
    ) -> Result<Option<(BlockDevice, Status)>, Failure> {
        let tag = self.tag(id);
        let is_ours =
            |status: &Status| status.tag() == tag || image.is_some_and(|it| is_on(status, it));
        if let Some(found) = first(last_seen.cloned(), is_ours)? {
            return Ok(Some(found));
        }
        if image.is_some_and(|image| sys::fs::is_sole_opener(&image.file)) {
            return Ok(None);
        }
        // Opening a stuck device can block, so the likely ones come first.
        let (named, others): (Vec<_>, Vec<_>) = attached_loops()?
            .into_iter()
            .partition(|node| backing_path(node).is_some_and(|path| path.contains(id.as_str())));
        first(named.into_iter().chain(others.into_iter().filter(|_| image.is_some())), is_ours)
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

pub(super) fn attached_loops() -> Result<Vec<Node>, Failure> {
    let mut nodes = Node::all(|name| name.starts_with("loop"))?;
    nodes.retain(|node| backing_path(node).is_some());
    Ok(nodes)
}

/// The first of `nodes` that is attached and passes `wanted`, held open so that it stays so.
pub(super) fn first(
    nodes: impl IntoIterator<Item = Node>,
    wanted: impl Fn(&Status) -> bool,
) -> Result<Option<(BlockDevice, Status)>, Failure> {
    for node in nodes.into_iter().filter(|node| backing_path(node).is_some()) {
        let device = match BlockDevice::open(&node) {
            Ok(device) => device,
            Err(device::Error::System(failure)) => return Err(failure),
            Err(_) => continue,
        };
        let status = match loops::status(&device.file) {
            Err(error) if loops::is_backing_dead(&error) => continue,
            status => status.doing(format_args!("examine {node}"))?,
        };
        if let Some(status) = status.filter(&wanted) {
            return Ok(Some((device, status)));
        }
    }
    Ok(None)
}

pub(super) fn create(
    backing: &File,
    settings: &Settings,
    mut private: bool,
) -> Result<BlockDevice, Error> {
    let control =
        LoopControl::open().doing("open /dev/loop-control (is the loop module loaded?)")?;
    let attempt = |tries, private| {
        let free = match private {
            true => control.add(FIRST_PRIVATE_INDEX + tries)?,
            false => control.next_free()?,
        };
        let path = free.path().ok_or(io::ErrorKind::NotFound)?;
        let node = path.file_name().and_then(|name| Node::named(name.to_str()?));
        if node.as_ref().is_some_and(is_leftover) {
            return Ok(None);
        }
        let file = File::options().read(true).write(!settings.read_only).open(&path)?;
        loops::configure(&file, backing, settings)?;
        // Until the caller has it open, this keeps anyone from detaching it.
        io::Result::Ok(Some((node.ok_or(io::ErrorKind::NotFound)?, file)))
    };
    let (mut tries, mut missing_nodes) = (0, 0);
    let (node, _open) = loop {
        let error = match attempt(tries, private) {
            Ok(Some(attached)) => break attached,
            // It would be offered again for as long as someone has it open, so make a device.
            Ok(None) => {
                remove_leftovers();
                (private, tries) = (true, tries + 1);
                continue;
            }
            Err(error) => error,
        };
        let errno = error.raw_os_error().unwrap_or(0);
        if private && errno != libc::EEXIST {
            // This fails, as it should, if someone else has attached it meanwhile.
            drop(loops::remove(FIRST_PRIVATE_INDEX + tries));
        }
        (tries, missing_nodes) = (tries + 1, missing_nodes + u32::from(errno == libc::ENOENT));
        let lost_race = matches!(errno, libc::EBUSY | libc::EEXIST | libc::ENXIO | libc::ENOENT);
        if !lost_race || tries == MOST_TRIES || missing_nodes == MOST_MISSING_NODES {
            return Err(Failure::new("attach a loop device", error).into());
        }
    };
    crash::point("loop.attached");
    Ok(BlockDevice::open(&node)?)
}

/// Detaching a busy device "succeeds" and takes effect at its last close, so this reads back.
pub(super) fn detach(device: BlockDevice) -> Result<(), Error> {
    let node = device.node.clone();
    if !device.is_unclaimed()? {
        return Err(Error::StillInUse(node));
    }
    let state = || (node.instance(), backing_path(&node));
    let (attached, private) = (state(), is_private(&node));
    LoopDevice::open(node.path())
        .and_then(|it| it.detach())
        .doing(format_args!("detach {node}"))?;
    drop(device);
    crash::point("loop.detached");
    let busy = || Err(io::ErrorKind::ResourceBusy.into());
    if sys::while_busy(|| if state() == attached { busy() } else { Ok(()) }).is_err() {
        return Err(Error::StillInUse(node));
    }
    if private {
        // It stays busy if someone else has attached it already, and is then theirs.
        let remove =
            || if backing_path(&node).is_some() { Ok(()) } else { loops::remove(index(&node)) };
        if let Err(error) = sys::while_busy(remove) {
            tracing::warn!("cannot remove {node}: {error}");
        }
        crash::point("loop.removed");
    }
    Ok(())
}

/// Has a loop device take the size of what is behind it.
pub fn refresh_size(device: &BlockDevice) -> Result<(), Failure> {
    let node = &device.node;
    LoopDevice::open(node.path())
        .and_then(|it| it.set_capacity())
        .doing(format_args!("resize {node}"))?;
    crash::point("loop.resized");
    Ok(())
}

/// Removes the free devices whose discard we have turned off, which newer kernels cannot turn on
/// again. One is left if the agent is killed just after a detach, or if someone else detaches it.
pub fn remove_leftovers() {
    for node in Node::all(|name| name.starts_with("loop")).unwrap_or_default() {
        if is_leftover(&node) {
            // This fails, as it should, if someone has it open.
            drop(loops::remove(index(&node)));
        }
    }
}

fn is_leftover(node: &Node) -> bool {
    is_private(node)
        && backing_path(node).is_none()
        && node.value(DISCARD_LIMIT) == Some(0)
        && node.value("queue/discard_max_hw_bytes") != Some(0)
}

fn is_private(node: &Node) -> bool {
    index(node) >= FIRST_PRIVATE_INDEX
}

pub(super) fn backing_path(node: &Node) -> Option<String> {
    node.text("loop/backing_file").ok().flatten().filter(|path| !path.is_empty())
}

fn index(node: &Node) -> u32 {
    node.name.trim_start_matches("loop").parse().unwrap_or(0)
}
