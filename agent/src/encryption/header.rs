//! Reads what the agent needs of a LUKS1 or LUKS2 header. cryptsetup checks the rest.
//!
//! LUKS2 keeps two copies, each a binary part of 4 KiB and then JSON. The binary part's `subsystem`
//! says that the agent wrote the header, and holds the format intent.

use std::collections::HashMap;
use std::io;
use std::num::NonZero;

use serde::Deserialize;
use serde::de::IgnoredAny;
use sha2::{Digest, Sha256, Sha512};

use super::HeaderMarker;
use crate::filesystem::DirectFile;
use crate::sys::direct::BLOCK;

/// The subsystem until the first mount or writable publish: the inside may still be formatted.
pub(super) const NEW_SUBSYSTEM: &str = "blockagent-new";
pub(super) const SUBSYSTEM: &str = "blockagent";

const PRIMARY_MAGIC: &[u8] = b"LUKS\xba\xbe";
const SECONDARY_MAGIC: &[u8] = b"SKUL\xba\xbe";
/// The sizes that a copy may have, and so the places of the second.
const COPY_KIB: [u64; 9] = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096];

#[derive(Debug, PartialEq)]
pub enum Found {
    Header(Header),
    /// The agent was stopped while it wrote a header.
    Marker(HeaderMarker),
    /// How.
    Damaged(&'static str),
    Nothing,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    /// Where the encrypted data starts.
    pub data_offset: u64,
    /// `None` if the data reaches to the device's end.
    pub data_size: Option<u64>,
    pub sector_size: u64,
    /// It needs a dm-integrity device too.
    pub has_integrity: bool,
    /// The most that deriving any keyslot's key takes.
    pub derivation_bytes: u64,
    subsystem: String,
}

impl Header {
    /// Whether it has the format intent.
    pub fn is_new(&self) -> bool {
        self.subsystem == NEW_SUBSYSTEM
    }

    pub fn is_ours(&self) -> bool {
        self.is_new() || self.subsystem == SUBSYSTEM
    }

    /// The size of the inside, on a device of this size.
    pub fn inner_size(&self, device_size: u64) -> u64 {
        let rest = device_size.saturating_sub(self.data_offset);
        self.data_size.unwrap_or(rest - rest % self.sector_size)
    }
}

/// The header that the device starts with. Unlike [`find`], this looks for no remains of one.
pub(super) fn read(device: &DirectFile) -> io::Result<Found> {
    let first = device.block(0)?;
    if !first.starts_with(PRIMARY_MAGIC) || first.len() < BLOCK {
        return Ok(HeaderMarker::decode(&first).map_or(Found::Nothing, Found::Marker));
    }
    if number(&first[6..8]) == 1 {
        let data_offset = number(&first[104..108]) * 512;
        return Ok(Found::Header(Header { data_offset, sector_size: 512, ..Header::default() }));
    }
    // cryptsetup writes the primary first, and mends a copy that is torn from the other.
    for offset in [0].into_iter().chain(COPY_KIB.map(|kib| kib << 10)) {
        if let Some(header) = read_copy(device, offset)? {
            return Ok(Found::Header(header));
        }
    }
    Ok(Found::Damaged("neither of its copies is intact"))
}

pub(super) fn find(device: &DirectFile) -> io::Result<Found> {
    let found = read(device)?;
    for kib in COPY_KIB.iter().filter(|_| found == Found::Nothing) {
        if device.block(kib << 10)?.starts_with(SECONDARY_MAGIC) {
            return Ok(Found::Damaged("only its backup copy is left"));
        }
    }
    Ok(found)
}

fn read_copy(device: &DirectFile, offset: u64) -> io::Result<Option<Header>> {
    let binary = device.block(offset)?;
    let magic = if offset == 0 { PRIMARY_MAGIC } else { SECONDARY_MAGIC };
    let size = binary.get(8..16).filter(|_| binary.starts_with(magic)).map_or(0, number);
    if !COPY_KIB.iter().any(|kib| kib << 10 == size) {
        return Ok(None);
    }
    Ok(parse_copy(&device.read(offset, size as usize)?))
}

fn parse_copy(copy: &[u8]) -> Option<Header> {
    #[derive(Deserialize)]
    struct Metadata {
        keyslots: HashMap<String, Keyslot>,
        segments: HashMap<String, Segment>,
    }
    #[derive(Deserialize)]
    struct Keyslot {
        kdf: Option<Kdf>,
    }
    #[derive(Deserialize)]
    struct Kdf {
        /// In KiB. PBKDF2 has none.
        memory: Option<u32>,
    }
    #[derive(Deserialize)]
    struct Segment {
        offset: String,
        size: String,
        sector_size: Option<NonZero<u64>>,
        integrity: Option<IgnoredAny>,
    }

    let (binary, json) = copy.split_at_checked(BLOCK)?;
    let unsummed = [&copy[..448], &[0; 64], &copy[512..]].concat();
    let checksum = match text(&binary[72..104]) {
        b"sha256" => Sha256::digest(unsummed).to_vec(),
        b"sha512" => Sha512::digest(unsummed).to_vec(),
        _ => return None,
    };
    binary[448..].starts_with(&checksum).then_some(())?;
    let Metadata { keyslots, segments } = serde_json::from_slice(text(json)).ok()?;
    let memory = keyslots.values().filter_map(|slot| slot.kdf.as_ref()?.memory).max();
    let segment = segments.get("0")?;
    Some(Header {
        data_offset: segment.offset.parse().ok()?,
        // There are several while it is being reencrypted.
        data_size: segment.size.parse().ok().filter(|_| segments.len() == 1),
        sector_size: segment.sector_size.map_or(512, NonZero::get),
        has_integrity: segment.integrity.is_some(),
        derivation_bytes: u64::from(memory.unwrap_or(0)) << 10,
        subsystem: String::from_utf8_lossy(text(&binary[208..256])).into(),
    })
}

/// Big-endian.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Up to the zeros that pad it.
fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

#[cfg(test)]
#[path = "header_tests.rs"]
mod tests;
