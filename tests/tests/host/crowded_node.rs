//! A node where others mount things too.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use blockagent_tests::process::Daemon;
use blockagent_tests::*;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive, unmount};
use rustix::net::{AddressFamily, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};

cases!(a_filesystem_that_lives_on_in_another_namespace_is_reported_and_never_attached_twice:
    ext4 = Access::EXT4, xfs = Access::XFS);
fn a_filesystem_that_lives_on_in_another_namespace_is_reported_and_never_attached_twice(
    access: Access,
) {
    let node = Node::start();
    let volume = node.local().create("data", access.small_size(), access).unwrap();
    volume.bring_up();
    volume.write(b"one filesystem");
    volume.unpublish().unwrap();
    let attached = node.loops();

    let container = node.container_after(&format!("cd {}", volume.staging.display()));

    for _ in 0..2 {
        volume.unstage().refused(Code::Unavailable, &[&format!("pid {}", container.pid())]);
    }
    volume.delete().refused(Code::FailedPrecondition, &[]);
    // The stage joins the filesystem that lives on.
    volume.stage().unwrap();
    assert_eq!(attached, [kernel::mount_at(&volume.staging).source]);
    assert_eq!(node.loops(), attached);

    drop(container);
    retry(|| volume.unstage()).unwrap();
    node.assert_released();
    volume.bring_up();
    volume.assert_holds(b"one filesystem");
}

/// Over 10,000 mounts beneath one folder.
struct ManyMounts(PathBuf);

impl ManyMounts {
    fn new(dir: PathBuf) -> Self {
        mount("crowd", &dir, "tmpfs", MountFlags::empty(), None).unwrap();
        let many_mounts = Self(dir);
        // Each recursive bind doubles their number.
        for round in 0..14 {
            let copy = many_mounts.0.join(round.to_string());
            fs::create_dir(&copy).unwrap();
            mount_bind_recursive(&many_mounts.0, copy).unwrap();
        }
        many_mounts
    }

    fn churn(&self, stop: &AtomicBool) {
        let dir = self.0.join("churn");
        fs::create_dir(&dir).unwrap();
        while !stop.load(Ordering::Relaxed) && mount_bind(&dir, &dir).is_ok() {
            unmount(&dir, UnmountFlags::empty()).unwrap();
        }
    }
}

impl Drop for ManyMounts {
    fn drop(&mut self) {
        unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

/// Only reading the mount table gets slower with more mounts, so this counts reads, not time.
#[test]
fn among_ten_thousand_churning_mounts_a_volumes_calls_never_read_the_mount_table() {
    let node = Node::start();
    node.disk("disk", 32 * MIB);
    let volumes = [
        node.disks().volume("disk", Access::EXT4),
        node.local().create("pooled", 32 * MIB, Access::EXT4).unwrap(),
        node.local().create("raw", 32 * MIB, Access::Block).unwrap(),
    ];
    let many_mounts = ManyMounts::new(node.scratch.dir("crowd"));
    assert!(kernel::mounts_under(&many_mounts.0).len() > 10_000);

    let trace = node.trace_agent("-e trace=/^open");
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| many_mounts.churn(&stop));
        let cycles = scope.spawn(|| {
            for volume in volumes.iter().cycle().take(12) {
                volume.bring_up();
                volume.stats().unwrap();
                volume.tear_down();
            }
        });
        let outcome = cycles.join();
        stop.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    let calls = trace.finish();
    assert!(calls.contains("/dev/loop"), "strace missed the work");
    assert_eq!(calls.lines().find(|call| call.contains("/mountinfo")), None);
    node.assert_released();
}

cases!(a_volume_that_the_replaced_plugin_mounted_has_stats_grows_and_is_torn_down:
    xfs = Access::XFS, raw = Access::Block);
fn a_volume_that_the_replaced_plugin_mounted_has_stats_grows_and_is_torn_down(access: Access) {
    let node = Node::start();
    let shim = node.shim("--backend ebs");
    let disk = node.disk("vol-0a1b", 320 * MIB);
    let volume = shim.volume("vol-0a1b", access);
    fs::create_dir_all(&volume.staging).unwrap();
    fs::create_dir_all(volume.target.parent().unwrap()).unwrap();
    if access == Access::Block {
        fs::write(&volume.target, "").unwrap();
        mount_bind(&disk.device, &volume.target).unwrap();
    } else {
        disk.format("xfs");
        disk.mount("xfs", &volume.staging);
        fs::create_dir(&volume.target).unwrap();
        mount_bind(&volume.staging, &volume.target).unwrap();
    }
    volume.write(b"from before the switch");

    assert_eq!(volume.stats().unwrap().usage[0].total as u64, volume.size_in_pod());
    let has_series =
        || node.metrics().value("blockagent_volume_info", &[("volume_id", &volume.id)]).is_some();
    wait_until("the stats call to give the volume its metrics", has_series);
    disk.grow(640 * MIB);
    assert_eq!(volume.expand(640 * MIB).unwrap(), 640 * MIB);
    assert!(volume.size_in_pod() > 320 * MIB);

    let newcomer = volume.for_pod("second");
    newcomer.publish().unwrap();
    newcomer.assert_holds(b"from before the switch");
    newcomer.unpublish().unwrap();
    volume.tear_down();
    node.assert_released();
}

cases!(a_disk_that_the_host_has_mounted_is_refused: ext4 = Access::EXT4, raw = Access::Block);
fn a_disk_that_the_host_has_mounted_is_refused(access: Access) {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    disk.format("ext4");
    disk.mount("ext4", &node.scratch.join("srv"));
    node.disks().volume("data", access).stage().refused(Code::FailedPrecondition, &["/srv"]);
    node.assert_released();
}

fn has_dropped_messages(socket: &OwnedFd) -> bool {
    let inode = rustix::fs::fstat(socket).unwrap().st_ino.to_string();
    fs::read_to_string("/proc/net/netlink").unwrap().lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [.., drops, last] if last == inode && drops != "0")
    })
}

fn uevent_socket(node: &Node) -> OwnedFd {
    let pid = Pid::from_raw(node.agent_pid().cast_signed()).unwrap();
    let agent = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    let mut open = (0..64).flat_map(|fd| pidfd_getfd(&agent, fd, PidfdGetfdFlags::empty()));
    let is_netlink = |fd: &OwnedFd| sockopt::socket_domain(fd) == Ok(AddressFamily::NETLINK);
    open.find(is_netlink).unwrap()
}

#[test]
fn a_change_lost_in_a_burst_of_uevents_is_still_noticed() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    let log = node.scratch.join("watch.log");
    let mut watch = node.blockctl_command();
    let mut watch = Daemon::start(watch.args(["--json", "devices", "--watch"]), &log);
    let shows = |size: u64| fs::read_to_string(&log).unwrap().contains(&size.to_string());
    watch.wait_until("the first list", || shows(32 * MIB));

    // Filling the 256 MiB that libudev asks for would swamp every listener on the machine.
    let socket = uevent_socket(&node);
    sockopt::set_socket_recv_buffer_size(&socket, 4096).unwrap();
    node.signal_agent(Signal::STOP);
    wait_until("the agent's socket to overflow", || {
        fs::write(kernel::sysfs(&disk.device).join("uevent"), "change").unwrap();
        has_dropped_messages(&socket)
    });
    disk.grow(48 * MIB);
    node.signal_agent(Signal::CONT);
    watch.wait_until("the change that was lost", || shows(48 * MIB));

    disk.grow(64 * MIB);
    watch.wait_until("a later change", || shows(64 * MIB));
}
