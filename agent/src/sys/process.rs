//! What the process was started with.

use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::thread::{CapabilitySet, capabilities};

/// The socket that systemd passed, if any. Only the first call can return it.
pub fn activated_socket() -> io::Result<Option<UnixListener>> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let fd = sd_notify::listen_fds()?.next().filter(|_| !TAKEN.swap(true, Ordering::SeqCst));
    // SAFETY: systemd hands this descriptor to us alone, and `TAKEN` gives it a single owner.
    Ok(fd.map(|fd| unsafe { UnixListener::from_raw_fd(fd) }))
}

pub fn has_capability(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}
