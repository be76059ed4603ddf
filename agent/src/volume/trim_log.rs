//! What each volume used after its last trim, which tells whether another trim is worthwhile.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::backing::PoolEntry;
use crate::filesystem::Usage;
use crate::id::VolumeId;
use crate::lock;
use crate::mount::OpenMount;

#[derive(Default)]
pub struct TrimLog(Mutex<HashMap<VolumeId, SpaceUse>>);

/// The bytes allocated to a volume in its pool, and the bytes that its filesystem reports as used.
/// They differ: a journal is allocated but not counted as used, and fallocated blocks are the reverse.
#[derive(Clone, Copy, Default)]
pub struct SpaceUse {
    allocated: u64,
    used: u64,
}

impl SpaceUse {
    pub fn of(entry: &PoolEntry, mount: &OpenMount) -> Self {
        Self { allocated: entry.allocated, used: Usage::of(mount).map_or(0, |it| it.used_bytes) }
    }
}

impl TrimLog {
    /// The most that a trim could free: what has been written or deleted since the last one.
    pub fn possible_gain(&self, id: &VolumeId, now: SpaceUse) -> u64 {
        let last = lock(&self.0).get(id).copied().unwrap_or_default();
        now.allocated.saturating_sub(last.allocated) + last.used.saturating_sub(now.used)
    }

    pub fn record(&self, id: &VolumeId, after_trim: SpaceUse) {
        lock(&self.0).insert(id.clone(), after_trim);
    }

    pub(super) fn forget(&self, id: &VolumeId) {
        lock(&self.0).remove(id);
    }
}
