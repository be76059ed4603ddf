//! Going on after disks are lost: by `on_loss`, or because an operator accepts the loss.

use std::time::{Duration, Instant};

use super::change::strings;
use super::intake::Intake;
use super::record::{GroupRecord, KnownDisk};
use super::{Cause, Change, Group, OnLoss, Origin, View, empty_record};
use crate::backing::Error;
use crate::device::Disk;
use crate::id::VolumeId;
use crate::{crash, lock};

/// How long the pool's own disks have to appear, when the blank ones have other ids.
const GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
enum Loss {
    NotProven,
    /// Instance store comes back with new serial numbers.
    ReplacedByBlankDisks,
    SameDisksAreBlank,
}

/// For a pool none of whose labels can be found. `attached` are the ids of all the node's disks.
fn judge_loss(members: &[KnownDisk], attached: &[VolumeId], blank: &[VolumeId]) -> Loss {
    let is_in =
        |disk: &KnownDisk, ids: &[VolumeId]| disk.id.as_ref().is_some_and(|id| ids.contains(id));
    if members.iter().all(|it| is_in(it, blank)) {
        Loss::SameDisksAreBlank
    } else if blank.len() >= members.len() && !members.iter().any(|it| is_in(it, attached)) {
        Loss::ReplacedByBlankDisks
    } else {
        Loss::NotProven
    }
}

impl Group {
    /// Forgets the group if `on_loss` allows it, so that the `blank` disks make a new one.
    pub(super) fn recreate_if_lost(&self, intake: &mut Intake, blank: &[&Disk]) {
        let since = intake.blank_since.take().unwrap_or_else(Instant::now);
        let is_lost = || matches!(lock(&self.state).view, Err(Cause::AllDisksLost(_)));
        if !matches!(self.settings.origin, Origin::Disks { on_loss: OnLoss::Recreate, .. })
            || !is_lost()
        {
            return;
        }
        let disks = self.services.disks.inventory.disks();
        let attached: Vec<_> = disks.into_iter().filter_map(|it| it.identity.id).collect();
        let blank: Vec<_> = blank.iter().filter_map(|it| it.identity.id.clone()).collect();
        match judge_loss(self.record().members(), &attached, &blank) {
            Loss::NotProven => return,
            Loss::ReplacedByBlankDisks if since.elapsed() < crash::shortened(GRACE_PERIOD) => {
                intake.blank_since = Some(since);
                return;
            }
            _ => {}
        }
        let Some(change) = self.begin_change().ok().filter(|_| is_lost()) else { return };
        let pool = &self.settings.pool;
        tracing::error!(
            "the disks of the pool {pool} came back blank, so it starts empty. Its volumes are lost"
        );
        if let Err(error) = change.forget_group() {
            tracing::error!("{error}");
        }
    }

    /// See [`crate::backing::Pool::accept_replacement`]. `describe_loss` says what is lost with
    /// these logical volumes.
    pub fn accept_loss(
        &self,
        dry_run: bool,
        describe_loss: impl Fn(&[&str]) -> String,
    ) -> Result<Vec<String>, Error> {
        let change = self.begin_change()?;
        let view = lock(&self.state).view.clone();
        let cause = match view {
            Ok(view) => return change.drop_missing_disks(&view, dry_run, describe_loss),
            Err(cause @ (Cause::AllDisksLost(_) | Cause::OtherGroup(_) | Cause::BadRecord(_))) => {
                cause
            }
            Err(cause) => return Err(self.unavailable(&cause)),
        };
        if !dry_run {
            change.forget_group()?;
        }
        Ok(vec![
            cause.to_string(),
            "volumes that are not on the disks now will be reported as lost".into(),
        ])
    }
}

impl Change<'_> {
    fn forget_group(&self) -> Result<(), Error> {
        let empty = GroupRecord { has_given_up_a_group: true, ..empty_record(&self.0.settings) };
        self.0.write_record(&empty)?;
        self.0.update_record(|record| *record = empty)?;
        let mut state = lock(&self.0.state);
        (state.view, state.search) = (Err(Cause::Starting), Default::default());
        drop(state);
        self.update_view();
        Ok(())
    }

    fn drop_missing_disks(
        &self,
        view: &View,
        dry_run: bool,
        describe_loss: impl Fn(&[&str]) -> String,
    ) -> Result<Vec<String>, Error> {
        let (missing, name) = (view.missing_disks(), &view.report.name);
        if missing.is_empty() {
            return Ok(Vec::new());
        } else if self.0.settings.patterns().is_none() {
            let refusal = format!(
                "the agent did not make the volume group {name}, so it removes no disk from it. See \
                 what vgreduce --removemissing {name} would remove, and run that yourself"
            );
            return Err(Error::FailedPrecondition(refusal.into()));
        }
        let volumes = view.report.volumes.iter().filter(|(_, it)| !view.has_all_disks_of(it));
        let lost: Vec<_> = volumes.map(|(name, _)| name.as_str()).collect();
        let facts = vec![
            Cause::SomeDisksLost(self.0.name_disks(&missing)).to_string(),
            describe_loss(&lost),
        ];
        if !dry_run {
            lost.iter().try_for_each(|volume| self.0.deactivate(volume))?;
            self.run(view, "vgreduce", &strings(&["--removemissing", "--force", name]))?;
        }
        Ok(facts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_lost_only_if_every_disk_is_accounted_for() {
        let members =
            ["a", "b"].map(|id| KnownDisk { pv_uuid: id.into(), id: Some(VolumeId::new(id)) });
        let ids = |text: &str| Vec::from_iter(text.chars().map(VolumeId::new));
        // The attached disks, and the blank ones among them.
        let cases = [
            ("ab", "ab", Loss::SameDisksAreBlank),
            ("xy", "xy", Loss::ReplacedByBlankDisks),
            ("", "", Loss::NotProven),
            ("a", "a", Loss::NotProven),
            ("x", "x", Loss::NotProven),
            ("ab", "a", Loss::NotProven),
            ("ax", "ax", Loss::NotProven),
            ("axy", "xy", Loss::NotProven),
        ];
        for (attached, blank, expected) in cases {
            assert_eq!(judge_loss(&members, &ids(attached), &ids(blank)), expected, "{attached}");
        }
    }
}
