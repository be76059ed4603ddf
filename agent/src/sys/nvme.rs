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
    _dword11: u32,
    dword12: u32,
    _more_dwords: [u32; 3],
    _timeout_ms: u32,
    _result: u32,
}

const _: () = assert!(size_of::<Command>() == 72);

pub fn identify_controller(device: &File) -> io::Result<Buffer> {
    read_page(device, Command { opcode: 0x06, dword10: 1, ..Command::default() }, PAGE_BYTES)
}

/// The command is the one that AWS's tools send. It asks for a word more than a page.
pub fn ebs_statistics(device: &File) -> io::Result<Buffer> {
    read_statistics(device, 1, 0, PAGE_BYTES + 4)
}

/// One page of the two that instance store's statistics take.
pub fn instance_store_statistics(device: &File, namespace: u32, page: u32) -> io::Result<Buffer> {
    read_statistics(device, namespace, page * PAGE_BYTES as u32, PAGE_BYTES)
}

/// Get Log Page, for Amazon's log 0xD0. The command counts 4-byte words, from zero.
fn read_statistics(device: &File, namespace: u32, offset: u32, len: usize) -> io::Result<Buffer> {
    let dword10 = (len as u32 / 4 - 1) << 16 | 0xD0;
    let command =
        Command { opcode: 0x02, namespace, dword10, dword12: offset, ..Command::default() };
    read_page(device, command, len)
}

fn read_page(device: &File, mut command: Command, len: usize) -> io::Result<Buffer> {
    let mut page = Buffer::new(len);
    command.address = page.as_mut_ptr().expose_provenance() as u64;
    command.data_len = len as u32;
    // SAFETY: the ioctl updates one command, and writes at most `data_len` bytes at `address`.
    match unsafe { ioctl(device.as_fd(), NVME_IOCTL_ADMIN_CMD, &raw mut command) }? {
        0 => Ok(page),
        status => Err(io::Error::other(format!("the controller answered with status {status:#x}"))),
    }
}
