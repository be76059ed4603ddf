//! Reads a physical volume's label straight from its disk.
//!
//! That tells whose a disk is, and whether its volume group has changed, without running `lvm`.
//! The layouts are in LVM's `lib/label/label.h` and `lib/format_text/layout.h`.

use std::io;
use std::os::unix::fs::FileExt;

use crate::device::BlockDevice;
use crate::sys::direct::{self, BLOCK, Buffer, is_zero};
use crate::sys::{Failure, IoContext};

const SECTOR: usize = 512;
const METADATA_MAGIC: &[u8] = b" LVM2 x[5A%r0N*>";
/// Where a metadata area's header has the offset, size and checksum of the committed metadata.
const COMMITTED: std::ops::Range<usize> = 40..60;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// Without its hyphens.
    pub pv_uuid: String,
    /// The name of its volume group. `None` if it has no copy of any group's metadata.
    pub group: Option<String>,
    /// Changes with each change to the group.
    revision: Vec<u8>,
}

impl Label {
    /// `None` if the device has no label.
    pub fn read(device: &BlockDevice) -> Result<Option<Self>, Failure> {
        let read = || {
            let file = direct::reopen_direct(&device.file, false)?;
            Self::parse(|offset| {
                let (mut block, within) = (Buffer::new(BLOCK), offset as usize % BLOCK);
                file.read_exact_at(&mut block, offset - within as u64)?;
                Ok(block[within..].to_vec())
            })
        };
        read().doing(format_args!("read {}", device.node))
    }

    #[cfg(test)]
    pub fn example(pv_uuid: &str, group: &str) -> Self {
        Self { pv_uuid: pv_uuid.into(), group: Some(group.into()), revision: Vec::new() }
    }

    /// `read` gives the bytes from an offset to the end of its block.
    fn parse(read: impl Fn(u64) -> io::Result<Vec<u8>>) -> io::Result<Option<Self>> {
        let Some((pv_uuid, area)) = read(0)?.chunks(SECTOR).take(4).find_map(parse_label) else {
            return Ok(None);
        };
        let mut label = Self { pv_uuid, group: None, revision: Vec::new() };
        let Some(area) = area else { return Ok(Some(label)) };
        let header = read(area)?;
        if let Some(committed) = header.get(COMMITTED).filter(|_| is_metadata_header(&header))
            && let Some(offset @ 1..) = number(committed, 0)
        {
            // The metadata is text, which starts with the group's name.
            let text = read(area.saturating_add(offset))?;
            let name = text.split(|&byte| byte == b' ').next().unwrap_or_default();
            label.group = Some(String::from_utf8_lossy(&name[..name.len().min(128)]).into());
            label.revision = committed.into();
        }
        Ok(Some(label))
    }
}

/// pvcreate writes the header of an empty metadata area first, one page into the disk, and then the
/// label. This zeroes such a header, if there is one.
pub fn erase_empty_metadata_header(device: &BlockDevice) -> Result<(), Failure> {
    let erase = || {
        let (mut block, offset) = (Buffer::new(BLOCK), rustix::param::page_size() as u64);
        direct::reopen_direct(&device.file, false)?.read_exact_at(&mut block, offset)?;
        if is_metadata_header(&block) && is_zero(&block[COMMITTED.start..]) {
            let file = direct::reopen_direct(&device.file, true)?;
            file.write_all_at(&Buffer::new(BLOCK), offset)?;
            file.sync_all()?;
        }
        io::Result::Ok(())
    };
    erase().doing(format_args!("clear an unfinished LVM label from {}", device.node))
}

/// The UUID, and the offset of the first metadata area.
fn parse_label(sector: &[u8]) -> Option<(String, Option<u64>)> {
    (sector.starts_with(b"LABELONE") && sector.get(24..32)? == b"LVM2 001").then_some(())?;
    let header = sector.get((number(sector, 20)? as u32 as usize)..)?;
    let uuid = String::from_utf8_lossy(header.get(..32)?).into();
    // Two lists of an offset and a size, each ended by a zero: data areas, then metadata areas.
    let offsets = header.get(40..)?.chunks(16).map_while(|area| number(area, 0));
    Some((uuid, offsets.skip_while(|&offset| offset != 0).nth(1).filter(|&offset| offset != 0)))
}

fn is_metadata_header(bytes: &[u8]) -> bool {
    bytes.get(4..20) == Some(METADATA_MAGIC)
}

fn number(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(bytes.get(at..at + 8)?.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UUID: &str = "0123456789abcdef0123456789abcdef";

    /// As pvcreate and then vgcreate leave it, but for the checksums.
    fn disk() -> Vec<u8> {
        let mut disk = vec![0; 3 * BLOCK];
        let fields: [(usize, &[u8]); 9] = [
            (512, b"LABELONE"),
            (532, &[32]),
            (536, b"LVM2 001"),
            (544, UUID.as_bytes()),
            (584, &(16u64 << 20).to_le_bytes()),
            (616, &4096u64.to_le_bytes()),
            (4100, METADATA_MAGIC),
            (4136, &4608u64.to_le_bytes()),
            (8704, b"my-vg {\nid = "),
        ];
        for (at, bytes) in fields {
            disk[at..at + bytes.len()].copy_from_slice(bytes);
        }
        disk
    }

    fn parse(disk: &[u8]) -> io::Result<Option<Label>> {
        Label::parse(|at| {
            let rest = disk.get(at as usize..).ok_or(io::ErrorKind::UnexpectedEof)?;
            Ok(rest[..rest.len().min(BLOCK - at as usize % BLOCK)].to_vec())
        })
    }

    #[test]
    fn a_label_names_its_disk_and_group_and_changes_with_each_commit() {
        let mut disk = disk();
        let label = parse(&disk).unwrap().unwrap();
        assert_eq!((label.pv_uuid.as_str(), label.group.as_deref()), (UUID, Some("my-vg")));
        disk[4152] = 1;
        assert_ne!(parse(&disk).unwrap().unwrap(), label);
        disk[4136..4160].fill(0);
        assert_eq!(parse(&disk).unwrap().unwrap().group, None);
        assert_eq!(parse(&[0; BLOCK]).unwrap(), None);
    }

    proptest! {
        #![proptest_config(crate::property::seeded())]

        #[test]
        fn damage_to_the_offsets_never_changes_the_uuid_or_panics(
            damage in prop::collection::vec((prop_oneof![576..660usize, 4096..4160usize], any::<u8>()), 1..9),
        ) {
            let mut disk = disk();
            damage.into_iter().for_each(|(at, byte)| disk[at] = byte);
            if let Ok(label) = parse(&disk) {
                prop_assert_eq!(label.unwrap().pv_uuid, UUID);
            }
        }
    }
}
