//! Each row of the expansion table, in order, and growth at a stage.

use std::thread;
use std::time::Duration;

use blockagent_tests::csi::controller_client::ControllerClient;
use blockagent_tests::csi::controller_service_capability::{self, rpc};
use blockagent_tests::*;

const DATA: &[u8] = b"written before the volume grew";

fn in_use(volume: Volume) -> Volume {
    volume.bring_up();
    volume.write(DATA);
    volume
}

fn pooled(csi: &Csi, access: Access) -> Volume {
    in_use(csi.create("data", access.small_size(), access).unwrap())
}

fn linked(node: &Node, access: Access) -> (Disk, Volume) {
    let disk = node.disk("data", access.small_size());
    (disk, in_use(node.disks().volume("data", access)))
}

/// Checks that the pod sees more than the volume first had, and its old data.
#[track_caller]
fn assert_grown(volume: &Volume) {
    assert!(volume.size_in_pod() > volume.access.small_size(), "{}", volume.size_in_pod());
    volume.assert_holds(DATA);
}

for_each_access!(a_volume_that_is_large_enough_is_ok_even_where_growth_is_refused);
fn a_volume_that_is_large_enough_is_ok_even_where_growth_is_refused(access: Access) {
    let node = Node::start();
    let shim = node.shim("--backend local --expansion offline");
    let (volume, size) = (pooled(&shim, access), access.small_size());
    node.assert_unchanged_by(|| {
        for asked in [size, size / 2] {
            assert_eq!(volume.expand(asked).unwrap(), size);
            assert_eq!(volume.controller_expand(asked).unwrap().capacity_bytes as u64, size);
        }
    });
}

cases!(a_tail_too_small_to_use_is_ok:
    ext4 = (Access::EXT4, 1024 * MIB, MIB), xfs = (Access::XFS, 1024 * MIB, 64 * KIB));
fn a_tail_too_small_to_use_is_ok((access, size, tail): (Access, u64, u64)) {
    let node = Node::builder().without_capability("sys_resource").start();
    let disk = node.disk("data", size);
    let volume = in_use(node.disks().volume("data", access));
    disk.grow(size + tail);
    assert_eq!(volume.expand(size + tail).unwrap(), size + tail);

    // Nor does every later stage try again.
    volume.tear_down();
    volume.bring_up();
    assert_eq!(node.tools.runs().len(), 1, "{:?}", node.tools.runs());
}

cases!(at_any_size_one_offline_growth_is_enough: ext4 = Access::EXT4, ext3 = Access::EXT3);
fn at_any_size_one_offline_growth_is_enough(access: Access) {
    let node = Node::builder().without_capability("sys_resource").start();
    let (disk, volume) = linked(&node, access);
    // Around the start of a block group with a backup superblock, and of one without.
    for size in (384..=390).chain(512..=517).map(|mib| mib * MIB + 512) {
        volume.tear_down();
        disk.grow(size);
        volume.bring_up();
        assert_eq!(node.assert_unchanged_by(|| volume.expand(size)).unwrap(), size);
        assert!(volume.size_in_pod() > size * 3 / 4, "{} of {size}", volume.size_in_pod());
    }
}

#[test]
fn a_partition_is_staged_and_grows_once_its_table_has() {
    let node = Node::start();
    let disk = Disk::with_options(&node.scratch, 322 * MIB, "--partscan");
    node.link("data", &disk);
    disk.partition("gpt");
    let volume = in_use(node.disks().volume("data", Access::XFS).with_context("partition", "1"));
    assert_eq!(
        kernel::mount_at(&volume.target).source.to_str(),
        Some(&*format!("{}p1", disk.device.display()))
    );

    disk.grow(GIB);
    volume.expand(GIB).refused(Code::FailedPrecondition, &["growpart"]);
    disk.partition("gpt");
    volume.expand(GIB).unwrap();
    assert_grown(&volume);
    volume.tear_down();
    node.assert_released();
}

cases!(a_volume_staged_read_only_is_refused: xfs = Access::XFS, raw = Access::Block);
fn a_volume_staged_read_only_is_refused(access: Access) {
    let node = Node::start();
    let volume = pooled(node.local(), access);
    volume.tear_down();
    let reader = volume.with_mode(Mode::SingleNodeReaderOnly);
    reader.bring_up();
    node.assert_unchanged_by(|| reader.expand(GIB))
        .refused(Code::FailedPrecondition, &["read-only"]);
}

#[test]
fn a_read_only_device_is_refused() {
    let node = Node::start();
    let disk = Disk::with_options(&node.scratch, 32 * MIB, "--read-only");
    node.link("data", &disk);
    let volume = node.disks().volume("data", Access::Block);
    volume.stage().refused(Code::FailedPrecondition, &["read-only"]);
    let reader = volume.with_mode(Mode::SingleNodeReaderOnly);
    reader.bring_up();
    reader.expand(GIB).refused(Code::FailedPrecondition, &["read-only"]);
}

for_each_access!(offline_growth_is_refused_while_published_and_the_retry_succeeds_afterwards);
fn offline_growth_is_refused_while_published_and_the_retry_succeeds_afterwards(access: Access) {
    let node = Node::start();
    let shim = node.shim("--backend local --expansion offline");
    let (volume, large) = (pooled(&shim, access), 2 * access.small_size());
    let words = [Node::ID, volume.target.to_str().unwrap(), "stopping the workload"];
    volume.controller_expand(large).refused(Code::FailedPrecondition, &words);
    volume.expand(large).refused(Code::FailedPrecondition, &words);
    assert!(volume.size_in_pod() <= access.small_size());

    volume.tear_down();
    assert_eq!(volume.controller_expand(large).unwrap().capacity_bytes as u64, large);
    volume.bring_up();
    assert_eq!(volume.expand(large).unwrap(), large);
    assert_grown(&volume);
}

for_each_access!(a_size_refused_while_published_is_taken_at_the_next_stage);
fn a_size_refused_while_published_is_taken_at_the_next_stage(access: Access) {
    let node = Node::start();
    let shim = node.shim("--backend local --expansion offline --node-expand-only");
    let (volume, large) = (pooled(&shim, access), 2 * access.small_size());
    volume.expand(large).refused(Code::FailedPrecondition, &["stop"]);
    assert_eq!(node.inspect(&volume.id).pool.unwrap().pending_size_bytes, large);
    volume.tear_down();
    node.reboot();

    volume.bring_up();
    assert_grown(&volume);
    assert_eq!(volume.expand(large).unwrap(), large);
    assert_eq!(node.inspect(&volume.id).pool.unwrap().pending_size_bytes, 0);
}

cases!(a_size_refused_while_published_is_taken_at_a_publish_with_no_other_target:
    xfs = Access::XFS, raw = Access::Block);
fn a_size_refused_while_published_is_taken_at_a_publish_with_no_other_target(access: Access) {
    let node = Node::start();
    let shim = node.shim("--backend local --expansion offline --node-expand-only");
    let (volume, large) = (pooled(&shim, access), 2 * access.small_size());
    volume.expand(large).refused(Code::FailedPrecondition, &["stop"]);

    let second = volume.for_pod("second");
    second.publish().unwrap();
    assert!(second.size_in_pod() <= access.small_size(), "it grew under the first pod");
    volume.unpublish().unwrap();
    second.unpublish().unwrap();
    second.publish().unwrap();
    assert_grown(&second);
    assert_eq!(second.expand(large).unwrap(), large);
}

cases!(a_disk_that_has_not_grown_is_waited_for_and_never_ok: xfs = Access::XFS, raw = Access::Block);
fn a_disk_that_has_not_grown_is_waited_for_and_never_ok(access: Access) {
    let node = Node::start();
    let (disk, volume) = linked(&node, access);
    let hurried = volume.with_deadline(SHORT_DEADLINE);
    hurried.expand(GIB).refused(Code::Unavailable, &[disk.device.to_str().unwrap(), "1 GiB"]);

    let trace = node.trace_agent("-e trace=%file");
    thread::scope(|scope| {
        let expand = scope.spawn(|| volume.expand(GIB));
        trace.wait_for("/size");
        disk.grow(GIB);
        assert_eq!(expand.join().unwrap().unwrap(), GIB);
    });
    assert_grown(&volume);
}

#[test]
fn other_devices_events_never_change_the_answer_to_a_call_that_waits() {
    let node = Node::start();
    let (disk, volume) = linked(&node, Access::Block);
    let absent = ["a", "b", "c", "d"].map(|id| node.disks().volume(id, Access::Block));
    thread::scope(|scope| {
        let mut calls = Vec::from(absent.map(|volume| {
            let stage = move || volume.with_deadline(SHORT_DEADLINE).stage();
            scope.spawn(move || stage().refused(Code::NotFound, &["attach"]))
        }));
        let expand = || volume.with_deadline(SHORT_DEADLINE).expand(GIB);
        calls.push(scope.spawn(move || expand().refused(Code::Unavailable, &["not grown"])));
        while !calls.iter().all(|call| call.is_finished()) {
            node.link("other", &disk);
            node.unlink("other");
            thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn a_raw_volume_is_ok_once_each_read_only_view_has_the_size() {
    let node = Node::start();
    let (disk, linked) = linked(&node, Access::Block);
    let volumes = [linked, pooled(node.local(), Access::Block)];
    let readers = volumes.each_ref().map(|volume| volume.for_pod("reader").read_only());
    readers.iter().for_each(|reader| reader.publish().unwrap());
    disk.grow(GIB);

    for (volume, reader) in volumes.iter().zip(readers) {
        assert_eq!(volume.expand(GIB).unwrap(), GIB);
        assert_eq!((volume.size_in_pod(), reader.size_in_pod()), (GIB, GIB));
    }
}

cases!(a_missing_capability_is_named_and_the_next_stage_grows_offline:
    ext4 = Access::EXT4, ext3 = Access::EXT3);
fn a_missing_capability_is_named_and_the_next_stage_grows_offline(access: Access) {
    let node = Node::builder().without_capability("sys_resource").start();
    let (disk, volume) = linked(&node, access);
    disk.grow(GIB);
    volume.expand(GIB).refused(Code::FailedPrecondition, &["CAP_SYS_RESOURCE", "next stage"]);
    volume.tear_down();

    volume.bring_up();
    assert_grown(&volume);
    let runs = node.tools.runs();
    let expected = ["e2fsck -fn /", "e2fsck -fp /", "resize2fs /", "e2fsck -fp /"];
    assert_eq!(runs.len(), 5, "{runs:?}");
    assert!(runs[1..].iter().zip(expected).all(|(run, start)| run.starts_with(start)), "{runs:?}");
}

#[test]
fn recorded_errors_are_named_and_the_next_stage_grows_offline() {
    let node = Node::start();
    let (disk, volume) = linked(&node, Access::EXT4);
    volume.tear_down();
    let volume = volume.with_flags(&["errors=continue"]);
    volume.bring_up();
    crate::health::trigger_an_error(&volume);
    run("sync --file-system", &volume.target);
    disk.grow(GIB);
    volume.expand(GIB).refused(Code::FailedPrecondition, &["errors", "next stage"]);
    volume.tear_down();

    volume.bring_up();
    assert_grown(&volume);
}

#[test]
fn a_feature_that_forbids_online_growth_is_named_and_the_next_stage_grows_offline() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    run("mkfs.ext4 -q -O sparse_super2", &disk.device);
    let volume = in_use(node.disks().volume("data", Access::EXT4));
    disk.grow(GIB);
    volume.expand(GIB).refused(Code::FailedPrecondition, &["sparse_super2", "next stage"]);
    volume.tear_down();

    volume.bring_up();
    assert_grown(&volume);
}

#[test]
fn a_writable_stage_grows_online_even_behind_a_read_only_publish() {
    let node = Node::start();
    let volume = pooled(node.local(), Access::XFS);
    volume.unpublish().unwrap();
    let reader = volume.read_only();
    reader.publish().unwrap();

    // The reply has the real size, which is a whole number of MiB.
    assert_eq!(reader.expand(GIB - 1).unwrap(), GIB);
    assert_grown(&reader);
    assert!(kernel::mount_at(&reader.target).options.contains(&"ro".into()));
    assert_eq!(node.tools.runs().len(), 1, "only mkfs should have run");
}

#[test]
fn with_node_expand_only_one_node_call_grows_image_device_and_filesystem() {
    let node = Node::start();
    let shim = node.shim("--backend local --node-expand-only");
    let offers_expansion = |csi: &Csi| {
        let request = csi::ControllerGetCapabilitiesRequest {};
        let reply = csi.socket.controller(request, ControllerClient::controller_get_capabilities);
        reply.unwrap().capabilities.iter().any(|capability| {
            let controller_service_capability::Type::Rpc(rpc) = capability.r#type.unwrap();
            rpc.r#type() == rpc::Type::ExpandVolume
        })
    };
    assert!(offers_expansion(node.local()) && !offers_expansion(&shim));

    let volume = pooled(&shim, Access::XFS);
    assert_eq!(volume.expand(GIB).unwrap(), GIB);
    assert_eq!(data::size(&node.image(&volume.id)), GIB);
    assert_grown(&volume);
}

#[test]
fn after_an_interrupted_offline_growth_the_filesystem_is_checked_before_it_is_mounted() {
    let node = Node::builder().without_capability("sys_resource").start();
    let (disk, volume) = linked(&node, Access::EXT4);
    volume.tear_down();
    disk.grow(GIB);
    node.tools.wrap("resize2fs", "kill -9 $PPID");
    volume.stage().refused(Code::Unavailable, &[]);
    node.tools.restore("resize2fs");
    node.tools.wrap("e2fsck", "echo 'UNEXPECTED INCONSISTENCY'; exit 4");
    node.reboot();

    volume.stage().refused(Code::FailedPrecondition, &["e2fsck", "UNEXPECTED INCONSISTENCY"]);
    node.assert_released();
    node.tools.restore("e2fsck");
    // The growth may be what did the damage, so it is not repeated unasked.
    volume.bring_up();
    volume.assert_holds(DATA);
    assert_eq!(node.tools.count("resize2fs"), 1);
}

#[test]
fn a_failed_growth_at_a_stage_is_reported_and_the_mount_stands() {
    let node = Node::builder().without_capability("sys_resource").start();
    let (disk, volume) = linked(&node, Access::EXT4);
    volume.tear_down();
    disk.grow(GIB);
    node.tools.wrap("resize2fs", "echo 'no memory today'; exit 1");

    volume.bring_up();
    volume.assert_holds(DATA);
    assert!(node.tools.runs().last().unwrap().starts_with("e2fsck"), "{:?}", node.tools.runs());
    assert_mentions(&node.agent_log(), &["no memory today"]);
}

#[test]
fn an_expansion_of_what_is_not_there_or_cannot_fit_has_its_own_code() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).set("pool.overcommit", 1.0).start();
    let volume = pooled(node.local(), Access::Block);
    let missing = node.local().volume("pool-00000000000000000000", Access::Block);
    node.assert_unchanged_by(|| {
        missing.controller_expand(GIB).refused(Code::NotFound, &[&missing.id]);
        missing.expand(GIB).refused(Code::NotFound, &[&missing.id]);
        let astray =
            Volume { staging: volume.staging.join("other"), ..volume.for_pod("elsewhere") };
        astray.expand(GIB).refused(Code::NotFound, &["elsewhere"]);
        volume.controller_expand(GIB).refused(Code::ResourceExhausted, &["pool"]);
    });
}

#[test]
fn a_partition_with_another_behind_it_does_not_pass_for_grown() {
    let node = Node::start();
    let disk = Disk::with_options(&node.scratch, 200 * MIB, "--partscan");
    let script = node.scratch.join("table");
    std::fs::write(&script, ",50M\n,+\n").unwrap();
    let mut sfdisk = process::command("sfdisk");
    Output::of(sfdisk.arg(&disk.device).stdin(std::fs::File::open(script).unwrap())).success();
    run("partx --update", &disk.device);
    node.link("data", &disk);
    let volume = node.disks().volume("data", Access::Block).with_context("partition", "1");
    volume.bring_up();
    volume.expand(200 * MIB).refused(Code::FailedPrecondition, &["p1", "growpart"]);
}
