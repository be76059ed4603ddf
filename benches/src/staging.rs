//! Stages that a pod waits longest for: a disk's first, all of a node's at once, and a late disk's.

use std::thread;
use std::time::{Duration, Instant};

use blockagent_tests::{Access, Disk, GIB};

use crate::Scale;
use crate::baselines::Baseline;
use crate::life_cycle::cycle;
use crate::report::Report;
use crate::report::Target::{AtLeast, AtMost};
use crate::samples::Samples;

pub fn first_stage(scale: Scale, report: &mut Report) {
    let node = crate::node().start();
    for filesystem in ["ext4", "xfs"] {
        let (mut ours, mut usual) = (Samples::default(), Samples::default());
        for round in 0..scale.of(60) {
            let id = format!("{filesystem}-{round}");
            let disk = node.disk(&id, 10 * GIB);
            let volume = node.disks().volume(&id, Access::Filesystem(filesystem));
            ours.time(|| volume.stage()).expect("a blank disk is staged");
            volume.unstage().expect("it is unstaged");
            node.unlink(&id);
            disk.remove();

            let disk = Disk::new(&node.scratch, 10 * GIB);
            let baseline = Baseline::new(&node.scratch, &disk.device, filesystem);
            usual.time(|| baseline.usual_stage());
            baseline.usual_unstage();
            disk.remove();
        }
        assert!(node.tools.runs().is_empty(), "the agent paid for the tests' wrappers");
        let what = format!("First stage of a blank disk, {filesystem}");
        report.timings(&what, &[("through CSI", &ours), ("usual way", &usual)]);
        report.ratio(
            &format!("{what}: faster than the usual way"),
            &usual,
            &ours,
            AtLeast(1.0, "×"),
        );
    }
}

pub fn all_at_once(scale: Scale, report: &mut Report) {
    let node = crate::node().start();
    let make = |index| {
        let id = format!("disk-{index}");
        let baseline = Baseline::new(&node.scratch, &node.disk(&id, GIB).device, "ext4");
        let volume = node.disks().volume(&id, Access::EXT4);
        cycle(&volume);
        (volume, baseline)
    };
    let volumes: Vec<_> = (0..scale.of(128)).map(make).collect();

    let (mut ours, mut usual) = (Samples::default(), Samples::default());
    for _ in 0..scale.of(7) {
        ours.time(|| at_once(&volumes, |(volume, _)| volume.bring_up()));
        at_once(&volumes, |(volume, _)| volume.tear_down());
        usual.time(|| {
            at_once(&volumes, |(_, baseline)| {
                baseline.usual_stage();
                baseline.usual_publish();
            });
        });
        for (_, baseline) in &volumes {
            baseline.usual_unpublish();
            baseline.usual_unstage();
        }
    }
    let what = format!("{} volumes staged and published at once", volumes.len());
    report.timings(&what, &[("through CSI", &ours), ("usual way", &usual)]);
    report.ratio(&format!("{what}: faster than the usual way"), &usual, &ours, AtLeast(4.0, "×"));
}

/// A disk arrives here as its link does. The guest tests plug real ones.
pub fn arrival(scale: Scale, report: &mut Report) {
    let node = crate::node().start();
    let disk = node.disk("disk", 10 * GIB);
    let volume = node.disks().volume("disk", Access::EXT4);
    cycle(&volume);

    let (mut plain, mut late) = (Samples::default(), Samples::default());
    // Both follow a pause, in which the processors go to sleep.
    let pause = || thread::sleep(Duration::from_millis(50));
    for _ in 0..scale.of(50) {
        pause();
        plain.time(|| volume.stage()).expect("the disk is staged");
        volume.unstage().expect("it is unstaged");
        node.unlink("disk");
        thread::scope(|scope| {
            let waiting = scope.spawn(|| volume.stage().map(|()| Instant::now()));
            pause();
            let arrived = Instant::now();
            node.link("disk", &disk);
            let answered = waiting.join().expect("no panic").expect("the late disk is staged");
            late.add((answered - arrived).as_secs_f64() * 1000.0);
        });
        volume.unstage().expect("it is unstaged");
    }
    report.timings("Stage", &[("disk present", &plain), ("from the disk's arrival", &late)]);
    report.figure(
        "From a disk's arrival to the answer: beyond a plain stage",
        late.median() - plain.median(),
        AtMost(10.0, " ms"),
    );
}

pub fn at_once<T: Sync>(all: &[T], work: impl Fn(&T) + Sync) {
    thread::scope(|scope| {
        for one in all {
            scope.spawn(|| work(one));
        }
    });
}
