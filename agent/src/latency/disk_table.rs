//! The eBPF program's table of traced disks, which holds their histograms.
//!
//! A lookup in an array costs the program far less than one in a hash map. So a disk goes in the
//! array slot that its key chooses, and in the hash map only if that slot is taken.

use std::array;
use std::ops::Range;

use aya::maps::{Array, HashMap, Map, MapData, MapError};

use super::object::LinkedObject;

/// In the order of the kernel's numbers for them.
pub const OPERATIONS: [&str; 4] = ["read", "write", "flush", "discard"];
const BOUNDS: usize = 22;
const FIRST_BOUND_MICROSECONDS: u32 = 16;
const SLOTS: u64 = 256;

/// `struct traced_disk`: four words that describe it, and then each operation's `struct operation_stats`.
type TracedDisk = [u64; HEADER_WORDS + OPERATIONS.len() * OPERATION_WORDS];
const HEADER_WORDS: usize = 4;
const OPERATION_WORDS: usize = 2 + BOUNDS + 1;

/// The completed requests of one operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct OperationStats {
    pub nanoseconds: u64,
    pub errors: u64,
    counts: [u64; BOUNDS + 1],
}

pub type LatencyStats = [OperationStats; OPERATIONS.len()];

impl OperationStats {
    /// Each bucket's upper bound in seconds, and its own count.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = (0..BOUNDS).map(|index| f64::from(FIRST_BOUND_MICROSECONDS << index) / 1e6);
        bounds.chain([f64::INFINITY]).zip(self.counts)
    }
}

/// What is timed on a disk.
pub enum Timed {
    /// The requests to these sectors.
    Requests(Range<u64>),
    Bios,
}

pub struct DiskTable {
    slots: Array<MapData, TracedDisk>,
    /// For each slot, how many of its disks are in `more`.
    displaced: Array<MapData, u32>,
    more: HashMap<MapData, u64, TracedDisk>,
}

impl DiskTable {
    pub fn take_from(object: &mut LinkedObject<'_>) -> anyhow::Result<Self> {
        Ok(Self {
            slots: Map::Array(object.take_map("disk_slots")?).try_into()?,
            displaced: Map::Array(object.take_map("displaced")?).try_into()?,
            more: Map::HashMap(object.take_map("more_disks")?).try_into()?,
        })
    }

    /// Counts a disk's I/O, from zero.
    pub fn start(&mut self, key: u64, timed: &Timed) -> Result<(), MapError> {
        self.stop(key)?;
        let mut disk: TracedDisk = [0; _];
        disk[..HEADER_WORDS].copy_from_slice(&match timed {
            Timed::Requests(sectors) => [key, 0, sectors.start, sectors.end],
            Timed::Bios => [key, 1, 0, 0],
        });
        let slot = slot_of(key);
        if self.slots.get(&slot, 0)?[0] == 0 {
            return self.slots.set(slot, disk, 0);
        }
        self.more.insert(key, disk, 0)?;
        self.displaced.set(slot, self.displaced.get(&slot, 0)? + 1, 0)
    }

    pub fn stop(&mut self, key: u64) -> Result<(), MapError> {
        let slot = slot_of(key);
        if self.slots.get(&slot, 0)?[0] == key {
            self.slots.set(slot, [0; _], 0)?;
        } else if self.more.remove(&key).is_ok() {
            self.displaced.set(slot, self.displaced.get(&slot, 0)?.saturating_sub(1), 0)?;
        }
        Ok(())
    }

    /// The sum over these disks.
    pub fn read(&self, keys: &[u64]) -> Option<LatencyStats> {
        let each = keys.iter().filter_map(|&key| self.find(key));
        let sum = each.reduce(|a, b| array::from_fn(|word| a[word].wrapping_add(b[word])))?;
        Some(array::from_fn(|operation| {
            let words = &sum[HEADER_WORDS + operation * OPERATION_WORDS..];
            let counts = array::from_fn(|bucket| words[2 + bucket]);
            OperationStats { nanoseconds: words[0], errors: words[1], counts }
        }))
    }

    fn find(&self, key: u64) -> Option<TracedDisk> {
        let in_slot = self.slots.get(&slot_of(key), 0).ok().filter(|disk| disk[0] == key);
        in_slot.or_else(|| self.more.get(&key, 0).ok())
    }
}

fn slot_of(key: u64) -> u32 {
    (key % SLOTS) as u32
}
