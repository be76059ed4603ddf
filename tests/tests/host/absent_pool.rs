//! A pool that is unmounted, replaced, moved, shut down or hung.

use std::fs;
use std::path::PathBuf;

use blockagent_tests::*;
use rustix::mount::{UnmountFlags, unmount};

use crate::boundary::as_uid;
use crate::doctor::doctor;
use crate::pool::pool_status;
use crate::snapshots::{node_with_pool, volume_with_data};

/// Unmounts the pool's filesystem as soon as nothing holds it. Returns its device.
fn unmount_pool(node: &Node) -> PathBuf {
    let mount = kernel::mount_at(&node.pool_mount());
    wait_until("the pool to be free", || unmount(&mount.path, UnmountFlags::empty()).is_ok());
    mount.source
}

fn mount_pool(node: &Node, device: &std::path::Path) {
    run(&format!("mount {}", device.display()), &node.scratch.join("storage"));
}

/// A volume at rest that holds `data`, and a snapshot of it.
fn volume_with_snapshot(node: &Node) -> (Volume, String) {
    let volume = volume_with_data(node, Access::EXT4, b"data");
    volume.tear_down();
    let snapshot = volume.snapshot("moment").unwrap().snapshot_id;
    (volume, snapshot)
}

#[track_caller]
fn assert_unavailable(node: &Node, volume: &Volume, snapshot: &str, cause: &str) {
    let (csi, words) = (node.local(), [node.pool_dir.to_str().unwrap(), "unavailable", cause]);
    let create = |source, name| csi.create_from(source, name, 32 * MIB, Access::EXT4).map(drop);
    let calls = [
        volume.delete(),
        create(Source::Empty, "origin"),
        create(Source::Empty, "new"),
        create(Source::Snapshot(snapshot), "copy"),
        volume.stage(),
        volume.snapshot("later").map(drop),
        volume.controller_expand(GIB).map(drop),
        csi.delete_snapshot(snapshot),
        csi.volumes().map(drop),
        csi.snapshots().map(drop),
    ];
    calls.into_iter().for_each(|call| call.refused(Code::Unavailable, &words));
    let reference = Some(api::VolumeRef { id: volume.id.clone(), ..Default::default() });
    let inspect = api::InspectVolumeRequest { volume: reference, ..Default::default() };
    node.api.agent(inspect, AgentClient::inspect_volume).refused(Code::Unavailable, &words);
    assert_eq!(csi.capacity(Source::Empty).unwrap(), 0);
    assert_eq!(node.metrics().value("blockagent_pool_up", &[]), Some(0.0));
    assert_mentions(&doctor(node, false), &words);
    let path = node.kubelet_dir.join("pods/origin");
    let mount = ["mount", "origin", path.to_str().unwrap()];
    for line in [&["pool"][..], &["delete", "origin"], &mount, &["trim"]] {
        node.blockctl(line).failure(&words);
    }
    assert_mentions(&node.blockctl(&["volumes"]).stderr, &words);
}

#[track_caller]
fn assert_whole(node: &Node, volume: &Volume) {
    volume.bring_up();
    volume.assert_holds(b"data");
    assert_eq!(
        (node.local().volumes().unwrap().len(), node.local().snapshots().unwrap().len()),
        (1, 1)
    );
    assert!(node.local().capacity(Source::Empty).unwrap() > 0);
    assert_eq!(node.metrics().value("blockagent_pool_up", &[]), Some(1.0));
    doctor(node, true);
}

cases!(an_unmounted_pool_is_unavailable_and_comes_back_without_a_restart:
    no_folder = false, bare_folder = true);
fn an_unmounted_pool_is_unavailable_and_comes_back_without_a_restart(has_folder: bool) {
    let node = node_with_pool(Pool::Ext4);
    let (volume, snapshot) = volume_with_snapshot(&node);
    node.stop_agent();
    let device = unmount_pool(&node);
    if has_folder {
        fs::create_dir(&node.pool_dir).unwrap();
    }
    node.start_agent();

    assert_unavailable(&node, &volume, &snapshot, "blockctl accept-pool");
    assert_eq!(data::tree(&node.scratch.join("storage")).len(), usize::from(has_folder));
    node.disk("disk", 32 * MIB);
    node.disks().volume("disk", Access::EXT4).bring_up();
    mount_pool(&node, &device);
    assert_whole(&node, &volume);
}

#[test]
fn a_pool_that_goes_under_a_running_agent_is_unavailable_and_its_volumes_are_torn_down() {
    let node = node_with_pool(Pool::Ext4);
    let (volume, snapshot) = volume_with_snapshot(&node);
    volume.bring_up();
    node.without_pool(|| {
        volume.tear_down();
        node.assert_released();
        assert_unavailable(&node, &volume, &snapshot, "missing");
    });
    assert_whole(&node, &volume);
}

cases!(a_pool_that_has_shut_down_stops_neither_the_agent_nor_any_teardown:
    recorded = false, records_lost = true);
fn a_pool_that_has_shut_down_stops_neither_the_agent_nor_any_teardown(lose_records: bool) {
    let node = node_with_pool(Pool::Xfs);
    let (volume, snapshot) = volume_with_snapshot(&node);
    let _disk = node.disk("disk", 32 * MIB);
    let on_disk = node.disks().volume("disk", Access::EXT4);
    [&volume, &on_disk].iter().for_each(|it| it.bring_up());
    run("xfs_io -x -c shutdown", &node.pool_mount());
    node.kill_agent();
    if lose_records {
        fs::remove_dir_all(node.runtime_dir.join("private/staged")).unwrap();
    }
    node.start_agent();

    [&volume, &on_disk].iter().for_each(|it| it.tear_down());
    node.assert_released();
    on_disk.bring_up();
    node.disks().probe().unwrap();
    assert_unavailable(&node, &volume, &snapshot, "input/output");
    mount_pool(&node, &unmount_pool(&node));
    assert_whole(&node, &volume);
}

#[test]
fn blockctl_unmounts_a_volume_by_its_name_though_the_agent_never_saw_the_pool() {
    let node = node_with_pool(Pool::Xfs);
    let path = node.kubelet_dir.join("pods/data");
    node.blockctl(&["create", "data", "--size", "32M"]).success();
    node.blockctl(&["mount", "data", path.to_str().unwrap()]).success();
    run("xfs_io -x -c shutdown", &node.pool_mount());
    node.restart_agent();
    node.blockctl(&["unmount", "data"]).success();
    node.assert_released();
}

#[test]
fn a_read_only_pool_offers_no_capacity_and_is_not_said_to_lack_features() {
    let node = node_with_pool(Pool::Xfs);
    node.stop_agent();
    run("mount -o remount,ro", &node.pool_mount());
    node.start_agent();
    assert_eq!(node.local().capacity(Source::Empty).unwrap(), 0);
    node.local().create("new", MIB, Access::Block).refused(Code::ResourceExhausted, &["read-only"]);
    assert_mentions(&node.blockctl(&["pool"]).success(), &["unknown", "read-only"]);

    run("mount -o remount,rw", &node.pool_mount());
    let status = pool_status(&node);
    assert!(status.reflink && status.trial_error.is_empty(), "{status:?}");
    node.local().create("new", MIB, Access::Block).unwrap();
}

#[test]
fn someone_elses_loop_device_on_a_filesystem_that_has_shut_down_affects_no_volume() {
    let node = Node::start();
    let (volume, _) = volume_with_snapshot(&node);
    let (disk, dir) = (Disk::new(&node.scratch, 300 * MIB), node.scratch.join("srv"));
    disk.format("xfs");
    disk.mount("xfs", &dir);
    data::write_at(&dir.join("file"), MIB, b"end");
    let _dead = Disk::attach(&dir.join("file"), "--read-only");
    run("xfs_io -x -c shutdown", &dir);
    // With a reader, the agent must look at every loop device to know that none has the image.
    let _reader = fs::File::open(node.image(&volume.id)).unwrap();
    assert_whole(&node, &volume);
    volume.tear_down();
}

#[test]
fn a_running_agent_releases_a_pool_that_has_shut_down_so_that_it_can_be_mounted_anew() {
    let node = node_with_pool(Pool::Xfs);
    let (volume, _) = volume_with_snapshot(&node);
    run("xfs_io -x -c shutdown", &node.pool_mount());
    mount_pool(&node, &unmount_pool(&node));
    assert_whole(&node, &volume);
}

#[test]
fn a_pool_that_hangs_delays_no_disk_and_no_probe_for_long() {
    let node = node_with_pool(Pool::Ext4);
    let (volume, _) = volume_with_snapshot(&node);
    let identity = node.pool_dir.join("identity.json");
    let hang = format!("-P {} -e openat -e inject=openat:delay_enter=600s", identity.display());
    let hang = node.trace_agent(&hang);
    assert_mentions(&pool_status(&node).unavailable, &["does not answer"]);
    for _ in 0..12 {
        node.disks().with_deadline(SHORT_DEADLINE).probe().unwrap();
    }
    node.disk("disk", 32 * MIB);
    node.disks().volume("disk", Access::EXT4).bring_up();
    assert_eq!(node.metrics().value("blockagent_pool_up", &[]), Some(0.0));

    drop(hang);
    wait_until("the pool to answer", || pool_status(&node).unavailable.is_empty());
    assert_whole(&node, &volume);
}

#[test]
fn a_replaced_disk_is_taken_for_the_pool_only_once_root_accepts_it() {
    let node = node_with_pool(Pool::Ext4);
    let (volume, snapshot) = volume_with_snapshot(&node);
    assert_eq!(node.blockctl(&["--json", "accept-pool", "--yes"]).json()["changed"], false);
    node.stop_agent();
    let (old, new) = (unmount_pool(&node), Disk::new(&node.scratch, 128 * MIB));
    new.format("ext4");
    mount_pool(&node, &new.device);
    node.start_agent();

    let request = api::AcceptPoolRequest::default();
    as_uid(SHIM_UID, || node.api.agent(request, AgentClient::accept_pool))
        .refused(Code::PermissionDenied, &["root"]);
    assert_mentions(
        &node.blockctl(&["accept-pool", "--dry-run"]).success(),
        &["missing", "now: 0"],
    );
    node.blockctl(&["accept-pool"]).failure(&["--yes"]);
    assert_unavailable(&node, &volume, &snapshot, "accept-pool");
    node.blockctl(&["accept-pool", "--yes"]).success();
    volume.stage().refused(Code::NotFound, &["no such volume"]);
    node.restart_agent();
    node.local().create("new", MIB, Access::Block).unwrap();

    // The old disk is now the stranger, and can be accepted in its turn.
    node.stop_agent();
    unmount_pool(&node);
    mount_pool(&node, &old);
    node.start_agent();
    assert_unavailable(&node, &volume, &snapshot, "another pool");
    assert_mentions(&node.blockctl(&["accept-pool", "--yes"]).success(), &["now: 2"]);
    assert_whole(&node, &volume);
}

#[test]
fn a_pool_can_be_moved_and_pool_dir_can_name_a_new_folder() {
    let node = Node::start();
    let (volume, _) = volume_with_snapshot(&node);
    let restart_at = |dir: &str| {
        node.set("pool.dir", node.scratch.join(dir).to_str().unwrap());
        node.restart_agent();
    };
    volume.bring_up();
    fs::rename(&node.pool_dir, node.scratch.join("moved")).unwrap();
    restart_at("moved");
    assert_whole(&node, &volume);
    volume.tear_down();
    node.assert_released();

    restart_at("new");
    assert_eq!(node.local().volumes().unwrap(), []);
    node.local().create("other", MIB, Access::Block).unwrap();
    restart_at("moved");
    assert_whole(&node, &volume);

    // To another disk under the same path.
    volume.tear_down();
    node.stop_agent();
    let (disk, moved) = (Disk::new(&node.scratch, 512 * MIB), node.scratch.join("moved"));
    fs::rename(&moved, node.scratch.join("old")).unwrap();
    disk.format("xfs");
    disk.mount("xfs", &moved);
    run(&format!("cp -a {}/.", node.scratch.join("old").display()), &moved);
    node.start_agent();
    assert_whole(&node, &volume);
}

#[test]
fn a_disk_can_be_mounted_on_a_pool_that_has_never_had_a_volume() {
    let node = Node::start();
    let disk = Disk::new(&node.scratch, 128 * MIB);
    disk.format("ext4");
    disk.mount("ext4", &node.pool_dir);
    node.local().create("data", MIB, Access::Block).unwrap();
    assert!(pool_status(&node).total_bytes < 128 * MIB);
}

cases!(a_pool_of_the_first_release_is_given_an_identity: roomy = false, full = true);
fn a_pool_of_the_first_release_is_given_an_identity(is_full: bool) {
    let node = Node::builder().pool(Pool::Ext4, 128 * MIB).start();
    let (volume, snapshot) = volume_with_snapshot(&node);
    node.stop_agent();
    fs::remove_dir_all(node.state_dir.join("pools")).unwrap();
    for name in ["identity.json", "headroom"] {
        fs::remove_file(node.pool_dir.join(name)).unwrap();
    }
    if is_full {
        node.fill_pool(0);
    }
    node.start_agent();
    assert_eq!(node.pool_dir.join("identity.json").exists(), !is_full);
    assert_eq!(node.local().volumes().unwrap().len(), 1);
    node.without_pool(|| {
        fs::create_dir(&node.pool_dir).unwrap();
        assert_unavailable(&node, &volume, &snapshot, "identity");
    });

    if is_full {
        node.unfill_pool();
    }
    assert_whole(&node, &volume);
    assert!(node.state_dir.join("pools/default.json").exists());
}

#[test]
fn a_trial_that_failed_for_lack_of_space_is_no_answer() {
    for left in (0..=64).step_by(16).map(|kibibytes| kibibytes * KIB) {
        let node = Node::builder().pool(Pool::Xfs, 300 * MIB).start();
        node.stop_agent();
        node.fill_pool(left);
        node.start_agent();
        node.unfill_pool();
        let status = pool_status(&node);
        assert!(status.direct_io && status.reflink, "with {left} bytes free: {status:?}");
    }
}
