//! One source of a copy, with the ways in which it may be written to, and the freezing of several.

use std::time::SystemTime;

use super::copy::CopyRequest;
use super::freeze::CopyAttempt;
use super::{Error, Reason, Staged, Volume, health, mounts};
use crate::backing;
use crate::device::{BlockDevice, DeviceNode, crypt, loops};
use crate::mount::{OpenMount, table};
use crate::sys::Failure;

pub(super) struct Member<'a> {
    pub request: CopyRequest<'a>,
    /// The device whose bytes are the source's. It stays attached while `device` is open.
    pub storage: Option<DeviceNode>,
    /// The device that is written to: `storage`, or its decrypted inside.
    pub device: Option<BlockDevice>,
    pub mount: Option<OpenMount>,
    pub staged: Option<Staged>,
}

/// Changes with any write to a source.
#[derive(PartialEq)]
pub(super) enum WriteCount {
    Sectors(u64),
    Modified(Option<SystemTime>),
}

impl<'a> Member<'a> {
    pub fn open(&request: &CopyRequest<'a>) -> Result<Self, Error> {
        let volume = request.volume;
        let recorded = volume.staged();
        let last_seen = recorded.as_ref().and_then(Staged::storage_node);
        let Some(device) = volume.pool()?.source_device(request.source, last_seen.as_ref())? else {
            return Ok(Self { request, storage: None, device: None, mount: None, staged: None });
        };
        let storage = Some(device.node.clone());
        // An encrypted volume is copied as it is stored, but is mounted and written through this.
        let device = crypt::find(volume.id)?.map_or(Ok(device), |node| BlockDevice::open(&node))?;
        let staged = recorded.map_or_else(|| mounts::discover(volume), |it| Ok(Some(it)))?;
        let mount = mount_to_freeze(volume, staged.as_ref(), &device)?;
        Ok(Self { request, storage, device: Some(device), mount, staged })
    }

    /// `None` if a write is under way, or if that cannot be told.
    pub fn write_count(&self) -> Option<WriteCount> {
        match &self.device {
            Some(device) => device.node.sectors_written_if_idle().map(WriteCount::Sectors),
            None => self.request.source.modified().ok().map(WriteCount::Modified),
        }
    }

    /// Writes out what is cached of it. Writers go on during this, unlike during a freeze.
    pub fn sync(&self) -> Result<(), Failure> {
        match &self.mount {
            Some(mount) => health::sync_filesystem(self.request.volume, mount),
            None => self.flush_device()?,
        }
        Ok(())
    }

    /// Kubelet holds raw devices open, so closing one has flushed nothing.
    pub fn flush_device(&self) -> Result<(), Failure> {
        self.device.iter().try_for_each(BlockDevice::flush)
    }
}

/// It is given the members that are not frozen, and a function that says whether it may go on.
type FrozenWork<'w, 'a, T> = &'w dyn Fn(&[&Member<'a>], &dyn Fn() -> bool) -> Result<T, Error>;

/// Freezes the mounted members, one inside the other, and then runs `work`. Each has its own timer,
/// so one that hangs in its freeze keeps no other frozen. With no `attempt`, none is frozen.
pub(super) fn while_frozen<'a, T>(
    members: &[Member<'a>],
    attempt: Option<&CopyAttempt>,
    may_continue: &dyn Fn() -> bool,
    work: FrozenWork<'_, 'a, T>,
) -> Result<T, Error> {
    freeze_the_rest(members, &[], attempt, may_continue, work)
}

fn freeze_the_rest<'a, T>(
    members: &[Member<'a>],
    unfrozen: &[&Member<'a>],
    attempt: Option<&CopyAttempt>,
    may_continue: &dyn Fn() -> bool,
    work: FrozenWork<'_, 'a, T>,
) -> Result<T, Error> {
    if !may_continue() {
        return Err(backing::Error::CopyStopped.into());
    }
    let Some((member, rest)) = members.split_first() else { return work(unfrozen, may_continue) };
    if let (Some(device), Some(mount), Some(attempt)) = (&member.device, &member.mount, attempt) {
        let Volume { id, shared, .. } = member.request.volume;
        let the_rest = |is_in_time: &dyn Fn() -> bool| {
            freeze_the_rest(rest, unfrozen, Some(attempt), &|| is_in_time() && may_continue(), work)
        };
        if let Some(done) = shared.freezer.run_frozen(id, device, mount, attempt, the_rest)? {
            return Ok(done);
        }
    }
    freeze_the_rest(rest, &[unfrozen, &[member]].concat(), attempt, may_continue, work)
}

/// `None` if no filesystem on the device can have writes in memory.
fn mount_to_freeze(
    volume: Volume<'_>,
    staged: Option<&Staged>,
    device: &BlockDevice,
) -> Result<Option<OpenMount>, Error> {
    if let Some(staged) = staged {
        if staged.filesystem.is_none() || staged.read_only {
            return Ok(None);
        }
        let (mount, problem) = health::open_staging_mount(volume, staged)?;
        if mount.is_some() || problem.is_some_and(|it| it.reason == Reason::FilesystemShutDown) {
            return Ok(mount);
        }
    }
    match table::open_any(device.node.number)? {
        None if !device.can_open_exclusively()? => {
            Err(loops::Error::StillInUse(device.node.clone()).into())
        }
        mount => Ok(mount),
    }
}
