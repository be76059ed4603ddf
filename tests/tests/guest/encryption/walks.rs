//! Cuts short each step that encryption and I/O limits add, and checks that its retry finishes it.

use std::collections::BTreeSet;

use blockagent_tests::guest::{self, GuestVolume, PoolLab};
use blockagent_tests::*;

use super::*;
use crate::io_limits::{in_kernel, limit};
use crate::pools::{blank, discard};
use crate::support::{CRASH_POINTS_UNIT, assert_comes_back, die_at, passed_points};

const SIZE: u64 = 32 * MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    FirstStage,
    /// The stage before it died with half a header written.
    SecondAttempt,
    /// It is given up, and unstaged, before it is repeated.
    AbandonedStage,
    FirstRawPublish,
    Grow,
    Snapshot,
    Limit,
    Unstage,
}

use Step::*;

impl Step {
    /// The host's walk covers the others, except among the first stage's.
    fn is_worth_a_kill_at(self, point: &str, nth: usize) -> bool {
        let is_new = ["luks.", "limits."].iter().any(|prefix| point.starts_with(prefix));
        match self {
            FirstStage => true,
            SecondAttempt => ["luks.debris_zeroed", "luks.marked"].contains(&point),
            // The number of rounds varies. Every live copy freezes twice, and lifts and restores
            // the limits around each freeze and around at least one round.
            Snapshot => match point {
                "limits.written" => nth <= 6,
                "freeze.frozen" => nth <= 2,
                _ => is_new,
            },
            Grow => is_new || point == "loop.resized",
            _ => is_new,
        }
    }

    fn prepare<'a>(self, lab: &'a PoolLab) -> GuestVolume<'a> {
        let access = if self == FirstRawPublish { Access::Block } else { Access::EXT4 };
        let volume = create(lab, "default", Source::Empty, SIZE, access).unwrap();
        limit(lab, &volume, 5000).unwrap();
        match self {
            FirstStage | AbandonedStage => {}
            SecondAttempt => {
                die_at(lab, "luks.keyslot_written", 1, || volume.stage());
                lab.restart_agent();
            }
            FirstRawPublish => volume.stage().unwrap(),
            Grow | Snapshot | Limit | Unstage => {
                volume.bring_up();
                volume.write(&volume.id);
            }
        }
        if self == Unstage {
            volume.unpublish().unwrap();
        }
        volume
    }

    fn take(self, lab: &PoolLab, volume: &GuestVolume) -> Result<(), Status> {
        match self {
            FirstStage | SecondAttempt | AbandonedStage => volume.stage(),
            FirstRawPublish => volume.publish(),
            Grow => volume.expand(2 * SIZE).map(drop),
            Snapshot => volume.snapshot("moment").map(drop),
            Limit => limit(lab, volume, 6000),
            Unstage => volume.unstage(),
        }
    }

    fn check_and_clear(self, lab: &PoolLab, volume: &GuestVolume) {
        if self == Unstage {
            assert_all_closed(lab);
            assert_eq!(in_kernel(lab), "");
            volume.stage().unwrap();
        }
        volume.publish().unwrap();
        let riops = if self == Limit { "riops=6000" } else { "riops=5000" };
        assert_mentions(&in_kernel(lab), &[riops]);
        match self {
            Grow | Snapshot | Limit | Unstage => volume.assert_holds(&volume.id),
            _ => volume.write(&volume.id),
        }
        assert_eq!(volume.size_in_pod() > SIZE, self == Grow);
        let subsystem = lab.run(format!("blkid -p -o value -s SUBSYSTEM {}", image(volume)));
        assert_eq!(subsystem, "blockagent");
        discard(volume);
        lab.csi("local").delete_snapshot(&Node::id_of("snap", "moment")).unwrap();
        assert_all_closed(lab);
        assert_eq!(in_kernel(lab), "");
    }
}

#[test]
fn a_kill_at_any_point_that_encryption_or_limits_add_is_put_right_by_the_retry() {
    let (guest, mut reached) = (guest::shared(), BTreeSet::new());
    let lab = PoolLab::new(&guest);
    lab.override_unit(CRASH_POINTS_UNIT);
    lab.restart_agent();
    for step in
        [FirstStage, SecondAttempt, AbandonedStage, FirstRawPublish, Grow, Snapshot, Limit, Unstage]
    {
        let volume = step.prepare(&lab);
        let mut points = passed_points(&lab, || step.take(&lab, &volume).unwrap());
        step.check_and_clear(&lab, &volume);
        points.retain(|(point, nth)| step.is_worth_a_kill_at(point, *nth));
        assert!(!points.is_empty(), "{step:?}");
        for (point, nth) in points {
            println!("{step:?}, at pass {nth} of {point}");
            let volume = step.prepare(&lab);
            die_at(&lab, &point, nth, || step.take(&lab, &volume));
            lab.restart_agent();
            if step == AbandonedStage {
                retry(|| volume.unstage()).unwrap();
                assert_all_closed(&lab);
                assert_eq!(in_kernel(&lab), "");
            }
            retry(|| step.take(&lab, &volume)).unwrap();
            step.check_and_clear(&lab, &volume);
            reached.insert(point);
        }
    }
    reached.retain(|point| crash_points::needs_the_guest(point));
    assert_eq!(reached, &crash_points::of("luks") | &crash_points::of("limits"));
}

#[test]
fn a_power_cut_at_any_step_of_a_disks_first_stage_is_put_right_by_the_retry() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    lab.override_unit(CRASH_POINTS_UNIT);
    lab.restart_agent();
    let (disk, volume) = blank_disk(&lab, Access::EXT4);
    let points = [
        "luks.marked",
        "luks.keyslot_written",
        "luks.header_written",
        "format.ran",
        "luks.intent_cleared",
    ];
    for point in points {
        println!("at {point}");
        die_at(&lab, point, 1, || volume.stage());
        lab.cut_power();
        lab.power_on();
        lab.replug_all();
        lab.csi("disk");
        volume.bring_up();
        volume.write(&volume.id);
        volume.tear_down();
        assert_comes_back(&volume);
        lab.run(format!("blockctl forget {} --yes; sync", disk.id));
        blank(&disk);
    }
}

cases!(mkfs_killed_inside_a_new_header_is_finished_by_the_retry: ext4 = Access::EXT4, xfs = Access::XFS);
fn mkfs_killed_inside_a_new_header_is_finished_by_the_retry(access: Access) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    lab.kill_mkfs_when_asked(access);
    lab.restart_agent();
    let (disk, on_disk) = blank_disk(&lab, access);
    let mut nth = 1;
    loop {
        println!("at write {nth}");
        let in_pool =
            create(&guest, "default", Source::Empty, access.small_size(), access).unwrap();
        let firsts = [&on_disk, &in_pool].map(|volume| {
            lab.run(format!("echo {nth} >/run/kill.at"));
            let first = volume.stage();
            volume.bring_up();
            volume.tear_down();
            first
        });
        in_pool.delete().unwrap();
        lab.run(format!("blockctl forget {} --yes", disk.id));
        blank(&disk);
        if firsts.iter().any(Result::is_ok) {
            return assert!(nth > 4);
        }
        firsts.into_iter().for_each(|first| first.refused(Code::Unavailable, &["killed"]));
        nth *= 2;
    }
}
