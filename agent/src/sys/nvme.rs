//! NVMe admin commands that only read.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use linux_raw_sys::ioctl::NVME_IOCTL_ADMIN_CMD;

use super::direct::Buffer;
use super::ioctl;

pub const PAGE_BYTES: usize = 4096;

/// `struct nvme_passthru_cmd`.
#[repr(C)]
#[derive(Default)]
struct Command {
    opcode: u8,
    _flags: [u8; 3],
    namespace: u32,
    _unused: [u64; 2],
    address: u64,
    _metadata_len: u32,
    data_len: u32,
    dword10: u32,
    _more_dwords: [u32; 5],
    _timeout_ms: u32,
    _result: u32,
}

const _: () = assert!(size_of::<Command>() == 72);

pub fn identify_controller(device: &File) -> io::Result<Buffer> {
    read_page(device, 0x06, 0, 1, PAGE_BYTES)
}

/// The command is the one that AWS's tools send. It asks for a word more than a page.
pub fn ebs_statistics(device: &File) -> io::Result<Buffer> {
    read_page(device, 0x02, 1, 0x0400_00D0, PAGE_BYTES + 4)
}

fn read_page(
    device: &File,
    opcode: u8,
    namespace: u32,
    dword10: u32,
    len: usize,
) -> io::Result<Buffer> {
    let mut page = Buffer::new(len);
    let address = page.as_mut_ptr().expose_provenance() as u64;
    let data_len = len as u32;
    let mut command =
        Command { opcode, namespace, address, data_len, dword10, ..Command::default() };
    // SAFETY: the ioctl updates one command, and writes at most `data_len` bytes at `address`.
    match unsafe { ioctl(device.as_fd(), NVME_IOCTL_ADMIN_CMD, &raw mut command) }? {
        0 => Ok(page),
        status => Err(io::Error::other(format!("the controller answered with status {status:#x}"))),
    }
}
