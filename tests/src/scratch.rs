//! A test's own folder and mount namespace, and the clean-up of all that it made there.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};

use crate::kernel::{is_backed_by_file_under, loops_under, mounts_under};
use crate::process::try_run;

/// Dropping it removes the folder, the mounts in it and the loop devices on its files.
///
/// Making one moves the calling thread, with the threads and programs that it starts afterwards,
/// into a private mount namespace. So make it before anything else.
#[derive(Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    #[track_caller]
    pub fn create() -> Self {
        isolate_thread();
        // /tmp is often tmpfs, which is small and may lack direct I/O.
        let dir = tempfile::Builder::new().prefix("blockagent-").tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        Self(dir.keep().canonicalize().unwrap())
    }

    /// Moves the calling thread into a copy of its mount namespace. Programs that it has started
    /// stay in the old one.
    pub fn fork_mounts() {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
    }

    /// Makes a folder that every user may enter.
    pub fn dir(&self, name: &str) -> PathBuf {
        let dir = self.join(name);
        fs::create_dir_all(&dir).unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        dir
    }

    /// A copy of a built program that any user can run, wherever the checkout lies.
    pub fn public_copy(&self, program: &str) -> PathBuf {
        let copy = self.dir("bin").join(program);
        if !copy.exists() {
            fs::copy(crate::process::built_program(program), &copy).unwrap();
            fs::set_permissions(&copy, Permissions::from_mode(0o755)).unwrap();
        }
        copy
    }

    /// Thaws the filesystems on this folder's loop devices, and no others.
    pub(crate) fn thaw(&self) {
        for mount in mounts_under(self) {
            if is_backed_by_file_under(&mount.source, self) {
                drop(try_run("fsfreeze --unfreeze", &mount.path));
            }
        }
    }

    /// Undoes the mounts beneath `mounts` and the loop devices on files beneath `images`. Each can
    /// hold the other, so it takes some rounds. Returns whether all are gone.
    pub(crate) fn release(&self, mounts: &Path, images: &Path) -> bool {
        let start = Instant::now();
        self.thaw();
        while start.elapsed() < crate::WAIT_TIMEOUT {
            for mount in mounts_under(mounts).iter().rev() {
                unmount(&mount.path, UnmountFlags::NOFOLLOW).ok();
            }
            loops_under(images).iter().for_each(|device| detach(device, images));
            if mounts_under(mounts).is_empty() && loops_under(images).is_empty() {
                return true;
            }
            std::thread::sleep(Duration::from_millis(10) + start.elapsed() / 10);
        }
        false
    }
}

impl Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let removed = self.release(self, self) && fs::remove_dir_all(&self.0).is_ok();
        if !removed {
            eprintln!("left behind: {:#?} {:#?}", mounts_under(self), loops_under(self));
            assert!(std::thread::panicking(), "could not clean up {}", self.display());
        }
    }
}

/// Detaches a loop device if it is backed by a file beneath `dir`.
pub(crate) fn detach(device: &Path, dir: &Path) {
    // While it is open, its number cannot pass to someone else between the check and the detach.
    if let Ok(_held) = File::open(device)
        && is_backed_by_file_under(device, dir)
    {
        drop(try_run("losetup --detach", device));
    }
}

/// Gives the calling thread its own mount table and its own descriptor table.
///
/// A namespace for each test, copied from one that no test mounts in, pins nobody's filesystems.
/// With one table of descriptors, a fork in one test would briefly hold another's files open, and
/// make its unmount fail. The price is that a descriptor must not pass from one test to another.
#[track_caller]
fn isolate_thread() {
    thread_local!(static ISOLATED: Cell<bool> = const { Cell::new(false) });
    let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/mnt")).unwrap();
    let inherited = namespace("thread-self") != namespace("self");
    if ISOLATED.replace(true) || inherited {
        return;
    }
    // The first runtime opens descriptors that all later ones use, so every table needs them.
    drop(crate::rpc::runtime());
    if let Err(error) = unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FILES) {
        panic!(
            "this needs root and a private mount namespace, and cannot make one ({error}); \
             run it through make, which uses sudo"
        );
    }
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
}
