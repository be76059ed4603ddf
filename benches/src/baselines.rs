//! What blockagent is compared with.
//!
//! The *usual way* starts the programs that the EBS plugin starts through Kubernetes' mount-utils,
//! and reads the mount table as often. It is charged no gRPC. The *floor* is the bare system calls
//! and one libblkid probe.

use std::fs;
use std::path::{Path, PathBuf};

use blockagent_tests::process::{self, SYSTEM_PATH};
use blockagent_tests::{Output, Scratch};
use libblkid_rs::BlkidProbe;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

/// A device, and the two folders that a baseline mounts it on.
pub struct Baseline {
    device: PathBuf,
    filesystem: &'static str,
    staging: PathBuf,
    target: PathBuf,
}

impl Baseline {
    pub fn new(scratch: &Scratch, device: &Path, filesystem: &'static str) -> Self {
        let dir = |name| scratch.dir(&format!("reference{}/{name}", device.display()));
        Self { device: device.into(), filesystem, staging: dir("staging"), target: dir("target") }
    }

    pub fn usual_stage(&self) {
        let (device, filesystem) = (self.device.display(), self.filesystem);
        let blkid = || try_run("blkid -p -s TYPE -s PTTYPE -o export", &self.device);
        run("lsblk --noheadings --ascii --nodeps --output SERIAL", &self.device);
        read_mount_table();
        let is_xfs = filesystem == "xfs";
        match (blkid().stdout.is_empty(), is_xfs) {
            (true, true) => run("mkfs.xfs -f", &self.device),
            (true, false) => run(&format!("mkfs.{filesystem} -F -m0"), &self.device),
            (false, _) => run("fsck -a", &self.device),
        };
        let options = if is_xfs { "nouuid,defaults" } else { "defaults" };
        run(&format!("mount -t {filesystem} -o {options} {device}"), &self.staging);
        run("blockdev --getro", &self.device);
        blkid().success();
        blkid().success();
        match is_xfs {
            true => run("xfs_growfs -d", &self.staging),
            false => run("resize2fs", &self.device),
        };
    }

    pub fn usual_publish(&self) {
        for options in ["bind", "bind,remount"] {
            run(
                &format!("mount -t {} -o {options} {}", self.filesystem, self.staging.display()),
                &self.target,
            );
        }
    }

    pub fn usual_unpublish(&self) {
        run("umount", &self.target);
    }

    pub fn usual_unstage(&self) {
        read_mount_table();
        run("umount", &self.staging);
    }

    pub fn usual_life_cycle(&self) {
        self.usual_stage();
        self.usual_publish();
        self.usual_unpublish();
        self.usual_unstage();
    }

    pub fn floor_life_cycle(&self) {
        let mut probe = BlkidProbe::new_from_filename(&self.device).expect("the device opens");
        probe.enable_partitions(true).and_then(|()| probe.do_safeprobe()).expect("the probe works");
        mount(&self.device, &self.staging, self.filesystem, MountFlags::empty(), None)
            .and_then(|()| mount_bind(&self.staging, &self.target))
            .and_then(|()| unmount(&self.target, UnmountFlags::empty()))
            .and_then(|()| unmount(&self.staging, UnmountFlags::empty()))
            .expect("the mounts work");
    }
}

pub fn run(line: &str, last: &Path) {
    try_run(line, last).success();
}

/// By the program's whole path, with which Rust starts it by vfork, as Go does, and not by fork.
fn try_run(line: &str, last: &Path) -> Output {
    let name = line.split(' ').next().unwrap_or(line);
    let dir = SYSTEM_PATH.split(':').find(|dir| Path::new(dir).join(name).exists());
    process::try_run(&format!("{}/{line}", dir.expect("the program is installed")), last)
}

fn read_mount_table() {
    fs::read("/proc/thread-self/mountinfo").expect("the mount table is readable");
}
