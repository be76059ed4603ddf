//! Someone else has the image or the device, or has put something of their own in the pool.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::thread;

use blockagent_tests::*;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::interrupted_copies::CopyPause;
use crate::snapshots::{node_with_pool, volume_with_data};

for_each_pool!(no_operation_uses_an_image_that_another_process_has_open_for_writing);
fn no_operation_uses_an_image_that_another_process_has_open_for_writing(pool: Pool) {
    let node = node_with_pool(pool);
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    volume.tear_down();
    let snapshot = volume.snapshot("moment").unwrap().snapshot_id;
    let copy = |source| node.local().create_from(source, "copy", 0, Access::EXT4);

    let (image, before) = (node.image(&volume.id), data::digest(&node.image(&volume.id)));
    let holders = [node.hold_open(&image), node.hold_open(&node.image(&snapshot))];
    let names = holders.each_ref().map(|holder| format!("sleep (pid {})", holder.pid()));
    node.assert_unchanged_by(|| {
        let words = [&*names[0], image.to_str().unwrap(), "open for writing"];
        volume.stage().refused(Code::FailedPrecondition, &words);
        volume.snapshot("later").refused(Code::FailedPrecondition, &words);
        copy(Source::Volume(&volume.id)).refused(Code::FailedPrecondition, &words);
        volume.controller_expand(GIB).refused(Code::FailedPrecondition, &words);
        volume.delete().refused(Code::FailedPrecondition, &words);
        node.blockctl(&["wipe", "origin", "--yes"]).failure(&words);
        copy(Source::Snapshot(&snapshot)).refused(Code::FailedPrecondition, &[&names[1]]);
        node.local().delete_snapshot(&snapshot).refused(Code::FailedPrecondition, &[&names[1]]);
        volume.tear_down();
    });
    assert_eq!(data::digest(&image), before);

    // A reader, such as a backup, is no obstacle.
    drop(holders);
    let _reader = File::open(&image).unwrap();
    volume.bring_up();
    volume.assert_holds(b"data");
    volume.snapshot("later").unwrap();
}

cases!(a_staged_volume_whose_image_someone_writes_to_is_only_torn_down:
    ext4 = (Access::EXT4, false), raw = (Access::Block, false), after_a_restart = (Access::EXT4, true));
fn a_staged_volume_whose_image_someone_writes_to_is_only_torn_down(
    (access, restart): (Access, bool),
) {
    let node = node_with_pool(Pool::Xfs);
    let volume = volume_with_data(&node, access, b"data");
    if restart {
        node.restart_agent();
    }
    let holder = node.hold_open(&node.image(&volume.id));
    volume.for_pod("second").publish().refused(Code::FailedPrecondition, &["sleep"]);
    volume.snapshot("moment").refused(Code::FailedPrecondition, &["sleep"]);
    volume.expand(GIB).refused(Code::FailedPrecondition, &["sleep"]);
    drop(holder);

    let repairer = Disk::attach(&node.image(&volume.id), "");
    volume.snapshot("moment").refused(Code::FailedPrecondition, &["someone else", "losetup -j"]);
    repairer.detach();
    let _holder = node.hold_open(&node.image(&volume.id));
    volume.tear_down();
    node.assert_released();
}

/// A pool volume at rest, whose filesystem records errors.
fn with_errors(node: &Node) -> Volume {
    let volume = volume_with_data(node, Access::EXT4, b"data");
    volume.tear_down();
    let by_hand = Disk::attach(&node.image(&volume.id), "");
    by_hand.write_file("ext4", "orphan", b"more");
    let mut debugfs = process::command("debugfs");
    Output::of(debugfs.args(["-w", "-R", "unlink orphan"]).arg(&by_hand.device)).success();
    by_hand.record_ext_errors();
    by_hand.detach();
    volume
}

#[test]
fn the_advice_to_run_e2fsck_is_safe_to_follow_while_kubelet_retries() {
    let node = Node::start();
    let (volume, advice) = (with_errors(&node), ["stop the workload", "snapshot", "e2fsck -f"]);
    let image = node.image(&volume.id);
    volume.stage().refused(Code::FailedPrecondition, &advice);
    // The retries neither run e2fsck again nor write anything.
    let before = data::digest(&image);
    node.assert_unchanged_by(|| volume.stage()).refused(Code::FailedPrecondition, &advice);
    assert_eq!(data::digest(&image), before);

    // e2fsck keeps the image open for a while after it has marked the filesystem clean.
    let repair = node.hold_open(&image);
    assert_eq!(process::try_run("e2fsck -fy", &image).status.code(), Some(1));
    volume.stage().refused(Code::FailedPrecondition, &["open for writing"]);
    drop(repair);
    volume.bring_up();
    volume.assert_holds(b"data");
}

cases!(a_repair_that_begins_during_our_own_check_keeps_the_volume_from_being_mounted:
    of_recorded_errors = false, before_a_growth = true);
fn a_repair_that_begins_during_our_own_check_keeps_the_volume_from_being_mounted(grows: bool) {
    let node = Node::builder().without_capability("sys_resource").start();
    let volume =
        if grows { volume_with_data(&node, Access::EXT4, b"data") } else { with_errors(&node) };
    if grows {
        volume.tear_down();
        volume.controller_expand(GIB).unwrap();
    }
    let gate = node.scratch.join("gate");
    node.tools.wrap("e2fsck", &format!("until [ -e {} ]; do sleep 0.05; done", gate.display()));
    thread::scope(|scope| {
        let stage = scope.spawn(|| volume.stage());
        node.tools.wait_for_run("e2fsck");
        let _repair = node.hold_open(&node.image(&volume.id));
        fs::write(&gate, "").unwrap();
        stage.join().unwrap().refused(Code::FailedPrecondition, &["open for writing"]);
    });
    assert_eq!((node.tools.count("e2fsck"), node.tools.count("resize2fs")), (1, 0));
    node.assert_released();
}

#[test]
fn an_image_that_someone_writes_to_during_its_copy_never_gives_a_torn_snapshot() {
    let node = node_with_pool(Pool::Ext4);
    let volume = volume_with_data(&node, Access::Block, &data::noise(1, 24 * MIB));
    volume.tear_down();
    let write = || data::write_at(&node.image(&volume.id), 0, &data::noise(2, 24 * MIB));
    CopyPause::new(&node, Pool::Ext4, "snap", "moment")
        .during(|| volume.snapshot("moment"), write)
        .refused(Code::FailedPrecondition, &["written to"]);
    assert_eq!(node.pool_entries(), [volume.id.as_str()]);
}

cases!(a_volume_that_was_unmounted_by_hand_and_mounted_on_the_host_is_refused:
    disk = (true, "srv"), pool_volume = (false, "srv"), beneath_a_root = (true, "kubelet/pods/srv"));
fn a_volume_that_was_unmounted_by_hand_and_mounted_on_the_host_is_refused(
    (is_disk, path): (bool, &str),
) {
    let node = Node::start();
    let _disk = node.disk("data", 32 * MIB);
    let volume = match is_disk {
        true => node.disks().volume("data", Access::EXT4),
        false => node.local().create("data", 32 * MIB, Access::EXT4).unwrap(),
    };
    volume.stage().unwrap();
    let (device, host) = (kernel::mount_at(&volume.staging).source, node.scratch.dir(path));
    unmount(&volume.staging, UnmountFlags::empty()).unwrap();
    run(&format!("mount {}", device.display()), &host);

    let words = ["in use by the host", host.to_str().unwrap()];
    volume.stage().refused(Code::FailedPrecondition, &words);
    volume.publish().refused(Code::FailedPrecondition, &words);
    assert_eq!(kernel::mounts_under(&volume.staging), []);
    unmount(&host, UnmountFlags::empty()).unwrap();
    volume.bring_up();
}

#[test]
fn a_pods_mounts_are_not_taken_for_the_hosts_even_where_they_show_at_a_second_path() {
    let node = Node::start();
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    let beneath_root = volume.target.strip_prefix(&node.kubelet_dir).unwrap();
    mount_bind(&volume.target, node.scratch.dir(&format!("mirror/{}", beneath_root.display())))
        .unwrap();
    unmount(&volume.staging, UnmountFlags::empty()).unwrap();
    volume.stage().unwrap();
}

#[test]
fn a_raw_disk_that_the_host_has_mounted_since_its_stage_is_given_to_no_pod() {
    let node = Node::start();
    let (disk, volume) = (node.disk("data", 32 * MIB), node.disks().volume("data", Access::Block));
    disk.format("ext4");
    volume.stage().unwrap();
    disk.mount("ext4", &node.scratch.join("srv"));
    volume.stage().refused(Code::FailedPrecondition, &["in use by the host", "/srv"]);
    volume.publish().refused(Code::FailedPrecondition, &["in use by the host", "/srv"]);
    volume.tear_down();
}

cases!(a_delete_never_reaches_beyond_the_volumes_own_files:
    linked_image = "symlink", linked_folder = "folder", hard_link = "hard link",
    mounted_image = "bind", copy_beside_it = "copy");
fn a_delete_never_reaches_beyond_the_volumes_own_files(how: &str) {
    let node = Node::start();
    let volume = volume_with_data(&node, Access::Block, b"data");
    volume.tear_down();
    let (image, mut kept) =
        (node.image(&volume.id), node.scratch.dir("storage/elsewhere").join("image"));
    let (before, folder) = (data::digest(&image), image.parent().unwrap());
    match how {
        "symlink" => fs::rename(&image, &kept).and_then(|()| symlink(&kept, &image)).unwrap(),
        "folder" => {
            let elsewhere = kept.parent().unwrap();
            fs::rename(folder, elsewhere).and_then(|()| symlink(elsewhere, folder)).unwrap();
        }
        "hard link" => fs::hard_link(&image, &kept).unwrap(),
        "bind" => {
            fs::copy(&image, &kept).unwrap();
            mount_bind(&kept, &image).unwrap();
        }
        _ => drop(fs::copy(&image, folder.join("image.bak")).unwrap()),
    }
    volume.bring_up();
    volume.tear_down();

    volume.delete().unwrap();
    if how == "copy" {
        kept = node.pool_dir.join(&node.pool_entries()[0]).join("image.bak");
        assert_mentions(&node.agent_log(), &[kept.parent().unwrap().to_str().unwrap()]);
    }
    assert_eq!(data::digest(&kept), before);
    assert_eq!(node.local().volumes().unwrap(), []);
    node.local().create("origin", MIB, Access::Block).unwrap();
}
