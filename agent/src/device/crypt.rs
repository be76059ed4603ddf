//! The dm-crypt device that shows the inside of an encrypted volume. It is found, grown and removed
//! by its name, with no passphrase, record or cryptsetup.

use std::fs;
use std::path::Path;

use super::loops::Error;
use super::{DeviceNode, DeviceNumber, mapper, node};
use crate::crash;
use crate::id::{VolumeId, digest};
use crate::sys::{self, Failure, IoContext};

/// The udev rule knows this too.
pub(super) const NAME_PREFIX: &str = "blockagent-crypt-";
/// The name must also fit in the device's UUID.
const MAX_ID_BYTES: usize = 60;

pub fn name(id: &VolumeId) -> String {
    let is_plain = id.file_name() == id.as_str() && id.as_str().len() <= MAX_ID_BYTES;
    match is_plain {
        true => format!("{NAME_PREFIX}{id}"),
        false => format!("{NAME_PREFIX}.{}", digest(id.as_str())),
    }
}

/// `None` also for one that has no table yet, which sysfs does not show.
pub fn find(id: &VolumeId) -> Result<Option<DeviceNode>, Failure> {
    Ok(find_number(id)?.and_then(DeviceNode::numbered))
}

fn find_number(id: &VolumeId) -> Result<Option<DeviceNumber>, Failure> {
    // Opening the control device would load the module on a node that has no use for it.
    if !Path::new("/sys/class/misc/device-mapper").exists() {
        return Ok(None);
    }
    let name = name(id);
    let number = sys::mapper::find(&name).doing(format_args!("look for the device {name}"))?;
    Ok(number.map(DeviceNumber::from))
}

pub fn is_device_of(id: &VolumeId, node: &DeviceNode) -> bool {
    node.is_mapped() && node.attribute("dm/name").is_ok_and(|it| it == Some(name(id)))
}

/// The device with the LUKS header, if `node` is the volume's dm-crypt device and that has not gone.
pub fn luks_device(id: &VolumeId, node: &DeviceNode) -> Option<DeviceNode> {
    if !is_device_of(id, node) || mapper::has_lost_a_disk(node) {
        return None;
    }
    DeviceNode::named(node::entries(&node.sysfs().join("slaves")).ok()?.first()?)
}

/// `cryptsetup resize` would need udevd to have named a logical volume beneath it.
pub fn resize(id: &VolumeId, size: u64) -> Result<(), Failure> {
    let name = name(id);
    sys::mapper::resize_crypt(&name, size / 512).doing(format_args!("resize {name}"))?;
    crash::point("luks.resized");
    Ok(())
}

/// Returns whether there was one. Fails if anything has it open. The kernel wipes the key.
pub fn remove(id: &VolumeId) -> Result<bool, Error> {
    let Some(number) = find_number(id)? else { return Ok(false) };
    // A cryptsetup that was killed may have left only the name.
    let node = DeviceNode { name: format!("dm-{}", number.minor), number };
    mapper::remove_named(&node, &name(id))?;
    // cryptsetup makes this itself if it may, and udev removes only what udev has made.
    drop(fs::remove_file(Path::new("/dev/mapper").join(name(id))));
    crash::point("luks.closed");
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_id_gives_a_name_that_device_mapper_takes_as_it_is() {
        assert_eq!(name(&VolumeId::new("vol-0a1b")), "blockagent-crypt-vol-0a1b");
        for id in ["a/b", "é", &"x".repeat(128)] {
            assert_eq!(name(&VolumeId::new(id)), format!("blockagent-crypt-.{}", digest(id)));
        }
    }
}
