//! Callers retry for ever, and a live copy that gives up may have copied a whole volume. So the
//! next one for the same request has to wait, and longer each time.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::GaveUp;
use crate::id::VolumeId;
use crate::lock;

/// The first wait is this many times as long as the copy had run.
const FIRST_FACTOR: u32 = 10;
/// A request that has not come again for this long after its wait is forgotten.
const MEMORY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct FailedLiveCopies(Mutex<HashMap<VolumeId, Failed>>);

struct Failed {
    why: GaveUp,
    at: Instant,
    wait: Duration,
}

impl FailedLiveCopies {
    /// Why the last one gave up, if the next must still wait.
    pub(super) fn recent(&self, id: &VolumeId) -> Option<GaveUp> {
        lock(&self.0).get(id).filter(|it| it.at.elapsed() < it.wait).map(|it| it.why)
    }

    pub(super) fn add(&self, id: &VolumeId, why: GaveUp, took: Duration) {
        let mut all = lock(&self.0);
        all.retain(|_, it| it.at.elapsed() < it.wait + MEMORY);
        let wait = all.get(id).map_or(Duration::ZERO, |it| it.wait * 2).max(took * FIRST_FACTOR);
        all.insert(id.clone(), Failed { why, at: Instant::now(), wait });
    }

    pub fn forget(&self, id: &VolumeId) {
        lock(&self.0).remove(id);
    }
}
