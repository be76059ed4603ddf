//! Faults injected into the whole pool between two rounds of calls. No synced byte may be lost.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use blockagent_tests::*;

use super::Pod::{Reader, Writer};
use super::{Backing, Phase, Step, TestVolume};

/// A pod writes this much at a time to the full pool, beyond its usual data.
const CHUNK: u64 = 256 * KIB;
const MAX_CHUNKS: u64 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolFault {
    Full,
    Unavailable,
    ImagesHeldOpen,
}

impl PoolFault {
    pub const ALL: [Self; 3] = [Self::Full, Self::Unavailable, Self::ImagesHeldOpen];

    /// Injects the fault, undoes it, and then checks every volume against its model.
    pub fn inject(self, node: &Node, subjects: &mut [&mut TestVolume]) {
        let mut pooled: Vec<_> =
            subjects.iter_mut().map(|it| &mut **it).filter(|it| it.disk.is_none()).collect();
        match self {
            Self::Full => fill(node, &mut pooled),
            Self::Unavailable => {
                node.without_pool(|| pooled.iter_mut().for_each(|it| it.check_without_pool()))
            }
            Self::ImagesHeldOpen => pooled.iter().for_each(|it| it.check_with_image_held_open()),
        }
        for subject in subjects {
            assert_eq!(
                subject.observed_state(),
                subject.model.expected_state(),
                "{self:?}: {:?}",
                subject.model
            );
        }
    }
}

fn fill(node: &Node, subjects: &mut [&mut TestVolume]) {
    for subject in subjects.iter_mut() {
        [Step::Create, Step::Stage, Step::Publish(Writer)]
            .into_iter()
            .for_each(|it| subject.run_step(it));
    }
    node.fill_pool(MIB);
    let synced: Vec<_> = subjects.iter().map(|it| it.write_until_refused()).collect();
    assert!(synced.iter().any(|&chunks| chunks < MAX_CHUNKS), "no write met the full pool");
    subjects.iter_mut().for_each(|it| it.tear_down());
    node.unfill_pool();

    for (subject, chunks) in subjects.iter_mut().zip(synced) {
        assert!(subject.model.backing != Backing::Preallocated || chunks == MAX_CHUNKS);
        [Step::Stage, Step::Publish(Writer)].into_iter().for_each(|it| subject.run_step(it));
        let path = subject.overflow();
        for index in 0..chunks {
            let found = data::read_at(&path, MIB + index * CHUNK, CHUNK);
            assert!(found == data::noise(index, CHUNK), "{path:?} lost its synced chunk {index}");
        }
        if subject.model.access != Access::Block && path.exists() {
            fs::remove_file(path).unwrap();
        }
    }
}

impl TestVolume<'_> {
    fn overflow(&self) -> PathBuf {
        match self.model.access {
            Access::Block => self.volume.target.clone(),
            _ => self.volume.target.join("overflow"),
        }
    }

    /// Returns how many chunks were synced.
    fn write_until_refused(&self) -> u64 {
        let Ok(file) =
            File::options().write(true).create(true).truncate(false).open(self.overflow())
        else {
            return 0;
        };
        let write = |index: &u64| {
            let written = file.write_all_at(&data::noise(*index, CHUNK), MIB + index * CHUNK);
            written.and_then(|()| file.sync_all()).is_ok()
        };
        (0..MAX_CHUNKS).take_while(write).count() as u64
    }

    /// For when nothing can be seen of the volume, so only the answers are checked.
    fn tear_down(&mut self) {
        for step in Self::TEAR_DOWN {
            let result = retry(|| self.call(step, WAIT_TIMEOUT));
            assert_eq!(Self::code(&result), self.model.apply(step), "{step:?}: {result:?}");
        }
    }

    fn check_without_pool(&mut self) {
        use Step::*;
        let growth = Grow(self.model.contents.growths + 1);
        let refuse = |subject: &Self, steps: &[Step]| {
            for &step in steps {
                subject
                    .call(step, WAIT_TIMEOUT)
                    .refused(Code::Unavailable, &["pool", "unavailable"]);
            }
        };
        refuse(self, &[Create, Snapshot, DeleteSnapshot, Restore, Clone, growth]);
        // One that its reader still uses stays mounted throughout.
        if self.model.phase == Phase::Staged && !self.model.published[Reader as usize] {
            self.tear_down();
        }
        if self.model.phase != Phase::Staged {
            refuse(self, &[Stage, Delete, Wipe, Forget]);
        }
    }

    fn check_with_image_held_open(&self) {
        use Step::*;
        let model = self.model;
        if model.phase == Phase::Absent {
            return;
        }
        let _holder = self.node.hold_open(&self.image());
        let is_staged = model.phase == Phase::Staged;
        let steps = [
            (Stage, !is_staged),
            (Delete, !is_staged),
            (Wipe, !is_staged),
            (Publish(Writer), is_staged && !model.published[Writer as usize]),
            (Publish(Reader), is_staged && !model.published[Reader as usize]),
            (Snapshot, model.snapshot.is_none()),
            (Clone, true),
            (Grow(model.contents.growths + 1), true),
        ];
        for (step, _) in steps.into_iter().filter(|(_, would_use_it)| *would_use_it) {
            self.call(step, WAIT_TIMEOUT).refused(Code::FailedPrecondition, &["open for writing"]);
        }
    }
}
