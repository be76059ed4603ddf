//! When an action may be tried again, and when a problem is next due an Event.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use tokio::time::Instant;

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LAST_DELAY: Duration = Duration::from_secs(60);

/// Each kind has a watch of its own, so for a moment they can disagree and show a false problem.
const SETTLE: Duration = Duration::from_secs(2);
/// The API server keeps an Event for an hour.
const REPEAT: Duration = Duration::from_secs(30 * 60);

/// An action that succeeded is delayed too: a full node's provisioner undoes each placement.
#[derive(Default)]
pub struct Attempts {
    hasher: RandomState,
    last: HashMap<u64, Attempt>,
}

struct Attempt {
    at: Instant,
    delay: Duration,
    has_succeeded: bool,
}

impl Attempts {
    pub fn is_due(&self, action: impl Hash, now: Instant) -> bool {
        self.last.get(&self.hasher.hash_one(action)).is_none_or(|last| now >= last.at + last.delay)
    }

    /// Returns whether this is the action's first success.
    pub fn record(&mut self, action: impl Hash, succeeded: bool, now: Instant) -> bool {
        let first = Attempt { at: now, delay: FIRST_DELAY / 2, has_succeeded: false };
        let last = self.last.entry(self.hasher.hash_one(action)).or_insert(first);
        let is_first_success = succeeded && !last.has_succeeded;
        (last.at, last.delay) = (now, LAST_DELAY.min(2 * last.delay));
        last.has_succeeded |= succeeded;
        is_first_success
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.last.retain(|_, last| now < last.at + 5 * LAST_DELAY);
    }
}

#[derive(Default)]
pub struct Reports {
    hasher: RandomState,
    due: HashMap<u64, Instant>,
}

impl Reports {
    /// Takes all of the present problems, and returns those to post now.
    pub fn take_due<'a, P: Hash>(
        &mut self,
        problems: &'a [P],
        limit: usize,
        now: Instant,
    ) -> Vec<&'a P> {
        let (before, mut taken) = (std::mem::take(&mut self.due), Vec::new());
        for problem in problems {
            let hash = self.hasher.hash_one(problem);
            let mut due = before.get(&hash).copied().unwrap_or(now + SETTLE);
            if due <= now && taken.len() < limit {
                taken.push(problem);
                due = now + REPEAT;
            }
            self.due.insert(hash, due);
        }
        taken
    }

    /// For an Event that could not be posted.
    pub fn retry(&mut self, problem: &impl Hash, now: Instant) {
        self.due.insert(self.hasher.hash_one(problem), now + LAST_DELAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_action_waits_ever_longer_and_is_announced_once() {
        let (mut attempts, mut now) = (Attempts::default(), Instant::now());
        assert!(!attempts.record("place", false, now));
        for (index, millis) in
            [250, 500, 1000, 2000, 4000, 8000, 16000, 32000, 60000, 60000].into_iter().enumerate()
        {
            now += Duration::from_millis(millis - 1);
            assert!(!attempts.is_due("place", now) && attempts.is_due("delete", now));
            now += Duration::from_millis(1);
            assert!(attempts.is_due("place", now));
            assert_eq!(attempts.record("place", true, now), index == 0);
        }
        attempts.forget_old(now + 5 * LAST_DELAY);
        assert!(attempts.last.is_empty());
    }

    #[test]
    fn a_problem_is_posted_once_it_has_lasted_and_again_before_its_event_expires() {
        let (mut reports, start) = (Reports::default(), Instant::now());
        let mut at = |seconds, problems: &[char]| -> String {
            reports
                .take_due(problems, 2, start + Duration::from_secs(seconds))
                .into_iter()
                .collect()
        };
        assert_eq!(at(0, &['a', 'b', 'c', 'd']), "");
        assert_eq!(at(1, &['a', 'b', 'c']), "");
        assert_eq!(at(2, &['a', 'b', 'c', 'd']), "ab");
        assert_eq!(at(3, &['a', 'b', 'c', 'd']), "c");
        assert_eq!(at(1801, &['a']), "");
        assert_eq!(at(1802, &['a']), "a");
    }
}
