//! The thread that listens for uevents and new links.
//!
//! It listens to the kernel rather than to udevd, which may be stalled or absent. Events are only
//! hints: every wake-up ends in a rescan, so those lost to an overflow do no harm.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::Inventory;
use super::inventory::BY_ID;

/// Used only where uevents or inotify cannot be had, and after a scan that was not complete.
const FALLBACK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

#[derive(Default)]
pub struct Watcher {
    thread: OnceLock<JoinHandle<()>>,
    deafness: OnceLock<String>,
}

impl Watcher {
    pub fn is_running(&self) -> bool {
        self.thread.get().is_some_and(|thread| !thread.is_finished())
    }

    /// Why it has to poll, if it does.
    pub fn deafness(&self) -> Option<&str> {
        self.deafness.get().map(String::as_str)
    }
}

/// Returns once the first scan is done.
pub(super) fn start(inventory: &Arc<Inventory>) -> io::Result<()> {
    let (scanned, first_scan) = mpsc::channel();
    let watched = Arc::clone(inventory);
    let thread =
        thread::Builder::new().name("watcher".into()).spawn(move || watch(&watched, scanned))?;
    inventory.watcher.thread.get_or_init(|| thread);
    first_scan.recv().map_err(io::Error::other)
}

fn watch(inventory: &Inventory, scanned: mpsc::Sender<()>) {
    let deaf = |what: &str, error: io::Error| {
        inventory.watcher.deafness.get_or_init(|| format!("cannot listen for {what}: {error}"));
    };
    // libudev's objects may not leave the thread that made them.
    let uevents = udev::MonitorBuilder::new_kernel()
        .and_then(|monitor| monitor.match_subsystem("block")?.listen())
        .map_err(|error| deaf("uevents", error))
        .ok();
    let links = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
        .map_err(|error| deaf("new links", error.into()))
        .ok();

    // Without the folder there are no links, which is no reason not to start.
    drop(fs::create_dir_all(&inventory.link_dir));

    let mut scanned = Some(scanned);
    loop {
        if let Some(links) = &links {
            watch_folder(links, &inventory.link_dir);
            watch_folder(links, Path::new(BY_ID));
        }
        let is_complete = inventory.rescan().unwrap_or_else(|error| {
            tracing::error!("{error}");
            false
        });
        scanned.take().map(|scanned| scanned.send(()));

        let sources = [uevents.as_ref().map(AsFd::as_fd), links.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> =
            sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let must_poll = inventory.watcher.deafness().is_some() || !is_complete;
        let timeout = must_poll.then_some(&FALLBACK_INTERVAL);
        // An interrupted wait is one more hint.
        let _ = poll(&mut sources, timeout);
        uevents.iter().flat_map(|socket| socket.iter()).for_each(drop);
        while links.as_ref().is_some_and(|fd| rustix::io::read(fd, &mut [0; 4096]).is_ok()) {}
    }
}

/// Watches `dir` or, until it exists, the nearest folder above it.
fn watch_folder(inotify: &OwnedFd, dir: &Path) {
    let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MOVE_SELF;
    dir.ancestors().find(|dir| inotify::add_watch(inotify, *dir, events).is_ok());
}
