//! One source of a live copy, and how to get a moment with no write to it under way.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use super::repeat;
use crate::backing::Draft;
use crate::latency::{DirtyMap, WriteWatch};
use crate::volume::freeze::CopyAttempt;
use crate::volume::member::{Member, while_frozen};
use crate::volume::{Error, limits};

/// How long to look for a pause in a filesystem's writes, before it is frozen to get one.
const PAUSE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long anything is tried again if that keeps a filesystem frozen.
pub(super) const FROZEN_PATIENCE: Duration = Duration::from_millis(250);
/// The count of a device that is not frozen may lag, so it is read this often. Together the
/// intervals span several of the scheduler's ticks.
const SAMPLES: u32 = 50;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct Watched<'m, 'a> {
    pub member: &'m Member<'a>,
    watch: WriteWatch,
    attempt: Option<&'m CopyAttempt>,
    /// How long to wait for a pause, if it cannot be frozen.
    patience: Duration,
    /// Its I/O limits stay, unless they would slow the copy's own reads.
    lifted_throughout: Option<limits::Lifted>,
    has_stalled: Cell<bool>,
}

impl<'m, 'a> Watched<'m, 'a> {
    /// `None` if it has no device, and so no writer.
    pub fn start(
        member: &'m Member<'a>,
        attempt: Option<&'m CopyAttempt>,
        patience: Duration,
    ) -> anyhow::Result<Option<Self>> {
        let (Some(storage), source) = (&member.storage, member.request.source) else {
            return Ok(None);
        };
        let tracer = &member.request.volume.shared.registry.tracer;
        let watch = tracer.watch_writes(storage, source.entry.size)?;
        let is_slowed = source.is_device()? && limits::bind_the_agent();
        let lifted_throughout = limits::lift(member.staged.as_ref().filter(|_| is_slowed));
        Ok(Some(Self {
            member,
            watch,
            attempt,
            patience,
            lifted_throughout,
            has_stalled: false.into(),
        }))
    }

    pub fn draft(&self) -> &dyn Draft {
        self.member.request.draft
    }

    pub fn is_mounted(&self) -> bool {
        self.member.mount.is_some()
    }

    pub fn has_lost_writes(&self) -> bool {
        self.watch.has_lost_writes()
    }

    /// Whether a freeze between rounds was so long that there should be no more of those.
    pub fn has_stalled_for_a_map(&self) -> bool {
        self.has_stalled.get()
    }

    /// Under a low limit, a sync or a freeze would last until the throttled writes were out.
    pub fn lift_limits(&self) -> Option<limits::Lifted> {
        limits::lift(self.member.staged.as_ref().filter(|_| self.lifted_throughout.is_none()))
    }

    pub fn calibrate(&self, may_continue: &dyn Fn() -> bool) -> Result<(), Error> {
        let once = |patience, may_continue: &dyn Fn() -> bool| {
            repeat::within(patience, may_continue, || Ok(self.watch.calibrate().then_some(())))
        };
        if self.is_mounted() {
            return self.freeze_briefly(may_continue, |it| once(FROZEN_PATIENCE, it)).map(drop);
        }
        (0..SAMPLES).try_for_each(|_| {
            thread::sleep(SAMPLE_INTERVAL);
            once(self.patience, may_continue)
        })
    }

    /// A count that lagged may have hidden a lost report from the last round, so the totals have to
    /// match again later.
    pub fn confirm_complete(&self, may_continue: &dyn Fn() -> bool) -> Result<(), Error> {
        if self.is_mounted() {
            return if self.has_lost_writes() { Err(Error::Torn) } else { Ok(()) };
        }
        for _ in 0..SAMPLES {
            thread::sleep(SAMPLE_INTERVAL);
            drop(self.watch.take_dirty());
        }
        self.take_map(self.patience, may_continue).map(drop)
    }

    pub fn sync_and_take_map(&self, may_continue: &dyn Fn() -> bool) -> Result<DirtyMap, Error> {
        let lifted = self.lift_limits();
        self.member.sync()?;
        drop(lifted);
        if !self.is_mounted() {
            return self.take_map(self.patience, may_continue);
        }
        match self.take_map(PAUSE_TIMEOUT, may_continue) {
            Err(Error::Torn) if !self.has_lost_writes() => {
                let (map, frozen) =
                    self.freeze_briefly(may_continue, |it| self.take_map(FROZEN_PATIENCE, it))?;
                self.has_stalled.set(frozen > FROZEN_PATIENCE);
                Ok(map)
            }
            taken => taken,
        }
    }

    pub fn take_map(
        &self,
        patience: Duration,
        may_continue: &dyn Fn() -> bool,
    ) -> Result<DirtyMap, Error> {
        repeat::within(patience, may_continue, || match self.watch.take_dirty() {
            None if self.has_lost_writes() => Err(Error::Torn),
            taken => Ok(taken),
        })
    }

    /// Also returns how long it was frozen.
    fn freeze_briefly<T>(
        &self,
        may_continue: &dyn Fn() -> bool,
        look: impl Fn(&dyn Fn() -> bool) -> Result<T, Error>,
    ) -> Result<(T, Duration), Error> {
        let _lifted = self.lift_limits();
        // The freeze has to write out whatever was cached during the last sync.
        repeat::until_short(|| Ok(self.member.sync().map(|()| may_continue())?))?;
        let (alone, began) = (std::slice::from_ref(self.member), Instant::now());
        let seen = while_frozen(alone, self.attempt, may_continue, &|_, it| look(it))?;
        Ok((seen, began.elapsed()))
    }
}
