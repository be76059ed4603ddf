//! A whole disk and its own identity.

use std::io;
use std::sync::{Arc, OnceLock};

use super::{BlockDevice, DeviceInstance, DeviceNode, Error, Ineligible, node};
use crate::id::VolumeId;
use crate::sys::Failure;

pub(super) const EBS_MODEL: &str = "Amazon Elastic Block Store";
const INSTANCE_STORE_MODEL: &str = "Amazon EC2 NVMe Instance Storage";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskKind {
    Ebs,
    InstanceStore,
    Nvme,
    Virtio,
    Scsi,
    #[default]
    Other,
}

/// What the hardware says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub kind: DiskKind,
    pub id: Option<VolumeId>,
    pub model: String,
    pub serial: String,
    pub wwid: String,
}

#[derive(Clone, Debug)]
pub struct Disk {
    pub node: DeviceNode,
    pub instance: DeviceInstance,
    pub identity: Identity,
    /// Filled in when the controller answers, which a sick one may never do.
    pub attach_name: Arc<OnceLock<String>>,
}

impl Disk {
    /// `None` if the disk has left, even while it was being read.
    pub(super) fn read(instance: &DeviceInstance) -> Option<Result<Self, Ineligible>> {
        let identity = read_identity(&instance.last_seen());
        // The kernel takes a disk's number away before the disk's own attributes, so asking last
        // tells one that is leaving from one that is sick.
        let node = instance.node()?;
        Some(match identity {
            Ok(identity) => {
                Ok(Self { node, instance: instance.clone(), identity, attach_name: Arc::default() })
            }
            Err(error) => Err(Ineligible::Unreadable(node, error.to_string())),
        })
    }

    /// Opens the disk, and proves that it is still the one that was identified.
    pub fn open(&self) -> Result<BlockDevice, Error> {
        let device = BlockDevice::open(&self.node)?;
        if !self.is_current() || self.node.size() == 0 {
            return Err(Error::Vanished(self.node.clone()));
        }
        Ok(device)
    }

    pub(super) fn is_current(&self) -> bool {
        self.instance.node().is_some()
    }
}

impl DeviceNode {
    /// Asks the kernel to read the disk's size again, since not every device announces growth. The
    /// answer comes later, as a uevent.
    pub fn rescan(&self) -> Result<(), Failure> {
        // Under native multipath `device` is the subsystem, and its controllers lie within.
        let within = node::entries(&self.sysfs().join("device")).unwrap_or_default();
        let controllers = within.iter().filter(|name| name.starts_with("nvme"));
        controllers
            .map(|name| format!("device/{name}/rescan_controller"))
            .chain(["device/rescan_controller".into(), "device/rescan".into()])
            .filter(|attribute| self.sysfs().join(attribute).exists())
            .try_for_each(|attribute| self.set_attribute(&attribute, 1))
    }
}

fn read_identity(node: &DeviceNode) -> io::Result<Identity> {
    let optional = |attribute| node.attribute(attribute).map(Option::unwrap_or_default);
    let required =
        |attribute| node.attribute(attribute)?.ok_or(io::Error::from(io::ErrorKind::NotFound));
    if node.name.starts_with("nvme") {
        let (model, serial) = (required("device/model")?, required("device/serial")?);
        let (kind, id) = nvme_id(&model, &serial, &required("nsid")?);
        Ok(Identity { kind, id, model, serial, wwid: optional("wwid")? })
    } else if node.name.starts_with("vd") {
        let serial = required("serial")?;
        let id = id_with_prefix("virtio", &serial);
        Ok(Identity { kind: DiskKind::Virtio, id, serial, ..Identity::default() })
    } else if node.name.starts_with("sd") {
        let wwid = match optional("device/wwid") {
            // The disk has no identification page.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENXIO | libc::EINVAL)) => {
                String::new()
            }
            wwid => wwid?,
        };
        let (id, model) = (id_with_prefix("wwid", &wwid), optional("device/model")?);
        Ok(Identity { kind: DiskKind::Scsi, id, model, wwid, ..Identity::default() })
    } else {
        Ok(Identity::default())
    }
}

fn nvme_id(model: &str, serial: &str, namespace: &str) -> (DiskKind, Option<VolumeId>) {
    if let (EBS_MODEL, Some(digits)) = (model, serial.strip_prefix("vol")) {
        return (DiskKind::Ebs, id_with_prefix("vol", digits.trim_start_matches('-')));
    }
    let kind = if model == INSTANCE_STORE_MODEL { DiskKind::InstanceStore } else { DiskKind::Nvme };
    match namespace {
        _ if serial.is_empty() => (kind, None),
        "1" => (kind, id_with_prefix("nvme", serial)),
        _ => (kind, id_with_prefix("nvme", &format!("{serial}-n{namespace}"))),
    }
}

fn id_with_prefix(prefix: &str, text: &str) -> Option<VolumeId> {
    (!text.is_empty()).then(|| VolumeId::new(format!("{prefix}-{}", sanitize(text))))
}

/// Replaces each run of spaces and punctuation with `_`, so that people can type the id.
pub(super) fn sanitize(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '.'));
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_that_has_left_is_absent_rather_than_unreadable() {
        for name in ["nvme0n1", "vdb", "sda"] {
            // No driver has the highest number.
            let gone = DeviceNode { name: name.into(), number: "4095:1048575".parse().unwrap() };
            assert!(Disk::read(&gone.instance()).is_none(), "{name}");
        }
    }

    #[test]
    fn an_nvme_disk_is_named_by_its_serial_and_namespace() {
        let cases = [
            (EBS_MODEL, "vol0123abc", "1", DiskKind::Ebs, Some("vol-0123abc")),
            (EBS_MODEL, "vol-0123abc", "2", DiskKind::Ebs, Some("vol-0123abc")),
            ("QEMU NVMe Ctrl", "vol0123abc", "1", DiskKind::Nvme, Some("nvme-vol0123abc")),
            (INSTANCE_STORE_MODEL, "AWS1F", "1", DiskKind::InstanceStore, Some("nvme-AWS1F")),
            ("Any", "S4  EV/1", "3", DiskKind::Nvme, Some("nvme-S4_EV_1-n3")),
            ("Any", "", "2", DiskKind::Nvme, None),
        ];
        for (model, serial, namespace, kind, id) in cases {
            assert_eq!(nvme_id(model, serial, namespace), (kind, id.map(VolumeId::new)));
        }
    }
}
