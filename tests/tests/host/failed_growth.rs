//! Growth that is hard, fails or cannot work. It never damages a filesystem or keeps it from mounting.

use std::fs;

use blockagent_tests::process::command;
use blockagent_tests::*;

use crate::boundary::as_uid;
use crate::formatting::assert_sound;

/// An agent that can grow ext only offline.
fn offline_node() -> NodeBuilder {
    Node::builder().without_capability("sys_resource").set("pool.overcommit", 10_000)
}

/// A disk of 64 MiB with data on it, that `prepare` has then changed and that has grown to 1 GiB.
fn grown_disk(node: &Node, mkfs: &str, prepare: impl FnOnce(&Disk)) -> (Disk, Volume) {
    let disk = node.disk("data", 64 * MIB);
    run(mkfs, &disk.device);
    disk.write_file("ext4", "data", b"data");
    prepare(&disk);
    disk.grow(GIB);
    (disk, node.disks().volume("data", Access::EXT4))
}

fn debugfs(disk: &Disk, request: &str) {
    Output::of(command("debugfs").args(["-w", "-R", request]).arg(&disk.device)).success();
}

#[track_caller]
fn assert_mounts_at_its_old_size(volume: &Volume) {
    volume.bring_up();
    volume.assert_holds(b"data");
    assert!(volume.size_in_pod() <= 64 * MIB, "{}", volume.size_in_pod());
}

cases!(a_small_ext4_restored_into_a_thousand_times_its_size_grows_offline:
    just_past_its_reserved_tables = (64 * MIB, 65 * GIB), far_past = (16 * MIB, 500 * GIB));
fn a_small_ext4_restored_into_a_thousand_times_its_size_grows_offline((small, large): (u64, u64)) {
    let node = offline_node().start();
    let (origin, bytes) =
        (node.local().create("origin", small, Access::EXT4).unwrap(), data::noise(1, 8 * MIB));
    origin.bring_up();
    origin.write(&bytes);
    let snapshot = origin.snapshot("moment").unwrap().snapshot_id;

    let copy =
        node.local().create_from(Source::Snapshot(&snapshot), "copy", large, Access::EXT4).unwrap();
    copy.bring_up();
    copy.assert_holds(&bytes);
    assert!(copy.size_in_pod() > large / 10 * 9, "{}", copy.size_in_pod());
    assert_eq!(copy.expand(large).unwrap(), large);
    copy.tear_down();
    assert_sound("ext4", &node.image(&copy.id));
}

#[test]
fn a_block_that_resize2fs_wrongly_frees_is_taken_back_before_the_mount() {
    let node = offline_node().start();
    let disk = node.disk("data", 300 * MIB);
    run("mkfs.ext4 -q -b 4096 -m 0 -O sparse_super2", &disk.device);
    disk.write_file("ext4", "data", &data::noise(1, MIB).repeat(257));
    disk.grow(500 * MIB);
    let volume = node.disks().volume("data", Access::EXT4);
    volume.bring_up();
    assert!(volume.size_in_pod() > 400 * MIB);
    volume.tear_down();
    assert_sound("ext4", &disk.device);
}

#[test]
fn a_filesystem_too_full_to_grow_offline_is_mounted_and_grows_once_it_has_room() {
    let node = offline_node().start();
    // It has all the groups that its one block of descriptors can describe.
    let disk = node.disk("data", 8 * GIB);
    run("mkfs.ext4 -q -b 4096 -m 0 -O ^resize_inode", &disk.device);
    let volume = node.disks().volume("data", Access::EXT4);
    volume.bring_up();
    let (large, room) = (volume.target.join("large"), data::free_space(&volume.target));
    run(&format!("fallocate --length {}", room - MIB), &large);
    volume.tear_down();
    disk.grow(20 * GIB);

    volume.bring_up();
    assert!(volume.size_in_pod() < 8 * GIB);
    assert_mentions(&node.agent_log(), &["too full", "next stage"]);
    assert_eq!(node.tools.runs(), [] as [String; 0]);
    fs::remove_file(large).unwrap();
    volume.tear_down();
    volume.bring_up();
    assert!(volume.size_in_pod() > 19 * GIB);
}

#[test]
fn a_growth_that_cannot_be_recorded_is_left_for_a_later_stage() {
    let node = offline_node().stopped();
    run("mount -t tmpfs -o size=1m tmpfs", &node.scratch.dir("state"));
    node.start_agent();
    let volume = node.disks().volume("data", Access::EXT4);
    let disk = node.disk("data", 64 * MIB);
    volume.bring_up();
    volume.write(b"data");
    volume.tear_down();
    disk.grow(GIB);
    let filler = node.state_dir.join("filler");
    fs::write(&filler, vec![0; MIB as usize]).unwrap_err();
    assert_mounts_at_its_old_size(&volume);

    volume.tear_down();
    fs::remove_file(filler).unwrap();
    volume.bring_up();
    assert!(volume.size_in_pod() > 64 * MIB);
}

#[test]
fn a_growth_that_failed_is_not_tried_again_for_that_size_unless_root_asks() {
    let node = offline_node().start();
    let (disk, volume) = grown_disk(&node, "mkfs.ext4 -q", |_| {});
    node.tools.wrap("resize2fs", "echo 'not today'; exit 1");
    assert_mounts_at_its_old_size(&volume);
    let runs = node.tools.runs();

    node.reboot();
    assert_mounts_at_its_old_size(&volume);
    let refusal = volume.expand(GIB).unwrap_err();
    assert!(!refusal.message().contains("next stage"), "{refusal}");
    Err::<(), _>(refusal).refused(Code::FailedPrecondition, &["failed before", "lower", "--retry"]);
    assert_eq!(node.tools.runs(), runs);

    volume.tear_down();
    disk.grow(2 * GIB);
    assert_mounts_at_its_old_size(&volume);
    assert_eq!(node.tools.count("resize2fs"), 2);

    node.tools.restore("resize2fs");
    let volume_ref = Some(api::VolumeRef { id: "data".into(), ..Default::default() });
    let request =
        api::ExpandVolumeRequest { volume: volume_ref, retry: true, ..Default::default() };
    as_uid(SHIM_UID, || node.api.agent(request, AgentClient::expand_volume))
        .refused(Code::PermissionDenied, &["root"]);
    node.blockctl(&["grow", "data", "--retry"]).failure(&["next stage"]);
    volume.tear_down();
    volume.bring_up();
    assert!(volume.size_in_pod() > GIB);
}

#[test]
fn an_online_growth_that_the_kernel_failed_is_not_tried_again_for_that_size() {
    let node = Node::start();
    let volume = crate::snapshots::volume_with_data(&node, Access::XFS, b"data");
    // On the mount, the calls are two for its geometry, two to measure the work, and the growth.
    let fault =
        format!("-P {} -e ioctl -e inject=ioctl:error=EIO:when=6", volume.staging.display());
    let trace = node.trace_agent(&fault);
    volume.expand(GIB).refused(Code::FailedPrecondition, &["did not grow", "input/output"]);
    assert_mentions(&trace.finish(), &["0x6e"]);

    volume.expand(GIB).refused(Code::FailedPrecondition, &["failed before"]);
    volume.tear_down();
    volume.bring_up();
    assert!(volume.size_in_pod() < 320 * MIB);
    node.blockctl(&["grow", "origin", "--retry"]).success();
    assert!(volume.size_in_pod() > 320 * MIB);
}

#[test]
fn a_disk_that_grows_again_during_an_online_growth_does_not_make_that_a_failure() {
    let node = Node::start();
    let disk = node.disk("data", Access::XFS.small_size());
    let volume = node.disks().volume("data", Access::XFS);
    volume.bring_up();
    disk.grow(GIB);
    // On the mount, the calls are three for its geometry, and then the growth, which is 0x6e.
    let mount = volume.staging.display();
    let paused =
        node.trace_agent(&format!("-P {mount} -e ioctl -e inject=ioctl:delay_enter=600s:when=4"));
    std::thread::scope(|scope| {
        let expand = scope.spawn(|| volume.expand(GIB));
        paused.wait_for("0x6e");
        disk.grow(2 * GIB);
        assert!(paused.finish().lines().last().unwrap().contains("0x6e"));
        expand.join().unwrap().unwrap();
    });
    assert!(volume.size_in_pod() < GIB);
    assert_eq!(volume.expand(2 * GIB).unwrap(), 2 * GIB);
    assert!(volume.size_in_pod() > GIB);
}

#[test]
fn errors_that_only_the_check_before_a_growth_finds_never_keep_it_from_mounting() {
    let node = offline_node().start();
    // A file in no folder, which e2fsck will not put right unattended.
    let orphan = |disk: &Disk| {
        disk.write_file("ext4", "orphan", b"more");
        debugfs(disk, "unlink orphan");
    };
    let (_disk, volume) = grown_disk(&node, "mkfs.ext4 -q", orphan);
    for _ in 0..2 {
        assert_mounts_at_its_old_size(&volume);
        assert_eq!(node.inspect("data").problems, []);
        volume.tear_down();
    }
    assert_eq!(node.tools.runs().len(), 1, "{:?}", node.tools.runs());
    assert_mentions(&node.agent_log(), &["e2fsck finds errors", "stop the workload", "--retry"]);
}

cases!(a_growth_that_cannot_work_is_never_tried_and_no_restart_is_advised:
    bigalloc = ("mkfs.ext4 -q -b 4096 -O bigalloc -C 16384", "stats", ["bigalloc", "CAP_SYS_RESOURCE"]),
    unknown_feature = ("mkfs.ext4 -q", "feature FEATURE_C20", ["cannot grow beyond 64 MiB", "feature"]));
fn a_growth_that_cannot_work_is_never_tried_and_no_restart_is_advised(
    (mkfs, change, words): (&str, &str, [&str; 2]),
) {
    let node = offline_node().start();
    let (_disk, volume) = grown_disk(&node, mkfs, |disk| debugfs(disk, change));
    assert_mounts_at_its_old_size(&volume);
    let refusal = volume.expand(GIB).unwrap_err();
    assert_mentions(refusal.message(), &["lower the claim's request"]);
    assert!(!refusal.message().contains("next stage"), "{refusal}");
    Err::<(), _>(refusal).refused(Code::FailedPrecondition, &words);
    assert_eq!(node.tools.runs(), [] as [String; 0]);
}

#[test]
fn a_growth_whose_tables_the_pool_has_no_room_for_waits_until_it_has() {
    let node = offline_node().pool(Pool::Ext4, 256 * MIB).start();
    let volume = crate::snapshots::volume_with_data(&node, Access::EXT3, b"data");
    volume.tear_down();
    volume.controller_expand(2 * GIB).unwrap();
    node.fill_pool(16 * MIB);
    assert_mounts_at_its_old_size(&volume);
    assert_eq!(node.tools.count("resize2fs"), 0);

    volume.tear_down();
    node.unfill_pool();
    volume.bring_up();
    assert!(volume.size_in_pod() > GIB);
}
