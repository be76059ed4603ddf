//! Copies of volumes that are being written to.

use std::fs::{self, File};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blockagent_tests::*;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;

use crate::interrupted_copies::{CopyPause, assert_write_passes};
use crate::repeated_failures::freezes;
use crate::snapshots::{node_with_pool, restored, volume_with_data};

/// Runs `meanwhile` while another thread repeats `step`.
fn while_repeating<T>(mut step: impl FnMut() + Send, meanwhile: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_over);
        step();
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                step();
            }
        });
        meanwhile()
    })
}

/// A volume with too many extents to be cloned in one call. They are clear of a raw volume's ledger.
fn fragmented_volume(node: &Node, access: Access) -> Volume {
    let volume = volume_with_data(node, access, b"");
    let (path, start) = match access {
        Access::Block => (volume.data_path(), 20 * MIB),
        Access::Filesystem(_) => (volume.target.join("spread"), 0),
    };
    data::write_at(&path, start, &data::noise(9, 4 * MIB));
    let file = File::options().write(true).open(&path).unwrap();
    for at in (start..start + 4 * MIB).step_by(8192) {
        fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, at, 4096).unwrap();
    }
    if access != Access::Block {
        run("sync --file-system", &path);
        run("fstrim", &volume.target);
    }
    volume
}

fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[track_caller]
fn assert_copied_live(node: &Node, count: usize) {
    assert_eq!(node.agent_log().matches("INFO copied live").count(), count);
}

cases!(each_live_snapshot_restores_to_one_instant_with_every_synced_write:
    ext4_copied = (Pool::Ext4, Access::EXT4, 200), ext4_reflinked = (Pool::Xfs, Access::EXT4, 200),
    xfs_copied = (Pool::Ext4, Access::XFS, 10), xfs_reflinked = (Pool::Xfs, Access::XFS, 10),
    raw_copied = (Pool::Ext4, Access::Block, 20), ext4_on_btrfs = (Pool::Btrfs, Access::EXT4, 10));
fn each_live_snapshot_restores_to_one_instant_with_every_synced_write(
    (pool, access, count): (Pool, Access, usize),
) {
    let node = node_with_pool(pool);
    let origin = fragmented_volume(&node, access);
    let (mut ledger, synced) = (Ledger::create(&origin.data_path()), AtomicU64::new(0));
    let file = |dir: &Volume, written: u64| dir.target.join(format!("after-{written}"));
    let write = || {
        let before = ledger.written;
        (0..16).for_each(|_| ledger.write_next());
        if access != Access::Block {
            // Buffered data, and blocks and inodes that come and go.
            fs::write(file(&origin, ledger.written), data::noise(ledger.written, 20 * KIB))
                .unwrap();
            drop(fs::remove_file(file(&origin, before.wrapping_sub(64))));
        }
        ledger.sync();
        synced.store(ledger.written, SeqCst);
        thread::sleep(Duration::from_millis(if access == Access::Block { 20 } else { 3 }));
    };
    let check = |index| {
        let synced = synced.load(SeqCst);
        let snapshot = origin.snapshot(&format!("{index}")).unwrap();
        let copy = restored(&node, &snapshot, access);
        let found = Ledger::verify(&copy.data_path());
        assert!(found >= synced, "snapshot {index} ends at write {found} of {synced}");
        if access != Access::Block {
            let whole = (found - 1) / 16 * 16;
            assert!(
                whole == 0 || fs::read(file(&copy, whole)).unwrap() == data::noise(whole, 20 * KIB)
            );
        }
        copy.tear_down();
        match access {
            Access::Block => {}
            Access::XFS => drop(run("xfs_repair -n -f", &node.image(&copy.id))),
            _ => drop(run("e2fsck -fn", &node.image(&snapshot.snapshot_id))),
        }
        copy.delete().unwrap();
        node.local().delete_snapshot(&snapshot.snapshot_id).unwrap();
        found
    };
    let found = while_repeating(write, || Vec::from_iter((0..count).map(check)));
    assert!(found[0] < found[count - 1], "the writer did not write");
    assert_copied_live(&node, count);
}

cases!(what_is_written_zeroed_or_discarded_behind_a_live_copy_is_copied_again:
    copied = (Pool::Ext4, false), reflinked = (Pool::Xfs, false), preallocated = (Pool::Xfs, true));
fn what_is_written_zeroed_or_discarded_behind_a_live_copy_is_copied_again(
    (pool, preallocate): (Pool, bool),
) {
    let node = node_with_pool(pool);
    let origin = fragmented_volume(&node, Access::Block);
    origin.write(&data::noise(1, 12 * MIB));
    let mut request = Csi::create_request(Source::Volume(&origin.id), "copy", 0, Access::Block);
    request.parameters.insert("preallocate".into(), preallocate.to_string());
    let change = || {
        data::write_at(&origin.target, 512, b"a sector");
        data::write_at(&origin.target, 7 * MIB, &data::noise(2, 600 * KIB));
        data::write_at(&origin.target, 16 * MIB, b"in a hole");
        run("blkdiscard --force --offset 1M --length 5M", &origin.target);
        run("blkdiscard --force --zeroout --offset 9M --length 132K", &origin.target);
    };
    let point = if pool == Pool::Xfs && !preallocate { ("ioctl", 2) } else { ("pwrite64", 5) };
    let pause = CopyPause::at(&node, point, "pool", "copy");
    let copy = pause.during(|| node.local().create_with(request), change).unwrap();

    let image = node.image(&copy.volume_id);
    assert_eq!(data::digest(&image), data::digest(&node.image(&origin.id)));
    let expected = if preallocate { data::size(&image)..u64::MAX } else { 0..11 * MIB };
    assert!(expected.contains(&data::allocated(&image)), "{}", data::allocated(&image));
    assert_copied_live(&node, 1);
}

#[test]
fn a_filesystem_is_writable_during_a_copy_that_outlasts_the_freezes_bound() {
    let node = Node::builder().pool(Pool::Ext4, GIB).set("pool.freeze_seconds", 5).start();
    let origin = volume_with_data(&node, Access::EXT4, &data::noise(1, 16 * MIB));
    let began = unix_seconds();
    let meanwhile = || {
        assert!(!kernel::is_frozen(&origin.staging));
        thread::sleep(Duration::from_secs(6));
        assert_write_passes(&origin);
    };
    let pause = CopyPause::at(&node, ("pwrite64", 1), "snap", "moment");
    let snapshot = pause.during(|| origin.snapshot("moment"), meanwhile).unwrap();
    restored(&node, &snapshot, Access::EXT4).assert_holds(b"the pod goes on");
    assert!(
        snapshot.creation_time.unwrap().seconds as u64 >= began + 6,
        "it is dated at its start"
    );
}

#[test]
fn a_raw_volumes_snapshot_has_every_write_from_before_its_time() {
    let node = node_with_pool(Pool::Ext4);
    let origin = volume_with_data(&node, Access::Block, b"");
    let (mut ledger, mut synced_at) = (Ledger::create(&origin.data_path()), Vec::new());
    let write = || {
        ledger.write_next();
        ledger.sync();
        synced_at.push((ledger.written, unix_seconds()));
        thread::sleep(Duration::from_millis(200));
    };
    // The check of the trace, which follows the last round, then takes seconds.
    let _trace = node.trace_agent("-e clock_nanosleep -e inject=clock_nanosleep:delay_enter=60ms");
    let snapshot = while_repeating(write, || origin.snapshot("moment").unwrap());

    assert_copied_live(&node, 1);
    let found = Ledger::verify(&restored(&node, &snapshot, Access::Block).data_path());
    let (_, first_missed_at) = synced_at.iter().find(|(written, _)| *written > found).unwrap();
    let time = snapshot.creation_time.unwrap().seconds as u64;
    assert!(time <= *first_missed_at, "it is dated {time}, and lacks a write of {first_missed_at}");
}

cases!(a_copy_whose_trace_has_dropped_writes_falls_back_to_one_pass:
    filesystem = (Pool::Ext4, Access::EXT4), raw = (Pool::Ext4, Access::Block),
    reflinked = (Pool::Xfs, Access::Block));
fn a_copy_whose_trace_has_dropped_writes_falls_back_to_one_pass((pool, access): (Pool, Access)) {
    let node = node_with_pool(pool);
    let origin = fragmented_volume(&node, access);
    origin.write(&data::noise(1, 8 * MIB));
    // Its zeros are skipped by the second copy, so they show whether the first was cleared.
    let unreported = [data::noise(2, 4 * MIB), vec![0; 4 * MIB as usize]].concat();
    let overflow = || {
        node.signal_agent(Signal::STOP);
        let fio = "fio --name=flood --direct=1 --rw=write --bs=4k --size=4k --io_size=200m";
        run(&format!("{fio} --filename"), &origin.data_path());
        origin.write(&unreported);
        node.signal_agent(Signal::CONT);
    };
    let point = if pool == Pool::Xfs { ("ioctl", 2) } else { ("pwrite64", 20) };
    let pause = CopyPause::at(&node, point, "snap", "moment");
    let snapshot = pause.during(|| origin.snapshot("moment"), overflow).unwrap();

    assert_mentions(&node.agent_log(), &["one pass", "lacks writes that the device has counted"]);
    assert_copied_live(&node, 0);
    restored(&node, &snapshot, access).assert_holds(&unreported);
}

/// Runs `meanwhile` while the volume is written to faster than the agent can copy it.
fn while_outrun(node: &Node, origin: &Volume, delay_ms: u32, meanwhile: impl FnOnce()) {
    let _trace =
        node.trace_agent(&format!("-e pwrite64 -e inject=pwrite64:delay_enter={delay_ms}ms"));
    let write = || {
        origin.write(b"again");
        thread::sleep(Duration::from_millis(10));
    };
    while_repeating(write, meanwhile);
}

#[test]
fn a_raw_volume_whose_writer_never_pauses_is_refused_and_its_retries_are_not_live() {
    let node = Node::builder().pool(Pool::Ext4, GIB).set("pool.freeze_seconds", 1).start();
    let origin = volume_with_data(&node, Access::Block, b"");
    while_outrun(&node, &origin, 300, || {
        origin.snapshot("moment").refused(Code::FailedPrecondition, &["torn", "Pause the writer"]);
        origin
            .snapshot("moment")
            .refused(Code::FailedPrecondition, &["never paused, at a recent try", "torn"]);
    });
    assert_eq!(node.pool_entries(), [origin.id.as_str()]);
    restored(&node, &origin.snapshot("moment").unwrap(), Access::Block).assert_holds(b"again");
}

#[test]
fn a_filesystem_that_is_written_faster_than_it_is_copied_falls_back_and_is_frozen_no_more() {
    let node = Node::builder().pool(Pool::Ext4, GIB).set("pool.freeze_seconds", 1).start();
    let origin = volume_with_data(&node, Access::EXT4, b"");
    let refused = |words| origin.snapshot("moment").refused(Code::FailedPrecondition, words);
    while_outrun(&node, &origin, 1100, || refused(&["as fast as it can be copied", "outlasted"]));
    node.restart_agent();
    assert_eq!(freezes(&node, || refused(&["not frozen again"])), 0);
    assert_eq!(node.pool_entries(), [origin.id.as_str()]);
}

/// Runs `work` while the volume's device counts no I/O.
fn without_iostats<T>(volume: &Volume, work: impl FnOnce() -> T) -> T {
    let switch = kernel::sysfs(&kernel::mount_at(&volume.staging).source).join("queue/iostats");
    fs::write(&switch, "0").unwrap();
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    // The setting would outlive the device.
    fs::write(&switch, "1").unwrap();
    result.unwrap()
}

#[test]
fn a_device_that_counts_no_writes_is_copied_in_one_pass() {
    let node = node_with_pool(Pool::Ext4);
    let origin = volume_with_data(&node, Access::EXT4, b"uncounted");
    let snapshot = without_iostats(&origin, || origin.snapshot("moment").unwrap());
    restored(&node, &snapshot, Access::EXT4).assert_holds(b"uncounted");
    assert_mentions(&node.agent_log(), &["one pass", "has queue/iostats off"]);
}

#[test]
fn a_copy_that_outlasted_its_freeze_is_tried_again_once_it_can_be_live() {
    let node = Node::builder().pool(Pool::Ext4, GIB).set("pool.freeze_seconds", 5).start();
    let origin = volume_with_data(&node, Access::EXT4, &data::noise(1, 16 * MIB));
    without_iostats(&origin, || {
        CopyPause::at(&node, ("pwrite64", 1), "snap", "moment")
            .during(|| origin.snapshot("moment"), || assert_write_passes(&origin))
            .refused(Code::FailedPrecondition, &["outlasted"]);
        origin.snapshot("moment").refused(Code::FailedPrecondition, &["not frozen again"]);
    });
    origin.snapshot("moment").unwrap();
    assert_copied_live(&node, 1);
}

#[test]
fn an_agent_that_is_stopped_during_a_live_copy_leaves_nothing() {
    let node = node_with_pool(Pool::Ext4);
    let origin = volume_with_data(&node, Access::EXT4, &data::noise(1, 16 * MIB));
    let stop = || {
        node.signal_agent(Signal::TERM);
        wait_until("it to begin stopping", || node.agent_log().contains("stopping;"));
    };
    CopyPause::new(&node, Pool::Ext4, "snap", "moment")
        .during(|| origin.snapshot("moment"), stop)
        .refused(Code::Unavailable, &[]);
    assert!(node.stop_agent().success() && !kernel::is_frozen(&origin.staging));
    node.start_agent();
    assert_eq!(node.pool_entries(), [origin.id.as_str()]);
}

#[test]
fn a_long_copy_is_not_reported_as_stuck_while_it_advances() {
    let node =
        Node::builder().pool(Pool::Ext4, GIB).env("BLOCKAGENT_SHORTEN_TO_SECONDS", "4").start();
    let origin = volume_with_data(&node, Access::Block, &data::noise(1, 32 * MIB));
    let _trace = node.trace_agent("-e pwrite64 -e inject=pwrite64:delay_enter=750ms");
    let check = || {
        assert_eq!(node.inspect(&origin.id).problems, []);
        thread::sleep(Duration::from_millis(100));
    };
    while_repeating(check, || origin.snapshot("moment").unwrap());
}
