//! Disks on the guest's PCI bus. Each is a file outside the guest, so it survives a reboot.

use std::fs::File;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::Guest;

pub struct PciDisk {
    /// The agent's id for the disk.
    pub id: String,
    pub serial: String,
    driver: &'static str,
    /// The disk's backing file, outside the guest.
    pub file: PathBuf,
    /// QEMU's properties of the device, such as `logical_block_size`.
    pub properties: Value,
}

impl Guest {
    /// A blank NVMe disk, not yet plugged.
    pub fn nvme(&self, size: u64) -> PciDisk {
        self.disk("nvme", "nvme", size)
    }

    /// A blank virtio disk, not yet plugged. Unlike QEMU's NVMe disk, it can grow.
    pub fn virtio(&self, size: u64) -> PciDisk {
        self.disk("virtio", "virtio-blk-pci", size)
    }

    fn disk(&self, kind: &str, driver: &'static str, size: u64) -> PciDisk {
        let serial = format!("disk{}", self.next_number());
        let file = self.dir.path().join(format!("{serial}.img"));
        File::create(&file).and_then(|file| file.set_len(size)).expect("making the disk's file");
        PciDisk { id: format!("{kind}-{serial}"), serial, driver, file, properties: json!({}) }
    }

    /// Returns before the guest has noticed.
    pub fn plug(&self, disk: &PciDisk) {
        let mut device = disk.properties.clone();
        device["driver"] = disk.driver.into();
        self.qemu().plug(device, &disk.serial, &disk.file).expect("plugging the disk");
    }

    /// Returns once the guest has released the disk, which it does even if it is mounted.
    pub fn unplug(&self, disk: &PciDisk) {
        self.qemu().unplug(&disk.serial).expect("unplugging the disk");
    }

    pub fn resize(&self, disk: &PciDisk, size: u64) {
        let arguments = json!({"node-name": disk.serial, "size": size});
        self.qemu().call("block_resize", arguments).expect("resizing the disk");
    }

    /// Waits for a plugged disk, and returns its path in /dev.
    pub fn device(&self, disk: &PciDisk) -> String {
        self.device_with_serial(&disk.serial)
    }

    /// Asks sysfs, so that tests do not take the agent's word for which disk is which.
    pub(super) fn device_with_serial(&self, serial: &str) -> String {
        self.wait_until(format!(
            "file=$(grep -lsw {serial} /sys/block/*/serial /sys/block/*/device/serial | head -1)
             name=${{file#/sys/block/}}; device=/dev/${{name%%/*}}
             [ -b $device ] && echo $device"
        ))
    }
}
