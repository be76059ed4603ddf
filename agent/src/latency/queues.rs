//! The map keys and the sector range by which the eBPF program picks out a volume's requests.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::device::DeviceNode;
use crate::sys::read_attribute;

/// The keys of the disks that get `whole`'s requests, or why those cannot be timed.
pub fn keys(whole: &DeviceNode) -> Result<Vec<u64>, String> {
    let value = |disk: &Path, name: &str| read_attribute(disk.join(name)).ok()?.parse::<u64>().ok();
    let number = u64::from(whole.number.major) << 32 | u64::from(whole.number.minor);
    if whole.is_mapped() && !has_request_queue(whole) {
        return Ok(vec![whole.numeric_attribute("diskseq").unwrap_or(number)]);
    }
    let (disks, fallback) = match has_request_queue(whole) {
        true => (vec![whole.sysfs()], Some(number)),
        false => (paths_to(whole), None),
    };
    if disks.iter().any(|disk| value(disk, "queue/iostats") == Some(0)) {
        return Err(format!("{whole} has queue/iostats off. Turn it on, and restart the agent"));
    }
    let keys: Vec<_> = disks.iter().filter_map(|it| value(it, "diskseq").or(fallback)).collect();
    // md's devices only pass I/O on to others.
    if keys.is_empty() { Err(format!("{whole} has no request queue of its own")) } else { Ok(keys) }
}

/// A device without one, such as a logical volume, is given bios and passes them on.
pub fn has_request_queue(whole: &DeviceNode) -> bool {
    whole.sysfs().join("mq").exists()
}

/// Under native NVMe multipath, each path is a hidden disk with no device number in sysfs.
fn paths_to(whole: &DeviceNode) -> Vec<PathBuf> {
    let disks = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    disks
        .filter(|disk| disk.file_name().to_str().is_some_and(|it| is_path_to(it, &whole.name)))
        .map(|disk| disk.path())
        .collect()
}

/// `nvme1c3n2` is the path to `nvme1n2` through controller 3.
fn is_path_to(path: &str, disk: &str) -> bool {
    let controller = || {
        let (subsystem, namespace) = disk.strip_prefix("nvme")?.split_once('n')?;
        let rest = path.strip_prefix(&format!("nvme{subsystem}c"))?;
        rest.strip_suffix(&format!("n{namespace}"))?.parse::<u32>().ok()
    };
    controller().is_some()
}

/// The device's sectors on its disk. A partition's range runs up to the next partition, since it may grow.
pub fn sectors(node: &DeviceNode) -> Range<u64> {
    let Some(start) = node.numeric_attribute("start") else { return 0..u64::MAX };
    let starts =
        node.whole().partitions().into_iter().filter_map(|other| other.numeric_attribute("start"));
    start..starts.filter(|&other| other > start).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_belongs_to_the_disk_with_its_subsystem_and_namespace() {
        assert!(is_path_to("nvme1c3n2", "nvme1n2"));
        assert!(is_path_to("nvme1c10n2", "nvme1n2"));
        for other in ["nvme1n2", "nvme11c3n2", "nvme1c3n12", "nvme1c3n22", "nvme1cn2", "dm-0"] {
            assert!(!is_path_to(other, "nvme1n2"), "{other}");
        }
        assert!(!is_path_to("nvme1c3n2", "dm-0"));
    }
}
