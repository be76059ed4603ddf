//! Copies volumes while they are being written to.
//!
//! 1. Freeze for a moment, to match the trace of the writes with the device's count of them.
//! 2. Copy it all.
//! 3. Copy again what has been written since, in rounds, until those are short or get no shorter.
//! 4. Freeze, copy again until a round has no write in it, and thaw.
//!
//! A raw volume cannot be frozen, so its last round has to fall in a pause of its writer's.

mod back_off;
mod repeat;
mod watched;

use std::cell::Cell;
use std::time::{Duration, Instant};

pub(super) use self::back_off::FailedLiveCopies;
use self::watched::{FROZEN_PATIENCE, Watched};
use super::freeze::CopyAttempt;
use super::member::{Member, while_frozen};
use super::{Error, Volumes};
use crate::backing::Progress;
use crate::crash;
use crate::id::VolumeId;
use crate::latency::DirtyMap;
use crate::store::unix_seconds;

/// How long to wait for a raw volume's writer to pause, if one atomic step can be taken instead.
const REFLINK_PATIENCE: Duration = Duration::from_secs(1);

/// Why a copy has to be made in one pass.
pub(super) struct Fallback {
    pub why: String,
    /// The drafts must be cleared first.
    pub has_copied: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
enum GaveUp {
    #[error("its writes never paused")]
    NoPause,
    #[error("it is written to about as fast as it can be copied")]
    Outrun,
    #[error("the trace lacks writes that the device has counted")]
    TraceIncomplete,
}

struct LiveCopy<'m, 'a> {
    members: &'m [Member<'a>],
    watched: Vec<Watched<'m, 'a>>,
    /// `None` if nothing is mounted.
    attempt: Option<&'m CopyAttempt>,
    is_outrun: Cell<bool>,
}

/// Returns the time of the copies in Unix seconds, if they were made.
pub(super) fn copy(
    members: &[Member<'_>],
    copy_id: &VolumeId,
    progress: &Progress,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Result<u64, Fallback>, Error> {
    let Volumes { freezer, failed_live_copies, .. } = members[0].request.volume.shared;
    let not_begun = |why| Ok(Err(Fallback { why, has_copied: false }));
    if let Some(why) = failed_live_copies.recent(copy_id) {
        return not_begun(format!("{why}, at a recent try"));
    }
    let attempt = freezer.check_copy_can_succeed(copy_id, members, true)?;
    let (attempt, patience) = (attempt.as_ref(), patience_for_a_pause(members));
    let watched = members.iter().filter_map(|it| Watched::start(it, attempt, patience).transpose());
    let live = match watched.collect() {
        Ok(watched) => LiveCopy { members, watched, attempt, is_outrun: false.into() },
        Err(why) => return not_begun(format!("{why:#}")),
    };
    let may_continue = || {
        progress.note_activity();
        is_wanted() && !freezer.is_stopping()
    };
    let began = Instant::now();
    match live.run(progress, &may_continue) {
        Err(Error::Torn) => {}
        Err(_) if freezer.is_stopping() => return Err(Error::Stopping),
        result => return result.map(Ok),
    }
    let why = live.why_it_gave_up();
    failed_live_copies.add(copy_id, why, began.elapsed());
    // One pass would need a far longer pause.
    let needs_pause = |it: &Watched<'_, '_>| !it.is_mounted() && !it.draft().shares_blocks();
    if why == GaveUp::NoPause && live.watched.iter().any(needs_pause) {
        return Err(Error::Torn);
    }
    Ok(Err(Fallback { why: why.to_string(), has_copied: true }))
}

fn patience_for_a_pause(members: &[Member<'_>]) -> Duration {
    let pools = members.iter().filter_map(|it| it.request.volume.named_pool);
    match members.iter().all(|it| it.request.draft.shares_blocks()) {
        true => REFLINK_PATIENCE,
        false => pools.map(|pool| pool.freeze_limit).min().unwrap_or_default(),
    }
}

impl LiveCopy<'_, '_> {
    /// Returns the time of the copies. Fails with [`Error::Torn`] if it gives up.
    fn run(&self, progress: &Progress, may_continue: &dyn Fn() -> bool) -> Result<u64, Error> {
        let unwatched = self.members.iter().filter(|it| it.storage.is_none());
        let counts = || Vec::from_iter(unwatched.clone().map(Member::write_count));
        let counts_before = counts();
        // What comes later is in the maps, and what came before is in the first pass.
        self.watched.iter().try_for_each(|it| it.calibrate(may_continue))?;
        for Member { request, .. } in self.members {
            request.draft.copy_live(request.source, progress, may_continue)?;
        }
        let rounds = self.catch_up(may_continue)?;
        crash::point("copy.caught_up");

        let (time, frozen) = self.finish(may_continue)?;
        self.watched.iter().try_for_each(|it| it.confirm_complete(may_continue))?;
        if counts_before.contains(&None) || counts() != counts_before {
            return Err(Error::Torn);
        }
        for watched in &self.watched {
            let (volume_id, frozen_ms) = (watched.member.request.volume.id, frozen.as_millis());
            tracing::info!(%volume_id, rounds, frozen_ms, "copied live");
        }
        Ok(time)
    }

    /// Returns the number of rounds.
    fn catch_up(&self, may_continue: &dyn Fn() -> bool) -> Result<u32, Error> {
        let mut is_too_long = false;
        let rounds = repeat::until_short(|| {
            let maps = self.watched.iter().map(|it| it.sync_and_take_map(may_continue));
            let (maps, began) = (maps.collect::<Result<Vec<_>, _>>()?, Instant::now());
            self.copy_again(&maps, may_continue)?;
            // The next may take as long, and so could not be the last.
            is_too_long = self.attempt.is_some_and(|it| began.elapsed() > it.limit);
            Ok(is_too_long || !self.watched.iter().any(Watched::has_stalled_for_a_map))
        })?;
        self.is_outrun.set(is_too_long);
        if is_too_long { Err(Error::Torn) } else { Ok(rounds) }
    }

    /// Returns the time of the copies, and how long the filesystems were frozen.
    fn finish(&self, may_continue: &dyn Fn() -> bool) -> Result<(u64, Duration), Error> {
        let lifted =
            self.attempt.map(|_| Vec::from_iter(self.watched.iter().map(Watched::lift_limits)));
        let began = Instant::now();
        let time =
            while_frozen(self.members, self.attempt, may_continue, &|unfrozen, may_continue| {
                self.copy_until_quiet(unfrozen, may_continue)
            })?;
        Ok((time, lifted.map_or(Duration::ZERO, |_| began.elapsed())))
    }

    /// Once no map has anything, each copy equals its source at an instant between the last two
    /// rounds, and that instant is the same for all. Returns its time.
    fn copy_until_quiet(
        &self,
        unfrozen: &[&Member<'_>],
        may_continue: &dyn Fn() -> bool,
    ) -> Result<u64, Error> {
        let patience = self.attempt.map_or(patience_for_a_pause(self.members), |_| FROZEN_PATIENCE);
        repeat::within(patience, may_continue, || {
            let time = unix_seconds();
            // One device's cache may hold a write while a later one to another has reached its storage.
            if self.members.len() > 1 {
                unfrozen.iter().try_for_each(|it| it.flush_device())?;
            }
            // dm-crypt may have passed on only a part of a write.
            let are_idle = unfrozen.iter().all(|it| it.write_count().is_some());
            let maps = self.watched.iter().map(|it| it.take_map(patience, may_continue));
            let maps = maps.collect::<Result<Vec<_>, _>>()?;
            self.copy_again(&maps, may_continue)?;
            Ok((are_idle && maps.iter().all(DirtyMap::is_empty)).then_some(time))
        })
    }

    fn copy_again(&self, maps: &[DirtyMap], may_continue: &dyn Fn() -> bool) -> Result<(), Error> {
        for (watched, dirty) in self.watched.iter().zip(maps).filter(|(_, it)| !it.is_empty()) {
            watched.draft().copy_again(watched.member.request.source, dirty, may_continue)?;
        }
        Ok(())
    }

    fn why_it_gave_up(&self) -> GaveUp {
        if self.watched.iter().any(Watched::has_lost_writes) {
            GaveUp::TraceIncomplete
        } else if self.is_outrun.get() {
            GaveUp::Outrun
        } else {
            GaveUp::NoPause
        }
    }
}
