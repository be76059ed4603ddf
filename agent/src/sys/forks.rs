//! Keeps an exclusive open of a device from overlapping with a fork.
//!
//! Between fork and exec a child holds a copy of every descriptor. If one of them is an O_EXCL open
//! of a device, the device stays busy after we close ours, and the mkfs or mount that follows
//! fails with EBUSY. A lock would let one stuck device hold up every other, so overlaps are
//! detected and repeated instead.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

static STARTED: AtomicU64 = AtomicU64::new(0);
static FINISHED: AtomicU64 = AtomicU64::new(0);

/// The child has each of `inherited` open under the same number as we do.
pub fn spawn(mut command: Command, inherited: &[BorrowedFd<'_>]) -> io::Result<Child> {
    for fd in inherited.iter().map(|fd| fd.as_raw_fd()) {
        let keep_open = move || {
            // SAFETY: F_SETFD takes a plain number, and the borrow outlasts the fork.
            match unsafe { libc::fcntl(fd, libc::F_SETFD, 0) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(keep_open) };
    }
    STARTED.fetch_add(1, SeqCst);
    #[expect(clippy::disallowed_methods, reason = "this is the one place")]
    let child = command.spawn();
    FINISHED.fetch_add(1, SeqCst);
    child
}

/// Runs `open_and_close` until it succeeds with no fork under way. Fails with EBUSY if the device
/// stays busy.
pub fn open_exclusively(open_and_close: impl Fn() -> io::Result<()>) -> io::Result<()> {
    loop {
        let overlapped = super::retry_while_busy(|| {
            let finished = FINISHED.load(SeqCst);
            open_and_close().map(|()| STARTED.load(SeqCst) != finished)
        })?;
        if !overlapped {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
