//! The XFS that the agent makes and mounts for an image pool that has disks of its own.
//!
//! It fills one logical volume, which gets its real name only once mkfs has finished. So one with
//! the other name has never held an image, and can be formatted again.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::backing::Error;
use crate::backing::group::{Cause, Group, View};
use crate::device::{BlockDevice, DeviceInstance, DeviceNode, DeviceNumber, mapper};
use crate::filesystem::{
    self, Evidence, Filesystem, FormatOptions, MountedFilesystem, Policy, UnmountedDevice, Verdict,
    verdict,
};
use crate::id::VolumeId;
use crate::mount::{self, ConfinedPath, MountContext, MountOptions, MountRoots};
use crate::sys::{Failure, IoContext};
use crate::{crash, lock, store};

const VOLUME: &str = "images";
const UNFORMATTED_VOLUME: &str = "images_unformatted";
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub struct PoolFilesystem {
    pub(super) group: Arc<Group>,
    dir: PathBuf,
    /// The device that is mounted at `dir`, or why none is.
    mounted: Mutex<Result<DeviceInstance, Cause>>,
}

impl PoolFilesystem {
    /// Makes it if need be, and keeps it mounted at `dir` and as large as the disks.
    pub fn start(group: Arc<Group>, dir: PathBuf) -> Result<Arc<Self>, Failure> {
        let filesystem = Arc::new(Self { group, dir, mounted: Mutex::new(Err(Cause::Starting)) });
        let (kept, mut last_failure) = (Arc::clone(&filesystem), None::<(Instant, String)>);
        filesystem.group.start_upkeep(move || {
            let is_too_soon =
                |(at, _): &(Instant, _)| at.elapsed() < crash::shortened(RETRY_INTERVAL);
            if last_failure.as_ref().is_some_and(is_too_soon) {
                return;
            }
            let failure = kept.keep_up().err().map(|error| (Instant::now(), error.to_string()));
            if let Some((_, error)) = &failure
                && last_failure.as_ref().is_none_or(|(_, earlier)| earlier != error)
            {
                tracing::error!("in the pool {}: {error}", kept.group.pool_name());
            }
            last_failure = failure;
        })?;
        Ok(filesystem)
    }

    /// Fails unless all the disks are there, and the folder is the filesystem on them.
    pub(super) fn check_mounted(&self) -> Result<(), Error> {
        self.group.whole_view()?;
        let unavailable = |cause| self.group.unavailable(&cause);
        let device = lock(&self.mounted).clone().map_err(unavailable)?;
        match self.is_mount_of(&device) {
            true => Ok(()),
            false => Err(unavailable(Cause::Failed(
                "its filesystem has shut down or been unmounted".into(),
            ))),
        }
    }

    pub(super) fn accept_loss(&self, dry_run: bool) -> Result<Vec<String>, Error> {
        let describe = |lost: &[&str]| match lost.is_empty() {
            true => "they hold no part of its filesystem".into(),
            false => "its filesystem spans them, so every volume and snapshot will be lost".into(),
        };
        self.group.accept_loss(dry_run, describe)
    }

    /// A filesystem that has shut down fails even this look.
    fn is_mount_of(&self, device: &DeviceInstance) -> bool {
        let mounted = self.dir.metadata().map(|it| DeviceNumber::from(it.dev()));
        mounted.is_ok_and(|number| number == device.number)
            && device.node().is_some_and(|node| !mapper::has_lost_a_disk(&node))
    }

    fn keep_up(&self) -> Result<(), Box<dyn std::error::Error>> {
        let mounted = lock(&self.mounted).clone();
        if !mounted.is_ok_and(|device| self.is_mount_of(&device)) {
            let result = self.mount();
            let cause = |error: &dyn ToString| Cause::Failed(error.to_string());
            let state = result.as_ref().map_err(|error| cause(error)).cloned();
            *lock(&self.mounted) = state.and_then(|device| device.ok_or(Cause::Starting));
            result?;
        }
        if self.group.last_view().is_some_and(|view| view.missing_disks().is_empty()) {
            self.grow()?;
        }
        Ok(())
    }

    /// `None` while the group lacks a disk.
    fn mount(&self) -> Result<Option<DeviceInstance>, Box<dyn std::error::Error>> {
        let parent = self.dir.parent().unwrap_or(&self.dir);
        store::make_folder(parent, 0o700)?;
        let at = MountRoots(vec![parent.into()]).confine("the pool's folder", &self.dir)?;
        self.unmount_if_dead(&at)?;
        let Some(view) = self.group.last_view().filter(|view| view.missing_disks().is_empty())
        else {
            return Ok(None);
        };
        if !view.report.volumes.contains_key(VOLUME) {
            self.make()?;
        }
        let device = self.group.activate(VOLUME)?;
        if !self.is_mount_of(&device.node.instance()) {
            let context = MountContext::new(xfs().name(), &[], &MountOptions::parse(&[])?, false)?;
            context.mount(&device)?.attach(&at)?;
            crash::point("lvm.pool_mounted");
        }
        Ok(Some(device.node.instance()))
    }

    /// A mount that has lost a disk or shut down never works again, and is in the way of a new one.
    fn unmount_if_dead(&self, at: &ConfinedPath) -> Result<(), Box<dyn std::error::Error>> {
        let is_dead = match self.dir.metadata() {
            Ok(folder) => DeviceNode::numbered(folder.dev().into()).is_some_and(|node| {
                mapper::volume_name(&node).as_deref() == Some(VOLUME)
                    && mapper::has_lost_a_disk(&node)
            }),
            Err(error) => error.raw_os_error() == Some(libc::EIO),
        };
        if !is_dead || !at.is_mount()? {
            return Ok(());
        }
        match at.unmount() {
            Err(mount::Error::Busy { .. }) => Err(
                "its filesystem has failed, and is mounted again once the workloads of all its \
                     volumes have been stopped"
                    .into(),
            ),
            unmounted => Ok(unmounted?),
        }
    }

    fn make(&self) -> Result<(), Error> {
        let change = self.group.begin_change()?;
        let view = change.view()?;
        if let Some(space) = view.report.free.allocate_widest()
            && !view.report.volumes.contains_key(UNFORMATTED_VOLUME)
        {
            change.create(UNFORMATTED_VOLUME, &space, &["blockagent".into()])?;
        }
        drop(change);
        self.take_free_extents(UNFORMATTED_VOLUME)?;

        let (id, tools) =
            (VolumeId::new(format!("mkfs {}", view.report.name)), &self.group.services.tools);
        tools.wait_for_orphan(&id)?;
        self.format(&UnmountedDevice {
            tools,
            id: &id,
            device: &self.group.activate(UNFORMATTED_VOLUME)?,
            filesystem: xfs(),
        })?;
        self.group.deactivate(UNFORMATTED_VOLUME)?;
        self.group.begin_change()?.rename(UNFORMATTED_VOLUME, VOLUME)
    }

    fn format(&self, unmounted: &UnmountedDevice<'_>) -> Result<(), Error> {
        let BlockDevice { file, node, stable_path } = unmounted.device;
        xfs().check_size(node.size())?;
        filesystem::erase(unmounted.device)?;
        let evidence = Evidence::gather(file, None).doing(format_args!("read {node}"))?;
        match verdict(&evidence, Policy::default()) {
            Verdict::Format(proof) => {
                unmounted.format(proof, &FormatOptions::default(), |_| Ok(()))
            }
            _ => Err(Error::FailedPrecondition(
                format!("{} does not read back as it was written", stable_path.display()).into(),
            )),
        }
    }

    fn grow(&self) -> Result<(), Box<dyn std::error::Error>> {
        self.take_free_extents(VOLUME)?;
        let device = self.group.activate(VOLUME)?;
        let parent = self.dir.parent().unwrap_or(&self.dir);
        let at = MountRoots(vec![parent.into()]).confine("the pool's folder", &self.dir)?;
        let mount = at.open_mount(device.node.number)?;
        let mounted = MountedFilesystem::new(xfs(), &mount, &device);
        if !mounted.fills_device()? {
            mounted.grow_online()?;
            crash::point("lvm.pool_grown");
        }
        Ok(())
    }

    /// While a disk is closed to new extents, an operator is moving its data to the free ones.
    fn take_free_extents(&self, volume: &str) -> Result<(), Error> {
        let next = |view: &View| {
            let is_open = view.report.disks.iter().all(|disk| disk.is_allocatable());
            view.report.free.allocate_widest().filter(|_| is_open)
        };
        while self.group.last_view().is_some_and(|view| next(&view).is_some()) {
            let change = self.group.begin_change()?;
            next(&*change.view()?).map_or(Ok(()), |space| change.extend(volume, &space))?;
        }
        Ok(())
    }
}

/// It has reflink.
fn xfs() -> Filesystem {
    Filesystem::named("xfs").expect("XFS is supported")
}
