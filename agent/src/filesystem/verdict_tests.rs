use super::*;
use crate::filesystem::ext::{EXT3, EXT4};
use crate::filesystem::sample_evidence::*;
use crate::filesystem::scan::Journal;
use crate::filesystem::xfs::XFS;

#[track_caller]
fn assert_verdict(evidence: &Evidence, policy: Policy, expected: &str) {
    let outcome = match verdict(evidence, policy) {
        Verdict::Use(filesystem, _) => format!("USE {filesystem}"),
        Verdict::Format(_) => "FORMAT".into(),
        Verdict::Refuse(refusal) => refusal.to_string(),
    };
    assert!(outcome.contains(expected), "wanted {expected:?}, got {outcome:?}");
}

#[test]
fn only_one_supported_filesystem_of_the_right_type_is_used() {
    let wanting = |wanted| Policy { wanted, ..Policy::default() };
    let cases = [
        (finished(&["ext4"]), None, "USE ext4"),
        (finished(&["ext3"]), Some(EXT3), "USE ext3"),
        (finished(&["ext4"]), Some(XFS), "holds ext4, but xfs was asked for"),
        (finished(&["ext3"]), None, "USE ext3"),
        (finished(&["ext3"]), Some(EXT4), "USE ext4"),
        (finished(&["ext2"]), Some(EXT4), "USE ext4"),
        (finished(&["ext2"]), None, "USE ext4"),
        (finished(&["ext2"]), Some(EXT3), "holds ext2, but ext3 was asked for. Ask for ext4"),
        (finished(&["ext4"]), Some(EXT3), "holds ext4, but ext3 was asked for"),
        (finished(&["jbd"]), None, "a signature of jbd"),
        (finished(&["ext4", "gpt"]), None, "both a signature of ext4 and a partition table (gpt)"),
        (finished(&["xfs"]), None, "damaged"),
        (finished(&[]), None, "damaged"),
    ];
    for (evidence, wanted, expected) in cases {
        assert_verdict(&evidence, wanting(wanted), expected);
    }
}

#[test]
fn only_what_is_proven_empty_is_formatted() {
    let blank = || scanned(Scan::default());
    let noise = || scanned(Scan { first_noise: Some(0), ..Scan::default() });
    let by_chance = Signature { could_be_chance: true, ..signature("atari") };
    let plain = Policy::default();
    let ebs = Policy { noise_is_blank: true, ..plain };
    let used = Policy { history: History { used: true, ..History::default() }, ..plain };
    let cases = [
        (blank(), plain, "FORMAT"),
        (Evidence::of_holes(), plain, "FORMAT"),
        (blank(), used, "blockctl forget"),
        (Evidence::of_holes(), used, "blockctl forget"),
        (blank(), Policy { ban: Some(FormatBan::ReadOnly), ..plain }, "read-only"),
        (noise(), plain, "random bytes at byte 0"),
        (noise(), ebs, "FORMAT"),
        (signed(by_chance.clone(), noise()), ebs, "FORMAT"),
        (signed(by_chance, noise()), plain, "atari"),
        (signed(signature("crypto_LUKS"), noise()), ebs, "crypto_LUKS"),
        (signed(signature("gpt"), blank()), plain, "Name a partition"),
        (signed(signature("ext4"), blank()), plain, "ext4 superblock is damaged"),
        (scanned(Scan { data: vec![8192], ..Scan::default() }), ebs, "data at byte 8192"),
        (scanned(ext_debris(OURS, Journal::Fresh)), plain, "e2fsck -b 32768"),
    ];
    for (evidence, policy, expected) in cases {
        assert_verdict(&evidence, policy, expected);
    }
}

#[test]
fn a_marker_excuses_only_the_debris_of_its_own_mkfs() {
    let ext4 = |scan| with_marker(EXT4, scanned(scan));
    let xfs = |evidence| with_marker(XFS, evidence);
    let data = || Scan { data: vec![4096], ..Scan::default() };
    let cases = [
        (ext4(data()), "FORMAT"),
        (ext4(ext_debris(OURS, Journal::Fresh)), "FORMAT"),
        (ext4(ext_debris(OURS, Journal::Used)), "backup superblock"),
        (ext4(ext_debris(OURS, Journal::Missing)), "backup superblock"),
        (ext4(ext_debris(THEIRS, Journal::Fresh)), "backup superblock"),
        (ext4(Scan { journal: Journal::Used, ..data() }), "unknown data"),
        (ext4(Scan { first_non_debris: Some(4096), ..data() }), "unknown data"),
        (
            ext4(Scan { first_non_debris: Some(8192), ..ext_debris(OURS, Journal::Fresh) }),
            "data at byte 8192",
        ),
        (ext4(Scan { first_noise: Some(0), ..Scan::default() }), "random bytes"),
        (signed(signature("btrfs"), ext4(data())), "btrfs"),
        (xfs(unfinished_xfs(OURS)), "FORMAT"),
        (xfs(unfinished_xfs(THEIRS)), "never finished"),
        (xfs(scanned(data())), "unknown data"),
        (unfinished_xfs(OURS), "never finished"),
    ];
    let used =
        Policy { history: History { used: true, ..History::default() }, ..Policy::default() };
    for (evidence, expected) in cases {
        assert_verdict(&evidence, Policy::default(), expected);
        assert_verdict(&evidence, used, "blockctl wipe");
    }
}
