//! Publishing and tearing down: what the pod gets, and what is left afterwards.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;

use blockagent_tests::*;
use rustix::fs::{StatVfsMountFlags, fstatvfs};
use rustix::mount::{UnmountFlags, unmount};

fn published(access: Access) -> (Node, Volume) {
    let node = Node::start();
    let volume = node.local().create("data", access.small_size(), access).unwrap();
    volume.bring_up();
    volume.write(b"the pod's data");
    (node, volume)
}

for_each_access!(publish_after_a_reboot_stages_again);
fn publish_after_a_reboot_stages_again(access: Access) {
    let (node, volume) = published(access);
    let tools_before = node.tools.runs();
    node.reboot();

    volume.publish().unwrap();
    volume.assert_holds(b"the pod's data");
    assert_eq!(node.tools.runs(), tools_before);
    volume.tear_down();
    node.assert_released();
}

#[test]
fn publish_stages_again_when_the_staging_mount_is_gone() {
    let (node, volume) = published(Access::EXT4);
    volume.unpublish().unwrap();
    unmount(&volume.staging, UnmountFlags::empty()).unwrap();

    volume.publish().unwrap();
    volume.assert_holds(b"the pod's data");
    assert_eq!(node.loops(), [kernel::mount_at(&volume.target).source]);
}

#[test]
fn publish_never_formats_and_never_binds_a_bare_staging_folder() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    fs::create_dir_all(&volume.staging).unwrap();
    volume.publish().refused(Code::FailedPrecondition, &["stage"]);
    assert_eq!(node.tools.runs(), [] as [String; 0]);
    node.assert_released();

    volume.stage().unwrap();
    volume.unstage().unwrap();
    volume.publish().refused(Code::FailedPrecondition, &["stage"]);
    node.assert_released();
}

#[test]
fn publish_refuses_a_staging_path_that_holds_another_volume() {
    let (node, volume) = published(Access::EXT4);
    let other = node.local().create("other", 32 * MIB, Access::EXT4).unwrap();
    other.stage().unwrap();
    let confused = Volume { staging: volume.staging, ..other };
    node.assert_unchanged_by(|| confused.publish()).refused(Code::FailedPrecondition, &[]);
}

cases!(the_same_publish_a_hundred_times_makes_one_mount: ext4 = Access::EXT4, raw = Access::Block);
fn the_same_publish_a_hundred_times_makes_one_mount(access: Access) {
    let (node, volume) = published(access);
    let reader = volume.for_pod("reader").read_only();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..25).for_each(|_| reader.publish().unwrap()));
        }
    });
    kernel::mount_at(&reader.target);
    assert_eq!(node.loops().len(), if access == Access::Block { 2 } else { 1 });
}

cases!(a_second_stage_or_publish_must_fit_the_first: ext4 = Access::EXT4, raw = Access::Block);
fn a_second_stage_or_publish_must_fit_the_first(access: Access) {
    let (node, volume) = published(access);
    let single = |pod| volume.for_pod(pod).with_mode(Mode::SingleNodeSingleWriter);
    node.assert_unchanged_by(|| {
        volume.with_mode(Mode::SingleNodeReaderOnly).stage().refused(Code::AlreadyExists, &[]);
        volume.read_only().publish().refused(Code::AlreadyExists, &["read"]);
        single("second").publish().refused(Code::FailedPrecondition, &["first"]);
        volume.unstage().refused(Code::FailedPrecondition, &["published", "first"]);
        volume.delete().refused(Code::FailedPrecondition, &[]);
    });
    volume.unpublish().unwrap();

    single("second").publish().unwrap();
    volume.publish().refused(Code::FailedPrecondition, &["second"]);
    single("second").tear_down();
    node.assert_released();
}

cases!(a_read_only_raw_target_cannot_be_written_beside_a_writable_one: pool = true, disk = false);
fn a_read_only_raw_target_cannot_be_written_beside_a_writable_one(pooled: bool) {
    let node = Node::start();
    node.disk("data", 32 * MIB);
    let writer = match pooled {
        true => node.local().create("data", 32 * MIB, Access::Block).unwrap(),
        false => node.disks().volume("data", Access::Block),
    };
    let readers = ["a", "b"].map(|pod| writer.for_pod(pod).read_only());
    readers.iter().for_each(Volume::bring_up);
    writer.publish().unwrap();
    writer.write(b"from the writer");

    for reader in &readers {
        let opened = File::options().write(true).open(&reader.target);
        opened.and_then(|device| device.write_all_at(b"from a reader", 0)).unwrap_err();
        reader.assert_holds(b"from the writer");
    }
    let [a, b] = readers.each_ref().map(|reader| fs::metadata(&reader.target).unwrap().rdev());
    assert_ne!(a, b, "each target has a device of its own");

    readers.iter().for_each(|reader| reader.unpublish().unwrap());
    writer.assert_holds(b"from the writer");
    writer.tear_down();
    node.assert_released();
}

#[test]
fn a_read_only_filesystem_target_is_never_writable_even_for_a_moment() {
    let (node, volume) = published(Access::EXT4);
    let device = fs::metadata(&volume.target).unwrap().dev();
    let reader = volume.for_pod("reader").read_only();
    // A pause after each change to a mount lets this thread see every state that it passes through.
    let calls = "mount,move_mount,mount_setattr";
    let _slowed = node.trace_agent(&format!("-e {calls} -e inject={calls}:delay_exit=500ms"));
    thread::scope(|scope| {
        let publish = scope.spawn(|| reader.publish());
        let mounted = wait_for("the target to be mounted", || {
            File::open(&reader.target).ok().filter(|dir| dir.metadata().unwrap().dev() == device)
        });
        assert!(fstatvfs(mounted).unwrap().f_flag.contains(StatVfsMountFlags::RDONLY));
        publish.join().unwrap().unwrap();
    });
    let error = fs::write(reader.data_path(), "no").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ReadOnlyFilesystem);
    volume.write(b"the writer still can");
    reader.assert_holds(b"the writer still can");
}

#[test]
fn mount_options_reach_the_stage_and_the_target() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let volume = volume.with_flags(&["noatime,nodev", "commit=17"]);
    volume.bring_up();
    for path in [&volume.staging, &volume.target] {
        let mount = kernel::mount_at(path);
        assert!(["noatime", "nodev", "commit=17"].iter().all(|it| mount.has(it)), "{mount:?}");
    }
}

#[test]
fn teardown_is_ok_for_what_is_gone_and_deletes_no_data() {
    let node = Node::start();
    let volume = node.disks().volume("never-here", Access::EXT4);
    volume.tear_down();

    for dir in [&volume.staging, &volume.target] {
        fs::create_dir_all(dir).unwrap();
        fs::write(dir.join("data"), "someone's").unwrap();
    }
    volume.tear_down();
    volume.assert_holds(b"someone's");
    assert!(volume.staging.join("data").exists());
}

cases!(teardown_needs_no_record_and_no_link: ext4 = Access::EXT4, raw = Access::Block);
fn teardown_needs_no_record_and_no_link(access: Access) {
    let (node, pooled) = published(access);
    node.disk("disk", access.small_size());
    let linked = node.disks().volume("disk", access);
    linked.bring_up();
    let reader = pooled.for_pod("reader").read_only();
    reader.publish().unwrap();

    node.unlink("disk");
    linked.tear_down();
    node.kill_agent();
    fs::remove_dir_all(&node.runtime_dir).unwrap();
    node.start_agent();
    reader.unpublish().unwrap();
    pooled.tear_down();
    node.assert_released();
}

#[test]
fn a_target_in_use_is_not_unmounted_lazily() {
    let (node, volume) = published(Access::EXT4);
    let held = File::open(volume.data_path()).unwrap();
    volume.unpublish().refused(Code::Unavailable, &["busy"]);
    volume.assert_holds(b"the pod's data");
    drop(held);
    volume.tear_down();
    node.assert_released();
}

#[test]
fn a_raw_device_that_is_held_open_is_not_called_released_and_can_be_staged_again() {
    let (node, volume) = published(Access::Block);
    let attached = node.loops();
    let held = File::open(&attached[0]).unwrap();
    volume.unpublish().unwrap();
    volume.unstage().refused(Code::Unavailable, &["still in use"]);

    volume.bring_up();
    // The refused detach must not take effect now.
    drop(held);
    assert_eq!(node.loops(), attached);
    volume.assert_holds(b"the pod's data");
    volume.tear_down();
    node.assert_released();
}
