//! The verdict on whole images, through the real reads and libblkid.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::{self, Command};

use rustix::fs::{MemfdFlags, memfd_create};
use uuid::Uuid;

use super::driver::MkfsRequest;
use super::ext::{EXT3, EXT4};
use super::verdict;
use super::xfs::XFS;
use super::{Evidence, Filesystem, FormatOptions, History, Intent, MIB, Policy, Refusal, Verdict};

/// libblkid skips some of its probes on anything that could be a floppy disk.
const SMALL: u64 = 2 * MIB;

/// A file in memory.
pub struct Image(pub File);

impl Image {
    pub fn new(size: u64) -> Self {
        let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(size).unwrap();
        Self(file)
    }

    fn write(&self, offset: u64, bytes: &[u8]) {
        self.0.write_all_at(bytes, offset).unwrap();
    }

    #[expect(clippy::disallowed_methods, reason = "this stands for another driver's mkfs")]
    fn format(&self, line: &str) {
        let mut words = line.split(' ');
        let mut mkfs = Command::new(words.next().unwrap());
        mkfs.env("PATH", "/usr/sbin:/sbin").arg("-q").args(words);
        let path = format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd());
        let output = mkfs.arg(path).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
    }

    fn verdict(&self, is_ebs: bool) -> Verdict {
        let policy = Policy { noise_is_blank: is_ebs, ..Policy::default() };
        verdict(&Evidence::gather(&self.0, None).unwrap(), policy)
    }
}

/// All that our mkfs writes before its last step, which is the primary superblock.
fn all_but_finished(
    filesystem: Filesystem,
    size: u64,
    options: &FormatOptions,
    more: &str,
) -> (Image, Intent) {
    let (image, intent) = (Image::new(size), Intent { filesystem, uuid: Uuid::new_v4() });
    let request = MkfsRequest {
        uuid: intent.uuid,
        options,
        device_size: size,
        sector_size: 512,
        version: (5, 10),
        is_zeroed: true,
    };
    let arguments = filesystem.0.mkfs_arguments(request);
    let primary = if filesystem == XFS { 0..512 } else { 1024..2048 };
    // mkfs.xfs takes -q once only.
    let arguments: Vec<_> = arguments.into_iter().filter(|it| it != "-q").collect();
    image.format(format!("mkfs.{filesystem} {} {more}", arguments.join(" ")).trim());
    image.write(primary.start, &vec![0; primary.count()]);
    (image, intent)
}

fn verdict_after(image: &Image, intent: Intent, is_ebs: bool) -> Verdict {
    let history = History { formatting: Some(intent), ..History::default() };
    verdict(
        &Evidence::gather(&image.0, Some(intent)).unwrap(),
        Policy { history, noise_is_blank: is_ebs, ..Policy::default() },
    )
}

#[test]
fn every_block_that_our_mkfs_writes_is_recognised_as_its_debris() {
    let plain = FormatOptions::default;
    let quotas = || FormatOptions { project_quota: true, ..plain() };
    let blocks = |size| FormatOptions { block_size: Some(size), ..plain() };
    let inodes = |size| FormatOptions { inode_size: Some(size), ..plain() };
    let cases = [
        (EXT4, 16, plain(), ""),
        (EXT4, 32, plain(), ""),
        (EXT4, 321, plain(), ""),
        (EXT4, 16, quotas(), ""),
        (EXT4, 321, quotas(), ""),
        (EXT4, 5_000, FormatOptions { bigalloc: true, ..quotas() }, ""),
        (EXT4, 10_243, plain(), ""),
        (EXT4, 300_000, plain(), ""),
        (EXT4, 2_500, blocks(1024), ""),
        (EXT4, 2_500, blocks(2048), ""),
        (EXT4, 700, inodes(128), ""),
        (EXT4, 700, inodes(1024), ""),
        (EXT4, 5_000, FormatOptions { bigalloc: true, encryption: true, ..plain() }, ""),
        (EXT4, 5_000, FormatOptions { inode_count: Some(64), ..plain() }, ""),
        // As on a RAID, whose shape mkfs reads from the device.
        (EXT4, 5_000, plain(), "-E stride=128,stripe_width=512,lazy_journal_init=1"),
        (EXT4, 300, FormatOptions { inode_count: Some(200_000), ..plain() }, ""),
        (EXT3, 16, plain(), ""),
        (EXT3, 40_000, plain(), ""),
        (EXT3, 4_000, blocks(2048), ""),
        (EXT3, 3_000, plain(), ""),
        (EXT3, 700, blocks(1024), ""),
        (EXT3, 3_000, plain(), "-E stride=128,stripe_width=512,lazy_journal_init=1"),
        (XFS, 300, plain(), ""),
        (XFS, 70_000, plain(), ""),
        (XFS, 400, blocks(1024), ""),
        (XFS, 400, inodes(2048), ""),
        (XFS, 400, FormatOptions { legacy_xfs: true, ..plain() }, ""),
        (XFS, 400, plain(), "-s size=4096"),
        (XFS, 5_000, plain(), "-d su=256k,sw=4"),
    ];
    for (filesystem, mebibytes, options, more) in cases {
        let (image, intent) = all_but_finished(filesystem, mebibytes * MIB, &options, more);
        let verdict = verdict_after(&image, intent, false);
        assert!(
            matches!(verdict, Verdict::Format(_)),
            "{filesystem} {mebibytes} {options:?} {more}: {verdict:?}"
        );
    }
}

#[test]
fn one_foreign_sector_anywhere_in_an_unfinished_image_is_refused() {
    let counters: Vec<_> = (0..64u64).flat_map(|it| (it << 32 | 7).to_be_bytes()).collect();
    let sectors: [&[u8]; 5] =
        [b"a line of text\n", &[0x42; 400], &counters, &noise(1, 60), &[0xFF, 0].repeat(200)];
    for &filesystem in Filesystem::ALL {
        let (image, intent) =
            all_but_finished(filesystem, 320 * MIB, &FormatOptions::default(), "");
        for offset in [0, 4096, 5 * 4096 + 512, MIB, 77 * MIB + 8192, 320 * MIB - 512] {
            let mut old = [0; 512];
            image.0.read_exact_at(&mut old, offset).unwrap();
            for sector in sectors {
                image.write(offset, sector);
                let expected = Verdict::Refuse(Refusal::Data(offset - offset % 4096));
                assert_eq!(
                    verdict_after(&image, intent, false),
                    expected,
                    "{filesystem} {sector:?}"
                );
                image.write(offset, &old);
            }
        }
    }
}

#[test]
fn data_that_resembles_debris_is_refused_in_amounts_that_mkfs_never_writes() {
    let padded = |page: &[u8]| [page, &vec![0; 8192 - page.len()]].concat().repeat(32);
    let tables: [Vec<u8>; 5] = [
        (1..=16_384u32).flat_map(u32::to_le_bytes).collect(),
        (1..=8192u64).flat_map(u64::to_le_bytes).collect(),
        padded(&[0xFF; 6553]),
        vec![0xFF; 256 << 10],
        padded(&noise(1, 6144)),
    ];
    for &filesystem in Filesystem::ALL {
        for (index, table) in tables.iter().enumerate() {
            let (image, intent) =
                all_but_finished(filesystem, 320 * MIB, &FormatOptions::default(), "");
            image.write(77 * MIB, table);
            let verdict = verdict_after(&image, intent, true);
            let is_refused =
                matches!(verdict, Verdict::Refuse(Refusal::Data(at)) if at >= 77 * MIB);
            assert!(is_refused, "{filesystem} {index}: {verdict:?}");
        }
    }
}

/// SplitMix64.
fn noise(seed: u64, len: u64) -> Vec<u8> {
    let (mut state, mut bytes) = (seed << 32, Vec::with_capacity(len as usize));
    while bytes.len() < len as usize {
        state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        bytes.extend_from_slice(&(mixed ^ mixed >> 31).to_le_bytes());
    }
    bytes
}

/// Noise in the first and last 32 KiB, where every short magic number lies, and zeros between.
fn fill_ends(image: &Image, seed: u64) {
    let bytes = noise(seed, 64 << 10);
    let (head, tail) = bytes.split_at(32 << 10);
    image.write(0, head);
    image.write(SMALL - tail.len() as u64, tail);
}

#[test]
fn ten_thousand_images_of_noise_are_all_blank_on_ebs() {
    let image = Image::new(SMALL);
    for seed in 0..10_000 {
        fill_ends(&image, seed);
        let verdict = image.verdict(true);
        assert!(matches!(verdict, Verdict::Format(_)), "seed {seed}: {verdict:?}");
    }
}

#[test]
fn noise_from_end_to_end_is_blank_on_ebs_and_refused_elsewhere() {
    let image = Image::new(16 * MIB);
    for seed in 0..8 {
        image.write(0, &noise(seed, 16 * MIB));
        assert!(matches!(image.verdict(true), Verdict::Format(_)), "seed {seed}");
        assert!(matches!(image.verdict(false), Verdict::Refuse(_)), "seed {seed}");
    }
}

/// Each of these turns up once in 65,536 volumes, which is too rare for the test above.
#[test]
fn noise_that_happens_to_hold_a_short_magic_number_is_blank_on_ebs() {
    let magics: [(u64, &[u8]); 15] = [
        (0, b"ER"),
        (508, b"\xDA\xBE"),
        (510, b"\x55\xAA"),
        (1024, b"BD"),
        (1024, b"H+"),
        (1024, b"HX"),
        (1030, b"44"),
        (1040, b"\x7F\x13"),
        (1040, b"\x68\x24"),
        (1048, b"\x5A\x4D"),
        (1080, b"\x53\xEF"),
        (2048, b"+UD"),
        (SMALL - 4090, b"44"),
        (SMALL - 512, b"JM"),
        (SMALL - 512, b"\x55\xAA"),
    ];
    let (image, mut matched) = (Image::new(SMALL), 0);
    for (offset, magic) in magics {
        for seed in 0..40 {
            fill_ends(&image, seed);
            image.write(offset, magic);
            matched += Evidence::gather(&image.0, None).unwrap().signatures.len();
            let verdict = image.verdict(true);
            assert!(matches!(verdict, Verdict::Format(_)), "{magic:?} at {offset}: {verdict:?}");
        }
    }
    assert!(matched > 0, "libblkid took none of them for a signature");
}

#[test]
fn no_filesystem_with_any_one_of_its_first_256_blocks_zeroed_is_blank() {
    let filesystems = [
        ("mkfs.ext4 -E nodiscard -b 4096", 16 * MIB, 4096),
        ("mkfs.ext4 -E nodiscard -b 4096", 160 * MIB, 4096),
        ("mkfs.ext4 -E nodiscard -b 1024", 16 * MIB, 1024),
        ("mkfs.ext3 -E nodiscard -b 4096", 16 * MIB, 4096),
        ("mkfs.ext3 -E nodiscard -b 1024", 16 * MIB, 1024),
        ("mkfs.xfs -K -f", 300 * MIB, 4096),
        ("mkfs.xfs -K -f", 300 * MIB, 512),
    ];
    for (mkfs, size, block_size) in filesystems {
        // What the volume read as when it was new.
        for background in [Vec::new(), noise(1, MIB)] {
            let image = Image::new(size);
            (0..size / MIB).for_each(|index| image.write(index * MIB, &background));
            image.format(mkfs);
            assert!(matches!(image.verdict(true), Verdict::Use(..)), "{mkfs}");
            let (mut block, mut refusals) = (vec![0; block_size], 0);
            for offset in (0..256).map(|index| index * block_size as u64) {
                image.0.read_exact_at(&mut block, offset).unwrap();
                image.write(offset, &vec![0; block_size]);
                let verdict = image.verdict(true);
                assert!(!matches!(verdict, Verdict::Format(_)), "{mkfs}, zeroed at {offset}");
                refusals += usize::from(matches!(verdict, Verdict::Refuse(_)));
                image.write(offset, &block);
            }
            assert!(refusals > 0, "{mkfs} was used without its superblock");
        }
    }
}
