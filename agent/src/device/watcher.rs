//! The thread that listens for uevents and new links.
//!
//! It listens to the kernel rather than to udevd, which may be stalled or absent. Events are only
//! hints: every wake-up ends in a rescan, so those lost to an overflow do no harm.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// Used only where uevents or inotify are unavailable, and after a scan that was not complete.
const FALLBACK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

#[derive(Default)]
pub struct Watcher {
    thread: OnceLock<JoinHandle<()>>,
    polling_reason: Arc<OnceLock<String>>,
}

impl Watcher {
    /// Calls `rescan` now, and after each block uevent or change in `link_dirs`. It must return
    /// whether its scan was complete. This returns once the first scan is done.
    pub(super) fn start(
        &self,
        link_dirs: Vec<PathBuf>,
        rescan: impl Fn() -> bool + Send + 'static,
    ) -> io::Result<()> {
        let (scanned, first_scan) = mpsc::channel();
        let polling_reason = Arc::clone(&self.polling_reason);
        let run = move || watch(&link_dirs, &polling_reason, rescan, scanned);
        let thread = thread::Builder::new().name("watcher".into()).spawn(run)?;
        self.thread.get_or_init(|| thread);
        first_scan.recv().map_err(io::Error::other)
    }

    pub fn is_running(&self) -> bool {
        self.thread.get().is_some_and(|thread| !thread.is_finished())
    }

    /// Why it has to poll instead of waiting for events, if it does.
    pub fn polling_reason(&self) -> Option<&str> {
        self.polling_reason.get().map(String::as_str)
    }
}

fn watch(
    link_dirs: &[PathBuf],
    polling_reason: &OnceLock<String>,
    rescan: impl Fn() -> bool,
    scanned: mpsc::Sender<()>,
) {
    let fall_back_to_polling = |what: &str, error: io::Error| {
        polling_reason.get_or_init(|| format!("cannot listen for {what}: {error}"));
    };
    // libudev's objects may not leave the thread that made them.
    let uevents = udev::MonitorBuilder::new_kernel()
        .and_then(|monitor| monitor.match_subsystem("block")?.listen())
        .map_err(|error| fall_back_to_polling("uevents", error))
        .ok();
    let links = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
        .map_err(|error| fall_back_to_polling("new links", error.into()))
        .ok();

    let mut scanned = Some(scanned);
    loop {
        if let Some(links) = &links {
            link_dirs.iter().for_each(|dir| watch_folder(links, dir));
        }
        let is_complete = rescan();
        scanned.take().map(|scanned| scanned.send(()));

        let sources = [uevents.as_ref().map(AsFd::as_fd), links.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> =
            sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let must_poll = polling_reason.get().is_some() || !is_complete;
        let timeout = must_poll.then_some(&FALLBACK_INTERVAL);
        // An interrupted wait only causes one more scan.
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
