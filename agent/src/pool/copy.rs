//! Copies one image into another: by reflink, or else its data alone, past the page cache.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::image::classify;
use super::{Draft, Error, Image};
use crate::crash;
use crate::sys::Doing;
use crate::sys::direct::{self, BLOCK, Buffer};

const CHUNK: usize = 4 << 20;
/// Zeros are left as holes, but only in pieces this large, to keep the copy's extents few.
const PIECE: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// Bytes done, and bytes in all.
    pub fn get(&self) -> (u64, u64) {
        let total = self.total.load(Relaxed);
        (self.done.load(Relaxed).min(total), total)
    }
}

impl Draft<'_> {
    /// `may_go_on` is asked between chunks.
    pub fn fill(
        &self,
        source: &Image,
        progress: &Progress,
        may_go_on: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        if self.shares_blocks {
            let cloned = rustix::fs::ioctl_ficlone(&self.image().file, &source.file);
            cloned.map_err(|errno| classify(errno.into(), 0))?;
            crash::point("pool.copying");
            return Ok(());
        }
        progress.total.store(source.data_bytes()?, Relaxed);
        let from = direct::reopen_direct(&source.file, false).doing("open the source")?;
        let to = direct::reopen_direct(&self.image().file, true).doing("open the copy")?;
        let mut buffer = Buffer::large(CHUNK);
        let mut at = 0;
        while let Some(extent) = source.next_extent(at)? {
            at = extent.start - extent.start % BLOCK as u64;
            let end = extent.end.next_multiple_of(BLOCK as u64);
            while at < end {
                let chunk = &mut buffer[..(end - at).min(CHUNK as u64) as usize];
                from.read_exact_at(chunk, at).doing("read the source")?;
                self.write_data(&to, chunk, at)?;
                at += chunk.len() as u64;
                progress.done.fetch_add(chunk.len() as u64, Relaxed);
                crash::point("pool.copying");
                if !may_go_on() {
                    return Err(Error::Stopped);
                }
            }
        }
        Ok(())
    }

    fn write_data(&self, to: &File, chunk: &[u8], at: u64) -> Result<(), Error> {
        if !self.is_preallocated() && self.pool.filesystem_space()?.spare() < chunk.len() as u64 {
            return Err(Error::Full);
        }
        let is_zero: Vec<_> = chunk.chunks(PIECE).map(direct::is_zero).collect();
        let mut start = 0;
        for run in is_zero.chunk_by(|a, b| a == b) {
            let end = (start + run.len() * PIECE).min(chunk.len());
            if !run[0] {
                let written = to.write_all_at(&chunk[start..end], at + start as u64);
                written.map_err(|error| classify(error, 0))?;
            }
            start = end;
        }
        Ok(())
    }
}
