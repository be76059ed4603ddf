//! The loop ioctls that the loopdev crate lacks.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LO_FLAGS_READ_ONLY, LOOP_CONFIGURE, LOOP_CTL_REMOVE,
    LOOP_GET_STATUS64, LOOP_SET_DIRECT_IO, LOOP_SET_STATUS64, loop_config, loop_info64,
};

use super::ioctl;

/// What the kernel says of an attached loop device.
pub struct Status(loop_info64);

impl Status {
    /// The backing file's device and inode, as `stat` gives them.
    pub fn backing(&self) -> (u64, u64) {
        (self.0.lo_device, self.0.lo_inode)
    }

    /// The backing file's own device number, if it is a device.
    pub fn backing_device(&self) -> u64 {
        self.0.lo_rdevice
    }

    /// The text given to [`configure`].
    pub fn tag(&self) -> String {
        let name = self.0.lo_file_name.split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(name).into_owned()
    }
}

/// `None` if nothing is attached.
pub fn status(device: &File) -> io::Result<Option<Status>> {
    let mut info = zeroed_config().info;
    // SAFETY: LOOP_GET_STATUS64 writes one `loop_info64`.
    match unsafe { ioctl(device.as_fd(), LOOP_GET_STATUS64, &raw mut info) } {
        Ok(_) => Ok(Some(Status(info))),
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => Ok(None),
        Err(error) => Err(error),
    }
}

/// [`status`] examines the backing file, which fails once that file's filesystem has shut down or lost
/// its server.
pub fn is_backing_dead(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::ESTALE | libc::ENOTCONN))
}

pub struct Settings {
    pub sector_size: u32,
    pub read_only: bool,
    /// The kernel falls back to cached I/O if direct I/O will not work.
    pub direct_io: bool,
    pub tag: String,
}

/// Attaches `backing` in one step.
pub fn configure(device: &File, backing: &File, settings: &Settings) -> io::Result<()> {
    let &Settings { sector_size, read_only, direct_io, ref tag } = settings;
    let mut config = zeroed_config();
    config.fd = backing.as_raw_fd().cast_unsigned();
    config.block_size = sector_size;
    if direct_io {
        config.info.lo_flags |= LO_FLAGS_DIRECT_IO as u32;
    }
    if read_only {
        config.info.lo_flags |= LO_FLAGS_READ_ONLY as u32;
    }
    config.info.lo_file_name[..tag.len()].copy_from_slice(tag.as_bytes());
    // SAFETY: LOOP_CONFIGURE reads one `loop_config`, whose descriptor `backing` keeps open.
    unsafe { ioctl(device.as_fd(), LOOP_CONFIGURE, &raw mut config) }.map(drop)
}

/// Makes an attached device go through the page cache. Requests under way are not disturbed.
pub fn stop_direct_io(device: &File) -> io::Result<()> {
    // SAFETY: LOOP_SET_DIRECT_IO takes a plain number, here zero.
    unsafe { ioctl(device.as_fd(), LOOP_SET_DIRECT_IO, ptr::null_mut::<()>()) }.map(drop)
}

/// Takes back a detach that the kernel put off until the device's last close.
pub fn cancel_detach(device: &File, status: &Status) -> io::Result<()> {
    let mut info = status.0;
    if info.lo_flags & LO_FLAGS_AUTOCLEAR as u32 == 0 {
        return Ok(());
    }
    info.lo_flags &= !(LO_FLAGS_AUTOCLEAR as u32);
    // SAFETY: LOOP_SET_STATUS64 reads one `loop_info64`.
    unsafe { ioctl(device.as_fd(), LOOP_SET_STATUS64, &raw mut info) }.map(drop)
}

/// Removes `/dev/loop<index>`. Fails with EBUSY if it is attached or open.
pub fn remove(index: u32) -> io::Result<()> {
    let control = File::open("/dev/loop-control")?;
    let index = ptr::without_provenance_mut::<()>(index as usize);
    // SAFETY: LOOP_CTL_REMOVE takes a plain number.
    unsafe { ioctl(control.as_fd(), LOOP_CTL_REMOVE, index) }.map(drop)
}

fn zeroed_config() -> loop_config {
    // SAFETY: the struct holds only integers and arrays of them.
    unsafe { std::mem::zeroed() }
}
