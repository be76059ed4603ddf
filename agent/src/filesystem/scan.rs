//! Samples a device that has no usable filesystem, to learn whether it holds anything at all.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::{fmt, io, thread};

use uuid::Uuid;

use super::debris::{BlockClass, DebrisMatcher};
use super::direct_file::{DirectFile, block_of};
use super::driver::Family;
use super::{Filesystem, Intent, MIB};
use crate::lock;
use crate::sys::direct::{BLOCK, Buffer, is_zero};

/// The first sample, and the longest.
const HEAD_BYTES: u64 = 2 * MIB;
const SPREAD_SAMPLES: u64 = 128;
const SPREAD_BYTES: usize = 32 << 10;
/// The threads that share the short samples.
const READERS: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scan {
    /// In order.
    pub backups: Vec<Backup>,
    /// The blocks that are neither zeros nor noise, in order.
    pub data: Vec<u64>,
    /// The offset of the first block of noise.
    pub first_noise: Option<u64>,
    /// The first of `data` that the interrupted format, if there was one, would not have written.
    pub first_non_debris: Option<u64>,
    /// It is read only if a format was interrupted.
    pub journal: Journal,
}

/// A second copy of a header, which outlives damage to the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backup {
    pub offset: u64,
    /// What it is, with an article.
    pub name: &'static str,
    /// How an operator can repair the device from it.
    pub advice: String,
    /// The family and the UUID, if it is a supported filesystem's.
    pub filesystem: Option<(Family, Uuid)>,
}

impl fmt::Display for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at byte {}", self.name, self.offset)
    }
}

/// Whether a filesystem was ever mounted for writing, as its journal tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Journal {
    #[default]
    Missing,
    Fresh,
    Used,
}

impl Scan {
    /// `marker` is the offset of an intact marker block, which is ours and so not data. `intent` is
    /// the format that was begun.
    pub fn read(
        direct: &DirectFile,
        marker: Option<u64>,
        intent: Option<Intent>,
    ) -> io::Result<Self> {
        let scan = Mutex::new(Self::default());
        let debris = Mutex::new(intent.map(|intent| DebrisMatcher::new(intent, direct.size)));
        let visit = |start: u64, bytes: &[u8]| {
            for (offset, block) in (start..).step_by(BLOCK).zip(bytes.chunks(BLOCK)) {
                if Some(offset) != marker && !is_zero(block) {
                    lock(&scan).add_block(offset, block, lock(&debris).as_mut());
                }
            }
        };
        read_each(direct, &samples(direct.size), visit)?;
        // An image says where its data is, so none of that need go unseen.
        let may_be_empty = || {
            let scan = lock(&scan);
            scan.first_non_debris.or(scan.first_noise).is_none()
        };
        let (mut at, is_image) = (0, direct.is_image()?);
        while is_image
            && may_be_empty()
            && let Some(extent) = direct.next_extent(at)?
        {
            at = extent.end.min(extent.start + HEAD_BYTES);
            visit(extent.start, &direct.read(extent.start, (at - extent.start) as usize)?);
        }
        let mut scan = std::mem::take(&mut *lock(&scan));
        scan.data.sort_unstable();
        scan.data.dedup();
        scan.backups.sort_by_key(|backup| backup.offset);
        scan.backups.dedup();
        Ok(scan)
    }

    /// Adds a block that is not all zeros. Blocks come in any order.
    fn add_block(&mut self, offset: u64, block: &[u8], debris: Option<&mut DebrisMatcher>) {
        let keep_first =
            |first: &mut Option<u64>| *first = Some(first.map_or(offset, |it| it.min(offset)));
        if is_noise(block) {
            return keep_first(&mut self.first_noise);
        }
        self.data.push(offset);
        match debris.map_or(BlockClass::Foreign, |it| it.classify(block, offset)) {
            BlockClass::Debris => {}
            BlockClass::DebrisAndNoise => keep_first(&mut self.first_noise),
            BlockClass::Foreign => keep_first(&mut self.first_non_debris),
        }
        // The first sectors hold primaries.
        for at in (0..block.len()).step_by(512).filter(|&at| offset + at as u64 >= 2048) {
            self.backups.extend(parse_backup(&block[at..], offset + at as u64));
        }
    }
}

/// Reads several samples at once, since most are so short that a read is all latency.
fn read_each(
    direct: &DirectFile,
    samples: &[(u64, usize)],
    visit: impl Fn(u64, &[u8]) + Sync,
) -> io::Result<()> {
    let (short, long): (Vec<_>, Vec<_>) = samples.iter().partition(|(_, len)| *len <= SPREAD_BYTES);
    let read_all = |samples: &[(u64, usize)], mut buffer: Buffer| {
        samples.iter().try_for_each(|&(start, len)| {
            direct.read_into(start, &mut buffer[..len]).map(|()| visit(start, &buffer[..len]))
        })
    };
    let read_short = |share| read_all(share, Buffer::new(SPREAD_BYTES));
    thread::scope(|scope| {
        let start = |share| {
            let reader = thread::Builder::new().name("scan".into());
            (share, reader.spawn_scoped(scope, move || read_short(share)))
        };
        let readers: Vec<_> =
            short.chunks(short.len().div_ceil(READERS).max(1)).map(start).collect();
        read_all(&long, Buffer::large(HEAD_BYTES as usize))?;
        readers.into_iter().try_for_each(|(share, reader)| match reader {
            Ok(reader) => reader.join().unwrap_or_else(|why| resume_unwind(why)),
            // Being out of threads is no fault of the disk's.
            Err(_) => read_short(share),
        })
    })
}

fn parse_backup(bytes: &[u8], offset: u64) -> Option<Backup> {
    let unsupported: [(usize, &[u8], _); 3] = [
        (0, b"EFI PART", "a backup GPT partition table"),
        (0, b"SKUL\xba\xbe", "a backup LUKS2 header"),
        (64, b"_BHRfS_M", "a backup btrfs superblock"),
    ];
    Filesystem::ALL.iter().find_map(|it| it.0.parse_backup(bytes, offset)).or_else(|| {
        let is_there =
            |(at, magic, _): &(usize, &[u8], _)| bytes.get(*at..at + magic.len()) == Some(magic);
        let (.., name) = unsupported.into_iter().find(is_there)?;
        Some(Backup { offset, name, advice: "repair it from that backup".into(), filesystem: None })
    })
}

/// The offset and length of each read: the head, the tail, an even spread between, and the places
/// where common formats keep backups.
pub fn samples(size: u64) -> Vec<(u64, usize)> {
    let head = size.min(HEAD_BYTES);
    let tail = size.saturating_sub(MIB).max(head);
    let spread =
        (1..=SPREAD_SAMPLES).map(|index| (size / (SPREAD_SAMPLES + 1) * index, SPREAD_BYTES));
    let btrfs_and_luks = [4 * MIB, 64 * MIB, 256 << 30];
    let backups =
        Filesystem::ALL.iter().flat_map(|it| it.0.backup_offsets(size)).chain(btrfs_and_luks);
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
                Scan::read(&DirectFile::reader(&image.0).unwrap(), None, None).unwrap().data,
                blocks
            );
        }
    }

    #[test]
    fn any_one_sample_that_cannot_be_read_fails_them_all() {
        let direct = DirectFile::reader(&Image::new(16 * MIB).0).unwrap();
        let whole = samples(direct.size);
        read_each(&direct, &whole, |_, _| {}).unwrap();
        for index in 0..whole.len() {
            let mut samples = whole.clone();
            samples[index].0 = direct.size;
            read_each(&direct, &samples, |_, _| {}).unwrap_err();
        }
    }

    #[test]
    fn samples_stay_within_the_device_and_within_8_mib() {
        for size in [0, 512, MIB, 3 * MIB + 512, 16 * MIB, 10_243 * MIB, 64 << 40] {
            let samples = samples(size);
            assert!(samples.iter().map(|&(_, len)| len as u64).sum::<u64>() <= 8 * MIB);
            assert!(samples.iter().all(|&(_, len)| len as u64 <= HEAD_BYTES));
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
