//! Writes a new LUKS2 header, so that a retry can finish the job wherever it stops.
//!
//! `cryptsetup luksFormat` would first fill 16 MiB with noise, which no retry could tell from data.
//! So it formats a file in memory, and only the blocks in use are copied. Until the last write, the
//! device's first block holds the header marker:
//!
//! | Offset | Field |
//! |---|---|
//! | 0 | `blockagent-luks1` |
//! | 16 | the CRC-32C of each 512 bytes that are about to be written from byte 4096, little-endian |
//! | 4092 | CRC-32C of all before it, little-endian |

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use blockagent_proto::LUKS_HEADER_BYTES;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Error, LuksDevice, Passphrase};
use crate::crash;
use crate::filesystem::{self, CRC32C, DirectFile, Mask, ProvenEmpty};
use crate::sys::IoContext;
use crate::sys::direct::{BLOCK, Buffer};

const MAGIC: &[u8; 16] = b"blockagent-luks1";
const SECTOR: usize = 512;
/// Both copies of the header, and one keyslot for a key of 512 bits.
const USED_BYTES: usize = 284 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct HeaderMarker {
    checksums: Vec<u32>,
}

impl HeaderMarker {
    fn encode(&self) -> Buffer {
        let checksums = self.checksums.iter().flat_map(|it| it.to_le_bytes());
        let fields: Vec<_> = MAGIC.iter().copied().chain(checksums).collect();
        let mut block = Buffer::new(BLOCK);
        block[..fields.len()].copy_from_slice(&fields);
        let checksum = CRC32C.checksum(&block[..BLOCK - 4]);
        block[BLOCK - 4..].copy_from_slice(&checksum.to_le_bytes());
        block
    }

    /// `None` unless it is intact.
    pub(super) fn decode(block: &[u8]) -> Option<Self> {
        let (checksums, _) = block.strip_prefix(MAGIC)?.as_chunks();
        let checksums = checksums.iter().take((USED_BYTES - BLOCK) / SECTOR);
        let marker = Self { checksums: checksums.copied().map(u32::from_le_bytes).collect() };
        (*marker.encode() == *block).then_some(marker)
    }
}

/// Hides the marker, and the sectors that hold just what it announced.
impl Mask for HeaderMarker {
    fn apply(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        for (sector, at) in bytes.chunks_mut(SECTOR).zip((offset as usize..).step_by(SECTOR)) {
            let is_announced = |after_marker| {
                self.checksums
                    .get(after_marker / SECTOR)
                    .is_some_and(|it| *it == CRC32C.checksum(sector))
            };
            if at.checked_sub(BLOCK).is_none_or(is_announced) {
                sector.fill(0);
            }
        }
        Ok(())
    }
}

/// `is_retry` says that the device has a header marker.
pub fn write_header(
    luks: &LuksDevice<'_>,
    proof: ProvenEmpty,
    is_retry: bool,
    passphrase: &Passphrase,
) -> Result<(), Error> {
    let (first, rest) = make_header(luks, passphrase)?;
    filesystem::clear_for_header(luks.device, &proof, LUKS_HEADER_BYTES)?;
    let marker =
        HeaderMarker { checksums: rest.chunks(SECTOR).map(|it| CRC32C.checksum(it)).collect() };
    let write = || {
        let direct = DirectFile::writer(&luks.device.file)?;
        let write_durably =
            |offset, bytes: &Buffer| direct.write(offset, bytes).and_then(|()| direct.flush());
        if is_retry {
            // A marker covers only its own header, so the last one's debris must go first.
            write_durably(BLOCK as u64, &Buffer::new(rest.len()))?;
            crash::point("luks.debris_zeroed");
        }
        write_durably(0, &marker.encode())?;
        crash::point("luks.marked");
        write_durably(BLOCK as u64, &rest)?;
        crash::point("luks.keyslot_written");
        write_durably(0, &first)
    };
    write().doing(format_args!("write a LUKS header to {}", luks.device.node))?;
    crash::point("luks.header_written");
    Ok(())
}

/// The header's first block, and the rest that is in use.
fn make_header(luks: &LuksDevice<'_>, passphrase: &Passphrase) -> Result<(Buffer, Buffer), Error> {
    let making = "make a LUKS header in memory";
    let _memory = LuksDevice::take_memory_to_format()?;
    let file = File::from(memfd_create("luks-header", MemfdFlags::CLOEXEC).doing(making)?);
    file.set_len(LUKS_HEADER_BYTES + (1 << 20)).doing(making)?;
    luks.format(&file, passphrase)?;
    let (mut first, mut rest) = (Buffer::new(BLOCK), Buffer::new(USED_BYTES - BLOCK));
    file.read_exact_at(&mut first, 0).doing(making)?;
    file.read_exact_at(&mut rest, BLOCK as u64).doing(making)?;
    Ok((first, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_counts_only_whole_and_hides_only_what_it_announced() {
        let checksums = vec![CRC32C.checksum(&[7; SECTOR]); (USED_BYTES - BLOCK) / SECTOR];
        let marker = HeaderMarker { checksums };
        let mut block = marker.encode();
        assert_eq!(HeaderMarker::decode(&block).as_ref(), Some(&marker));
        assert_eq!(HeaderMarker::decode(&block[..SECTOR]), None);
        block[100] ^= 1;
        assert_eq!(HeaderMarker::decode(&block), None);

        let mut bytes = vec![7; USED_BYTES + SECTOR];
        bytes[2 * BLOCK] = 8;
        marker.apply(0, &mut bytes).unwrap();
        let kept = (0..bytes.len()).step_by(SECTOR).filter(|&at| bytes[at] != 0);
        assert_eq!(Vec::from_iter(kept), [2 * BLOCK, USED_BYTES]);
    }
}
