//! The writes that have been reported for one device, and whether they are all of them.
//!
//! Each `counted` is the device's own count of written sectors, read while it had no write under way.
//! A write can be reported and not yet be under way. The count is then behind the reports.

use super::dirty_map::DirtyMap;

const SECTOR_BYTES: u64 = 512;

pub struct Reported {
    pub sectors: u64,
    /// The map lacks a write, and always will.
    pub has_lost_writes: bool,
    dirty: DirtyMap,
    /// The sectors that the device had counted before the reports began.
    head_start: Option<i64>,
}

impl Reported {
    pub fn new(size: u64) -> Self {
        Self { sectors: 0, has_lost_writes: false, dirty: DirtyMap::new(size), head_start: None }
    }

    pub fn add(&mut self, first_sector: u64, sectors: u64) {
        let bytes = first_sector * SECTOR_BYTES..(first_sector + sectors) * SECTOR_BYTES;
        self.sectors += sectors;
        // Someone may have grown the device.
        self.has_lost_writes |= bytes.end > self.dirty.size();
        self.dirty.mark(bytes);
    }

    /// Forgets the writes so far, unless one of them has yet to happen.
    pub fn calibrate(&mut self, counted: u64) {
        let lead = self.lead_of(counted);
        if self.head_start.is_none_or(|head_start| lead >= head_start) {
            self.head_start = Some(lead);
            self.dirty.take();
        }
    }

    /// `None` unless the reports add up to the count.
    pub fn take_dirty(&mut self, counted: u64) -> Option<DirtyMap> {
        let lead = self.lead_of(counted);
        self.has_lost_writes |= self.head_start.is_none_or(|head_start| lead > head_start);
        let is_whole = self.head_start == Some(lead) && !self.has_lost_writes;
        is_whole.then(|| self.dirty.take())
    }

    fn lead_of(&self, counted: u64) -> i64 {
        counted.wrapping_sub(self.sectors).cast_signed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a device that has counted 100 sectors.
    fn calibrated() -> Reported {
        let mut reported = Reported::new(1 << 20);
        reported.add(0, 8);
        reported.calibrate(100);
        reported
    }

    fn starts(reported: &mut Reported, counted: u64) -> Option<Vec<u64>> {
        reported.take_dirty(counted).map(|dirty| dirty.ranges().map(|it| it.start).collect())
    }

    #[test]
    fn a_write_is_handed_out_once_and_only_when_the_device_has_counted_it() {
        let mut reported = calibrated();
        reported.add(16, 8);
        assert_eq!(starts(&mut reported, 100), None);
        assert_eq!(starts(&mut reported, 108), Some(vec![8192]));
        assert_eq!(starts(&mut reported, 108), Some(vec![]));
    }

    #[test]
    fn a_write_that_has_not_begun_outlasts_a_calibration() {
        let mut reported = calibrated();
        reported.add(16, 8);
        reported.calibrate(100);
        assert_eq!(starts(&mut reported, 108), Some(vec![8192]));
    }

    #[test]
    fn a_count_that_was_once_ahead_is_never_made_good() {
        let mut reported = calibrated();
        assert_eq!(starts(&mut reported, 108), None);
        reported.add(16, 8);
        assert_eq!(starts(&mut reported, 108), None);
        assert!(reported.has_lost_writes);
    }

    #[test]
    fn a_write_beyond_the_end_is_lost() {
        let mut reported = calibrated();
        reported.add(2044, 8);
        assert_eq!(starts(&mut reported, 108), None);
    }
}
