//! Each operation, in each situation that takes it down a path of its own.

use blockagent_tests::*;

use crate::model::Backing::{self, Preallocated, Sparse};
use crate::model::Pod::{Reader, Writer};
use crate::model::{Phase, Step, TestVolume};

#[derive(Clone, Debug)]
pub struct Scenario {
    pub pool: Pool,
    pub backing: Backing,
    pub access: Access,
    pub before: Vec<Step>,
    pub fault: Fault,
    pub step: Step,
}

/// What happens between the steps before and the one that is walked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    MkfsIsKilled,
    ErrorsAreRecorded,
    SomeoneFreezesIt,
    Reboot,
}

pub fn all() -> Vec<Scenario> {
    use Step::*;
    const DISK: Backing = Backing::Disk;
    let (ext4, xfs, raw) = (Access::EXT4, Access::XFS, Access::Block);
    let on = |backing, access, before: &[&[Step]], step| Scenario {
        pool: Pool::Ext4,
        backing,
        access,
        before: before.concat(),
        fault: Fault::None,
        step,
    };
    let after = |fault, scenario| Scenario { fault, ..scenario };
    let reflinked = |scenario| Scenario { pool: Pool::Xfs, ..scenario };
    let new: &[Step] = &[Create];
    let in_use: &[Step] = &[Create, Stage, Publish(Writer), Write(1)];
    let staged = &[in_use, &[Unpublish(Writer)]].concat()[..];
    let at_rest = &[staged, &[Unstage]].concat()[..];
    let both: &[&[Step]] = &[in_use, &[Publish(Reader)]];
    let refused_growth = &[in_use, &[GrowOffline(1), Unpublish(Writer)]].concat()[..];
    vec![
        on(Preallocated, ext4, &[], Create),
        on(Sparse, raw, &[at_rest], Delete),
        on(Preallocated, ext4, &[new], Stage),
        on(Sparse, xfs, &[new], Stage),
        on(DISK, ext4, &[], Stage),
        on(DISK, xfs, &[], Stage),
        after(Fault::MkfsIsKilled, on(Sparse, ext4, &[new], Stage)),
        after(Fault::MkfsIsKilled, on(DISK, ext4, &[], Stage)),
        after(Fault::MkfsIsKilled, on(DISK, xfs, &[], Stage)),
        after(Fault::ErrorsAreRecorded, on(DISK, ext4, &[at_rest], Stage)),
        on(Sparse, ext4, &[refused_growth, &[Unstage]], Stage),
        on(DISK, ext4, &[at_rest, &[Grow(1)]], Stage),
        on(Sparse, raw, &[at_rest], Stage),
        on(Sparse, ext4, &[staged], Publish(Reader)),
        on(Sparse, xfs, &[refused_growth], Publish(Writer)),
        on(DISK, raw, &[&[Stage]], Publish(Writer)),
        on(Sparse, raw, &[in_use], Publish(Reader)),
        after(Fault::Reboot, on(Sparse, ext4, &[staged], Publish(Writer))),
        on(Sparse, ext4, &[in_use], Unpublish(Writer)),
        on(Sparse, raw, both, Unpublish(Reader)),
        after(Fault::SomeoneFreezesIt, on(Preallocated, ext4, &[staged], Unstage)),
        on(DISK, ext4, &[staged], Unstage),
        on(Sparse, raw, &[staged], Unstage),
        on(Sparse, xfs, &[in_use], Grow(1)),
        on(Preallocated, raw, both, Grow(1)),
        on(Sparse, raw, &[in_use], GrowOffline(1)),
        on(Sparse, ext4, &[in_use], Snapshot),
        reflinked(on(Sparse, ext4, &[in_use], Clone)),
        on(Sparse, raw, &[at_rest, &[Snapshot]], Restore),
        reflinked(on(Sparse, raw, &[at_rest, &[Snapshot]], DeleteSnapshot)),
        on(Preallocated, ext4, &[at_rest], Wipe),
        on(DISK, ext4, &[at_rest], Wipe),
        on(Sparse, ext4, &[at_rest], Forget),
        on(DISK, ext4, &[at_rest], Forget),
    ]
}

impl Scenario {
    /// A volume that is ready for the step.
    pub fn set_up<'a>(&self, node: &'a Node, name: &str) -> TestVolume<'a> {
        let mut subject = TestVolume::new(node, name, self.backing, self.access);
        for &step in &self.before {
            if subject.model.covers(step) {
                subject.prepare(step);
                let result = retry(|| subject.call(step, WAIT_TIMEOUT));
                assert_eq!(TestVolume::code(&result), subject.model.apply(step), "{result:?}");
            }
        }
        match self.fault {
            Fault::None => {}
            Fault::MkfsIsKilled => {
                let tool = if self.access == Access::XFS { "mkfs.xfs" } else { "mkfs.ext4" };
                node.tools.kill_at_write(tool, 8);
                subject.call(Step::Stage, WAIT_TIMEOUT).refused(Code::Unavailable, &["killed"]);
                node.tools.restore(tool);
            }
            Fault::ErrorsAreRecorded => subject.disk.as_ref().unwrap().record_ext_errors(),
            Fault::SomeoneFreezesIt => {
                assert!(subject.model.phase == Phase::Staged);
                assert!(!kernel::is_frozen(&subject.volume.staging));
                run("fsfreeze --freeze", &subject.volume.staging);
            }
            Fault::Reboot => node.reboot(),
        }
        subject.prepare(self.step);
        subject
    }
}
