//! What the property tests share.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, so that a failure can be repeated.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Bytes whose 32-bit words are often at the extremes, where arithmetic overflows.
pub fn extreme_bytes(len: usize) -> impl Strategy<Value = Vec<u8>> {
    let word = prop_oneof![select(&[0, 1, u32::MAX][..]), any::<u32>()];
    vec(word, len / 4).prop_map(|words| words.into_iter().flat_map(u32::to_le_bytes).collect())
}
