//! What the node remembers of a pool's volume group, so that it can tell when disks are missing.

use serde::{Deserialize, Serialize};

use super::{Extents, Report};
use crate::id::VolumeId;
use crate::store;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupRecord {
    /// The config key of this name. The record applies only while that is unchanged.
    pub volume_group: Option<String>,
    /// `None` until the pool has been made or found.
    pub group: Option<KnownGroup>,
    /// The pool's earlier group has been given up, with all that was in it.
    #[serde(default)]
    pub has_given_up_a_group: bool,
    /// The disks that were proven empty, and that may have been given a label since.
    pub joining: Vec<KnownDisk>,
}

impl store::Format for GroupRecord {
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownGroup {
    pub uuid: String,
    pub name: String,
    pub disks: Vec<KnownDisk>,
    /// The group's sequence number when `zeroed` was last known to hold.
    pub seqno: u64,
    /// The free extents that hold only zeros.
    pub zeroed: Extents,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownDisk {
    pub pv_uuid: String,
    /// `None` for a device that has no identity of its own, such as a partition.
    pub id: Option<VolumeId>,
}

/// Who made one of the changes that a report is the first to show.
#[derive(Clone, Copy, PartialEq)]
pub enum ChangedBy {
    Us,
    Anyone,
}

impl GroupRecord {
    /// The disks that are in the group.
    pub fn members(&self) -> &[KnownDisk] {
        self.group.as_ref().map_or(&[], |group| &group.disks)
    }

    pub fn members_and_joining(&self) -> impl Iterator<Item = &KnownDisk> {
        self.members().iter().chain(&self.joining)
    }
}

impl KnownGroup {
    /// Whether the extents that were zeroed and are still free must still hold zeros.
    ///
    /// It takes two changes for someone to allocate an extent and free it again. After two that the
    /// agent has not seen, any free extent may hold their data.
    pub fn is_zeroing_intact(&self, report: &Report, changed_by: ChangedBy) -> bool {
        let own = u64::from(changed_by == ChangedBy::Us);
        report.seqno.checked_sub(self.seqno).is_some_and(|changes| changes < own + 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_format_1_is_still_understood() {
        let json = include_bytes!("../../../../tests/fixtures/format-1-lvm/fast.group.json");
        let record: GroupRecord = store::parse("fast.group.json".as_ref(), json).unwrap();
        let ids = record.members_and_joining().map(ToString::to_string);
        assert_eq!(Vec::from_iter(ids), ["nvme-AWS1", "nvme-AWS2"]);
        assert_eq!(record.group.map(|it| (it.seqno, it.zeroed.count())), Some((7, 3070)));
    }
}
