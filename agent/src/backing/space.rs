//! A pool's space, and how much of it can be given to new volumes.

/// The free space that a pool leaves alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reserve {
    Percent(f64),
    Bytes(u64),
}

impl Reserve {
    /// In bytes, for a pool of `total` bytes.
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Percent(percent) => (total as f64 * percent / 100.0) as u64,
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Space {
    pub total: u64,
    pub free: u64,
    /// The free space with ext4's reserved blocks, which a loop device may use because it writes as root.
    pub free_for_root: u64,
    /// What no volume has, and is not free until it has been zeroed.
    pub zeroing: u64,
    /// It takes no new volumes.
    pub is_read_only: bool,
    /// Every volume has all its space, and takes none beyond its size.
    pub is_thick: bool,
    pub reserve: u64,
    pub overcommit: f64,
    /// The sizes of all volumes, and the data in all snapshots.
    pub provisioned: u64,
    /// What anything but the pool takes of its storage. It is measured only where there is no overcommit.
    pub taken_by_others: u64,
    pub volumes: usize,
    pub snapshots: usize,
}

impl Space {
    pub fn free_above_reserve(&self) -> u64 {
        self.free.saturating_sub(self.reserve)
    }

    /// The largest sparse volume that can be made. Other users of the filesystem lower it too.
    pub fn available(&self) -> u64 {
        let scaled = |bytes: u64| (bytes as f64 * self.overcommit) as u64;
        let holds = self.total.saturating_sub(self.reserve).saturating_sub(self.taken_by_others);
        let unprovisioned = scaled(holds).saturating_sub(self.provisioned);
        if self.is_read_only {
            0
        } else {
            whole_mebibytes(unprovisioned.min(scaled(self.free_above_reserve())))
        }
    }

    pub fn available_preallocated(&self) -> u64 {
        let free = if self.is_thick { self.free } else { self.free_for_data() };
        self.available().min(whole_mebibytes(free))
    }

    /// The free space above the reserve, less the little that a volume's own metadata takes.
    pub(super) fn free_for_data(&self) -> u64 {
        self.free_above_reserve().saturating_sub(self.free_above_reserve() / 256 + (64 << 10))
    }

    /// Under a twentieth of the pool is left above the reserve.
    pub fn is_nearly_full(&self) -> bool {
        self.free_above_reserve() < self.total / 20
    }

    /// Under a tenth is left, so space that volumes no longer use is worth taking back.
    pub fn needs_trim(&self) -> bool {
        self.free_above_reserve() < self.total / 10
    }

    /// Writes to a sparse volume's holes fail, or are about to.
    pub fn is_full(&self) -> bool {
        self.free_for_root < 1 << 20
    }
}

fn whole_mebibytes(bytes: u64) -> u64 {
    bytes >> 20 << 20
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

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
            assert!(
                space.available_preallocated() <= space.free_above_reserve().min(space.available())
            );
        }
    }
}
