//! The kernel's interfaces behind safe functions. All of the project's unsafe code is here.

#![allow(unsafe_code)]

pub mod bpf;
pub mod direct;
pub mod extents;
mod failure;
pub mod forks;
pub mod fs;
pub mod heap;
pub mod loops;
pub mod mapper;
pub mod nvme;
pub mod open_files;
pub mod process;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use failure::{Failure, IoContext, if_exists};

/// How long to wait for a device or mount that is briefly busy, as during udev's probe.
pub const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

/// Repeats `attempt` while it fails with EBUSY, for up to [`BUSY_TIMEOUT`]. The kernel sends no
/// event when a device stops being busy, so this polls.
pub fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    // Not by the clock: a machine that stalls keeps the holder from letting go, too.
    let mut paused = Duration::ZERO;
    let mut pause = Duration::from_micros(250);
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && paused < BUSY_TIMEOUT => {
                std::thread::sleep(pause);
                paused += pause;
                pause = (pause * 2).min(Duration::from_millis(50));
            }
            result => return result,
        }
    }
}

pub fn is_busy(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ResourceBusy
}

/// A short file of sysfs or procfs, without its padding. The kernel gives those whole in one read,
/// and their size says nothing.
pub fn read_attribute(path: impl AsRef<Path>) -> io::Result<String> {
    read_whole(File::open(path)?)
}

/// As [`read_attribute`], for one that is open.
pub fn read_whole(mut attribute: File) -> io::Result<String> {
    let mut bytes = [0; 4096];
    let len = attribute.read(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes[..len]).trim().to_owned())
}

/// Major and minor.
pub fn kernel_version() -> (u32, u32) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// A path that leads to whatever `fd` is open on, however it was renamed or covered since.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// # Safety
///
/// `argument` must be what `request` expects: a plain number, or a pointer to a live value of the
/// right layout that is writable if the kernel writes to it.
unsafe fn ioctl<T>(fd: BorrowedFd<'_>, request: u32, argument: *mut T) -> io::Result<u32> {
    // SAFETY: the descriptor is borrowed, so it is open, and the caller vouches for the argument.
    let result = unsafe { libc::ioctl(fd.as_raw_fd(), request as _, argument) };
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_does_not_use_up_the_timeout_for_a_busy_device() {
        let mut attempts = 0;
        let result = retry_while_busy(|| {
            attempts += 1;
            if attempts > 1 {
                return Ok(());
            }
            std::thread::sleep(BUSY_TIMEOUT);
            Err(io::ErrorKind::ResourceBusy.into())
        });
        result.unwrap();
        assert_eq!(attempts, 2);
    }
}
