//! What can be seen of a volume without asking the agent, and what the model says should be.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use blockagent_tests::*;

use super::{Backing, DATA_BYTES, GROWTH, Model, Phase, Pod, TestVolume, data_of};

#[derive(Debug, PartialEq)]
pub struct ObservedState {
    size: Option<u64>,
    pending_size: Option<u64>,
    snapshot_size: Option<u64>,
    loop_devices: usize,
    is_recorded_as_staged: bool,
    staging: Option<Mounted>,
    targets: [Option<Mounted>; 2],
}

#[derive(Debug, PartialEq)]
struct Mounted {
    size: u64,
    seed: Option<u64>,
    read_only: bool,
}

impl Model {
    pub fn expected_state(&self) -> ObservedState {
        let (is_staged, is_raw) = (self.phase == Phase::Staged, self.access == Access::Block);
        let (size, seed) = (self.size(self.filesystem_growths), self.contents.seed);
        let target = |pod: Pod| {
            let read_only = pod == Pod::Reader;
            self.published[pod as usize].then_some(Mounted { size, seed, read_only })
        };
        let is_pending = self.pending_growths > self.contents.growths;
        ObservedState {
            size: (self.phase != Phase::Absent).then(|| self.size(self.contents.growths)),
            pending_size: is_pending.then(|| self.size(self.pending_growths)),
            snapshot_size: self.snapshot.map(|contents| self.size(contents.growths)),
            loop_devices: usize::from(is_staged || self.backing == Backing::Disk)
                + usize::from(is_raw && self.published[Pod::Reader as usize]),
            is_recorded_as_staged: is_staged,
            staging: (is_staged && !is_raw).then_some(Mounted { size, seed, read_only: false }),
            targets: [Pod::Writer, Pod::Reader].map(target),
        }
    }
}

impl TestVolume<'_> {
    pub fn observed_state(&self) -> ObservedState {
        let length = |path: &Path| fs::metadata(path).ok().map(|file| file.len());
        let (image, size) = (self.image(), length(&self.image()));
        let record = fs::read(image.with_file_name("record.json")).unwrap_or_default();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap_or_default();
        let staged = format!("private/staged/{}.json", self.volume.id);
        let target = |pod| {
            let target = self.pod(pod).target;
            let mounted = self.mounted(&target);
            assert_eq!(target.exists(), mounted.is_some(), "a bare target: {target:?}");
            mounted
        };
        ObservedState {
            size,
            pending_size: record["pending_size_bytes"].as_u64().filter(|&it| Some(it) > size),
            snapshot_size: length(&self.node.image(&self.snapshot_id())),
            loop_devices: kernel::loops_under(&image).len(),
            is_recorded_as_staged: self.node.runtime_dir.join(staged).exists(),
            staging: self.mounted(&self.volume.staging),
            targets: [Pod::Writer, Pod::Reader].map(target),
        }
    }

    fn mounted(&self, path: &Path) -> Option<Mounted> {
        let mounts = kernel::mounts_under(path);
        assert!(mounts.len() <= 1, "stacked mounts: {mounts:#?}");
        let mount = mounts.first()?;
        let at = Volume { target: path.into(), ..self.volume.clone() };
        let (smallest, seen) = (self.model.size(0), at.size_in_pod());
        let (size, read_only) = match at.access {
            Access::Block => (seen, run("blockdev --getro", path).trim() == "1"),
            _ => {
                (smallest + seen.saturating_sub(smallest).next_multiple_of(GROWTH), mount.has("ro"))
            }
        };
        if at.access == Access::Block && read_only {
            // A view has a cache of its own, which lasts while anyone has it open.
            run("blockdev --flushbufs", path);
        }
        Some(Mounted { size, seed: seed_in(&at.data_path()), read_only })
    }
}

/// Panics at anything but nothing, zeros, or the whole of one write.
fn seed_in(path: &Path) -> Option<u64> {
    let mut bytes = Vec::new();
    path.exists()
        .then(|| File::open(path).unwrap())?
        .take(DATA_BYTES)
        .read_to_end(&mut bytes)
        .unwrap();
    if bytes == vec![0; DATA_BYTES as usize] {
        return None;
    }
    let seed = bytes.first_chunk().map(|&seed| u64::from_le_bytes(seed));
    assert!(seed.is_some_and(|seed| bytes == data_of(seed)), "{path:?} holds damaged data");
    seed
}
