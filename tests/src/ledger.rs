//! A checksumming writer. It writes numbered blocks one after the other, each to a place that its
//! number decides. So the highest number in a copy says what every other block must hold.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;

use crate::data;

const BLOCK_BYTES: usize = 4096;
/// A prime, so that every place gets its turn.
const BLOCKS: u64 = 1021;
const LEDGER_BYTES: u64 = BLOCKS * BLOCK_BYTES as u64;

/// Aligned for direct I/O.
#[repr(align(4096))]
struct Block([u8; BLOCK_BYTES]);

pub struct Ledger {
    file: File,
    /// The number of the last write. The first has 1.
    pub written: u64,
}

impl Ledger {
    /// Makes a missing file. Each write is direct, so a raw volume gets them in order.
    pub fn create(path: &Path) -> Self {
        data::write_at(path, 0, &vec![0; LEDGER_BYTES as usize]);
        let direct = OFlags::DIRECT.bits().cast_signed();
        Self {
            file: File::options().write(true).custom_flags(direct).open(path).unwrap(),
            written: 0,
        }
    }

    pub fn write_next(&mut self) {
        self.written += 1;
        let block = Block(contents(self.written).try_into().unwrap());
        self.file.write_all_at(&block.0, offset(self.written)).unwrap();
    }

    pub fn sync(&self) {
        self.file.sync_data().unwrap();
    }

    /// Checks that it has just the writes up to some number, each whole, and returns that number.
    #[track_caller]
    pub fn verify(path: &Path) -> u64 {
        let found = data::read_at(path, 0, LEDGER_BYTES);
        let number_in = |block: &[u8]| u64::from_le_bytes(*block.first_chunk().unwrap());
        let last = found.chunks(BLOCK_BYTES).map(number_in).max().unwrap();
        for age in 0..BLOCKS {
            let block = &found[offset(last % BLOCKS + BLOCKS - age) as usize..][..BLOCK_BYTES];
            let (wanted, has) = (last.saturating_sub(age), number_in(block));
            assert!(
                block == contents(wanted),
                "torn: it has write {last}, and {has} in place of {wanted}"
            );
        }
        last
    }
}

fn offset(number: u64) -> u64 {
    number * 389 % BLOCKS * BLOCK_BYTES as u64
}

/// The number, and its hash over and over. Zeros for number 0.
fn contents(number: u64) -> Vec<u8> {
    if number == 0 {
        return vec![0; BLOCK_BYTES];
    }
    let mut block = data::hash(&number.to_le_bytes()).repeat(BLOCK_BYTES / 64).into_bytes();
    block[..8].copy_from_slice(&number.to_le_bytes());
    block
}
