//! Copies that meet a deadline, a kill, a full pool or a writer.

use std::fs::File;
use std::thread;

use blockagent_tests::*;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::Signal;

use crate::snapshots::{node_with_pool, restored, volume_with_data};

/// Stops the copy that makes `name` part of the way through, until this is dropped.
pub struct CopyPause {
    trace: Trace,
    call: &'static str,
    nth: usize,
}

impl CopyPause {
    /// `kind` is how the id starts: `pool` or `snap`.
    pub fn new(node: &Node, pool: Pool, kind: &str, name: &str) -> Self {
        // A reflink is one call.
        let point = if pool == Pool::Xfs { ("ioctl", 1) } else { ("pwrite64", 2) };
        Self::at(node, point, kind, name)
    }

    /// Just before the `nth` such call on the new image.
    pub fn at(node: &Node, (call, nth): (&'static str, usize), kind: &str, name: &str) -> Self {
        let draft = node.image(&format!(".tmp-{}", Node::id_of(kind, name)));
        let inject = format!("-e {call} -e inject={call}:delay_enter=600s:when={nth}");
        Self { trace: node.trace_agent(&format!("-P {} {inject}", draft.display())), call, nth }
    }

    fn wait(&self) {
        let is_paused = || self.trace.calls().matches(self.call).count() >= self.nth;
        wait_until("the copy to pause", is_paused);
    }

    /// Makes `call`, runs `meanwhile` while its copy is paused, and then lets the copy go on.
    pub fn during<T: Send>(self, call: impl FnOnce() -> T + Send, meanwhile: impl FnOnce()) -> T {
        thread::scope(|scope| {
            let call = scope.spawn(call);
            let pause = self;
            pause.wait();
            meanwhile();
            drop(pause);
            call.join().unwrap()
        })
    }
}

/// It makes no live copies, so its filesystems are frozen for the whole of each.
pub fn one_pass_node(pool: Pool) -> NodeBuilder {
    Node::builder().pool(pool, 2 * GIB).set("metrics.trace_latency", false)
}

/// A snapshot of 24 MiB of raw data, whose source is gone.
fn orphaned_snapshot(node: &Node) -> String {
    let origin = volume_with_data(node, Access::Block, &data::noise(1, 24 * MIB));
    let snapshot = origin.snapshot("moment").unwrap();
    origin.tear_down();
    origin.delete().unwrap();
    snapshot.snapshot_id
}

fn restore(csi: &Csi, snapshot: &str) -> Result<Volume, Status> {
    csi.create_from(Source::Snapshot(snapshot), "copy", 32 * MIB, Access::Block)
}

#[track_caller]
fn assert_one_whole_copy(node: &Node, snapshot: &str, copy: &Volume) {
    assert_eq!(data::digest(&node.image(&copy.id)), data::digest(&node.image(snapshot)));
    assert_eq!(node.pool_entries(), [&copy.id, snapshot]);
    assert_eq!(data::tree(&node.pool_dir).len(), 8, "{:#?}", data::tree(&node.pool_dir));
    assert_eq!(node.local().volumes().unwrap().len(), 1);
    node.assert_released();
    copy.bring_up();
    copy.assert_holds(&data::noise(1, 24 * MIB));
}

for_each_pool!(a_restore_that_outlasts_its_deadline_is_ok_only_once_every_byte_is_there);
fn a_restore_that_outlasts_its_deadline_is_ok_only_once_every_byte_is_there(pool: Pool) {
    let node = node_with_pool(pool);
    let snapshot = orphaned_snapshot(&node);
    let hurried = node.local().with_deadline(SHORT_DEADLINE);
    let pause = CopyPause::new(&node, pool, "pool", "copy");
    restore(&hurried, &snapshot).refused(Code::DeadlineExceeded, &[]);
    pause.wait();
    restore(&hurried, &snapshot).refused(Code::DeadlineExceeded, &[]);
    assert_eq!(node.local().volumes().unwrap(), []);
    assert_eq!(node.status().operations.len(), 1, "the retry should have joined the first call");
    drop(pause);

    assert_one_whole_copy(&node, &snapshot, &retry(|| restore(&hurried, &snapshot)).unwrap());
}

for_each_pool!(a_restore_whose_agent_is_killed_midway_is_whole_after_the_retry);
fn a_restore_whose_agent_is_killed_midway_is_whole_after_the_retry(pool: Pool) {
    let node = node_with_pool(pool);
    let snapshot = orphaned_snapshot(&node);
    CopyPause::new(&node, pool, "pool", "copy")
        .during(|| restore(node.local(), &snapshot), || node.signal_agent(Signal::KILL))
        .refused(Code::Unavailable, &[]);
    assert_eq!(node.pool_entries().len(), 2, "the kill should have left a draft");
    node.restart_agent();

    assert_one_whole_copy(&node, &snapshot, &restore(node.local(), &snapshot).unwrap());
}

for_each_pool!(a_copy_that_fills_the_pool_gives_its_space_back);
fn a_copy_that_fills_the_pool_gives_its_space_back(pool: Pool) {
    let node = node_with_pool(pool);
    let snapshot = orphaned_snapshot(&node);
    let mut request = Csi::create_request(Source::Snapshot(&snapshot), "copy", GIB, Access::Block);
    let pause = if pool == Pool::Ext4 {
        CopyPause::new(&node, pool, "pool", "copy")
    } else {
        // Shared blocks take no space, so only a preallocated copy can run out.
        request.parameters.insert("preallocate".into(), "true".into());
        CopyPause::at(&node, ("fallocate", 2), "pool", "copy")
    };
    let before = data::free_space(&node.pool_dir);
    let filler = node.pool_dir.with_file_name("someone else's file");
    let fill = || {
        let size = data::free_space(&node.pool_dir) - 4 * MIB;
        fallocate(File::create(&filler).unwrap(), FallocateFlags::empty(), 0, size).unwrap();
    };
    pause
        .during(|| node.local().create_with(request.clone()), fill)
        .refused(Code::ResourceExhausted, &["pool"]);

    assert_eq!(node.pool_entries(), [snapshot.as_str()]);
    std::fs::remove_file(filler).unwrap();
    // XFS frees a deleted file's blocks in the background.
    wait_until("the space to come back", || data::free_space(&node.pool_dir) + MIB > before);
    node.local().create_with(request).unwrap();
}

for_each_pool!(a_raw_volume_written_during_its_copy_never_gives_a_torn_snapshot);
fn a_raw_volume_written_during_its_copy_never_gives_a_torn_snapshot(pool: Pool) {
    let node = one_pass_node(pool).start();
    let origin = volume_with_data(&node, Access::Block, &data::noise(1, 24 * MIB));
    let rewritten = data::noise(2, 24 * MIB);
    let mut result = CopyPause::new(&node, pool, "snap", "moment")
        .during(|| origin.snapshot("moment"), || origin.write(&rewritten));

    if pool == Pool::Ext4 {
        result.refused(Code::FailedPrecondition, &["written", "reflink"]);
        assert_eq!(node.pool_entries(), [origin.id.as_str()]);
        result = origin.snapshot("moment");
    }
    restored(&node, &result.unwrap(), Access::Block).assert_holds(&rewritten);
}

/// A write to a frozen filesystem cannot be interrupted, so it gets a thread of its own.
#[track_caller]
pub fn assert_write_passes(volume: &Volume) {
    let writer = volume.clone();
    let write = thread::spawn(move || writer.write(b"the pod goes on"));
    wait_until("the pod's write to pass", || write.is_finished());
    write.join().unwrap();
}

for_each_pool!(a_copy_that_outlasts_the_freezes_bound_is_thawed_discarded_and_refused);
fn a_copy_that_outlasts_the_freezes_bound_is_thawed_discarded_and_refused(pool: Pool) {
    let node = one_pass_node(pool).set("pool.freeze_seconds", 1).start();
    let origin = volume_with_data(&node, Access::EXT4, &data::noise(1, 16 * MIB));
    // At its first call, since the bound may pass before a second.
    CopyPause::at(
        &node,
        (if pool == Pool::Xfs { "ioctl" } else { "pwrite64" }, 1),
        "snap",
        "moment",
    )
    .during(|| origin.snapshot("moment"), || assert_write_passes(&origin))
    .refused(Code::FailedPrecondition, &["frozen", "freeze_seconds"]);
    assert_eq!(node.pool_entries(), [origin.id.as_str()]);
    origin.assert_holds(b"the pod goes on");
}

for_each_pool!(a_filesystem_left_frozen_by_a_dead_agent_is_thawed_when_the_service_stops_or_starts);
fn a_filesystem_left_frozen_by_a_dead_agent_is_thawed_when_the_service_stops_or_starts(pool: Pool) {
    let node = one_pass_node(pool).start();
    let origin = volume_with_data(&node, Access::EXT4, &data::noise(1, 16 * MIB));
    let die_frozen = || {
        CopyPause::new(&node, pool, "snap", "moment")
            .during(|| origin.snapshot("moment"), || node.signal_agent(Signal::KILL))
            .refused(Code::Unavailable, &[]);
        node.kill_agent();
        assert!(kernel::is_frozen(&origin.staging));
    };

    die_frozen();
    Output::of(node.agent_command().arg("--thaw")).success();
    assert!(!kernel::is_frozen(&origin.staging));
    node.start_agent();

    // A thaw that cannot reach the filesystem leaves it to the next.
    die_frozen();
    let paths = [&origin.staging, &origin.target];
    paths
        .iter()
        .for_each(|path| mount("tmpfs", *path, "tmpfs", MountFlags::empty(), None).unwrap());
    let covered = Output::of(node.agent_command().arg("--thaw"));
    paths.iter().for_each(|path| unmount(*path, UnmountFlags::empty()).unwrap());
    assert_mentions(&covered.stderr, &["no mount of it can be reached", "blockagent --thaw"]);
    assert!(kernel::is_frozen(&origin.staging));
    node.start_agent();
    assert!(!kernel::is_frozen(&origin.staging));
    origin.tear_down();
    origin.delete().unwrap();
    node.assert_clean();
}

#[test]
fn an_agent_that_is_stopped_during_a_copy_thaws_the_source() {
    let node = one_pass_node(Pool::Ext4).start();
    let origin = volume_with_data(&node, Access::EXT4, &data::noise(1, 16 * MIB));
    let stop = || {
        node.signal_agent(Signal::TERM);
        assert_write_passes(&origin);
    };
    CopyPause::new(&node, Pool::Ext4, "snap", "moment")
        .during(|| origin.snapshot("moment"), stop)
        .refused(Code::Unavailable, &[]);
    assert!(node.stop_agent().success());
}

for_each_pool!(a_snapshot_deleted_during_its_restore_still_gives_a_whole_volume);
fn a_snapshot_deleted_during_its_restore_still_gives_a_whole_volume(pool: Pool) {
    let node = node_with_pool(pool);
    let snapshot = orphaned_snapshot(&node);
    let delete = || node.local().delete_snapshot(&snapshot).unwrap();
    let copy = CopyPause::new(&node, pool, "pool", "copy")
        .during(|| restore(node.local(), &snapshot), delete)
        .unwrap();
    assert_eq!(node.pool_entries(), [copy.id.as_str()]);
    copy.bring_up();
    copy.assert_holds(&data::noise(1, 24 * MIB));
}

#[test]
fn someone_elses_freeze_is_not_thawed_for_a_snapshot_but_is_for_an_unstage() {
    let node = Node::start();
    let origin = volume_with_data(&node, Access::EXT4, b"frozen by a backup tool");
    assert!(!kernel::is_frozen(&origin.staging));
    run("fsfreeze --freeze", &origin.staging);

    let snapshot = origin.snapshot("moment").unwrap();
    node.restart_agent();
    assert!(kernel::is_frozen(&origin.staging));
    origin.tear_down();
    node.assert_released();
    restored(&node, &snapshot, Access::EXT4).assert_holds(b"frozen by a backup tool");
}
