//! Shares out a fixed amount, such as of memory, among the tools that run at once.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::lock;

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Budget {
    total: u64,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    taken: u64,
    /// In order, so that small shares cannot keep a large one waiting for ever.
    waiting: VecDeque<ThreadId>,
}

/// Goes back to its budget when it is dropped.
pub struct Share<'a>(&'a Budget, u64);

impl Budget {
    pub const fn new(total: u64) -> Self {
        let state = Mutex::new(State { taken: 0, waiting: VecDeque::new() });
        Self { total, state, changed: Condvar::new() }
    }

    /// Waits for `amount`, or for the whole budget if that is less. `None` after a minute.
    pub fn take(&self, amount: u64) -> Option<Share<'_>> {
        let (amount, me) = (amount.min(self.total), thread::current().id());
        let mut state = lock(&self.state);
        state.waiting.push_back(me);
        let must_wait = |it: &mut State| it.waiting[0] != me || it.taken + amount > self.total;
        let waited = self.changed.wait_timeout_while(state, TIMEOUT, must_wait);
        let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiting.retain(|id| *id != me);
        self.changed.notify_all();
        (!wait.timed_out()).then(|| {
            state.taken += amount;
            Share(self, amount)
        })
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).taken -= self.1;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_larger_than_the_budget_gets_its_turn_alone() {
        let (budget, order) = (Budget::new(10), Mutex::new(Vec::new()));
        let first = budget.take(4);
        thread::scope(|scope| {
            for (index, amount) in [99, 1].into_iter().enumerate() {
                let (budget, order) = (&budget, &order);
                scope.spawn(move || {
                    let _share = budget.take(amount);
                    let taken = lock(&budget.state).taken;
                    lock(order).push(taken);
                });
                while lock(&budget.state).waiting.len() <= index {
                    thread::yield_now();
                }
            }
            drop(first);
        });
        assert_eq!(*lock(&order), [10, 1]);
    }
}
