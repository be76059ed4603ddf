//! A model of one volume and its data: what each call must answer, and what it must leave.
//! [`TestVolume`] checks a real volume against it.

mod observed;
mod pool_fault;
mod test_volume;

use blockagent_tests::{Access, Code, KIB, MIB, data};

pub use pool_fault::PoolFault;
pub use test_volume::TestVolume;

/// Sizes are the smallest plus a number of these, which is more than a filesystem's overhead.
const GROWTH: u64 = 128 * MIB;
const DATA_BYTES: u64 = 128 * KIB;

/// Returns the data of one write. It starts with its seed, which identifies the write.
fn data_of(seed: u64) -> Vec<u8> {
    [&seed.to_le_bytes(), &data::noise(seed, DATA_BYTES - 8)[..]].concat()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    Sparse,
    Preallocated,
    Disk,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pod {
    Writer,
    Reader,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Create,
    Delete,
    Stage,
    Unstage,
    Publish(Pod),
    Unpublish(Pod),
    /// The writer's pod replaces its data with that of this seed.
    Write(u64),
    /// Grows the volume to its smallest size plus this many times `GROWTH`.
    Grow(u64),
    GrowOffline(u64),
    Snapshot,
    DeleteSnapshot,
    Restore,
    Clone,
    Wipe,
    Forget,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Absent,
    New,
    Staged,
    Unstaged,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Contents {
    pub growths: u64,
    /// The seed of the last write.
    pub seed: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Model {
    pub backing: Backing,
    pub access: Access,
    pub phase: Phase,
    /// Indexed by [`Pod`].
    pub published: [bool; 2],
    pub contents: Contents,
    filesystem_growths: u64,
    /// The size of an offline growth that was refused while the volume was published.
    pending_growths: u64,
    pub snapshot: Option<Contents>,
}

impl Model {
    pub fn new(backing: Backing, access: Access) -> Self {
        Self {
            backing,
            access,
            phase: if backing == Backing::Disk { Phase::New } else { Phase::Absent },
            published: [false; 2],
            contents: Contents::default(),
            filesystem_growths: 0,
            pending_growths: 0,
            snapshot: None,
        }
    }

    pub fn size(&self, growths: u64) -> u64 {
        self.access.small_size() + growths * GROWTH
    }

    /// Whether the model knows the step's outcome.
    pub fn covers(&self, step: Step) -> bool {
        use Step::*;
        match step {
            Write(_) => self.published[Pod::Writer as usize],
            // That mounts what it finds, as after a reboot, and a failed stage may have left a
            // filesystem.
            Publish(_) => self.phase != Phase::New,
            Stage | Unstage | Unpublish(_) | Grow(_) | Wipe | Forget => true,
            _ => self.backing != Backing::Disk,
        }
    }

    /// Takes the step, and returns its answer.
    pub fn apply(&mut self, step: Step) -> Code {
        use Step::*;
        let is_published = self.published.contains(&true);
        match (step, self.phase) {
            (Create, Phase::Absent) => self.phase = Phase::New,
            (Create, _) | (Stage, Phase::Staged) | (Unstage, Phase::Absent) => {}
            (DeleteSnapshot, _) => self.snapshot = None,
            (Snapshot | Restore, _) if self.snapshot.is_some() => {}
            (Unpublish(pod), _) => self.published[pod as usize] = false,
            (Delete | Wipe | Forget, Phase::Staged) => return Code::FailedPrecondition,
            (Delete, _) => {
                *self = Self { snapshot: self.snapshot, ..Self::new(self.backing, self.access) };
            }
            (Restore, _) | (_, Phase::Absent) => return Code::NotFound,
            (Stage, _) => {
                self.phase = Phase::Staged;
                self.grow(self.pending_growths);
                self.filesystem_growths = self.contents.growths;
            }
            (Unstage, _) if is_published => return Code::FailedPrecondition,
            (Unstage, _) => self.phase = Phase::Unstaged,
            (Publish(pod), Phase::Staged) => {
                if !is_published && self.pending_growths > self.contents.growths {
                    self.grow(self.pending_growths);
                }
                self.published[pod as usize] = true;
            }
            (Publish(_), _) => return Code::FailedPrecondition,
            (Write(seed), _) => self.contents.seed = Some(seed),
            (GrowOffline(growths), _) if is_published && self.filesystem_growths < growths => {
                self.pending_growths = self.pending_growths.max(growths);
                return Code::FailedPrecondition;
            }
            (Grow(growths) | GrowOffline(growths), _) => return self.grow(growths),
            (Snapshot, _) => self.snapshot = Some(self.contents),
            (Wipe, _) => self.contents.seed = None,
            (Clone | Forget, _) => {}
        }
        Code::Ok
    }

    pub fn after(mut self, steps: &[Step]) -> Self {
        for &step in steps {
            self.apply(step);
        }
        self
    }

    /// The agent under test lacks the capability to grow a mounted ext4.
    fn grow(&mut self, growths: u64) -> Code {
        self.contents.growths = self.contents.growths.max(growths);
        let is_short = self.filesystem_growths < self.contents.growths;
        if is_short && self.phase == Phase::Staged && self.access == Access::EXT4 {
            return Code::FailedPrecondition;
        }
        self.filesystem_growths = self.contents.growths;
        Code::Ok
    }
}
