//! What a pod's start and end cost: stage, publish, unpublish and unstage of a formatted volume.

use std::path::Path;

use blockagent_tests::{Access, Csi, Disk, GIB, Scratch, Volume, kernel};
use rustix::mount::mount_bind;

use crate::Scale;
use crate::baselines::Baseline;
use crate::report::Report;
use crate::report::Target::{self, AtLeast, AtMost};
use crate::samples::Samples;

const SIZE: u64 = 10 * GIB;

pub fn run(scale: Scale, report: &mut Report) {
    for (filesystem, speed_up, when_crowded) in [
        ("ext4", AtLeast(6.0, "×"), AtLeast(15.0, "×")),
        ("xfs", AtLeast(3.5, "×"), Target::None("×")),
    ] {
        let (node, access) = (crate::node().start(), Access::Filesystem(filesystem));
        let disk = node.disk("disk", SIZE);
        let baseline = Baseline::new(&node.scratch, &disk.device, filesystem);
        let volume = node.disks().volume("disk", access);

        add_mounts(&node.scratch, 30);
        let what = format!("Life cycle, {filesystem}");
        let [[ours, usual, floor]] = time_interleaved([&volume], &baseline, scale.of(200));
        report.timings(&what, &[("through CSI", &ours), ("usual way", &usual), ("floor", &floor)]);
        report.ratio(&format!("{what}: faster than the usual way"), &usual, &ours, speed_up);
        report.ratio(&format!("{what}: against the floor"), &ours, &floor, AtMost(1.5, "×"));

        let pool = node.local().create("pool", SIZE, access).expect("the pool has room");
        let [[in_pool, ..], [ours, ..]] =
            time_interleaved([&pool, &volume], &baseline, scale.of(100));
        report.timings(&what, &[("a pool volume", &in_pool)]);
        report.ratio(
            &format!("{what}: a pool volume against a disk"),
            &in_pool,
            &ours,
            AtMost(1.1, "×"),
        );

        // The first agent stays behind with its 30 mounts, so that the two can take turns.
        Scratch::fork_mounts();
        let busy = crate::node().start();
        busy.link("disk", &disk);
        add_mounts(&busy.scratch, scale.of(5000));
        let volumes = [&busy.disks().volume("disk", access), &volume];
        let [[crowded, usual, floor], [ours, ..]] =
            time_interleaved(volumes, &baseline, scale.of(50));
        let what = format!("{what}, {} mounts", scale.of(5000));
        let csi = [("through CSI", &crowded), ("the same with 30 mounts", &ours)];
        report.timings(&what, &[csi, [("usual way", &usual), ("floor", &floor)]].concat());
        report.ratio(&format!("{what}: faster than the usual way"), &usual, &crowded, when_crowded);
        report.ratio(&format!("{what}: against 30 mounts"), &crowded, &ours, AtMost(1.2, "×"));
    }
}

/// The baselines run on a loop device of their own, since the driver's may not be ours to touch.
pub fn of_another_driver(
    socket: &Path,
    kubelet_dir: &Path,
    id: Option<String>,
    scale: Scale,
    report: &mut Report,
) {
    let (scratch, csi) = (Scratch::create(), Csi::new(socket, kubelet_dir));
    let baseline = Baseline::new(&scratch, &Disk::new(&scratch, SIZE).device, "ext4");
    let volume = match &id {
        Some(id) => csi.volume(id, Access::EXT4),
        None => {
            csi.create("blockagent-bench", SIZE, Access::EXT4).expect("the driver creates volumes")
        }
    };
    // The one mode that every driver has.
    let volume = volume.with_mode(blockagent_tests::Mode::SingleNodeWriter);
    let what = format!("Life cycle, ext4, {}", socket.display());
    let [[theirs, usual, floor]] = time_interleaved([&volume], &baseline, scale.of(200));
    report.timings(&what, &[("through CSI", &theirs), ("usual way", &usual), ("floor", &floor)]);
    report.ratio(&format!("{what}: faster than the usual way"), &usual, &theirs, Target::None("×"));
    report.ratio(&format!("{what}: against the floor"), &theirs, &floor, Target::None("×"));
    if id.is_none() {
        volume.delete().expect("the driver deletes its volume");
    }
}

pub fn cycle(volume: &Volume) {
    volume.bring_up();
    volume.tear_down();
}

/// Returns for each volume its times through CSI, and those of the usual way and the floor after it.
fn time_interleaved<const N: usize>(
    volumes: [&Volume; N],
    baseline: &Baseline,
    rounds: usize,
) -> [[Samples; 3]; N] {
    // The first of each formats, or warms the caches.
    volumes.into_iter().for_each(cycle);
    baseline.usual_life_cycle();
    let mut samples = volumes.map(|_| <[Samples; 3]>::default());
    for _ in 0..rounds {
        for (volume, [csi, usual, floor]) in volumes.iter().zip(&mut samples) {
            csi.time(|| cycle(volume));
            usual.time(|| baseline.usual_life_cycle());
            floor.time(|| baseline.floor_life_cycle());
        }
    }
    samples
}

/// Brings the mount table up to `count` entries.
fn add_mounts(scratch: &Scratch, count: usize) {
    for index in kernel::mounts_under(Path::new("/")).len()..count {
        let dir = scratch.dir(&format!("crowd/{index}"));
        mount_bind(&dir, &dir).expect("a folder binds onto itself");
    }
}
