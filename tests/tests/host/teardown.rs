//! Teardown while something else has the volume.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use blockagent_tests::process::{Daemon, command};
use blockagent_tests::*;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

#[derive(Clone, Copy, PartialEq)]
enum StagedBy {
    AgentInPool,
    AgentOnDisk,
    OtherDriver,
}

/// An ext4 volume that is staged and has a folder `part`.
fn staged(node: &Node, by: StagedBy) -> Volume {
    let volume = match by {
        StagedBy::AgentInPool => node.local().create("data", 32 * MIB, Access::EXT4).unwrap(),
        _ => node.disks().volume("data", Access::EXT4),
    };
    match (by != StagedBy::AgentInPool).then(|| node.disk("data", 32 * MIB)) {
        Some(disk) if by == StagedBy::OtherDriver => {
            disk.format("ext4");
            disk.mount("ext4", &volume.staging);
        }
        _ => volume.stage().unwrap(),
    }
    fs::create_dir(volume.staging.join("part")).unwrap();
    volume
}

/// As kubelet binds a subPath.
fn bind_sub_path(node: &Node, source: &Path) -> PathBuf {
    let path = node.kubelet_dir.join("pods/first/volume-subpaths/pv/app/0");
    fs::create_dir_all(&path).unwrap();
    mount_bind(source, &path).unwrap();
    path
}

cases!(a_containers_private_copy_of_the_staging_mount_does_not_block_the_unstage:
    pool = StagedBy::AgentInPool, disk = StagedBy::AgentOnDisk, adopted = StagedBy::OtherDriver);
fn a_containers_private_copy_of_the_staging_mount_does_not_block_the_unstage(by: StagedBy) {
    let node = Node::start();
    let volume = staged(&node, by);
    let device = kernel::mount_at(&volume.staging).source;
    let container = node.container();
    let table = || fs::read_to_string(format!("/proc/{}/mountinfo", container.pid())).unwrap();
    let mounted = format!(" {} ", volume.staging.display());
    assert!(table().contains(&mounted));

    volume.unstage().unwrap();
    assert!(!table().contains(&mounted), "{device:?} is still mounted in the container");
    node.assert_released();
    volume.unstage().unwrap();
    volume.stage().unwrap();
    assert!(volume.staging.join("part").exists());
}

#[test]
fn a_staging_folder_that_the_caller_made_stays_when_nothing_has_a_copy() {
    let node = Node::start();
    let volume = staged(&node, StagedBy::AgentOnDisk);
    volume.unstage().unwrap();
    assert!(volume.staging.is_dir());
}

cases!(a_leftover_sub_path_is_named_and_the_unstage_is_never_ok_while_it_stays:
    pool = (StagedBy::AgentInPool, "part"),
    disk = (StagedBy::AgentOnDisk, "part"),
    disk_whole = (StagedBy::AgentOnDisk, "."),
    adopted = (StagedBy::OtherDriver, "part"));
fn a_leftover_sub_path_is_named_and_the_unstage_is_never_ok_while_it_stays(
    (by, sub_path): (StagedBy, &str),
) {
    let node = Node::start();
    let volume = staged(&node, by);
    let leftover = bind_sub_path(&node, &volume.staging.join(sub_path));
    let words = ["still in use", leftover.to_str().unwrap()];
    volume.unstage().refused(Code::Unavailable, &words);
    volume.unstage().refused(Code::Unavailable, &words);

    // Nor without the agent's records.
    node.kill_agent();
    fs::remove_dir_all(&node.runtime_dir).unwrap();
    node.start_agent();
    volume.unstage().refused(Code::Unavailable, &words);
    volume.unstage().refused(Code::Unavailable, &words);

    unmount(&leftover, UnmountFlags::empty()).unwrap();
    retry(|| volume.unstage()).unwrap();
    node.assert_released();
}

#[test]
fn a_volume_that_another_driver_staged_twice_is_not_called_unstaged_after_one() {
    let node = Node::start();
    let volume = staged(&node, StagedBy::OtherDriver);
    let second = Volume {
        staging: node.kubelet_dir.join("plugins/kubernetes.io/csi/second"),
        ..volume.clone()
    };
    fs::create_dir(&second.staging).unwrap();
    mount_bind(&volume.staging, &second.staging).unwrap();
    second.unstage().refused(Code::Unavailable, &[volume.staging.to_str().unwrap()]);
    volume.unstage().unwrap();
    second.unstage().unwrap();
    node.assert_released();
}

#[test]
fn a_disk_that_the_host_has_mounted_elsewhere_is_not_staged_and_so_unstages() {
    let node = Node::start();
    let (disk, srv) = (node.disk("data", 32 * MIB), node.scratch.join("srv"));
    disk.format("ext4");
    disk.mount("ext4", &srv);
    node.disks().volume("data", Access::EXT4).unstage().unwrap();
    assert_eq!(kernel::mount_at(&srv).source, disk.device);
}

cases!(the_container_that_really_holds_a_filesystem_is_named:
    by_its_working_directory = ("cd STAGING/part", "has it open"),
    by_a_file = ("exec 3>STAGING/file", "has it open"),
    by_a_bind = ("mount --bind STAGING ELSEWHERE", "elsewhere in the mount namespace of"));
fn the_container_that_really_holds_a_filesystem_is_named((script, how): (&str, &str)) {
    let node = Node::start();
    let volume = staged(&node, StagedBy::AgentOnDisk);
    let script = script.replace("STAGING", volume.staging.to_str().unwrap());
    let script = script.replace("ELSEWHERE", node.scratch.dir("elsewhere").to_str().unwrap());
    let container = node.container_after(&script);
    volume
        .unstage()
        .refused(Code::Unavailable, &[&format!("sleep (pid {})", container.pid()), how]);
    drop(container);
    retry(|| volume.unstage()).unwrap();
    node.assert_released();
}

#[test]
fn a_loop_device_on_a_raw_volume_is_named() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::Block).unwrap();
    volume.bring_up();
    let device = node.loops().remove(0);
    let leftover = Disk::attach(&device, "");
    volume.unpublish().unwrap();
    volume
        .unstage()
        .refused(Code::Unavailable, &[&format!("loop device {} ", leftover.device.display())]);
    run("losetup --detach", &leftover.device);
    retry(|| volume.unstage()).unwrap();
    node.assert_released();
}

#[test]
fn a_busy_mount_names_its_own_users_and_not_those_of_another_pods() {
    let node = Node::start();
    let volume = staged(&node, StagedBy::AgentInPool);
    let other = volume.for_pod("second");
    volume.publish().unwrap();
    other.publish().unwrap();
    let sleep_in = |dir: &Path, log: &str| {
        Daemon::start(command("sleep").arg("600").current_dir(dir), &node.scratch.join(log))
    };
    let (bystander, user) = (sleep_in(&other.target, "a.log"), sleep_in(&volume.target, "b.log"));
    File::create(volume.data_path()).unwrap().set_len(MIB).unwrap();
    let attached = Disk::attach(&volume.data_path(), "");

    let status = volume.unpublish().unwrap_err();
    let named =
        [format!("(pid {})", user.pid()), format!("loop device {} ", attached.device.display())];
    assert_mentions(status.message(), &["busy", &named[0], &named[1]]);
    assert!(!status.message().contains(&format!("(pid {})", bystander.pid())), "{status}");
    attached.detach();
    drop((user, bystander));
    retry(|| volume.unpublish()).unwrap();
    other.tear_down();
    node.assert_released();
}
