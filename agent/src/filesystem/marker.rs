//! The block near a disk's end that says "a format with this UUID began here", so that any node can
//! finish it.
//!
//! | Offset | Field |
//! |---|---|
//! | 0 | `blockagent-mkfs1` |
//! | 16 | the block's own offset, u64 little-endian |
//! | 24 | the UUID |
//! | 40 | the filesystem's name, padded with zeros to 8 bytes |
//! | 48 | zeros |
//! | 4092 | CRC-32C of all before it, little-endian |

use std::io;

use uuid::Uuid;

use super::direct_file::{DirectFile, block_of};
use super::{CRC32C, Filesystem, Intent, MIB, field};
use crate::crash;
use crate::device::BlockDevice;
use crate::sys::direct::{BLOCK, Buffer};
use crate::sys::{Failure, IoContext};

const MAGIC: &[u8; 16] = b"blockagent-mkfs1";

/// Both mkfs programs zero the very end of a device.
pub(super) fn offset(size: u64) -> u64 {
    block_of(size.saturating_sub(3 * MIB))
}

/// `None` unless the marker is there and intact.
pub(super) fn read(direct: &DirectFile) -> io::Result<Option<Intent>> {
    let offset = offset(direct.size);
    Ok(decode(&direct.block(offset)?, offset))
}

pub fn write(device: &BlockDevice, intent: Intent) -> Result<(), Failure> {
    let write = || {
        let direct = DirectFile::writer(&device.file)?;
        direct.write(offset(direct.size), &encode(intent, offset(direct.size)))?;
        direct.flush()
    };
    write().doing(format_args!("mark {} as being formatted", device.node))?;
    crash::point("marker.written");
    Ok(())
}

/// Erases the marker only if it is intact, since mkfs may have put live metadata in its place.
pub fn erase(device: &BlockDevice) -> Result<(), Failure> {
    let erase = || {
        if read(&DirectFile::reader(&device.file)?)?.is_some() {
            let direct = DirectFile::writer(&device.file)?;
            direct.zero(offset(direct.size), BLOCK)?;
            direct.flush()?;
            crash::point("marker.erased");
        }
        io::Result::Ok(())
    };
    erase().doing(format_args!("clear the format marker of {}", device.node))
}

pub(super) fn encode(intent: Intent, offset: u64) -> Buffer {
    let name = intent.filesystem.name().as_bytes();
    let fields = [MAGIC.as_slice(), &offset.to_le_bytes(), intent.uuid.as_bytes(), name].concat();
    let mut block = Buffer::new(BLOCK);
    block[..fields.len()].copy_from_slice(&fields);
    let checksum = CRC32C.checksum(&block[..BLOCK - 4]);
    block[BLOCK - 4..].copy_from_slice(&checksum.to_le_bytes());
    block
}

pub(super) fn decode(block: &[u8], offset: u64) -> Option<Intent> {
    let fields = block.get(..48).filter(|fields| fields.starts_with(MAGIC))?;
    let filesystem = Filesystem::named(str::from_utf8(&fields[40..]).ok()?.trim_end_matches('\0'))?;
    let intent = Intent { filesystem, uuid: Uuid::from_bytes(field(fields, 24)) };
    (*encode(intent, offset) == *block).then_some(intent)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filesystem::xfs::XFS;

    #[test]
    fn a_marker_counts_only_whole_and_in_its_own_place() {
        let intent = Intent { filesystem: XFS, uuid: Uuid::from_u128(7) };
        let mut block = encode(intent, 8192);
        assert_eq!(decode(&block, 8192), Some(intent));
        assert_eq!(decode(&block, 4096), None);
        assert_eq!(decode(&block[..512], 8192), None);
        block[2000] = 1;
        assert_eq!(decode(&block, 8192), None);
    }
}
