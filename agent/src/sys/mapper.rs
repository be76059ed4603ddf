//! The device-mapper ioctls that find and remove a device. LVM and cryptsetup do the rest.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use linux_raw_sys::ioctl::{DM_DEV_REMOVE, DM_DEV_STATUS};

use super::{if_exists, ioctl};

const NAME_BYTES: usize = 128;

/// `struct dm_ioctl`.
#[repr(C)]
struct Header {
    version: [u32; 3],
    data_size: u32,
    /// From `data_start` to `padding`.
    unused: [u32; 6],
    device: u64,
    name: [u8; NAME_BYTES],
    uuid_and_data: [u8; 136],
}

// An ioctl's number holds the size of its argument.
const _: () = assert!(size_of::<Header>() as u32 == (DM_DEV_STATUS >> 16) & 0x1FFF);

/// The device's number, as `stat` gives it. `None` if there is no device of that name.
pub fn find(name: &str) -> io::Result<Option<u64>> {
    Ok(call(DM_DEV_STATUS, name)?.map(|header| header.device))
}

/// Fails with EBUSY if the device is open.
pub fn remove(name: &str) -> io::Result<()> {
    call(DM_DEV_REMOVE, name).map(drop)
}

fn call(request: u32, name: &str) -> io::Result<Option<Header>> {
    // A longer name is no device's, and without the control device there are no devices.
    let control = if_exists(File::open("/dev/mapper/control"))?;
    let Some(control) = control.filter(|_| name.len() < NAME_BYTES) else { return Ok(None) };
    let mut header = Header {
        version: [4, 0, 0],
        data_size: size_of::<Header>() as u32,
        unused: [0; _],
        device: 0,
        name: [0; _],
        uuid_and_data: [0; _],
    };
    header.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: both requests read and write one `dm_ioctl`, and no more than its `data_size`.
    match unsafe { ioctl(control.as_fd(), request, &raw mut header) } {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => Ok(None),
        result => result.map(|_| Some(header)),
    }
}
