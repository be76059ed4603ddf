use super::*;
use crate::filesystem::Intent;
use crate::filesystem::evidence::Contents;
use crate::filesystem::ext::{EXT3, EXT4};
use crate::filesystem::sample_evidence::*;
use crate::filesystem::scan::{Journal, Scan};
use crate::filesystem::xfs::XFS;

const MOUNT_AND_GROW: &str = "SetUsedFlag, mount, GrowOnlineOrOffline, Reallocate";
const READ_ONLY: StageMode =
    StageMode { read_only: true, mount_only: false, is_mounted_elsewhere: false };
const MOUNT_ONLY: StageMode = StageMode { read_only: false, mount_only: true, ..READ_ONLY };
const ELSEWHERE: StageMode =
    StageMode { read_only: false, is_mounted_elsewhere: true, ..READ_ONLY };

/// The filesystem and the steps on one line, or why there is no plan.
fn describe(evidence: &Evidence, request: &Request) -> String {
    let Plan { filesystem, before_mount, after_mount } = match plan(evidence, request) {
        Ok(plan) => plan,
        Err(NoPlan::Refused(refusal)) => return format!("{refusal:?}"),
        Err(NoPlan::GrowthInterrupted) => return "GrowthInterrupted".into(),
    };
    let before = before_mount.iter().map(|step| match step {
        Step::Format(proof) if proof.debris().is_empty() => "Format".into(),
        Step::Format(_) => "Format over debris".into(),
        step => format!("{step:?}"),
    });
    let after = after_mount.iter().map(|step| format!("{step:?}"));
    format!(
        "{filesystem}: {}",
        Vec::from_iter(before.chain(["mount".into()]).chain(after)).join(", ")
    )
}

/// In each expected line, `...` stands for the steps of a stage that may do everything.
#[track_caller]
fn assert_plans<const N: usize>(cases: [(Evidence, Request, &str); N]) {
    for (row, (evidence, request, expected)) in cases.iter().enumerate() {
        assert_eq!(
            describe(evidence, request),
            expected.replace("...", MOUNT_AND_GROW),
            "row {row}"
        );
    }
}

fn plain() -> Request {
    Request::default()
}

fn in_mode(mode: StageMode) -> Request {
    Request { mode, ..plain() }
}

fn with_history(history: History) -> Request {
    Request { history, ..plain() }
}

fn blank() -> Evidence {
    scanned(Scan::default())
}

fn holding(filesystem: Filesystem, has_errors: bool, needs_replay: bool) -> Evidence {
    let contents =
        Contents::Finished(Superblock { has_errors, needs_replay, ..superblock(filesystem) });
    signed(signature(filesystem.name()), Evidence { contents, ..Evidence::of_holes() })
}

fn clean(filesystem: Filesystem) -> Evidence {
    holding(filesystem, false, false)
}

#[test]
fn the_inside_of_an_old_luks_header_is_mounted_or_refused_but_never_formatted() {
    let old =
        |history| Request { has_old_header: true, noise_is_blank: true, ..with_history(history) };
    let (unused, used) = (History::default(), History { used: true, ..History::default() });
    let noise = || scanned(Scan { first_noise: Some(0), ..Scan::default() });
    assert_plans([
        (clean(XFS), old(unused), "xfs: ..."),
        (noise(), old(unused), "Banned(OldHeader)"),
        (noise(), old(used), "Banned(OldHeader)"),
        (scanned(Scan { data: vec![0], ..Scan::default() }), old(unused), "Banned(OldHeader)"),
        (with_marker(XFS, unfinished_xfs(OURS)), old(unused), "Banned(OldHeader)"),
    ]);
}

#[test]
fn a_blank_device_is_formatted_unless_something_forbids_it() {
    let noise = || scanned(Scan { first_noise: Some(0), ..Scan::default() });
    let forbidden = Request {
        config_forbids_format: true,
        mount_option_forbids_format: true,
        ..in_mode(READ_ONLY)
    };
    assert_plans([
        (blank(), plain(), "ext4: Format, EraseMarker, ..."),
        (Evidence::of_holes(), plain(), "ext4: Format, EraseMarker, ..."),
        (blank(), Request { created_for: Some(XFS), ..plain() }, "xfs: Format, EraseMarker, ..."),
        (
            blank(),
            Request { wanted: Some(EXT3), created_for: Some(XFS), ..plain() },
            "ext3: Format, EraseMarker, ...",
        ),
        (noise(), Request { noise_is_blank: true, ..plain() }, "ext4: Format, EraseMarker, ..."),
        // A new filesystem has no growth to repair.
        (
            blank(),
            with_history(History { growth_unfinished: true, ..History::default() }),
            "ext4: Format, EraseMarker, ...",
        ),
        (noise(), plain(), "Noise(0)"),
        (blank(), with_history(History { used: true, ..History::default() }), "Used"),
        (blank(), Request { mode: MOUNT_ONLY, ..forbidden }, "Banned(Publish)"),
        (blank(), forbidden, "Banned(Config)"),
        (blank(), Request { config_forbids_format: false, ..forbidden }, "Banned(MountOption)"),
        (blank(), in_mode(READ_ONLY), "Banned(ReadOnly)"),
        // The format then fails, as the device is busy.
        (blank(), in_mode(ELSEWHERE), "ext4: Format, SetUsedFlag, mount, GrowOnline"),
    ]);
}

#[test]
fn an_interrupted_format_is_finished_only_if_all_that_is_there_is_its_own() {
    let debris = || ext_debris(OURS, Journal::Fresh);
    let recorded = |filesystem| History {
        formatting: Some(Intent { filesystem, uuid: OURS }),
        ..History::default()
    };
    let marked = || with_marker(EXT4, scanned(debris()));
    let foreign = || scanned(Scan { first_non_debris: Some(8192), ..debris() });
    let xfs = Request { wanted: Some(XFS), ..plain() };
    assert_plans([
        (marked(), plain(), "ext4: Format over debris, EraseMarker, ..."),
        (
            scanned(debris()),
            with_history(recorded(EXT4)),
            "ext4: Format over debris, EraseMarker, ...",
        ),
        (with_marker(XFS, unfinished_xfs(OURS)), xfs, "xfs: Format over debris, EraseMarker, ..."),
        // The retry's own choice of filesystem counts, not the interrupted one's.
        (marked(), xfs, "xfs: Format over debris, EraseMarker, ..."),
        // It was killed before mkfs wrote anything, or after mkfs had finished.
        (with_marker(EXT4, blank()), plain(), "ext4: Format, EraseMarker, ..."),
        (with_marker(EXT4, clean(EXT4)), plain(), "ext4: EraseMarker, ..."),
        (clean(EXT4), with_history(recorded(EXT4)), "ext4: ..."),
        (
            with_marker(EXT4, clean(EXT4)),
            in_mode(MOUNT_ONLY),
            "ext4: EraseMarker, SetUsedFlag, mount",
        ),
        (with_marker(EXT4, clean(EXT4)), in_mode(READ_ONLY), "ext4: SetUsedFlag, mount"),
        (
            with_marker(EXT4, clean(EXT4)),
            in_mode(ELSEWHERE),
            "ext4: SetUsedFlag, mount, GrowOnline",
        ),
        (with_marker(EXT4, foreign()), plain(), "Data(8192)"),
        (foreign(), with_history(recorded(EXT4)), "Data(8192)"),
        (
            with_marker(XFS, unfinished_xfs(THEIRS)),
            xfs,
            r#"Damaged { name: "xfs", repair_program: "xfs_repair" }"#,
        ),
        (marked(), in_mode(READ_ONLY), "Banned(ReadOnly)"),
        (marked(), in_mode(MOUNT_ONLY), "Banned(Publish)"),
    ]);
}

#[test]
fn a_filesystem_is_mounted_and_grown_as_far_as_the_mode_allows() {
    assert_plans([
        (clean(EXT4), plain(), "ext4: ..."),
        (clean(XFS), Request { created_for: Some(EXT4), ..plain() }, "xfs: ..."),
        (clean(EXT4), Request { config_forbids_format: true, ..plain() }, "ext4: ..."),
        (clean(EXT4), in_mode(ELSEWHERE), "ext4: SetUsedFlag, mount, GrowOnline"),
        (clean(EXT4), in_mode(READ_ONLY), "ext4: SetUsedFlag, mount"),
        (clean(EXT4), in_mode(MOUNT_ONLY), "ext4: SetUsedFlag, mount"),
        (
            clean(EXT4),
            Request { wanted: Some(XFS), ..plain() },
            r#"OtherFilesystem { found: "ext4", mounts_as: ext4, wanted: xfs }"#,
        ),
    ]);
}

#[test]
fn fsck_runs_for_recorded_errors_but_never_for_a_journal_alone() {
    let (errors, journal, both) = (
        || holding(EXT4, true, false),
        || holding(EXT4, false, true),
        || holding(EXT4, true, true),
    );
    let short = Request { is_short_of_space: true, ..plain() };
    assert_plans([
        (errors(), plain(), "ext4: Repair, ..."),
        (both(), plain(), "ext4: Repair, ..."),
        (journal(), plain(), "ext4: ..."),
        (errors(), in_mode(READ_ONLY), "ext4: SetUsedFlag, mount"),
        (errors(), in_mode(MOUNT_ONLY), "ext4: SetUsedFlag, mount"),
        (errors(), in_mode(ELSEWHERE), "ext4: SetUsedFlag, mount, GrowOnline"),
        (clean(EXT4), short, "ext4: ..."),
        (errors(), short, "ext4: Repair, ..."),
        (journal(), short, "ext4: ReplayJournal, RepairIfErrorsRemain { had_errors: false }, ..."),
        (both(), short, "ext4: ReplayJournal, RepairIfErrorsRemain { had_errors: true }, ..."),
        (both(), Request { mode: READ_ONLY, ..short }, "ext4: SetUsedFlag, mount"),
    ]);
}

#[test]
fn nothing_is_mounted_after_an_interrupted_growth_until_fsck_has_passed() {
    let interrupted =
        with_history(History { used: true, growth_unfinished: true, ..History::default() });
    assert_plans([
        (clean(EXT4), interrupted, "ext4: RepairInterruptedGrowth, ..."),
        (
            holding(EXT3, true, true),
            Request { is_short_of_space: true, ..interrupted },
            "ext3: RepairInterruptedGrowth, ...",
        ),
        (clean(EXT4), Request { mode: READ_ONLY, ..interrupted }, "GrowthInterrupted"),
        (clean(EXT4), Request { mode: MOUNT_ONLY, ..interrupted }, "GrowthInterrupted"),
        (clean(EXT4), Request { mode: ELSEWHERE, ..interrupted }, "GrowthInterrupted"),
        // It has been formatted anew elsewhere, and XFS has no fsck.
        (clean(XFS), interrupted, "xfs: ..."),
        (clean(XFS), Request { mode: READ_ONLY, ..interrupted }, "xfs: SetUsedFlag, mount"),
    ]);
}
