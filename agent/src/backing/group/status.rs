//! What operators are told of a pool's disks: by the API, by the doctor and by `--check`.

use std::fmt;

use blockagent_proto::size::Size;

use super::command::LVM;
use super::label::Label;
use super::record::KnownDisk;
use super::{Group, Settings, intake, read_record, search};
use crate::backing::disk::Disks;
use crate::backing::{DiskStatus, PoolDisk};
use crate::check::{Check, Severity};
use crate::device::Disk;
use crate::lock;

impl fmt::Display for KnownDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.id {
            Some(id) => id.fmt(f),
            None => write!(f, "the physical volume {}", self.pv_uuid),
        }
    }
}

impl Group {
    /// Its own disks, and then those that it has left alone. Never hangs.
    pub fn disks(&self) -> Vec<PoolDisk> {
        let (record, view) = (self.record(), self.last_view());
        let member = |disk: &KnownDisk| {
            let node = view.as_ref().and_then(|view| view.device_of(&disk.pv_uuid));
            let status = if node.is_some() { DiskStatus::InUse } else { DiskStatus::Missing };
            PoolDisk { id: disk.id.clone(), node, status }
        };
        let mut not_taken = lock(&self.state).not_taken.clone();
        not_taken.retain(|(disk, _)| disk.instance.node().is_some());
        let others = not_taken.into_iter().map(|(disk, reason)| PoolDisk {
            id: disk.identity.id,
            node: Some(disk.node),
            status: DiskStatus::NotTaken(reason),
        });
        record.members().iter().map(member).chain(others).collect()
    }

    /// Reports the last result, and starts no program.
    pub fn tool_check(&self) -> Option<Check> {
        let result = self.services.tools.programs.last_check(LVM)?;
        Some(match result {
            Ok(program) => Check::passed("tool lvm", format!("{} runs", program.path.display())),
            Err(unusable) => {
                Check::failed("tool lvm", Severity::Error, &unusable.problem, unusable.fix())
            }
        })
    }

    pub fn disks_check(&self) -> Check {
        let disks = self.disks();
        let count = disks.iter().filter(|disk| disk.status == DiskStatus::InUse).count();
        let mut message =
            format!("{count} in the volume group {}", self.name().unwrap_or_default());
        if let others @ 1.. = disks.len() - count {
            message += &format!(", and {others} not taken; blockctl pools says why");
        }
        Check::passed("pool disks", message)
    }

    pub(super) fn name_disks(&self, pv_uuids: &[&str]) -> String {
        let record = self.record();
        let name = |&uuid: &&str| {
            let known = record.members().iter().find(|disk| disk.pv_uuid == uuid);
            known.map_or(uuid.to_owned(), KnownDisk::to_string)
        };
        Vec::from_iter(pv_uuids.iter().map(name)).join(", ")
    }
}

/// What an agent that starts now would do with each matching disk, a sentence each. Only reads.
pub fn preview(settings: &Settings, disks: &Disks) -> Vec<String> {
    let Some(patterns) = settings.patterns() else { return Vec::new() };
    let mut matching = disks.inventory.disks();
    matching.retain(|disk| patterns.matches(disk));
    let label = |disk: &Disk| Label::read(&disk.open().ok()?).ok()?;
    let labels: Vec<_> = matching.iter().map(label).collect();
    let record = read_record(settings).unwrap_or_default();
    let group =
        search::choose_group(&settings.pool, &record, &Vec::from_iter(labels.iter().flatten()));

    let is_member = |label: &Option<Label>| {
        label
            .as_ref()
            .is_some_and(|it| it.group.is_some() && it.group.as_ref() == group.as_ref().ok())
    };
    let mut sector_size = matching
        .iter()
        .zip(&labels)
        .find(|(_, it)| is_member(it))
        .map(|(it, _)| it.node.sector_size());
    let mut lines = Vec::new();
    for (disk, label) in matching.iter().zip(&labels) {
        let id = disk.identity.id.as_ref().map(ToString::to_string).unwrap_or_default();
        let name = format!("{id} ({}, {})", disk.node, Size(disk.node.size()));
        let mut examine = || {
            intake::prove_empty(disk, &intake::open_if_unused(settings, disks, disk)?)?;
            intake::check_sector_size(disk, *sector_size.get_or_insert(disk.node.sector_size()))
        };
        lines.push(match is_member(label) {
            true => format!("has {name} already"),
            false => examine().map_or_else(
                |reason| format!("would leave {name} alone: {reason}"),
                |()| format!("would take {name}"),
            ),
        });
    }
    if lines.is_empty() {
        lines.push("matches no disk that is attached. blockctl devices shows their ids".into());
    }
    lines
}
