//! Volumes that an operator or another driver has changed.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use blockagent_tests::process::try_run;
use blockagent_tests::*;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

/// A volume on an ext4 disk that another driver has staged.
fn staged_by_another(node: &Node) -> (Disk, Volume) {
    let (disk, volume) = (node.disk("data", 32 * MIB), node.disks().volume("data", Access::EXT4));
    disk.format("ext4");
    disk.mount("ext4", &volume.staging);
    (disk, volume)
}

#[test]
fn repair_advice_names_the_image_and_the_repairers_loop_device_is_left_alone() {
    let node = Node::start();
    let volume = node.local().create("data", 256 * MIB, Access::EXT4).unwrap();
    volume.stage().and_then(|()| volume.unstage()).unwrap();
    let image = node.image(&volume.id);
    data::write_at(&image, 0, &[0; 4096]);
    let message = volume.stage().unwrap_err().message().to_owned();
    assert_mentions(&message, &[image.to_str().unwrap(), "e2fsck -b 32768"]);
    assert!(!message.contains("/dev/loop"), "{message}");

    let repairer = Disk::attach(&image, "");
    volume.stage().refused(Code::FailedPrecondition, &["someone else", "losetup -d"]);
    volume.unstage().unwrap();
    volume.delete().refused(Code::FailedPrecondition, &["in use"]);
    assert_eq!(node.loops(), std::slice::from_ref(&repairer.device));

    assert_eq!(try_run("e2fsck -y -b 32768 -B 4096", &repairer.device).status.code(), Some(1));
    repairer.detach();
    volume.stage().unwrap();
}

cases!(a_volume_that_another_driver_mounted_is_marked_used: published = true, unstaged = false);
fn a_volume_that_another_driver_mounted_is_marked_used(publish: bool) {
    let node = Node::start();
    let (disk, volume) = staged_by_another(&node);
    if publish {
        volume.publish().and_then(|()| volume.unpublish()).unwrap();
    }
    volume.unstage().unwrap();
    disk.zero(0, 32 * MIB);
    volume.stage().refused(Code::FailedPrecondition, &["blockctl forget"]);
}

#[test]
fn a_mount_is_unstaged_by_its_real_path_when_the_root_is_a_link() {
    let node = Node::builder().stopped();
    symlink(&node.kubelet_dir, node.scratch.join("link")).unwrap();
    node.set("mount_roots", [node.scratch.join("link").to_str().unwrap()]);
    node.start_agent();
    let (_disk, volume) = staged_by_another(&node);
    volume.unstage().unwrap();
    node.assert_released();
}

#[test]
fn a_superblock_cannot_ask_for_a_panic() {
    let node = Node::start();
    let (disk, volume) = (node.disk("data", 32 * MIB), node.disks().volume("data", Access::EXT4));
    run("mkfs.ext4 -q -e panic", &disk.device);
    volume.stage().unwrap();
    let name = disk.device.file_name().unwrap().display();
    let options = fs::read_to_string(format!("/proc/fs/ext4/{name}/options")).unwrap();
    assert!(options.lines().any(|option| option == "errors=remount-ro"), "{options}");
}

#[test]
fn a_stale_marker_does_not_excuse_data_that_mke2fs_would_not_write() {
    let node = Node::start();
    let (disk, volume) = (node.disk("data", 64 * MIB), node.disks().volume("data", Access::EXT4));
    node.tools.wrap("mkfs.ext4", "kill -9 $PPID");
    volume.stage().refused(Code::Unavailable, &[]);
    node.tools.restore("mkfs.ext4");
    node.restart_agent();
    let marker = || data::read_at(&disk.device, 61 * MIB, 15);
    assert_eq!(marker(), b"blockagent-mkfs");

    disk.write_at(MIB, &b"a row of someone's table\n".repeat(100_000));
    let before = disk.digest();
    retry(|| volume.stage()).refused(Code::FailedPrecondition, &["unknown data"]);
    assert_eq!(disk.digest(), before);

    let shared = node.disks().volume("data", Access::Block).with_mode(Mode::MultiNodeMultiWriter);
    shared.stage().unwrap();
    assert_eq!(marker(), [0; 15]);
}

#[test]
fn on_a_kernel_without_diskseq_a_disk_that_takes_over_a_number_is_not_the_volume() {
    let node = Node::start();
    let (disk, volume) = (node.disk("data", 32 * MIB), node.disks().volume("data", Access::Block));
    let (blank, other) = (node.scratch.join("blank"), node.scratch.dir("disks").join("other"));
    fs::write(&blank, "").and_then(|()| fs::write(&other, [1; 4096])).unwrap();
    mount_bind(&blank, kernel::sysfs(&disk.device).join("diskseq")).unwrap();
    volume.stage().unwrap();

    let device = disk.device.clone();
    node.unlink("data");
    disk.detach();
    // If another test has taken the number first, its disk does as well as ours.
    wait_until("the number to be taken", || {
        try_run(&format!("losetup {}", device.display()), &other).status.success()
            || kernel::attribute(&device, "loop/backing_file").is_some()
    });
    assert!(volume.with_deadline(Duration::from_secs(1)).publish().is_err());
    assert_eq!(node.mounts(), []);
}

#[test]
fn a_raw_volume_whose_record_is_lost_keeps_its_view_until_it_is_unpublished() {
    let node = Node::start();
    let _disk = node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::Block).read_only();
    volume.bring_up();
    fs::write(node.runtime_dir.join("private/staged/data.json"), "torn").unwrap();
    node.restart_agent();
    retry(|| volume.unstage()).refused(Code::FailedPrecondition, &["still published"]);
    assert_eq!(node.loops().len(), 1);
    volume.tear_down();
    node.assert_released();
}

#[test]
fn teardown_works_when_the_runtime_folder_is_full() {
    let node = Node::builder().stopped();
    let run_dir = node.scratch.dir("run");
    mount("tmpfs", &run_dir, "tmpfs", MountFlags::empty(), c"size=1m,mode=755").unwrap();
    node.start_agent();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    fs::write(run_dir.join("filler"), vec![0; MIB as usize]).unwrap_err();
    volume.tear_down();
    node.assert_released();
}

#[test]
fn a_filesystem_that_cannot_be_reached_to_freeze_it_is_not_copied() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    volume.stage().unwrap();
    let container = node.container();
    unmount(&volume.staging, UnmountFlags::empty()).unwrap();
    volume.snapshot("early").refused(Code::Unavailable, &["mount namespace"]);
    drop(container);
    retry(|| volume.snapshot("late")).unwrap();
}
