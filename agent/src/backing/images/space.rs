//! The pool's accounting: a reserve that stays free, and a limit on overcommit.

use std::{fs, mem};

use super::image::sizes;
use super::{Entry, Error, Index, MAX_ENTRIES, Pool};
use crate::daemon::config::Reserve;
use crate::id::{Kind, VolumeId};
use crate::lock;
use crate::sys::{Doing, Failure};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Space {
    pub total: u64,
    pub free: u64,
    /// With ext4's reserved blocks, which a loop device may use because it writes as root.
    pub free_for_root: u64,
    pub is_read_only: bool,
    pub reserve: u64,
    pub overcommit: f64,
    /// The sizes of all volumes, and the data in all snapshots.
    pub provisioned: u64,
    /// What files other than the images take. It is measured only where there is no overcommit.
    pub taken_by_others: u64,
    pub volumes: usize,
    pub snapshots: usize,
}

impl Space {
    /// What may still be written.
    pub fn spare(&self) -> u64 {
        self.free.saturating_sub(self.reserve)
    }

    /// The largest sparse volume that can be made. Other users of the filesystem lower it too.
    pub fn available(&self) -> u64 {
        let scaled = |bytes: u64| (bytes as f64 * self.overcommit) as u64;
        let holds = self.total.saturating_sub(self.reserve).saturating_sub(self.taken_by_others);
        let unpromised = scaled(holds).saturating_sub(self.provisioned);
        if self.is_read_only { 0 } else { whole_mebibytes(unpromised.min(scaled(self.spare()))) }
    }

    pub fn available_preallocated(&self) -> u64 {
        self.available().min(whole_mebibytes(self.writable()))
    }

    /// The filesystem needs a little of what is spare for an image's extents and its record.
    fn writable(&self) -> u64 {
        self.spare().saturating_sub(self.spare() / 256 + (64 << 10))
    }

    /// Under a twentieth of the pool is left above the reserve.
    pub fn is_nearly_full(&self) -> bool {
        self.spare() < self.total / 20
    }

    /// Under a tenth is left, so space that volumes no longer use is worth taking back.
    pub fn is_low(&self) -> bool {
        self.spare() < self.total / 10
    }

    /// Writes to a sparse volume's holes fail, or are about to.
    pub fn is_full(&self) -> bool {
        self.free_for_root < 1 << 20
    }
}

fn whole_mebibytes(bytes: u64) -> u64 {
    bytes >> 20 << 20
}

/// What an operation adds to the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SpaceNeeded {
    pub provisioned: u64,
    /// What it will write or allocate at once.
    pub written: u64,
    pub entries: usize,
}

/// Counts a charge until it is dropped, so that two operations cannot both take the last room.
pub struct Reservation<'a>(&'a Pool, SpaceNeeded);

impl Reservation<'_> {
    /// Counts the entry in place of the charge, so that nobody sees both and is refused for it.
    pub(super) fn keep(&mut self, id: &VolumeId, entry: &Entry) {
        let mut index = lock(&self.0.index);
        index.entries.insert(id.clone(), Some(entry.clone()));
        index.release(mem::take(&mut self.1));
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        lock(&self.0.index).release(self.1);
    }
}

impl Pool {
    pub fn space(&self) -> Result<Space, Error> {
        self.check_present()?;
        let space = self.measure()?;
        Ok(lock(&self.index).count(space))
    }

    /// With no overcommit every promise must be kept, so what others have taken is not the pool's
    /// to promise.
    fn measure(&self) -> Result<Space, Failure> {
        if self.config.overcommit > 1.0 {
            return self.filesystem_space();
        }
        // Blocks that a copy shares would count twice, and hide as much of what others have taken.
        let skips_copies =
            self.is_on_system_filesystem() && self.features().is_ok_and(|it| it.reflink);
        let counts = |entry: &Entry| {
            !skips_copies || entry.record.source.is_none() || entry.record.preallocated
        };
        let index = lock(&self.index);
        let counted = index.entries.iter().filter(|(_, entry)| entry.as_ref().is_some_and(counts));
        let images: Vec<_> = counted.map(|(id, _)| self.image_path(id)).collect();
        drop(index);
        let held: u64 = images.iter().flat_map(fs::symlink_metadata).map(|it| sizes(&it).1).sum();
        let space = self.filesystem_space()?;
        let taken_by_others = space.total.saturating_sub(space.free).saturating_sub(held);
        Ok(Space { taken_by_others, ..space })
    }

    /// Without the ledger's part, which takes time for every entry.
    pub fn filesystem_space(&self) -> Result<Space, Failure> {
        let dir = &self.config.dir;
        let stat = rustix::fs::statfs(dir).doing(format_args!("measure {}", dir.display()))?;
        let bytes = |blocks: u64| blocks * stat.f_frsize as u64;
        let (total, free) = (bytes(stat.f_blocks), bytes(stat.f_bavail));
        // ext4 keeps 2% of its blocks, 4096 at most, even from root. Its 2% is of a total that
        // includes the metadata, which `f_blocks` leaves out, so this allows 2.5%.
        let free_for_root = match stat.f_type {
            libc::EXT4_SUPER_MAGIC => {
                bytes(stat.f_bfree.saturating_sub((stat.f_blocks / 40).min(4096))).max(free)
            }
            _ => free,
        };
        let is_read_only = stat.f_flags as u64 & libc::ST_RDONLY != 0;
        let reserve = match self.config.reserve {
            Reserve::Percent(percent) => (total as f64 * percent / 100.0) as u64,
            Reserve::Bytes(bytes) => bytes,
        };
        let overcommit = self.config.overcommit;
        Ok(Space {
            total,
            free,
            free_for_root,
            is_read_only,
            reserve,
            overcommit,
            ..Space::default()
        })
    }

    pub(super) fn reserve_space(&self, charge: SpaceNeeded) -> Result<Reservation<'_>, Error> {
        self.reserve_within(|| self.measure(), charge)
    }

    /// The ledger is not locked during `measure`, which may hang.
    fn reserve_within(
        &self,
        measure: impl FnOnce() -> Result<Space, Failure>,
        charge: SpaceNeeded,
    ) -> Result<Reservation<'_>, Error> {
        let released_before = lock(&self.index).released_bytes;
        let space = measure()?;
        let mut index = lock(&self.index);
        let space = index.count(space);
        // Work that has just ended may have taken its space after the measurement.
        let unseen = index.released_bytes.wrapping_sub(released_before);
        let unwritten = space.writable().saturating_sub(index.reserved.written + unseen);
        if charge.entries > 0 && index.entries.len() + index.reserved.entries >= MAX_ENTRIES {
            return Err(Error::TooMany);
        } else if space.is_read_only {
            return Err(Error::ReadOnly);
        } else if space.spare() == 0 {
            return Err(Error::Full);
        } else if charge.provisioned > space.available() {
            return Err(Error::NoRoom { needed: charge.provisioned, available: space.available() });
        } else if charge.written > unwritten {
            return Err(Error::NoRoom { needed: charge.written, available: unwritten });
        }
        index.reserved.provisioned += charge.provisioned;
        index.reserved.written += charge.written;
        index.reserved.entries += charge.entries;
        Ok(Reservation(self, charge))
    }
}

impl Index {
    fn release(&mut self, charge: SpaceNeeded) {
        self.reserved.provisioned -= charge.provisioned;
        self.reserved.written -= charge.written;
        self.reserved.entries -= charge.entries;
        self.released_bytes = self.released_bytes.wrapping_add(charge.written);
    }

    fn count(&self, mut space: Space) -> Space {
        space.provisioned = self.reserved.provisioned;
        for (id, entry) in &self.entries {
            let (count, bytes) = match id.kind() {
                Kind::Snapshot => (&mut space.snapshots, entry.as_ref().map(|it| it.allocated)),
                _ => (&mut space.volumes, entry.as_ref().map(|it| it.size)),
            };
            *count += 1;
            space.provisioned = space.provisioned.saturating_add(bytes.unwrap_or(0));
        }
        space
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backing::images::{Purpose, Record};

    const GIB: u64 = 1 << 30;

    fn empty_pool() -> Pool {
        Pool::new(&Default::default(), "/nowhere".as_ref(), false)
    }

    fn all_free() -> Result<Space, Failure> {
        Ok(Space { total: 10 * GIB, free: 10 * GIB, overcommit: 2.0, ..Space::default() })
    }

    #[test]
    fn room_taken_while_the_filesystem_is_measured_is_not_promised_again() {
        let (pool, charge) =
            (empty_pool(), SpaceNeeded { written: 6 * GIB, ..SpaceNeeded::default() });
        let first = pool.reserve_within(all_free, charge).unwrap();
        let outdated = || all_free().inspect(|_| drop(first));
        assert!(matches!(pool.reserve_within(outdated, charge), Err(Error::NoRoom { .. })));
        pool.reserve_within(all_free, charge).unwrap();
    }

    #[test]
    fn a_new_volume_is_counted_once_before_and_after_its_promise_is_kept() {
        let pool = empty_pool();
        let provisioned = || lock(&pool.index).count(Space::default()).provisioned;
        let charge = SpaceNeeded { provisioned: GIB, written: 0, entries: 1 };
        let mut reserve_space = pool.reserve_within(all_free, charge).unwrap();
        assert_eq!(provisioned(), GIB);

        let record = Record {
            name: "data".into(),
            created_unix_seconds: 0,
            size_bytes: GIB,
            sector_size: 512,
            preallocated: false,
            purpose: Purpose::Block,
            source: None,
            claim: None,
            history: Default::default(),
            pending_size_bytes: None,
        };
        let entry = Entry { record, size: GIB, allocated: 0 };
        reserve_space.keep(&VolumeId::for_pool_volume("data"), &entry);
        assert_eq!(provisioned(), GIB);
        drop(reserve_space);
        assert_eq!(provisioned(), GIB);
    }

    #[test]
    fn capacity_is_true_to_the_reserve_and_to_the_overcommit() {
        // Free and provisioned, then available, of 100 GiB with 10 reserved and an overcommit of 2.
        for (free, provisioned, available) in
            [(100, 0, 180), (100, 150, 30), (20, 50, 20), (10, 0, 0), (100, 200, 0)]
        {
            let (total, reserve, free, provisioned) =
                (100 * GIB, 10 * GIB, free * GIB, provisioned * GIB);
            let space =
                Space { total, free, reserve, overcommit: 2.0, provisioned, ..Space::default() };
            assert_eq!(space.available(), available * GIB);
            assert!(space.available_preallocated() <= space.spare().min(space.available()));
        }
    }
}
