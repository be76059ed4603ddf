//! The mount table. Reading it costs time for every mount on the node, so no usual path does.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::{fs, io};

use super::{Mounted, OpenMount};
use crate::device::{DeviceNode, DeviceNumber};
use crate::sys::{Failure, IoContext};

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub device: DeviceNumber,
    /// What part of the filesystem is mounted.
    pub root: PathBuf,
    pub path: PathBuf,
    pub read_only: bool,
    pub filesystem: String,
}

impl Entry {
    pub fn mounted(&self) -> Mounted {
        if self.filesystem != "devtmpfs" {
            return Mounted::filesystem(self.device);
        }
        let name = self.root.to_str().and_then(|root| root.strip_prefix('/'));
        name.and_then(DeviceNode::named)
            .map_or(Mounted::Foreign, |node| Mounted::Device(node.number))
    }
}

/// Oldest first.
pub fn read() -> Result<Vec<Entry>, Failure> {
    Ok(parse(&fs::read("/proc/self/mountinfo").doing("read the mount table")?))
}

/// The table of another process's mount namespace.
pub fn read_of(pid: u32) -> io::Result<Vec<Entry>> {
    Ok(parse(&fs::read(format!("/proc/{pid}/mountinfo"))?))
}

/// Opens the filesystem on `device` through any mount of it, wherever that is.
pub fn open_any(device: DeviceNumber) -> Result<Option<OpenMount>, Failure> {
    let open = |entry: &Entry| {
        let dir = fs::File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&entry.path);
        OpenMount::if_on_device(dir.ok()?, device).ok()?
    };
    Ok(read()?.iter().filter(|entry| entry.device == device).find_map(open))
}

/// Works on bytes: paths need not be UTF-8.
pub(super) fn parse(table: &[u8]) -> Vec<Entry> {
    table.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<Entry> {
    let mut fields = line.split(|&byte| byte == b' ').skip(2);
    let device = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let (root, path) = (unescape(fields.next()?), unescape(fields.next()?));
    let read_only = fields.next()?.starts_with(b"ro");
    let filesystem = fields.skip_while(|field| *field != b"-").nth(1)?;
    Some(Entry {
        device,
        root,
        path,
        read_only,
        filesystem: String::from_utf8_lossy(filesystem).into(),
    })
}

/// The kernel writes spaces, tabs, newlines and backslashes as `\040` and the like.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_are_read_as_they_are() {
        let table =
            b"9 1 7:3 / /a\\040b\\134\xff ro,noatime shared:1 master:2 - xfs /dev/loop3 rw\nbad\n";
        let expected = Entry {
            device: DeviceNumber { major: 7, minor: 3 },
            root: "/".into(),
            path: OsString::from_vec(b"/a b\\\xff".into()).into(),
            read_only: true,
            filesystem: "xfs".into(),
        };
        assert_eq!(parse(table), [expected]);
    }
}
