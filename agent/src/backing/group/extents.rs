//! Sets of a volume group's physical extents, and the choice of extents for a volume.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// By the UUID of their physical volume. Each list is in order, and no two of its ranges touch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extents(BTreeMap<String, Vec<Range<u64>>>);

/// The extents for a new logical volume, or for the growth of one.
#[derive(Debug, PartialEq)]
pub struct Allocation {
    /// How many disks it is striped over. If that is 1, it may still span several.
    pub stripes: u64,
    pub extents: Extents,
}

impl FromIterator<(String, Range<u64>)> for Extents {
    fn from_iter<I: IntoIterator<Item = (String, Range<u64>)>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|(_, it)| !it.is_empty()).collect();
        ranges.sort_by_key(|(_, range)| range.start);
        let mut set = BTreeMap::<_, Vec<Range<u64>>>::new();
        for (disk, range) in ranges {
            let list = set.entry(disk).or_default();
            match list.last_mut().filter(|last| last.end >= range.start) {
                Some(last) => last.end = last.end.max(range.end),
                None => list.push(range),
            }
        }
        Self(set)
    }
}

impl Extents {
    pub fn by_disk(&self) -> impl Iterator<Item = (&str, &[Range<u64>])> {
        self.0.iter().map(|(disk, ranges)| (disk.as_str(), ranges.as_slice()))
    }

    pub fn count(&self) -> u64 {
        self.0.values().map(|ranges| count(ranges)).sum()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Vec::new();
        for (disk, Range { mut start, end }) in self.ranges() {
            let holes = other.0.get(&disk).map_or(&[][..], Vec::as_slice);
            let holes = &holes[holes.partition_point(|hole| hole.end <= start)..];
            for hole in holes.iter().take_while(|hole| hole.start < end) {
                rest.push((disk.clone(), start..hole.start));
                start = hole.end;
            }
            rest.push((disk, start..end));
        }
        rest.into_iter().collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    /// Up to `limit` extents of each disk.
    pub fn some_of_each_disk(&self, limit: u64) -> Self {
        self.by_disk().flat_map(|(disk, ranges)| take(disk, ranges, limit)).collect()
    }

    pub fn of_first_disks(&self, disks: usize) -> Self {
        Self(self.0.clone().into_iter().take(disks).collect())
    }

    /// Chooses at least `wanted` extents and at most `limit`, striped over as many disks as have
    /// room for their share. `None` only if there are fewer than `wanted`, or `limit` is less.
    pub fn allocate(&self, wanted: u64, limit: u64) -> Option<Allocation> {
        let mut disks: Vec<_> = self.by_disk().collect();
        disks.sort_by_key(|(_, ranges)| Reverse(count(ranges)));
        for stripes in (2..=(disks.len() as u64).min(wanted)).rev() {
            let (share, chosen) = (wanted.div_ceil(stripes), &disks[..stripes as usize]);
            if share * stripes <= limit && chosen.iter().all(|(_, it)| count(it) >= share) {
                let extents = chosen.iter().flat_map(|(disk, it)| take(disk, it, share)).collect();
                return Some(Allocation { stripes, extents });
            }
        }
        let (mut left, mut taken) = (wanted, Vec::new());
        for (disk, ranges) in disks {
            taken.extend(take(disk, ranges, left));
            left -= count(ranges).min(left);
        }
        (left == 0 && wanted <= limit)
            .then(|| Allocation { stripes: 1, extents: taken.into_iter().collect() })
    }

    /// As many extents as can be striped over all the disks that have any.
    pub fn allocate_widest(&self) -> Option<Allocation> {
        let share = self.0.values().map(|ranges| count(ranges)).min()?;
        Some(Allocation { stripes: self.0.len() as u64, extents: self.some_of_each_disk(share) })
    }

    fn ranges(&self) -> impl Iterator<Item = (String, Range<u64>)> {
        self.0.iter().flat_map(|(disk, ranges)| ranges.iter().map(|it| (disk.clone(), it.clone())))
    }
}

fn count(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// Up to `wanted` extents: from the smallest range that has them all, or else from the largest.
fn take(disk: &str, ranges: &[Range<u64>], mut wanted: u64) -> Vec<(String, Range<u64>)> {
    let mut ranges = ranges.to_vec();
    ranges.sort_by_key(|range| {
        let length = range.end - range.start;
        (length < wanted, length.abs_diff(wanted))
    });
    let take_from = |range: Range<u64>| {
        let length = wanted.min(range.end - range.start);
        wanted -= length;
        (disk.to_owned(), range.start..range.start + length)
    };
    ranges.into_iter().map(take_from).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn each(extents: &Extents) -> BTreeSet<(String, u64)> {
        extents.ranges().flat_map(|(disk, it)| it.map(move |at| (disk.clone(), at))).collect()
    }

    fn any_extents() -> impl Strategy<Value = Extents> {
        let range = ("[abc]", 0..60u64, 0..12u64).prop_map(|(disk, at, len)| (disk, at..at + len));
        prop::collection::vec(range, 0..12).prop_map(Extents::from_iter)
    }

    #[test]
    fn a_volume_is_striped_over_as_many_disks_as_have_room() {
        // The room on each disk, what is wanted and the limit; then the stripes and the size.
        let cases = [
            ([9, 9, 9], 9, 99, Some((3, 9))),
            ([9, 9, 9], 10, 99, Some((3, 12))),
            ([9, 9, 9], 10, 11, Some((2, 10))),
            ([9, 9, 9], 1, 99, Some((1, 1))),
            ([9, 1, 9], 10, 99, Some((2, 10))),
            ([0, 0, 9], 9, 99, Some((1, 9))),
            ([9, 2, 1], 12, 99, Some((1, 12))),
            ([9, 2, 1], 13, 99, None),
            ([9, 9, 9], 4, 3, None),
        ];
        for (room, wanted, limit, expected) in cases {
            let free: Extents = (0..3).map(|disk| (disk.to_string(), 0..room[disk])).collect();
            let chosen = free.allocate(wanted, limit).map(|it| (it.stripes, it.extents.count()));
            assert_eq!(chosen, expected, "{wanted} of {room:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::property::seeded())]

        #[test]
        fn the_set_operations_agree_with_a_plain_set(a in any_extents(), b in any_extents()) {
            prop_assert_eq!(a.count(), each(&a).len() as u64);
            prop_assert_eq!(each(&a.union(&b)), &each(&a) | &each(&b));
            prop_assert_eq!(each(&a.without(&b)), &each(&a) - &each(&b));
            prop_assert_eq!(each(&a.intersection(&b)), &each(&a) & &each(&b));
        }

        #[test]
        fn whatever_is_free_can_be_allocated(free in any_extents(), wanted in 1..80u64) {
            let chosen = free.allocate(wanted, free.count());
            prop_assert_eq!(chosen.is_some(), wanted <= free.count());
            if let Some(Allocation { stripes, extents }) = chosen {
                prop_assert!(each(&extents).is_subset(&each(&free)));
                prop_assert_eq!(extents.count(), wanted.next_multiple_of(stripes));
                let is_even = extents.by_disk().all(|(_, it)| count(it) * stripes == extents.count());
                prop_assert!(stripes == 1 || is_even);
            }
        }
    }
}
