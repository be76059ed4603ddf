//! Changes to a volume group, one at a time.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::record::ChangedBy;
use super::view::{self, Member};
use super::{Allocation, Cause, Extents, Group, View};
use crate::backing::Error;
use crate::device::{BlockDevice, DeviceNode, mapper};
use crate::{crash, lock};

/// Few requests are split at this size, and a large one still reaches several disks.
const STRIPE_SIZE: &str = "256k";

/// The right to run `lvm` on the group, until this is dropped.
pub struct Change<'a>(pub(super) &'a Group);

impl Group {
    /// Waits for its turn, and then reads the group again if anyone else has changed it.
    pub fn begin_change(&self) -> Result<Change<'_>, Error> {
        let change = self.wait_for_turn()?;
        change.update_view();
        Ok(change)
    }

    /// Activates the logical volume, unless it is active and up to date already.
    pub fn activate(&self, volume: &str) -> Result<BlockDevice, Error> {
        let view = self.last_view().map_or_else(|| self.view(), Ok)?;
        let size = view.report.volumes.get(volume).ok_or(Error::NoSuchVolume)?.size;
        let find = || mapper::find(&view.report.name, volume);
        match find()? {
            Some(node) if mapper::has_lost_a_disk(&node) => {
                mapper::remove(&node, volume)?;
                self.begin_change()?.activate(volume)?;
            }
            // A growth was cut short.
            Some(node) if node.size() < size || mapper::is_suspended(&node) => {
                self.begin_change()?.run_on(volume, "lvchange", &["--refresh"])?;
            }
            Some(_) => {}
            None => self.begin_change()?.activate(volume)?,
        }
        let refused = "LVM did not activate it. Check activation/volume_list in lvm.conf";
        let node: DeviceNode = find()?.ok_or_else(|| Error::FailedPrecondition(refused.into()))?;
        let device = BlockDevice::open(&node)?;
        Ok(BlockDevice {
            stable_path: format!("/dev/{}/{volume}", view.report.name).into(),
            ..device
        })
    }

    /// Fails if the volume's device is open.
    pub fn deactivate(&self, volume: &str) -> Result<(), Error> {
        let found = self.name().map_or(Ok(None), |group| mapper::find(&group, volume))?;
        Ok(found.map_or(Ok(()), |node| mapper::remove(&node, volume))?)
    }

    pub(super) fn wait_for_turn(&self) -> Result<Change<'_>, Error> {
        let mut state = lock(&self.state);
        while state.busy_since.is_some() {
            if state.is_hung() {
                return Err(self.unavailable(&Cause::Hung));
            }
            let waited = self.state_changed.wait_timeout(state, Duration::from_secs(1));
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.busy_since = Some(Instant::now());
        Ok(Change(self))
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).busy_since = None;
        self.0.state_changed.notify_all();
    }
}

impl Change<'_> {
    /// The group as it is now, which may lack some of its disks.
    pub(super) fn partial_view(&self) -> Result<Arc<View>, Error> {
        let view = lock(&self.0.state).view.clone();
        view.map_err(|cause| self.0.unavailable(&cause))
    }

    /// The group as it is now. Fails if it lacks a disk, since what is left must not be changed.
    pub fn view(&self) -> Result<Arc<View>, Error> {
        let view = self.partial_view()?;
        self.0.check_whole(&view).map(|()| view)
    }

    /// The volume is made inactive, and only the agent or `lvchange -K` activates it.
    pub fn create(&self, volume: &str, space: &Allocation, tags: &[String]) -> Result<(), Error> {
        let view = self.view()?;
        let mut arguments = strings(&["--yes", "--name", volume, "--activate", "n"]);
        arguments.extend(strings(&[
            "--setactivationskip",
            "y",
            "--zero",
            "n",
            "--wipesignatures",
            "n",
        ]));
        arguments.extend(tags.iter().flat_map(|tag| strings(&["--addtag", tag])));
        arguments.extend(placement(&view, space, "", &view.report.name));
        self.run(&view, "lvcreate", &arguments)
    }

    /// An active volume grows at once.
    pub fn extend(&self, volume: &str, space: &Allocation) -> Result<(), Error> {
        let view = self.view()?;
        let arguments = placement(&view, space, "+", &format!("{}/{volume}", view.report.name));
        self.run(&view, "lvextend", &arguments)
    }

    /// Runs a command that changes one volume.
    pub fn change(&self, volume: &str, command: &str, options: &[String]) -> Result<(), Error> {
        let view = self.view()?;
        let arguments = [options, &[format!("{}/{volume}", view.report.name)]].concat();
        self.run(&view, command, &arguments)
    }

    pub fn rename(&self, volume: &str, name: &str) -> Result<(), Error> {
        let view = self.view()?;
        self.run(&view, "lvrename", &strings(&[&view.report.name, volume, name]))
    }

    /// Fails if the volume's device is open.
    pub fn remove(&self, volume: &str) -> Result<(), Error> {
        self.view()?;
        self.0.deactivate(volume)?;
        self.change(volume, "lvremove", &strings(&["--yes"]))
    }

    /// Removes a volume of which the extents `zeroed` hold only zeros, and notes that they do.
    pub fn remove_zeroed(&self, volume: &str, zeroed: &Extents) -> Result<(), Error> {
        let before = self.view()?;
        // Someone may have moved it meanwhile.
        let zeroed = before.report.volumes.get(volume).map(|it| it.extents.intersection(zeroed));
        self.0.deactivate(volume)?;
        self.run_on(volume, "lvremove", &["--yes"]).inspect_err(|_| self.update_view())?;
        crash::point("lvm.changed");
        let members = before.members.iter().filter_map(Member::read_again).collect();
        self.read_group(&before.report.name, members, ChangedBy::Us, &zeroed.unwrap_or_default());
        Ok(())
    }

    /// Runs a command that changes the group's metadata, and reads the group again.
    pub(super) fn run(
        &self,
        view: &View,
        command: &str,
        arguments: &[String],
    ) -> Result<(), Error> {
        self.run_with_members(&view.report.name, &view.members, command, arguments)
    }

    pub(super) fn run_with_members(
        &self,
        group: &str,
        members: &[Member],
        command: &str,
        arguments: &[String],
    ) -> Result<(), Error> {
        let result = self.run_lvm(members, command, arguments);
        crash::point("lvm.changed");
        // One that has failed may have waited for someone else's changes, and may have made its own.
        let changed_by = if result.is_ok() { ChangedBy::Us } else { ChangedBy::Anyone };
        let members = members.iter().filter_map(Member::read_again).collect();
        self.read_group(group, members, changed_by, &Extents::default());
        self.view().and(result).map(drop)
    }

    pub(super) fn run_lvm(
        &self,
        members: &[Member],
        command: &str,
        arguments: &[impl AsRef<str>],
    ) -> Result<Vec<u8>, Error> {
        lock(&self.0.state).busy_since = Some(Instant::now());
        let disks: Vec<_> = members.iter().flat_map(|it| view::open(&it.instance)).collect();
        Ok(self.0.lvm.run(&disks, command, arguments)?)
    }

    /// This changes no metadata, so it works for a volume that has its disks while the group lacks others.
    fn activate(&self, volume: &str) -> Result<(), Error> {
        let options = ["--activate", "y", "--ignoreactivationskip", "--activationmode", "complete"];
        self.run_on(volume, "lvchange", &options)?;
        crash::point("lvm.activated");
        Ok(())
    }

    /// Runs a command on one volume, and does not read the group again.
    fn run_on(&self, volume: &str, command: &str, options: &[&str]) -> Result<(), Error> {
        let view = self.partial_view()?;
        if !view.has_all_disks_of(view.report.volumes.get(volume).ok_or(Error::NoSuchVolume)?) {
            self.0.check_whole(&view)?;
        }
        let name = format!("{}/{volume}", view.report.name);
        self.run_lvm(&view.members, command, &[options, &[&name]].concat()).map(drop)
    }
}

pub(super) fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.into()).collect()
}

/// The arguments that give `target` exactly these extents. `sign` goes before their count.
fn placement(view: &View, space: &Allocation, sign: &str, target: &str) -> Vec<String> {
    let (count, stripes) = (format!("{sign}{}", space.extents.count()), space.stripes.to_string());
    let mut arguments = strings(&["--alloc", "normal", "--extents", &count, "--stripes", &stripes]);
    if space.stripes > 1 {
        arguments.extend(strings(&["--stripesize", STRIPE_SIZE]));
    }
    arguments.push(target.into());
    for (disk, ranges) in space.extents.by_disk() {
        let member = view.members.iter().find(|it| it.label.pv_uuid == disk);
        let path = member.map(|it| it.instance.last_seen().to_string()).unwrap_or_default();
        let ranges = ranges.iter().map(|range| format!(":{}-{}", range.start, range.end - 1));
        arguments.push([path].into_iter().chain(ranges).collect());
    }
    arguments
}
