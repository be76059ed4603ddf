//! Finds a pool's volume group among the attached disks, and reads it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::label::Label;
use super::record::{ChangedBy, GroupRecord, KnownDisk, KnownGroup};
use super::report::{self, DISK_LIST, FULL_REPORT};
use super::view::{self, Member};
use super::{Cause, Change, Extents, Origin, Report, View};
use crate::device::{DeviceNode, Disk};
use crate::{crash, lock};

/// While no disk changes, `lvm` is asked again no sooner than this.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
const NAME_SUFFIX_DIGITS: usize = 8;

/// What earlier searches found, which spares running `lvm` in every round while a disk is missing.
#[derive(Default)]
pub(super) struct History {
    /// When the group was last read, and from which disks.
    read: Option<(Instant, Vec<Member>)>,
    /// When LVM last searched the node, which block devices there were, and the group's among them.
    listed: Option<(Instant, Vec<String>, Vec<Member>)>,
}

impl Change<'_> {
    /// Costs a few reads of each disk if nothing has changed.
    pub(super) fn update_view(&self) {
        let group = self.0;
        let before = lock(&group.state).view.clone();
        let is_unchanged = |it: &Member| it.read_again().as_ref() == Some(it);
        match &before {
            Err(Cause::BadRecord(_)) => return,
            Ok(view) if view.was_whole() && view.members.iter().all(is_unchanged) => return,
            _ => {}
        }
        let (name, members) = match self.find_members(before.as_deref().ok()) {
            Ok(found) => found,
            Err(cause) => {
                lock(&group.state).search.read = None;
                return group.set_view(Err(cause));
            }
        };
        let is_repeat = |(at, read): &(Instant, _)| *read == members && !is_due(*at);
        if !lock(&group.state).search.read.as_ref().is_some_and(is_repeat) {
            self.read_group(&name, members, ChangedBy::Anyone, &Extents::default());
        }
    }

    /// Replaces the view. `newly_zeroed` are extents that hold only zeros, and have just been freed.
    pub(super) fn read_group(
        &self,
        name: &str,
        members: Vec<Member>,
        changed_by: ChangedBy,
        newly_zeroed: &Extents,
    ) {
        lock(&self.0.state).search.read = Some((Instant::now(), members.clone()));
        let view = self.read_report(name, &members).map(|report| {
            let is_listed = |it: &Member| report.disks.iter().any(|pv| pv.uuid == it.label.pv_uuid);
            let known =
                self.0.record().group.filter(|it| it.is_zeroing_intact(&report, changed_by));
            let zeroed = known.map(|it| it.zeroed.union(newly_zeroed)).unwrap_or_default();
            let zeroed = zeroed.intersection(&report.free);
            Arc::new(View {
                members: members.into_iter().filter(is_listed).collect(),
                report,
                zeroed,
            })
        });
        if matches!(view, Err(Cause::Failed(_))) {
            lock(&self.0.state).search.read = None;
        }
        // A record that is out of date errs on the safe side, and the volumes must stay usable.
        if let Ok(view) = &view
            && let Err(error) = self.0.update_record(|record| remember(record, view))
        {
            tracing::error!("{error}");
        }
        self.0.set_view(view);
    }

    fn read_report(&self, name: &str, members: &[Member]) -> Result<Report, Cause> {
        let json = self.run_lvm(members, "fullreport", &[&[name], FULL_REPORT].concat());
        let report = Report::parse(&json.map_err(failed)?).map_err(unreadable)?;
        let settings = &self.0.settings;
        if self.0.record().group.is_some_and(|known| known.uuid != report.uuid) {
            return Err(Cause::OtherGroup(report.name));
        }
        let has_other_type = report
            .tags
            .iter()
            .any(|tag| tag.starts_with("blockagent.type=") && *tag != settings.type_tag());
        match has_other_type {
            true => Err(Cause::OtherType { group: report.name, wanted: settings.pool_type.name() }),
            false => Ok(report),
        }
    }

    /// The group's name, and those of its disks that are attached.
    fn find_members(&self, before: Option<&View>) -> Result<(String, Vec<Member>), Cause> {
        let (group, record) = (self.0, self.0.record());
        group.lvm.wait_for_orphan().map_err(failed)?;
        let is_known = |it: &Member| {
            record.members_and_joining().any(|known| known.pv_uuid == it.label.pv_uuid)
        };
        let has_all = |found: &[Member]| {
            let is_found =
                |it: &KnownDisk| found.iter().any(|disk| disk.label.pv_uuid == it.pv_uuid);
            record.group.is_some() && record.members().iter().all(is_found)
        };

        // The disks that are known come first, so that another which hangs need not be read.
        let mut found =
            Vec::from_iter(before.iter().flat_map(|it| &it.members).filter_map(Member::read_again));
        let has_known_id = |disk: &Disk| {
            record.members_and_joining().any(|it| it.id.is_some() && it.id == disk.identity.id)
        };
        self.add_labelled(&mut found, has_known_id);
        if let Some(patterns) = group.settings.patterns().filter(|_| !has_all(&found)) {
            self.add_labelled(&mut found, |disk| patterns.matches(disk));
        }
        let name = match &group.settings.origin {
            Origin::VolumeGroup(name) => Ok(name.clone()),
            Origin::Disks { .. } => {
                let labels: Vec<_> = found.iter().map(|it| &it.label).collect();
                let chosen = choose_group(&group.settings.pool, &record, &labels);
                lock(&group.state).has_seen_labels = !matches!(chosen, Err(Cause::NoDisks));
                chosen
            }
        };
        group.lvm.program().map_err(Cause::NoTool)?;
        let name = name?;
        // A disk that someone else has added may be any block device.
        let is_found = |it: &KnownDisk| found.iter().any(|disk| disk.label.pv_uuid == it.pv_uuid);
        let lacks_unnamed = record.members().iter().any(|it| it.id.is_none() && !is_found(it));
        if lacks_unnamed || group.settings.patterns().is_none() && !has_all(&found) {
            let mut listed = self.ask_lvm_for_disks(&name)?;
            listed.retain(|it| found.iter().all(|other| other.instance != it.instance));
            found.extend(listed);
        }
        found.retain(|it| it.label.group.as_ref().map_or(is_known(it), |it| *it == name));
        found.sort_by(|a, b| a.instance.name.cmp(&b.instance.name));
        for (index, disk) in found.iter().enumerate() {
            if let Some(twin) =
                found[..index].iter().find(|it| it.label.pv_uuid == disk.label.pv_uuid)
            {
                return Err(Cause::TwinDisks(twin.instance.last_seen(), disk.instance.last_seen()));
            }
        }
        match found.iter().any(|it| it.label.group.is_some()) {
            true => Ok((name, found)),
            false => Err(Cause::NoSuchGroup(name)),
        }
    }

    fn add_labelled(&self, found: &mut Vec<Member>, wanted: impl Fn(&Disk) -> bool) {
        let mut disks = self.0.services.disks.inventory.disks();
        disks.retain(|disk| wanted(disk) && found.iter().all(|it| it.instance != disk.instance));
        found.extend(disks.into_iter().filter_map(|it| Member::read(&it.instance, it.identity.id)));
    }

    fn ask_lvm_for_disks(&self, name: &str) -> Result<Vec<Member>, Cause> {
        let (group, devices) = (self.0, DeviceNode::names_of_possible_disks());
        let earlier = lock(&group.state).search.listed.clone();
        if let Some((_, _, listed)) =
            earlier.filter(|(at, seen, _)| *seen == devices && !is_due(*at))
        {
            return Ok(listed.iter().filter_map(Member::read_again).collect());
        }
        let json = group.lvm.run_on_all_disks("pvs", DISK_LIST).map_err(failed)?;
        let read = |node: DeviceNode| {
            let is_whole = node.partition_number() == 0;
            let disk = group.services.disks.inventory.disk_at(&node.whole()).filter(|_| is_whole);
            Member::read(&node.instance(), disk.and_then(|it| it.ok()?.identity.id))
        };
        let paths = report::disks_of_group(&json, name).map_err(unreadable)?;
        let listed: Vec<_> = paths.iter().filter_map(|it| read(view::device_at(it)?)).collect();
        lock(&group.state).search.listed = Some((Instant::now(), devices, listed.clone()));
        Ok(listed)
    }
}

/// The name for a new group. Its end keeps it apart from the same pool's group on another node.
pub(super) fn new_group_name(pool: &str) -> String {
    let unique = uuid::Uuid::new_v4().simple().to_string();
    format!("blockagent_{pool}_{}", &unique[..NAME_SUFFIX_DIGITS])
}

/// Which of the groups that these labels name is the pool's.
pub(super) fn choose_group(
    pool: &str,
    record: &GroupRecord,
    labels: &[&Label],
) -> Result<String, Cause> {
    let is_member = |it: &&&Label| record.members().iter().any(|disk| disk.pv_uuid == it.pv_uuid);
    if let Some(name) = labels.iter().filter(is_member).find_map(|it| it.group.clone()) {
        return Ok(name);
    }
    let is_named_for_pool = |name: &String| {
        let suffix = name.strip_prefix(&format!("blockagent_{pool}_")).unwrap_or_default();
        suffix.len() == NAME_SUFFIX_DIGITS && suffix.bytes().all(|it| it.is_ascii_hexdigit())
    };
    let names: BTreeSet<_> =
        labels.iter().filter_map(|it| it.group.clone()).filter(is_named_for_pool).collect();
    let (count, names) = (names.len(), Vec::from_iter(names).join(", "));
    match (count, &record.group) {
        (0, None) => Err(Cause::NoDisks),
        (0, Some(known)) => {
            let disks: Vec<_> = known.disks.iter().map(KnownDisk::to_string).collect();
            Err(Cause::AllDisksLost(disks.join(", ")))
        }
        (1, None) => Ok(names),
        (1, Some(_)) => Err(Cause::OtherGroup(names)),
        _ => Err(Cause::SeveralGroups(names)),
    }
}

fn remember(record: &mut GroupRecord, view: &View) {
    let report = &view.report;
    let disk = |pv_uuid: &String| {
        let attached = view.members.iter().find(|it| it.label.pv_uuid == *pv_uuid);
        let earlier = || record.members().iter().find(|it| it.pv_uuid == *pv_uuid)?.id.clone();
        KnownDisk {
            pv_uuid: pv_uuid.clone(),
            id: attached.map_or_else(earlier, |it| it.id.clone()),
        }
    };
    let disks: Vec<_> = report.disks.iter().map(|it| disk(&it.uuid)).collect();
    record.joining.retain(|it| disks.iter().all(|disk| disk.pv_uuid != it.pv_uuid));
    let (uuid, name, zeroed) = (report.uuid.clone(), report.name.clone(), view.zeroed.clone());
    record.group = Some(KnownGroup { uuid, name, disks, seqno: report.seqno, zeroed });
}

fn is_due(last: Instant) -> bool {
    last.elapsed() > crash::shortened(RETRY_INTERVAL)
}

fn failed(error: impl ToString) -> Cause {
    Cause::Failed(error.to_string())
}

fn unreadable(error: serde_json::Error) -> Cause {
    Cause::Failed(format!("LVM's report cannot be read ({error})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_the_pools_by_its_recorded_disks_or_else_by_its_name() {
        let (ours, moved) = ("blockagent_fast_0a1b2c3d", "blockagent_fast_ffffffff");
        let disks = vec![KnownDisk { pv_uuid: "known".into(), id: None }];
        let (uuid, name, zeroed) = (String::new(), ours.into(), Extents::default());
        let group = Some(KnownGroup { uuid, name, disks, seqno: 1, zeroed });
        let (known, new) =
            (GroupRecord { group, ..GroupRecord::default() }, GroupRecord::default());
        let cases: [(_, &[(&str, &str)], _); 9] = [
            (&new, &[], "no disks yet"),
            (&new, &[("a", "vg0"), ("b", "blockagent_fast_2_0a1b2c3d")], "no disks yet"),
            (&new, &[("a", moved), ("b", moved), ("c", "vg0")], moved),
            (&new, &[("a", moved), ("b", ours)], "several pools"),
            (&known, &[("a", moved), ("known", ours)], ours),
            (&known, &[("known", "renamed")], "renamed"),
            (&known, &[("a", moved)], "is another"),
            (&known, &[("a", "vg0")], "all of its disks"),
            (&known, &[], "all of its disks"),
        ];
        for (record, labels, expected) in cases {
            let labels: Vec<_> =
                labels.iter().map(|(pv, group)| Label::example(pv, group)).collect();
            match choose_group("fast", record, &Vec::from_iter(&labels)) {
                Ok(name) => assert_eq!(name, expected),
                Err(cause) => assert!(cause.to_string().contains(expected), "{cause}"),
            }
        }
        let made = Label::example("a", &new_group_name("fast"));
        choose_group("fast", &new, &[&made]).unwrap();
    }
}
