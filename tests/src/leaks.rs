//! Checks that a node is as it was, or has nothing left.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::Node;
use crate::data::tree;
use crate::kernel::{self, Mount, loops_under, mounts_under};

impl Node {
    /// The mounts in kubelet's folder.
    pub fn mounts(&self) -> Vec<Mount> {
        mounts_under(&self.kubelet_dir)
    }

    /// The loop devices that the test did not attach: those of pool volumes, and read-only views.
    pub fn loops(&self) -> Vec<PathBuf> {
        let is_disk = |device: &PathBuf| {
            let backing = kernel::attribute(device, "loop/backing_file").unwrap_or_default();
            PathBuf::from(backing).starts_with(self.scratch.join("disks"))
        };
        loops_under(&self.scratch).into_iter().filter(|device| !is_disk(device)).collect()
    }

    /// The names in the pool's folder, sorted, without the two files that describe the pool itself.
    pub fn pool_entries(&self) -> Vec<String> {
        let names = fs::read_dir(&self.pool_dir).unwrap().map(|entry| entry.unwrap().file_name());
        let sorted: BTreeSet<_> = names.map(|name| name.into_string().unwrap()).collect();
        sorted
            .into_iter()
            .filter(|name| !["identity.json", "headroom"].contains(&&**name))
            .collect()
    }

    /// Checks that nothing is mounted, attached or published, and that no record says otherwise.
    #[track_caller]
    pub fn assert_released(&self) {
        assert_eq!(self.mounts(), [], "mounts are left");
        assert_eq!(self.loops(), [] as [PathBuf; 0], "loop devices are left");
        let records = ["staged", "frozen", "tools", "failed-writes"]
            .map(|it| self.runtime_dir.join("private").join(it));
        let mut left: Vec<_> = records.iter().flat_map(|dir| tree(dir)).collect();
        let is_target = |path: &PathBuf| !path.is_dir() || path.ends_with("mount");
        left.extend(tree(&self.kubelet_dir).into_iter().filter(is_target));
        assert!(left.is_empty(), "files are left: {left:#?}");
    }

    /// Checks that the node is released and that its pool is empty.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.assert_released();
        assert_eq!(self.pool_entries(), [] as [String; 0], "the pool is not empty");
    }

    /// Checks that `action` changes no mount, loop device or file of the node, and runs no tool.
    #[track_caller]
    pub fn assert_unchanged_by<T>(&self, action: impl FnOnce() -> T) -> T {
        let before = self.observable_state();
        let result = action();
        let after = self.observable_state();
        let changes: Vec<_> = before.symmetric_difference(&after).collect();
        assert!(changes.is_empty(), "before or after, but not both: {changes:#?}");
        result
    }

    fn observable_state(&self) -> BTreeSet<String> {
        let mut observable_state = BTreeSet::from([format!("tool runs: {:?}", self.tools.runs())]);
        observable_state.extend(self.mounts().iter().map(|mount| format!("{mount:?}")));
        for device in self.loops() {
            let attributes = ["diskseq", "size", "ro"].map(|it| kernel::attribute(&device, it));
            observable_state.insert(format!("{device:?} {attributes:?}"));
        }
        for dir in [&self.pool_dir, &self.state_dir, &self.runtime_dir] {
            for path in tree(dir) {
                let file = fs::symlink_metadata(&path).unwrap();
                // A mounted filesystem writes to its image whenever it likes.
                let is_record = file.is_file() && !path.ends_with("image");
                let written = is_record.then(|| file.modified().unwrap());
                observable_state.insert(format!(
                    "{path:?} {} {} {written:?}",
                    file.ino(),
                    file.len()
                ));
            }
        }
        observable_state
    }
}
