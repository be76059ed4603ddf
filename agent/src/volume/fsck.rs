//! Runs fsck, but not again and again on a filesystem that it has refused to repair.
//!
//! Each run takes long and writes to the volume, which an operator may have begun to repair.

use std::collections::HashMap;
use std::sync::Mutex;

use super::{Error, Volume};
use crate::filesystem::{self, UnmountedDevice};
use crate::id::VolumeId;
use crate::lock;
use crate::tool::{Exit, Program};

#[derive(Default)]
pub struct FailedRepairs(Mutex<HashMap<VolumeId, FailedRepair>>);

struct FailedRepair {
    /// The fsck that ran, and the checksum of the superblock that it left, which any repair changes.
    inputs: (Program, Option<u32>),
    exit: Exit,
}

impl FailedRepairs {
    pub fn forget(&self, id: &VolumeId) {
        lock(&self.0).remove(id);
    }
}

/// `is_short_of_space` says that a failure may be for lack of space, and so is worth another try.
pub fn repair(
    volume: Volume<'_>,
    unmounted: &UnmountedDevice<'_>,
    is_short_of_space: bool,
) -> Result<(), Error> {
    let Some(fsck) = unmounted.filesystem.fsck() else { return Ok(()) };
    let inputs = || {
        let fingerprint = unmounted.read_superblock()?.map(|it| it.fingerprint);
        Ok::<_, Error>((unmounted.program(fsck)?, fingerprint))
    };
    let (failed, now) = (&volume.shared.failed_repairs, inputs()?);
    if let Some(earlier) = lock(&failed.0).get(volume.id).filter(|it| it.inputs == now) {
        return Err(unmounted.needs_repair(fsck, earlier.exit.clone()).into());
    }
    volume.backing.check_no_other_writer(volume.id)?;
    failed.forget(volume.id);
    let repaired = unmounted.repair();
    if let Err(filesystem::Error::NeedsRepair { exit, .. }) = &repaired
        && !is_short_of_space
    {
        let failure = FailedRepair { inputs: inputs()?, exit: exit.clone() };
        lock(&failed.0).insert(volume.id.clone(), failure);
    }
    Ok(repaired?)
}
