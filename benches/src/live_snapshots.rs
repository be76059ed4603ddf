//! How long a snapshot stalls a workload that writes 20 MiB/s to ext4, in 4 KiB at random places.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use blockagent_tests::{
    Access, GIB, KIB, MIB, Node, Pool, Volume, data, kernel, retry, run as run_program,
};
use rustix::fs::{OFlags, syncfs};

use crate::Scale;
use crate::report::Report;
use crate::report::Target::{self, AtMost};
use crate::samples::Samples;

const WRITERS: u32 = 4;
/// For each writer.
const WRITE_INTERVAL: Duration = Duration::from_nanos(WRITERS as u64 * 1_000_000_000 / 5120);

#[repr(align(4096))]
struct Block([u8; 4096]);

/// The longest write and the whole call, in each round.
#[derive(Default)]
struct Results {
    stalls: Samples,
    calls: Samples,
}

pub fn run(scale: Scale, report: &mut Report) {
    copied(scale, report);
    reflinked(scale, report);
}

fn copied(scale: Scale, report: &mut Report) {
    let sizes = [10 * 1024, 1024].map(|most| scale.of(most).min(most) as u64 * MIB);
    let node = start_node(Pool::Ext4, 3 * sizes[0] + GIB);
    let volumes = sizes.map(|size| filled(&node, size));
    let [mut large, mut small, mut buffered, mut one_pass] = <[Results; 4]>::default();
    let mut alone = Samples::default();
    for _ in 0..scale.of(6) {
        set_live(&node, true);
        large.measure(&volumes[0], OFlags::DIRECT);
        small.measure(&volumes[1], OFlags::DIRECT);
        buffered.measure(&volumes[0], OFlags::empty());
        let as_long = || thread::sleep(Duration::from_secs_f64(large.calls.median() / 1000.0));
        alone.add(longest_write(&volumes[0], OFlags::DIRECT, as_long));
        set_live(&node, false);
        one_pass.measure(&volumes[1], OFlags::DIRECT);
    }
    assert_all_live(&node, 3 * scale.of(6));
    let [most, least] = sizes.map(|size| format!("{} MiB on ext4", size / MIB));
    large.report(&most, AtMost(500.0, " ms"), report);
    buffered.report(&format!("{most}, buffered writes"), AtMost(500.0, " ms"), report);
    let what = format!("Longest write stall, {most}, as long with no snapshot");
    report.estimate(&what, alone.estimate(), Target::None(" ms"));
    small.report(&least, AtMost(500.0, " ms"), report);
    one_pass.report(&format!("{least}, in one pass"), Target::None(" ms"), report);
    let what = format!("Longest write stall, {most}: against {least}");
    report.ratio(&what, &large.stalls, &small.stalls, AtMost(1.0, "×"));
}

fn reflinked(scale: Scale, report: &mut Report) {
    let extents = scale.of(200_000).min(200_000) as u64;
    let (size, [mut live, mut one_pass]) = (extents * 8 * KIB, <[Results; 2]>::default());
    let node = start_node(Pool::Xfs, 8 * size + GIB);
    let mut counts = Samples::default();
    for round in 0..2 * scale.of(6) {
        // The workload adds extents, so each round has a new volume.
        let volume = filled(&node, size);
        counts.add(fragment(&node, &volume, extents) as f64);
        set_live(&node, round % 2 == 0);
        if round % 2 == 0 { &mut live } else { &mut one_pass }.measure(&volume, OFlags::DIRECT);
        volume.tear_down();
        volume.delete().expect("it is deleted");
    }
    assert_all_live(&node, scale.of(6));
    let what = format!("reflink at {} extents", counts.median());
    live.report(&what, AtMost(100.0, " ms"), report);
    one_pass.report(&format!("{what}, in one pass"), Target::None(" ms"), report);
}

fn start_node(pool: Pool, size: u64) -> Node {
    let node = crate::node().pool(pool, size).set("trim.interval", "off").start();
    // Otherwise the pool's disk would be in the page cache.
    run_program("losetup --direct-io=on", &kernel::mount_at(&node.pool_mount()).source);
    node
}

fn set_live(node: &Node, is_live: bool) {
    node.set("metrics.trace_latency", is_live);
    node.restart_agent();
    retry(|| node.local().volumes()).expect("the shim finds the new agent");
}

fn assert_all_live(node: &Node, count: usize) {
    assert_eq!(node.agent_log().matches("copied live").count(), count, "some fell back");
}

/// A published volume whose data is `size` bytes.
fn filled(node: &Node, size: u64) -> Volume {
    let volume = node.local().create(&size.to_string(), size + size / 8 + 64 * MIB, Access::EXT4);
    let volume = volume.expect("the pool has room");
    volume.bring_up();
    let fio = "fio --name=fill --rw=write --bs=1m --direct=1 --ioengine=libaio --iodepth=4";
    run_program(&format!("{fio} --end_fsync=1 --size={size} --filename"), &volume.data_path());
    volume
}

/// Gives the image that many extents, as a workload does that overwrites scattered blocks after a
/// snapshot. Returns how many it has.
fn fragment(node: &Node, volume: &Volume, extents: u64) -> usize {
    let (image, earlier) = (node.image(&volume.id), node.pool_dir.with_file_name("earlier"));
    run_program(&format!("cp --reflink=always {}", image.display()), &earlier);
    let fio = "fio --name=scatter --direct=1 --ioengine=libaio --iodepth=32 --bs=4k --rw=write:12k";
    run_program(
        &format!("{fio} --io_size={} --end_fsync=1 --filename", extents * 2 * KIB),
        &volume.data_path(),
    );
    std::fs::remove_file(earlier).expect("the copy is removed");
    let counted = run_program("filefrag", &image);
    counted.split(' ').rev().find_map(|word| word.parse().ok()).expect("filefrag counts them")
}

impl Results {
    fn measure(&mut self, volume: &Volume, flags: OFlags) {
        let (volume, mut taken) = (&volume.with_deadline(Duration::from_secs(600)), None);
        let snapshot = || taken = Some(self.calls.time(|| volume.snapshot("live")));
        self.stalls.add(longest_write(volume, flags, snapshot));
        let snapshot = taken.and_then(Result::ok).expect("it is taken");
        volume.csi.delete_snapshot(&snapshot.snapshot_id).expect("it is deleted");
    }

    fn report(&self, what: &str, target: Target, report: &mut Report) {
        report.estimate(&format!("Longest write stall, {what}"), self.stalls.estimate(), target);
        let contenders = [("the longest write", &self.stalls), ("the whole call", &self.calls)];
        report.timings(&format!("Snapshot, {what}"), &contenders);
    }
}

/// In milliseconds, of the writes that are made during `work`.
fn longest_write(volume: &Volume, flags: OFlags, work: impl FnOnce()) -> f64 {
    let mut options = File::options();
    let file =
        options.write(true).custom_flags(flags.bits().cast_signed()).open(volume.data_path());
    let (file, blocks) = (file.expect("the data opens"), data::size(&volume.data_path()) / 4096);
    let (began, is_over) = (Instant::now(), AtomicBool::new(false));
    let write = |writer: u32| {
        let (block, mut longest) = (Block([0x5a; _]), Duration::ZERO);
        for count in (0..).take_while(|_| !is_over.load(Relaxed)) {
            thread::sleep(
                (began + WRITE_INTERVAL * count).saturating_duration_since(Instant::now()),
            );
            let place =
                u64::from(count * WRITERS + writer).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
            let start = Instant::now();
            file.write_all_at(&block.0, place % blocks * 4096).expect("the write succeeds");
            longest = longest.max(start.elapsed());
        }
        longest
    };
    let longest = thread::scope(|scope| {
        let writers = Vec::from_iter((0..WRITERS).map(|it| scope.spawn(move || write(it))));
        thread::sleep(Duration::from_millis(200));
        work();
        is_over.store(true, Relaxed);
        writers.into_iter().map(|it| it.join().expect("no panic")).max().unwrap_or_default()
    });
    syncfs(&file).expect("the volume is synced");
    longest.as_secs_f64() * 1000.0
}
