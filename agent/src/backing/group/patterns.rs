//! The config key `disks`, which says which disks a pool may take.

use crate::device::{Disk, DiskKind, matches_pattern};
use crate::id::VolumeId;

#[derive(Clone, Debug, PartialEq)]
pub struct DiskPatterns(pub Vec<String>);

impl DiskPatterns {
    /// Stands for every EC2 instance store disk.
    pub const INSTANCE_STORE: &str = "instance-store";

    pub fn matches(&self, disk: &Disk) -> bool {
        disk.identity.id.as_ref().is_some_and(|id| self.matches_id(disk.identity.kind, id))
    }

    fn matches_id(&self, kind: DiskKind, id: &VolumeId) -> bool {
        self.0.iter().any(|pattern| match kind {
            DiskKind::InstanceStore if pattern == Self::INSTANCE_STORE => true,
            // Otherwise `*` would take each new volume that is attached for a pod.
            DiskKind::Ebs if !pattern.starts_with("vol-") => false,
            _ => matches_pattern(pattern, id.as_str()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ebs_volume_matches_only_a_pattern_that_is_meant_for_one() {
        let disks = [
            (DiskKind::InstanceStore, "nvme-AWS1"),
            (DiskKind::Nvme, "nvme-S4EV"),
            (DiskKind::Ebs, "vol-0a1b"),
        ];
        let cases = [
            ("instance-store", [true, false, false]),
            ("nvme-*", [true, true, false]),
            ("*", [true, true, false]),
            ("vol-0a*", [false, false, true]),
        ];
        for (pattern, expected) in cases {
            let patterns = DiskPatterns(vec![pattern.into()]);
            let matched = disks.map(|(kind, id)| patterns.matches_id(kind, &VolumeId::new(id)));
            assert_eq!(matched, expected, "{pattern}");
        }
    }
}
