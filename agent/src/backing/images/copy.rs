//! Copies one image into another: by reflink, or else its data alone, past the page cache.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::image::classify;
use super::{Draft, Error, Image};
use crate::crash;
use crate::sys::Doing;
use crate::sys::direct::{self, BLOCK, Buffer};

/// A trial copy ends after this much data or this much time.
pub const TRIAL_BYTES: u64 = 64 << 20;
const TRIAL_TIME: Duration = Duration::from_secs(2);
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
        copy_data(source, self.image(), progress, &|len| {
            crash::point("pool.copying");
            if !may_go_on() {
                return Err(Error::Stopped);
            }
            let lacks_room = !self.is_preallocated() && self.pool.filesystem_space()?.spare() < len;
            if lacks_room { Err(Error::Full) } else { Ok(()) }
        })
    }

    /// How long [`Self::fill`] would take to copy the data, judged by copying a little of it.
    pub fn time_to_copy(&self, source: &Image) -> Result<Duration, Error> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
        let file = options.open(&self.pool.config.dir).map_err(|error| classify(error, 0))?;
        let (trial, progress, start) = (Image { file }, Progress::default(), Instant::now());
        trial.resize(source.file.metadata().doing("examine the source")?.len(), false)?;
        let is_enough = |done| done >= TRIAL_BYTES || done > 0 && start.elapsed() > TRIAL_TIME;
        let until_enough =
            |_| if is_enough(progress.get().0) { Err(Error::Stopped) } else { Ok(()) };
        match copy_data(source, &trial, &progress, &until_enough) {
            Ok(()) | Err(Error::Stopped) => {}
            Err(error) => return Err(error),
        }
        let (done, total) = progress.get();
        Ok(start.elapsed().mul_f64(total as f64 / done.max(1) as f64))
    }
}

/// `before_chunk` is given each chunk's length, and may end the copy with an error.
pub(super) fn copy_data(
    source: &Image,
    target: &Image,
    progress: &Progress,
    before_chunk: &dyn Fn(u64) -> Result<(), Error>,
) -> Result<(), Error> {
    progress.total.store(source.data_bytes()?, Relaxed);
    let from = direct::reopen_direct(&source.file, false).doing("open the source")?;
    let to = direct::reopen_direct(&target.file, true).doing("open the copy")?;
    let mut buffer = Buffer::large(CHUNK);
    let mut at = 0;
    while let Some(extent) = source.next_extent(at)? {
        at = extent.start - extent.start % BLOCK as u64;
        let end = extent.end.next_multiple_of(BLOCK as u64);
        while at < end {
            let chunk = &mut buffer[..(end - at).min(CHUNK as u64) as usize];
            before_chunk(chunk.len() as u64)?;
            from.read_exact_at(chunk, at).doing("read the source")?;
            write_data(&to, chunk, at)?;
            at += chunk.len() as u64;
            progress.done.fetch_add(chunk.len() as u64, Relaxed);
        }
    }
    Ok(())
}

fn write_data(to: &File, chunk: &[u8], at: u64) -> Result<(), Error> {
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
