//! What befalls a whole pool between two rounds of calls. No synced byte may be lost to it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use blockagent_tests::*;

use super::Pod::{Reader, Writer};
use super::{Backing, Life, Step, Subject};

/// A pod writes this much at a time to the full pool, beyond its usual data.
const CHUNK: u64 = 256 * KIB;
const MAX_CHUNKS: u64 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mishap {
    PoolFills,
    PoolGoes,
    ImagesAreHeldOpen,
}

impl Mishap {
    pub const ALL: [Self; 3] = [Self::PoolFills, Self::PoolGoes, Self::ImagesAreHeldOpen];

    /// Ends with every subject checked against its model.
    pub fn befall(self, node: &Node, subjects: &mut [&mut Subject]) {
        let mut pooled: Vec<_> =
            subjects.iter_mut().map(|it| &mut **it).filter(|it| it.disk.is_none()).collect();
        match self {
            Self::PoolFills => fill(node, &mut pooled),
            Self::PoolGoes => {
                node.without_pool(|| pooled.iter_mut().for_each(|it| it.miss_the_pool()))
            }
            Self::ImagesAreHeldOpen => pooled.iter().for_each(|it| it.yield_to_a_holder()),
        }
        for subject in subjects {
            assert_eq!(subject.sight(), subject.model.sight(), "{self:?}: {:?}", subject.model);
        }
    }
}

fn fill(node: &Node, subjects: &mut [&mut Subject]) {
    for subject in subjects.iter_mut() {
        [Step::Create, Step::Stage, Step::Publish(Writer)]
            .into_iter()
            .for_each(|it| subject.take(it));
    }
    node.fill_pool(MIB);
    let synced: Vec<_> = subjects.iter().map(|it| it.write_until_refused()).collect();
    assert!(synced.iter().any(|&chunks| chunks < MAX_CHUNKS), "no write met the full pool");
    subjects.iter_mut().for_each(|it| it.tear_down());
    node.unfill_pool();

    for (subject, chunks) in subjects.iter_mut().zip(synced) {
        assert!(subject.model.backing != Backing::Preallocated || chunks == MAX_CHUNKS);
        [Step::Stage, Step::Publish(Writer)].into_iter().for_each(|it| subject.take(it));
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

impl Subject<'_> {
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

    fn miss_the_pool(&mut self) {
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
        if self.model.life == Life::Staged && !self.model.published[Reader as usize] {
            self.tear_down();
        }
        if self.model.life != Life::Staged {
            refuse(self, &[Stage, Delete, Wipe, Forget]);
        }
    }

    fn yield_to_a_holder(&self) {
        use Step::*;
        let model = self.model;
        if model.life == Life::Absent {
            return;
        }
        let _holder = self.node.hold_open(&self.image());
        let is_staged = model.life == Life::Staged;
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
