//! Loop devices: attaching, finding, resizing and detaching them.

use std::fs::File;
use std::io;

use loopdev::{LoopControl, LoopDevice};

use super::{BlockDevice, DeviceNode};
use crate::crash;
pub use crate::sys::loops::{Settings, Status};
use crate::sys::{self, Failure, IoContext, loops};

/// A loop device whose queue settings we change is made for the purpose, from this index up, and
/// removed afterwards: the settings would outlive a detach.
const FIRST_DEDICATED_INDEX: u32 = 10_000;
/// Kubelet and others race us for each free device.
const MAX_TRIES: u32 = 20_000;
/// A device's node is missing either because someone has just removed it, or because /dev is not
/// the kernel's.
const MAX_MISSING_NODES: u32 = 8;
const DISCARD_LIMIT: &str = "queue/discard_max_bytes";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0} is still in use, most likely in another mount namespace or by a process that has it \
         open. Let that finish or shut it down (lsns -t mnt and fuser help to find it), and try again"
    )]
    StillInUse(DeviceNode),
    #[error(
        "{device} is still in use: {holders}. Let that finish, or release it if nothing needs it, \
         and try again"
    )]
    Held { device: DeviceNode, holders: String },
    #[error(transparent)]
    Device(#[from] super::Error),
    #[error(transparent)]
    System(#[from] Failure),
}

pub fn all_attached() -> Result<Vec<DeviceNode>, Failure> {
    let mut nodes = DeviceNode::all(|name| name.starts_with("loop"))?;
    nodes.retain(|node| backing_path(node).is_some());
    Ok(nodes)
}

/// The first of `nodes` that is attached and passes `wanted`, held open so that it stays so.
pub fn open_first_matching(
    nodes: impl IntoIterator<Item = DeviceNode>,
    wanted: impl Fn(&Status) -> bool,
) -> Result<Option<(BlockDevice, Status)>, Failure> {
    for node in nodes.into_iter().filter(|node| backing_path(node).is_some()) {
        let device = match BlockDevice::open(&node) {
            Ok(device) => device,
            Err(super::Error::System(failure)) => return Err(failure),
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

/// Attaches `backing` to a free loop device or, if `dedicated`, to one that is made for it.
pub fn attach(
    backing: &File,
    settings: &Settings,
    mut dedicated: bool,
) -> Result<BlockDevice, Error> {
    let control =
        LoopControl::open().doing("open /dev/loop-control (is the loop module loaded?)")?;
    let attempt = |tries, dedicated| {
        let free = match dedicated {
            true => control.add(FIRST_DEDICATED_INDEX + tries)?,
            false => control.next_free()?,
        };
        let path = free.path().ok_or(io::ErrorKind::NotFound)?;
        let node = path.file_name().and_then(|name| DeviceNode::named(name.to_str()?));
        if node.as_ref().is_some_and(is_free_without_discard) {
            return Ok(None);
        }
        let file = File::options().read(true).write(!settings.read_only).open(&path)?;
        loops::configure(&file, backing, settings)?;
        // Until the caller has it open, this keeps anyone from detaching it.
        io::Result::Ok(Some((node.ok_or(io::ErrorKind::NotFound)?, file)))
    };
    let (mut tries, mut missing_nodes) = (0, 0);
    let (node, _open) = loop {
        let error = match attempt(tries, dedicated) {
            Ok(Some(attached)) => break attached,
            // It would be offered again for as long as someone has it open, so make a device.
            Ok(None) => {
                remove_leftover_devices();
                (dedicated, tries) = (true, tries + 1);
                continue;
            }
            Err(error) => error,
        };
        let errno = error.raw_os_error().unwrap_or(0);
        if dedicated && errno != libc::EEXIST {
            // This fails, as it should, if someone else has attached it meanwhile.
            drop(loops::remove(FIRST_DEDICATED_INDEX + tries));
        }
        (tries, missing_nodes) = (tries + 1, missing_nodes + u32::from(errno == libc::ENOENT));
        let lost_race = matches!(errno, libc::EBUSY | libc::EEXIST | libc::ENXIO | libc::ENOENT);
        if !lost_race || tries == MAX_TRIES || missing_nodes == MAX_MISSING_NODES {
            return Err(Failure::new("attach a loop device", error).into());
        }
    };
    crash::point("loop.attached");
    Ok(BlockDevice::open(&node)?)
}

/// Detaching a busy device "succeeds" and takes effect at its last close, so this reads back.
pub fn detach(device: BlockDevice) -> Result<(), Error> {
    let node = device.node.clone();
    if !device.can_open_exclusively()? {
        return Err(Error::StillInUse(node));
    }
    let state = || (node.instance(), backing_path(&node));
    let (attached, dedicated) = (state(), is_dedicated(&node));
    LoopDevice::open(node.path())
        .and_then(|it| it.detach())
        .doing(format_args!("detach {node}"))?;
    drop(device);
    crash::point("loop.detached");
    let busy = || Err(io::ErrorKind::ResourceBusy.into());
    if sys::retry_while_busy(|| if state() == attached { busy() } else { Ok(()) }).is_err() {
        return Err(Error::StillInUse(node));
    }
    if dedicated {
        // It stays busy if someone else has attached it already, and is then theirs.
        let remove =
            || if backing_path(&node).is_some() { Ok(()) } else { loops::remove(index(&node)) };
        if let Err(error) = sys::retry_while_busy(remove) {
            tracing::warn!("cannot remove {node}: {error}");
        }
        crash::point("loop.removed");
    }
    Ok(())
}

/// Does nothing unless the device is dedicated, since the setting would outlive a detach.
pub fn disable_discard(node: &DeviceNode) -> Result<(), Failure> {
    if is_dedicated(node) {
        node.set_attribute(DISCARD_LIMIT, 0)?;
        crash::point("loop.discard_off");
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
pub fn remove_leftover_devices() {
    for node in DeviceNode::all(|name| name.starts_with("loop")).unwrap_or_default() {
        if is_free_without_discard(&node) {
            // This fails, as it should, if someone has it open.
            drop(loops::remove(index(&node)));
        }
    }
}

fn is_free_without_discard(node: &DeviceNode) -> bool {
    is_dedicated(node)
        && backing_path(node).is_none()
        && node.numeric_attribute(DISCARD_LIMIT) == Some(0)
        && node.numeric_attribute("queue/discard_max_hw_bytes") != Some(0)
}

fn is_dedicated(node: &DeviceNode) -> bool {
    index(node) >= FIRST_DEDICATED_INDEX
}

pub fn backing_path(node: &DeviceNode) -> Option<String> {
    node.attribute("loop/backing_file").ok().flatten().filter(|path| !path.is_empty())
}

fn index(node: &DeviceNode) -> u32 {
    node.name.trim_start_matches("loop").parse().unwrap_or(0)
}
