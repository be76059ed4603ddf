//! Copies volumes while they are being written to.
//!
//! 1. Freeze for a moment, to match the trace of the writes with the device's count of them.
//! 2. Copy it all.
//! 3. Copy again what has been written since, in rounds, until those are short or get no shorter.
//! 4. Freeze, copy again until a round has no write in it, and thaw.
//!
//! A raw volume cannot be frozen, so its last round has to fall in a pause of its writer's.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::freeze::CopyAttempt;
use super::member::{Member, lift_limits, while_frozen};
use super::{Error, Volumes, limits};
use crate::backing::{self, Progress};
use crate::id::VolumeId;
use crate::latency::{DirtyMap, Unsettled, WriteWatch};
use crate::{crash, lock};

/// After a round this short, another would hardly shorten the freeze.
const SHORT_ROUND: Duration = Duration::from_millis(10);
/// The rounds end once this many in a row have not been a tenth shorter than the shortest.
const MAX_ROUNDS_WITHOUT_GAIN: u32 = 3;
/// How long to look for a moment with no write under way, before a filesystem is frozen to get one.
const PAUSE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long the last rounds may go on if that keeps a filesystem frozen.
const FROZEN_PATIENCE: Duration = Duration::from_millis(250);
/// The same if one atomic step can take their place.
const REFLINK_PATIENCE: Duration = Duration::from_secs(1);
/// However slow the machine, these times allow this many tries.
const MIN_TRIES: u32 = 10;
/// A report can be a moment late, behind one that another processor is still writing.
const MAX_TIMES_INCOMPLETE: u32 = 100;
/// For a volume that cannot be frozen. Together they span several of the scheduler's ticks.
const CALIBRATIONS: u32 = 50;
const CALIBRATION_INTERVAL: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// A live copy that gave up is not tried again until this many times its duration has passed.
const BACK_OFF_FACTOR: u32 = 10;

/// Callers retry for ever. For each copy, until when that must not cost another live one, and why.
#[derive(Default)]
pub(super) struct FailedLiveCopies(Mutex<HashMap<VolumeId, (Instant, String)>>);

struct LiveCopy<'m, 'a> {
    members: &'m [Member<'a>],
    watched: Vec<(&'m Member<'a>, WriteWatch)>,
    attempt: Option<CopyAttempt>,
    /// Why it has failed with [`Error::Torn`].
    unsettled: Cell<Unsettled>,
}

/// The inner error says why it cannot be done this way. The drafts are then empty.
pub(super) fn copy(
    members: &[Member<'_>],
    copy_id: &VolumeId,
    progress: &Progress,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Result<(), String>, Error> {
    let (Volumes { freezer, registry, failed_live_copies: failed, .. }, began) =
        (members[0].request.volume.shared, Instant::now());
    lock(&failed.0).retain(|_, (until, _)| *until > began);
    if let Some((_, why)) = lock(&failed.0).get(copy_id) {
        return Ok(Err(format!("{why}, at a recent try")));
    }
    let attached = members.iter().filter_map(|it| Some((it, it.storage.as_ref()?)));
    let watch = |(member, storage)| anyhow::Ok((member, registry.tracer.watch_writes(storage)?));
    let watched = match attached.map(watch).collect() {
        Ok(watched) => watched,
        Err(why) => return Ok(Err(format!("{why:#}"))),
    };
    let attempt = freezer.check_copy_can_succeed(copy_id, members, true)?;
    let live = LiveCopy { members, watched, attempt, unsettled: Unsettled::Busy.into() };
    match live.run(progress, &|| is_wanted() && !freezer.is_stopping()) {
        Err(Error::Torn) => {}
        Err(_) if freezer.is_stopping() => return Err(Error::Stopping),
        result => return result.map(Ok),
    }
    members.iter().try_for_each(|it| it.request.draft.clear())?;
    let (until, why) = (Instant::now() + began.elapsed() * BACK_OFF_FACTOR, live.unsettled.get());
    lock(&failed.0).insert(copy_id.clone(), (until, why.to_string()));
    Ok(Err(why.to_string()))
}

impl<'a> LiveCopy<'_, 'a> {
    fn run(&self, progress: &Progress, may_continue: &dyn Fn() -> bool) -> Result<(), Error> {
        let unwatched = self.members.iter().filter(|it| it.storage.is_none());
        let counts = || Vec::from_iter(unwatched.clone().map(Member::write_count));
        let counts_before = counts();
        // What comes later is in the maps, and what came before is in the first pass.
        let lifted = lift_limits(self.members);
        self.watched
            .iter()
            .try_for_each(|(member, watch)| self.calibrate(member, watch, may_continue))?;
        drop(lifted);
        for member in self.members {
            let request = member.request;
            // The first pass is long, so the limits stay unless they would slow the pass itself.
            let is_slowed = request.source.is_device()? && limits::bind_the_agent();
            let _lifted = is_slowed.then(|| limits::lift(member.staged.as_ref()));
            request.draft.copy_live(request.source, progress, may_continue)?;
        }
        let _lifted = lift_limits(self.members);
        let (rounds, last_round) = repeat_until_short(|| {
            self.copy_again(&self.take_dirty_maps(may_continue)?, may_continue)
        })?;
        crash::point("copy.caught_up");
        if let Some(attempt) = &self.attempt {
            attempt.check_round_fits(last_round)?;
        }
        let began = Instant::now();
        while_frozen(
            self.members,
            self.attempt.as_ref(),
            may_continue,
            &|unfrozen, may_continue| self.copy_until_quiet(unfrozen, may_continue),
        )?;
        if counts_before.contains(&None) || counts() != counts_before {
            return Err(Error::Torn);
        }
        let frozen_ms = self.attempt.as_ref().map_or(0, |_| began.elapsed().as_millis());
        for (Member { request, .. }, _) in &self.watched {
            tracing::info!(volume_id = %request.volume.id, rounds, frozen_ms, "copied live");
        }
        Ok(())
    }

    fn calibrate(
        &self,
        member: &Member<'a>,
        watch: &WriteWatch,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        let once = |patience, may_continue: &dyn Fn() -> bool| {
            repeat_for(patience, may_continue, || Ok(watch.calibrate().ok()))
        };
        if member.mount.is_some() {
            return self.freeze_briefly(member, may_continue, |it| once(FROZEN_PATIENCE, it));
        }
        (0..CALIBRATIONS).try_for_each(|_| {
            thread::sleep(CALIBRATION_INTERVAL);
            once(self.patience(), may_continue)
        })
    }

    /// Syncs each source, and takes its map.
    fn take_dirty_maps(&self, may_continue: &dyn Fn() -> bool) -> Result<Vec<DirtyMap>, Error> {
        let take = |(member, watch): &(&Member<'a>, WriteWatch)| {
            member.sync()?;
            if member.mount.is_none() {
                return self.take_dirty_map(watch, self.patience(), may_continue);
            }
            match self.take_dirty_map(watch, PAUSE_TIMEOUT, may_continue) {
                Err(Error::Torn) if self.unsettled.get() == Unsettled::Busy => {
                    self.freeze_briefly(member, may_continue, |it| {
                        self.take_dirty_map(watch, FROZEN_PATIENCE, it)
                    })
                }
                taken => taken,
            }
        };
        self.watched.iter().map(take).collect()
    }

    /// Gives `look` a moment with no write under way.
    fn freeze_briefly<T>(
        &self,
        member: &Member<'a>,
        may_continue: &dyn Fn() -> bool,
        look: impl Fn(&dyn Fn() -> bool) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (alone, seen) = (std::slice::from_ref(member), Cell::new(None));
        // The freeze has to write out whatever was cached during the last sync.
        repeat_until_short(|| Ok(member.sync()?))?;
        while_frozen(alone, self.attempt.as_ref(), may_continue, &|_, may_continue| {
            look(may_continue).map(|it| seen.set(Some(it)))
        })?;
        seen.take().ok_or(Error::Torn)
    }

    fn take_dirty_map(
        &self,
        watch: &WriteWatch,
        patience: Duration,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<DirtyMap, Error> {
        let mut times_incomplete = 0;
        repeat_for(patience, may_continue, || {
            let taken = watch.take_dirty().inspect_err(|&why| self.unsettled.set(why));
            times_incomplete += u32::from(matches!(taken, Err(Unsettled::Incomplete)));
            if times_incomplete < MAX_TIMES_INCOMPLETE { Ok(taken.ok()) } else { Err(Error::Torn) }
        })
    }

    /// Once no map has anything, each copy equals its source at an instant between the last two
    /// rounds, and that instant is the same for all.
    fn copy_until_quiet(
        &self,
        unfrozen: &[&Member<'_>],
        may_continue: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        let patience = if self.attempt.is_some() { FROZEN_PATIENCE } else { self.patience() };
        repeat_for(patience, may_continue, || {
            // One device's cache may hold a write while a later one to another has reached its storage.
            if self.members.len() > 1 {
                unfrozen.iter().try_for_each(|it| it.flush_device())?;
            }
            // dm-crypt may have passed on only a part of a write.
            let are_idle = unfrozen.iter().all(|it| it.write_count().is_some());
            let take =
                |(_, watch): &(_, WriteWatch)| self.take_dirty_map(watch, patience, may_continue);
            let maps = self.watched.iter().map(take).collect::<Result<Vec<_>, _>>()?;
            self.unsettled.set(Unsettled::Busy);
            self.copy_again(&maps, may_continue)?;
            Ok((are_idle && maps.iter().all(DirtyMap::is_empty)).then_some(()))
        })
    }

    fn copy_again(&self, maps: &[DirtyMap], may_continue: &dyn Fn() -> bool) -> Result<(), Error> {
        for ((member, _), dirty) in self.watched.iter().zip(maps).filter(|(_, it)| !it.is_empty()) {
            member.request.draft.copy_again(member.request.source, dirty, may_continue)?;
        }
        Ok(())
    }

    /// How long to wait for a raw volume's writer to pause.
    fn patience(&self) -> Duration {
        let limits = self.members.iter().filter_map(|it| it.request.volume.named_pool);
        match self.members.iter().all(|it| it.request.draft.shares_blocks()) {
            true => REFLINK_PATIENCE,
            false => limits.map(|pool| pool.freeze_limit).min().unwrap_or_default(),
        }
    }
}

/// Each round has to do what piled up during the one before. Returns their number, and how long the
/// last took. The next would take about as long.
fn repeat_until_short(round: impl Fn() -> Result<(), Error>) -> Result<(u32, Duration), Error> {
    let (mut shortest, mut rounds, mut last_with_gain) = (Duration::MAX, 0, 0);
    loop {
        let began = Instant::now();
        round()?;
        let took = began.elapsed();
        rounds += 1;
        if took < shortest / 10 * 9 {
            (shortest, last_with_gain) = (took, rounds);
        }
        if took < SHORT_ROUND || rounds - last_with_gain == MAX_ROUNDS_WITHOUT_GAIN {
            return Ok((rounds, took));
        }
    }
}

/// Fails with [`Error::Torn`] if no try gives anything. The first may be long, and does not count.
fn repeat_for<T>(
    patience: Duration,
    may_continue: &dyn Fn() -> bool,
    mut try_once: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    let (mut tries, mut began) = (0, None);
    while may_continue() {
        if let Some(result) = try_once()? {
            return Ok(result);
        }
        tries += 1;
        if began.get_or_insert_with(Instant::now).elapsed() > patience && tries >= MIN_TRIES {
            return Err(Error::Torn);
        }
        if tries > 1 {
            thread::sleep(POLL_INTERVAL);
        }
    }
    Err(backing::Error::CopyStopped.into())
}
