//! Runs e2fsck, but not again and again on a filesystem that it has refused to repair.
//!
//! Each run takes long and writes to the volume, which an operator may have begun to repair.

use std::collections::HashMap;
use std::sync::Mutex;

use super::{Error, Volumes};
use crate::filesystem::{self, UnmountedDevice};
use crate::id::VolumeId;
use crate::lock;
use crate::tool::{Exit, Program, Tool};

#[derive(Default)]
pub struct FailedChecks(Mutex<HashMap<VolumeId, FailedCheck>>);

struct FailedCheck {
    /// The e2fsck that ran, and the fingerprint of the superblock that it left. Any repair changes
    /// that.
    inputs: (Program, Option<u32>),
    exit: Exit,
}

impl FailedChecks {
    pub fn forget(&self, id: &VolumeId) {
        lock(&self.0).remove(id);
    }
}

impl Volumes {
    /// `is_short_of_space` says that a failure may be the pool's, and so is worth another try.
    pub fn check(&self, bench: &UnmountedDevice<'_>, is_short_of_space: bool) -> Result<(), Error> {
        let inputs = || {
            let fingerprint = bench.ext_superblock()?.map(|it| it.fingerprint);
            Ok::<_, Error>((bench.program(Tool::E2fsck)?, fingerprint))
        };
        let (failed, now) = (&self.failed_checks.0, inputs()?);
        if let Some(earlier) = lock(failed).get(bench.id).filter(|it| it.inputs == now) {
            let (device, exit) = (bench.device.stable_path.clone(), earlier.exit.clone());
            return Err(filesystem::Error::NeedsRepair { device, exit }.into());
        }
        self.check_no_other_writer(bench.id)?;
        self.failed_checks.forget(bench.id);
        let checked = bench.check();
        if let Err(filesystem::Error::NeedsRepair { exit, .. }) = &checked
            && !is_short_of_space
        {
            let failure = FailedCheck { inputs: inputs()?, exit: exit.clone() };
            lock(failed).insert(bench.id.clone(), failure);
        }
        Ok(checked?)
    }
}
