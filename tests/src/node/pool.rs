//! Faults of a node's pool: it fills, it goes away, or someone opens an image.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::mount_move;

use super::Node;
use crate::process::{Daemon, command};
use crate::{MIB, data, kernel, wait_until};

impl Node {
    /// Where the pool's own filesystem is mounted. Panics if it has none.
    #[track_caller]
    pub fn pool_mount(&self) -> PathBuf {
        let mount = kernel::mounts_under(&self.scratch.join("storage")).remove(0);
        assert!(kernel::is_backed_by_file_under(&mount.source, &self.scratch));
        mount.path
    }

    /// Takes all of the pool's free space but `left` bytes, with someone else's file.
    #[track_caller]
    pub fn fill_pool(&self, left: u64) {
        let dir = self.pool_mount();
        let (spare, mut filler) = (dir.join("spare"), File::create(dir.join("filler")).unwrap());
        data::write_at(&spare, 0, &vec![1; left as usize]);
        if let room @ 1.. = data::free_space(&dir).saturating_sub(MIB) {
            fallocate(&filler, FallocateFlags::KEEP_SIZE, 1 << 30, room).unwrap();
        }
        while filler.write_all(&[1; 4096]).is_ok() {}
        // The sync gives back what was set aside for the writes, so some more fits.
        drop(filler.sync_all());
        while filler.write_all(&[1; 4096]).is_ok() {}
        File::create(spare).unwrap().sync_all().unwrap();
    }

    #[track_caller]
    pub fn unfill_pool(&self) {
        let dir = self.pool_mount();
        let taken = data::allocated(&dir.join("filler"));
        File::create(dir.join("filler")).unwrap().sync_all().unwrap();
        wait_until("the space to come back", || data::free_space(&dir) > taken / 2);
    }

    /// Runs `meanwhile` with the pool's filesystem mounted somewhere else, so that its path leads to
    /// the empty folder beneath. Mounted volumes go on working.
    #[track_caller]
    pub fn without_pool<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        let (home, away) = (self.pool_mount(), self.scratch.dir("away"));
        mount_move(&home, &away).unwrap();
        let result = meanwhile();
        mount_move(&away, &home).unwrap();
        result
    }

    /// A process called `sleep` that has the file open for writing, as e2fsck would.
    #[track_caller]
    pub fn hold_open(&self, file: &Path) -> Daemon {
        let mut shell = command("sh");
        shell.args(["-c", "exec sleep 600 3<>\"$0\""]).arg(file);
        let mut holder = Daemon::start(&mut shell, &self.scratch.join("holder.log"));
        let name = format!("/proc/{}/comm", holder.pid());
        holder.wait_until("the file to be open", || fs::read(&name).unwrap() == b"sleep\n");
        holder
    }
}
