//! The pool's accounting, and the wait for extents that are about to be zeroed.

use std::time::{Duration, Instant};

use super::error::Exhausted;
use super::{LvmPool, tags, zeroing};
use crate::backing::group::{Allocation, Change, Extents, View};
use crate::backing::{Error, Space};

/// Every `lvm` command reads all of the group's metadata, and slows down with its size.
pub(super) const MAX_ENTRIES: usize = 1000;
/// New volumes leave this much of the metadata area free, so that existing ones can still change.
const METADATA_RESERVE: u64 = 64 << 10;
/// Well within the 10 s that the provisioner and the resizer give a call.
const ZEROING_WAIT: Duration = Duration::from_secs(5);

impl LvmPool {
    pub(super) fn space_of(&self, view: &View) -> Space {
        let (report, index) = (&view.report, self.index());
        let is_ours =
            |name: &String| report.volumes[name].has_tag(tags::OURS) && name != zeroing::VOLUME;
        let provisioned =
            report.volumes.iter().filter(|(name, _)| is_ours(name)).map(|(_, it)| it.size).sum();
        let all_free = free_once_zeroed(view).count();
        let free =
            all_free.min(view.zeroed.count() + self.reserved_extents(view)) * report.extent_size;
        let snapshots = index.keys().filter(|id| id.is_snapshot()).count();
        Space {
            total: report.size(),
            free,
            free_for_root: free,
            is_read_only: self.check_can_add(view).is_err(),
            is_thick: true,
            reserve: self.reserved_extents(view) * report.extent_size,
            overcommit: 1.0,
            provisioned,
            zeroing: all_free * report.extent_size - free,
            taken_by_others: 0,
            volumes: index.len() - snapshots,
            snapshots,
        }
    }

    /// These are never given to a volume, and so are not zeroed either.
    pub(super) fn reserved_extents(&self, view: &View) -> u64 {
        self.reserve.of(view.report.size()).div_ceil(view.report.extent_size)
    }

    /// Fails if the group can have no more volumes, whatever their size.
    pub(super) fn check_can_add(&self, view: &View) -> Result<(), Error> {
        let report = &view.report;
        if !report.is_writable {
            Err(Exhausted::ReadOnly(report.name.clone()).into())
        } else if self.index().len() >= MAX_ENTRIES {
            Err(Error::TooMany(MAX_ENTRIES))
        } else if report.metadata_free < METADATA_RESERVE {
            Err(Exhausted::MetadataFull(report.name.clone()).into())
        } else {
            Ok(())
        }
    }

    /// Fails if the pool will not have room for `needed` bytes even when all is zeroed.
    pub(super) fn check_room(&self, view: &View, needed: u64) -> Result<(), Exhausted> {
        let space = self.space_of(view);
        match (space.free + space.zeroing).saturating_sub(space.reserve) {
            available if available < needed => Err(Exhausted::NoRoom { needed, available }),
            _ => Ok(()),
        }
    }

    /// Chooses zeroed extents for at least `needed` bytes and at most `limit`. They stay free for as
    /// long as the change lasts. Waits a little if zeroing will soon give room, or more stripes.
    pub(super) fn allocate(
        &self,
        needed: u64,
        limit: Option<u64>,
    ) -> Result<(Change<'_>, Allocation), Error> {
        let deadline = Instant::now() + ZEROING_WAIT;
        loop {
            let change = self.group.begin_change()?;
            let view = change.view()?;
            let (space, extent_size) = (self.space_of(&view), view.report.extent_size);
            let (wanted, most) =
                (needed.div_ceil(extent_size), limit.unwrap_or(u64::MAX) / extent_size);
            if wanted > most {
                return Err(Error::NoExtentsFit { needed, extent_size });
            }
            self.check_room(&view, wanted * extent_size)?;
            let above_reserve =
                (space.free + space.zeroing).saturating_sub(space.reserve) / extent_size;
            let allocate = |extents: &Extents| extents.allocate(wanted, most.min(above_reserve));
            let best = allocate(&free_once_zeroed(&view)).map_or(1, |it| it.stripes);
            let left = deadline.saturating_duration_since(Instant::now());
            match allocate(&view.zeroed) {
                Some(now) if now.stripes >= best || left.is_zero() => return Ok((change, now)),
                None if left.is_zero() => {
                    let (available, zeroing) = (space.free_above_reserve(), space.zeroing);
                    return Err(Exhausted::StillZeroing { needed, available, zeroing }.into());
                }
                _ => drop(change),
            }
            self.group.wait_for_change(Some(&view), left);
        }
    }
}

fn free_once_zeroed(view: &View) -> Extents {
    let in_progress = view.report.volumes.get(zeroing::VOLUME).filter(|it| it.has_tag(tags::OURS));
    view.report.free.union(&in_progress.map(|it| it.extents.clone()).unwrap_or_default())
}
