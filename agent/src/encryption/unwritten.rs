//! Tells which sectors inside a new LUKS volume nobody has written.
//!
//! They decrypt to noise, and so does random data that someone has put there. But the ciphertext of
//! an unwritten sector is still zeros.

use std::fs::File;
use std::io;

use crate::filesystem::{DirectFile, Mask};
use crate::sys::direct::is_zero;

const SECTOR: usize = 512;

pub struct Unwritten {
    ciphertext: File,
    direct: DirectFile,
    data_offset: u64,
}

impl Unwritten {
    /// `ciphertext` is the device with the header, or the image behind that.
    pub fn new(ciphertext: File, data_offset: u64) -> io::Result<Self> {
        Ok(Self { direct: DirectFile::reader(&ciphertext)?, ciphertext, data_offset })
    }
}

impl Mask for Unwritten {
    fn apply(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let stored = self.direct.read(self.data_offset + offset, bytes.len())?;
        let sectors = bytes.chunks_mut(SECTOR).zip(stored.chunks(SECTOR));
        sectors.filter(|(_, stored)| is_zero(stored)).for_each(|(sector, _)| sector.fill(0));
        Ok(())
    }

    fn image(&self) -> Option<(&File, u64)> {
        Some((&self.ciphertext, self.data_offset))
    }
}
