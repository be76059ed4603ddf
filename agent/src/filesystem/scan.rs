//! Samples a device that has no usable filesystem, to learn whether it holds anything at all.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::{io, thread};

use super::debris::{BlockClass, DebrisMatcher};
use super::direct_file::{DirectFile, block_of};
use super::ext::{self, Journal};
use super::{Intent, MIB, xfs};
use crate::lock;
use crate::sys::direct::{BLOCK, Buffer, is_zero};

/// The longest sample.
const HEAD: u64 = 2 * MIB;
const SPREAD_SAMPLES: u64 = 128;
const SPREAD_BYTES: usize = 32 << 10;
/// The threads that share the short samples.
const READERS: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scan {
    pub backups: Vec<(u64, Backup)>,
    /// The blocks that are neither zeros nor noise, in order.
    pub data: Vec<u64>,
    /// The first block of noise.
    pub noise: Option<u64>,
    /// The first of `data` that the interrupted format, if there was one, would not have written.
    pub foreign: Option<u64>,
    /// Read only for an interrupted ext format.
    pub journal: Journal,
}

/// A second copy of a header, which outlives damage to the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backup {
    Ext(Box<ext::Superblock>),
    Xfs,
    Other(&'static str),
}

impl Scan {
    /// `marker` is the offset of an intact marker block, which is ours and so not data. `intent` is
    /// the format that was begun.
    pub fn take(raw: &DirectFile, marker: Option<u64>, intent: Option<Intent>) -> io::Result<Self> {
        let scan = Mutex::new(Self::default());
        let debris = Mutex::new(intent.map(|intent| DebrisMatcher::new(intent, raw.size)));
        let visit = |start: u64, bytes: &[u8]| {
            for (offset, block) in (start..).step_by(BLOCK).zip(bytes.chunks(BLOCK)) {
                if Some(offset) != marker && !is_zero(block) {
                    lock(&scan).note(offset, block, lock(&debris).as_mut());
                }
            }
        };
        read_each(raw, &samples(raw.size), visit)?;
        // An image says where its data is, so none of that need go unseen.
        let may_be_empty = || {
            let scan = lock(&scan);
            scan.foreign.or(scan.noise).is_none()
        };
        let (mut at, is_image) = (0, raw.is_image()?);
        while is_image
            && may_be_empty()
            && let Some(extent) = raw.next_extent(at)?
        {
            at = extent.end.min(extent.start + HEAD);
            visit(extent.start, &raw.read(extent.start, (at - extent.start) as usize)?);
        }
        let mut scan = std::mem::take(&mut *lock(&scan));
        scan.data.sort_unstable();
        scan.data.dedup();
        scan.backups.sort_by_key(|(offset, _)| *offset);
        scan.backups.dedup();
        Ok(scan)
    }

    pub fn read_journal(&mut self, raw: &DirectFile) -> io::Result<()> {
        self.journal = match self.backups.first() {
            Some((_, Backup::Ext(superblock))) => superblock.journal(raw)?,
            _ => Journal::search(raw)?,
        };
        Ok(())
    }

    /// Blocks come in any order.
    fn note(&mut self, offset: u64, block: &[u8], debris: Option<&mut DebrisMatcher>) {
        let keep_first =
            |first: &mut Option<u64>| *first = Some(first.map_or(offset, |it| it.min(offset)));
        if is_noise(block) {
            return keep_first(&mut self.noise);
        }
        self.data.push(offset);
        match debris.map_or(BlockClass::Foreign, |it| it.judge(block, offset)) {
            BlockClass::Debris => {}
            BlockClass::DebrisAndNoise => keep_first(&mut self.noise),
            BlockClass::Foreign => keep_first(&mut self.foreign),
        }
        // The first sectors hold primaries.
        for at in (0..block.len()).step_by(512).filter(|&at| offset + at as u64 >= 2048) {
            self.backups.extend(recognise(&block[at..]).map(|backup| (offset + at as u64, backup)));
        }
    }
}

/// Reads several samples at once, since most are so short that a read is all latency.
fn read_each(
    raw: &DirectFile,
    samples: &[(u64, usize)],
    visit: impl Fn(u64, &[u8]) + Sync,
) -> io::Result<()> {
    let (short, long): (Vec<_>, Vec<_>) = samples.iter().partition(|(_, len)| *len <= SPREAD_BYTES);
    let read_all = |samples: &[(u64, usize)], mut buffer: Buffer| {
        samples.iter().try_for_each(|&(start, len)| {
            raw.read_into(start, &mut buffer[..len]).map(|()| visit(start, &buffer[..len]))
        })
    };
    let read_short = |share| read_all(share, Buffer::new(SPREAD_BYTES));
    thread::scope(|scope| {
        let start = |share| {
            let reader = thread::Builder::new().name("survey".into());
            (share, reader.spawn_scoped(scope, move || read_short(share)))
        };
        let readers: Vec<_> =
            short.chunks(short.len().div_ceil(READERS).max(1)).map(start).collect();
        read_all(&long, Buffer::large(HEAD as usize))?;
        readers.into_iter().try_for_each(|(share, reader)| match reader {
            Ok(reader) => reader.join().unwrap_or_else(|why| resume_unwind(why)),
            // Being out of threads is no fault of the disk's.
            Err(_) => read_short(share),
        })
    })
}

fn recognise(sector: &[u8]) -> Option<Backup> {
    let magics: [(usize, &[u8], _); 3] = [
        (0, b"EFI PART", "GPT partition table"),
        (0, b"SKUL\xba\xbe", "LUKS2 header"),
        (64, b"_BHRfS_M", "btrfs superblock"),
    ];
    let other =
        magics.iter().find(|(at, magic, _)| sector.get(*at..at + magic.len()) == Some(magic));
    (ext::Superblock::parse(sector).map(|it| Backup::Ext(it.into())))
        .or_else(|| xfs::Superblock::parse(sector).map(|_| Backup::Xfs))
        .or(other.map(|(.., name)| Backup::Other(name)))
}

/// The offset and length of each read: the head, the tail, an even spread between, and the places
/// where common formats keep backups.
pub fn samples(size: u64) -> Vec<(u64, usize)> {
    let head = size.min(HEAD);
    let tail = size.saturating_sub(MIB).max(head);
    let spread =
        (1..=SPREAD_SAMPLES).map(|index| (size / (SPREAD_SAMPLES + 1) * index, SPREAD_BYTES));
    // XFS made at a whole number of GiB has a group at some multiple of 256 MiB, however it grew.
    let round = (1..=64).map(|index| index * 256 * MIB);
    let btrfs_and_luks = [4 * MIB, 64 * MIB, 256 << 30];
    let backups =
        ext::backup_offsets().chain(xfs::backup_offsets(size)).chain(round).chain(btrfs_and_luks);
    let between = spread
        .chain(backups.map(|offset| (offset, BLOCK)))
        .map(|(offset, len)| (block_of(offset), len))
        .filter(|&(offset, len)| offset >= head && offset + len as u64 <= tail);

    let mut samples = vec![(0, head as usize)];
    samples.extend(between);
    samples.extend((tail < size).then(|| (tail, (size - tail) as usize)));
    samples.sort_unstable();
    samples.dedup();
    samples
}

/// Whether the bytes are as evenly spread as random ones: neither less, nor more as in a counting
/// pattern. Chi-square with 255 degrees of freedom leaves these bounds about once in 10^12 blocks.
pub fn is_noise(bytes: &[u8]) -> bool {
    let mut counts = [0u32; 256];
    for &byte in bytes {
        counts[usize::from(byte)] += 1;
    }
    let expected = bytes.len() as f64 / 256.0;
    let deviation = |&count: &u32| (f64::from(count) - expected).powi(2) / expected;
    (120.0..450.0).contains(&counts.iter().map(deviation).sum::<f64>())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use sha2::{Digest, Sha256};

    use super::*;
    use crate::filesystem::image_tests::Image;

    #[test]
    fn one_byte_in_any_sample_is_found() {
        for size in [4096, MIB, 16 * MIB, 10_243 * MIB] {
            let image = Image::new(size);
            let mut blocks = Vec::new();
            for (start, len) in samples(size) {
                let last = start + len as u64 - 1;
                image.0.write_all_at(&[1], last).unwrap();
                blocks.push(block_of(last));
            }
            blocks.sort_unstable();
            blocks.dedup();
            assert_eq!(
                Scan::take(&DirectFile::reader(&image.0).unwrap(), None, None).unwrap().data,
                blocks
            );
        }
    }

    #[test]
    fn any_one_sample_that_cannot_be_read_fails_them_all() {
        let raw = DirectFile::reader(&Image::new(16 * MIB).0).unwrap();
        let whole = samples(raw.size);
        read_each(&raw, &whole, |_, _| {}).unwrap();
        for index in 0..whole.len() {
            let mut samples = whole.clone();
            samples[index].0 = raw.size;
            read_each(&raw, &samples, |_, _| {}).unwrap_err();
        }
    }

    #[test]
    fn samples_stay_within_the_device_and_within_8_mib() {
        for size in [0, 512, MIB, 3 * MIB + 512, 16 * MIB, 10_243 * MIB, 64 << 40] {
            let samples = samples(size);
            assert!(samples.iter().map(|&(_, len)| len as u64).sum::<u64>() <= 8 * MIB);
            assert!(samples.iter().all(|&(_, len)| len as u64 <= HEAD));
            assert_eq!(samples.iter().map(|&(offset, len)| offset + len as u64).max(), Some(size));
        }
    }

    #[test]
    fn only_random_bytes_are_noise() {
        let mut block: Vec<_> = (0..128u8).flat_map(|index| Sha256::digest([index])).collect();
        assert!(is_noise(&block));
        block[..128].fill(0);
        assert!(!is_noise(&block));
        assert!(!is_noise(&(0..4096).map(|index| index as u8).collect::<Vec<_>>()));
        assert!(!is_noise(&[]));
    }
}
