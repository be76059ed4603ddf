//! The blocks of a device that have been written to.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;

const MIN_BLOCK_BYTES: u64 = 4096;
/// A larger device has larger blocks, so that its map stays within about 8 MiB.
const MAX_BLOCKS: u64 = 1 << 26;
const WORDS: usize = 64;
const BLOCKS_PER_PAGE: u64 = 64 * WORDS as u64;

/// A bitmap, of which only the pages with a bit set exist.
#[derive(Debug)]
pub struct DirtyMap {
    size: u64,
    block_bytes: u64,
    pages: BTreeMap<u64, Box<[u64; WORDS]>>,
}

impl DirtyMap {
    pub fn new(size: u64) -> Self {
        let block_bytes = size.div_ceil(MAX_BLOCKS).next_power_of_two().max(MIN_BLOCK_BYTES);
        Self { size, block_bytes, pages: BTreeMap::new() }
    }

    pub fn mark(&mut self, bytes: Range<u64>) {
        let mut block = bytes.start / self.block_bytes;
        let end = bytes.end.min(self.size).div_ceil(self.block_bytes);
        while block < end {
            let count = (end - block).min(64 - block % 64);
            let page = self.pages.entry(block / BLOCKS_PER_PAGE).or_insert_with(|| [0; _].into());
            page[(block % BLOCKS_PER_PAGE / 64) as usize] |=
                u64::MAX >> (64 - count) << (block % 64);
            block += count;
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// Leaves it empty.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.size))
    }

    /// In bytes and in order, each as long as it can be.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let words = self.pages.iter().flat_map(|(page, words)| {
            (page * BLOCKS_PER_PAGE..).step_by(64).zip(words.iter().copied())
        });
        let mut runs = words.flat_map(|(first_block, word)| runs_in(word, first_block)).peekable();
        iter::from_fn(move || {
            let Range { start, mut end } = runs.next()?;
            while let Some(next) = runs.next_if(|next| next.start == end) {
                end = next.end;
            }
            Some(start * self.block_bytes..(end * self.block_bytes).min(self.size))
        })
    }
}

/// The runs of set bits, as blocks.
fn runs_in(mut word: u64, first_block: u64) -> impl Iterator<Item = Range<u64>> {
    iter::from_fn(move || {
        let start = Some(word.trailing_zeros()).filter(|_| word != 0)?;
        let end = start + (word >> start).trailing_ones();
        word &= u64::MAX.unbounded_shl(end);
        Some(first_block + u64::from(start)..first_block + u64::from(end))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::property::seeded())]

        #[test]
        fn the_ranges_are_just_the_blocks_that_writes_touched(
            writes in prop::collection::vec((0..40_000_000u64, 1..2_000_000u64), 0..20),
        ) {
            const SIZE: u64 = 10_000 * 4096;
            let (mut map, mut blocks) = (DirtyMap::new(SIZE), BTreeSet::new());
            for (start, len) in writes {
                map.mark(start..start + len);
                blocks.extend(start / 4096..(start + len).min(SIZE).div_ceil(4096));
            }
            let ranges = Vec::from_iter(map.take().ranges());
            prop_assert!(map.is_empty() && ranges.windows(2).all(|it| it[0].end < it[1].start));
            let found = ranges.into_iter().flat_map(|it| it.start / 4096..it.end / 4096);
            prop_assert_eq!(Vec::from_iter(found), Vec::from_iter(blocks));
        }
    }

    #[test]
    fn a_large_device_has_large_blocks_that_end_where_it_does() {
        let size = (1 << 40) + 4096;
        let mut map = DirtyMap::new(size);
        map.mark(512..1024);
        map.mark(size - 512..size);
        assert_eq!(Vec::from_iter(map.ranges()), [0..32 << 10, 1 << 40..size]);
    }
}
