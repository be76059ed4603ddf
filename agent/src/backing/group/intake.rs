//! Takes the matching disks that are proven empty into the pool, and the growth of those in it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use super::change::strings;
use super::label::{self, Label};
use super::record::KnownDisk;
use super::search::new_group_name;
use super::view::Member;
use super::{Cause, Change, Group, Settings};
use crate::backing::disk::Disks;
use crate::backing::{Error, host_use};
use crate::device::{self, BlockDevice, DeviceInstance, Disk, DiskKind};
use crate::filesystem::{Evidence, Policy, Verdict, verdict};
use crate::{crash, lock};

const MIN_DISK_BYTES: u64 = 64 << 20;
/// Room for the records of as many volumes as a pool may have. Data then starts 16 MiB into the disk.
const METADATA_SIZE: &str = "15m";
/// Volumes' sizes are whole MiB anyway.
const EXTENT_SIZE: &str = "1m";
/// A disk that nobody has written to is examined again no sooner than this.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// The round goes on without a disk that takes longer to read.
const EXAMINE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Intake {
    /// By the device's name.
    examined: HashMap<String, Examined>,
    /// Since when there have been enough blank disks to stand for the lost ones.
    pub blank_since: Option<Instant>,
    /// When the growth of a disk last failed.
    resize_failed: Option<Instant>,
}

struct Examined {
    at: Instant,
    state: DiskState,
    was_changing: bool,
    /// The reason, if it may not be taken.
    result: Result<(), String>,
    /// Where the result will come, while the disk has yet to answer.
    awaited: Option<Receiver<Result<(), String>>>,
}

impl Examined {
    fn now(disk: &Disk, result: Result<(), String>) -> Self {
        Self {
            at: Instant::now(),
            state: DiskState::of(disk),
            was_changing: false,
            result,
            awaited: None,
        }
    }

    fn is_current(&self, state: &DiskState) -> bool {
        self.state == *state
            && !self.was_changing
            && self.at.elapsed() < crash::shortened(RETRY_INTERVAL)
    }
}

/// While this stays the same, so does what the disk holds.
#[derive(PartialEq)]
struct DiskState {
    instance: DeviceInstance,
    size: u64,
    sectors_written: Option<u64>,
}

impl DiskState {
    fn of(disk: &Disk) -> Self {
        let written = disk.node.counters().and_then(|it| Some(it.get(6)? + it.get(13)?));
        Self { instance: disk.instance.clone(), size: disk.node.size(), sectors_written: written }
    }
}

impl Group {
    /// Does nothing to a group that the operator has made.
    pub(super) fn follow_disks(self: &Arc<Self>) {
        let Some(patterns) = self.settings.patterns() else { return };
        let (intake, view) = (&mut *lock(&self.intake), self.last_view());
        let is_member = |disk: &Disk| {
            view.iter().flat_map(|it| &it.members).any(|it| it.instance == disk.instance)
        };
        let mut disks = self.services.disks.inventory.disks();
        disks.retain(|disk| patterns.matches(disk) && !is_member(disk));
        intake.examined.retain(|name, _| disks.iter().any(|disk| disk.node.name == *name));

        let mut results: Vec<_> =
            disks.iter().map(|disk| self.examine_if_changed(intake, disk)).collect();
        let blank = disks.iter().zip(&results).filter(|(_, result)| result.is_ok());
        self.recreate_if_lost(intake, &Vec::from_iter(blank.map(|(disk, _)| disk)));
        let mut not_taken = Vec::new();
        for (disk, result) in disks.into_iter().zip(&mut results) {
            if let Err(reason) = result.clone().and_then(|()| self.take(intake, &disk)) {
                not_taken.push((disk, reason));
            }
        }
        self.report_not_taken(not_taken);
        self.take_growth(intake);
    }

    /// The reads are on a thread of their own, so that a disk which hangs holds up nothing else.
    fn examine_if_changed(
        self: &Arc<Self>,
        intake: &mut Intake,
        disk: &Disk,
    ) -> Result<(), String> {
        let mut examined = Examined::now(disk, Err("it does not answer".into()));
        let earlier = intake.examined.remove(&disk.node.name);
        let mut timeout = Duration::ZERO;
        match earlier.filter(|it| it.state.instance == disk.instance) {
            Some(earlier) if earlier.awaited.is_some() || earlier.is_current(&examined.state) => {
                examined = earlier
            }
            earlier => {
                let written = examined.state.sectors_written;
                examined.was_changing =
                    earlier.is_some_and(|it| it.state.sectors_written != written);
                let ((send, receive), group, disk) =
                    (mpsc::channel(), Arc::clone(self), disk.clone());
                let examine = move || send.send(group.examine(&disk).map(drop));
                let started = thread::Builder::new().name("examine".into()).spawn(examine);
                (examined.awaited, timeout) = (started.ok().map(|_| receive), EXAMINE_TIMEOUT);
            }
        }
        if let Some(result) = examined.awaited.as_ref().and_then(|it| it.recv_timeout(timeout).ok())
        {
            // Someone who is writing to a disk may be halfway through setting it up.
            let is_quiet = if examined.was_changing {
                Err("something is writing to it".into())
            } else {
                Ok(())
            };
            (examined.result, examined.awaited) = (result.and(is_quiet), None);
        }
        intake.examined.entry(disk.node.name.clone()).or_insert(examined).result.clone()
    }

    /// Returns the open disk, and its label if that is from an earlier attempt to take it.
    fn examine(&self, disk: &Disk) -> Result<(BlockDevice, Option<Label>), String> {
        let device = open_if_unused(&self.settings, &self.services.disks, disk)?;
        let label = Label::read(&device).map_err(|error| error.to_string())?;
        let joining = self.record().joining.into_iter().find(|it| it.id == disk.identity.id);
        match (joining, label) {
            (Some(joining), Some(label))
                if label.pv_uuid == joining.pv_uuid && label.group.is_none() =>
            {
                return Ok((device, Some(label)));
            }
            (Some(_), None) => {
                label::erase_empty_metadata_header(&device).map_err(|error| error.to_string())?;
            }
            _ => {}
        }
        prove_empty(disk, &device).map(|()| (device, None))
    }

    fn take(&self, intake: &mut Intake, disk: &Disk) -> Result<(), String> {
        let change = self.begin_change().map_err(|error| error.to_string())?;
        let view = lock(&self.state).view.clone();
        match view {
            Err(Cause::NoDisks) => {}
            Ok(view) if view.was_whole() => check_sector_size(disk, view.sector_size().into())?,
            _ => {
                return Err(
                    "it is empty, but the pool takes no disk while it is unavailable".into()
                );
            }
        }
        let mut result = Ok(());
        let locked = (self.services.with_disk_locked)(&disk.node, &mut || {
            result = self.examine(disk).and_then(|(device, label)| {
                change.add_disk(disk, &device, label.is_some()).map_err(|error| error.to_string())
            });
        });
        let result = locked.map_err(|error| error.to_string()).and(result);
        intake.examined.insert(disk.node.name.clone(), Examined::now(disk, result.clone()));
        result
    }

    fn report_not_taken(&self, disks: Vec<(Disk, String)>) {
        let before = std::mem::replace(&mut lock(&self.state).not_taken, disks.clone());
        for (disk, reason) in disks {
            if !before.iter().any(|(it, why)| it.instance == disk.instance && *why == reason) {
                tracing::warn!(
                    "the pool {} leaves {} alone: {reason}",
                    self.settings.pool,
                    disk.node
                );
            }
        }
    }

    /// Has LVM use the new end of each disk that has grown.
    fn take_growth(&self, intake: &mut Intake) {
        let Some(view) = self.last_view().filter(|view| view.was_whole()) else { return };
        if intake.resize_failed.is_some_and(|at| at.elapsed() < RETRY_INTERVAL) {
            return;
        }
        for disk in &view.report.disks {
            let needed = disk.start + (disk.extent_count + 1) * view.report.extent_size;
            let Some(node) = view.device_of(&disk.uuid).filter(|it| it.size() >= needed) else {
                continue;
            };
            let resize = |change: Change<'_>| {
                change.run(&*change.view()?, "pvresize", &[node.to_string()])?;
                Ok(change.view()?.report.size() > view.report.size())
            };
            match self.begin_change().and_then(resize) {
                Ok(true) => tracing::info!("the pool {} has grown with {node}", self.settings.pool),
                // A disk that an operator has added may keep metadata at its end.
                Ok(false) => intake.resize_failed = Some(Instant::now()),
                Err(error) => {
                    tracing::error!("{error}");
                    intake.resize_failed = Some(Instant::now());
                }
            }
        }
    }
}

impl Change<'_> {
    /// `has_label` says that an earlier attempt has labelled the disk, and got no further.
    fn add_disk(&self, disk: &Disk, device: &BlockDevice, has_label: bool) -> Result<(), Error> {
        let (group, path) = (self.0, disk.node.to_string());
        let id = disk.identity.id.clone();
        let earlier = group.record().joining.into_iter().find(|it| it.id == id);
        let pv_uuid =
            earlier.map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), |it| it.pv_uuid);
        // The intent names the label's UUID, so it excuses no other label.
        group.update_record(|record| {
            record.joining.retain(|it| it.id != id);
            record.joining.push(KnownDisk { pv_uuid: pv_uuid.clone(), id: id.clone() });
        })?;
        group.write_record(&group.record())?;

        let mut arguments = strings(&["--uuid", &pv_uuid, "--norestorefile"]);
        arguments.extend(strings(&["--metadatasize", METADATA_SIZE, "--pvmetadatacopies", "1"]));
        if has_label {
            arguments.extend(strings(&["--force", "--force", "--yes"]));
        }
        arguments.push(path.clone());
        group.lvm.run(std::slice::from_ref(device), "pvcreate", &arguments)?;
        crash::point("lvm.changed");
        let labelled = Member::read(&disk.instance, id.clone());
        let new = labelled.ok_or_else(|| device::Error::Vanished(disk.node.clone()))?;

        if let Some(view) = group.last_view() {
            let (name, members) = (&view.report.name, [&view.members[..], &[new]].concat());
            self.run_with_members(name, &members, "vgextend", &strings(&[name, &path]))?;
        } else {
            let (name, tag) = (new_group_name(&group.settings.pool), group.settings.type_tag());
            // With no system id, another node can use the disks.
            let options = ["--physicalextentsize", EXTENT_SIZE, "--systemid", "", "--addtag", &tag];
            let arguments = strings(&[&options[..], &[&name, &path]].concat());
            self.run_with_members(&name, &[new], "vgcreate", &arguments)?;
        }
        tracing::info!("the pool {} has taken {}", group.settings.pool, disk.node);
        Ok(())
    }
}

/// Fails with the reason if anything else has a claim to the disk.
pub(super) fn open_if_unused(
    settings: &Settings,
    disks: &Disks,
    disk: &Disk,
) -> Result<BlockDevice, String> {
    let twin = |it: &Disk| it.identity.id == disk.identity.id && it.instance != disk.instance;
    if let Some(other) = disks.inventory.disks().into_iter().find(twin) {
        return Err(format!("{} has the same id", other.node));
    }
    let device = disk.open().map_err(|error| error.to_string())?;
    // This does not wait, as the full check does for a disk that stays busy.
    if device.is_held_exclusively() {
        return Err(format!("it is in use: {}", host_use::describe_user(&disk.node)));
    }
    let other_pool = settings.other_pools.iter().find(|(_, patterns)| patterns.matches(disk));
    Err(match other_pool {
        Some((pool, _)) => {
            format!("it also matches the disks of the pool {pool}. Narrow one of the two")
        }
        None if disk.node.is_read_only() => "it is read-only".into(),
        None if disk.node.size() < MIN_DISK_BYTES => "it is smaller than 64 MiB".into(),
        None if disks.inventory.is_linked(disk) => {
            "it is linked in devices.link_dir, to be a volume".into()
        }
        None if disks.has_history(disk) => {
            "it has been used as a volume on this node. If that is over, run blockctl forget".into()
        }
        None => return Ok(device),
    })
}

/// The same proof that a format needs. Fails with what the disk holds.
pub(super) fn prove_empty(disk: &Disk, device: &BlockDevice) -> Result<(), String> {
    if let Ok(Some(Label { group: Some(group), .. })) = Label::read(device) {
        return Err(format!("it belongs to the volume group {group}"));
    }
    let evidence = Evidence::gather(&device.file, None);
    let evidence = evidence.map_err(|error| format!("it cannot be read: {error}"))?;
    let policy =
        Policy { noise_is_blank: disk.identity.kind == DiskKind::Ebs, ..Policy::default() };
    match verdict(&evidence, policy) {
        // A marker shows that the disk is someone's volume.
        Verdict::Format(_) if !evidence.has_marker() => Ok(()),
        _ => Err(format!("it is not empty, but holds {}", evidence.describe().join(", "))),
    }
}

/// A logical volume has the largest sector size of its disks, which must never change.
pub(super) fn check_sector_size(disk: &Disk, of_pool: u64) -> Result<(), String> {
    match disk.node.sector_size() {
        size if size == of_pool => Ok(()),
        size => {
            Err(format!("its sectors have {size} bytes, and those of the pool's disks {of_pool}"))
        }
    }
}
