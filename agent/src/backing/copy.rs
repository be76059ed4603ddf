//! Copies a volume's data into storage that reads as zeros, skipping holes and zeros and bypassing
//! the page cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::{COPY_SAMPLE_BYTES, Error, Progress, Source};
use crate::sys::IoContext;
use crate::sys::direct::{self, BLOCK, Buffer};

const MAX_SAMPLE_TIME: Duration = Duration::from_secs(2);
const CHUNK_BYTES: usize = 4 << 20;
/// Zeros are skipped, but only in pieces this large, to keep an image's extents few.
pub(super) const MIN_HOLE_BYTES: usize = 64 << 10;

/// Where a copy goes.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub file: &'a File,
    /// Whether zeroing a part of it may free that part's space.
    pub is_sparse: bool,
    pub write_error: fn(io::Error) -> Error,
}

/// How long [`copy_data`] would take, judged by copying a little into `sample`, or only reading it.
pub(super) fn estimate_time(
    source: &Source,
    sample: Option<Target<'_>>,
) -> Result<Duration, Error> {
    let (progress, start) = (Progress::default(), Instant::now());
    let is_enough =
        |done| done >= COPY_SAMPLE_BYTES || done > 0 && start.elapsed() > MAX_SAMPLE_TIME;
    let until_enough =
        |_| if is_enough(progress.get().0) { Err(Error::CopyStopped) } else { Ok(()) };
    let sampled = match sample {
        Some(sample) => copy_data(source, sample, &progress, &until_enough),
        None => read_chunks(source, &progress, &until_enough, |_, _| Ok(())),
    };
    match sampled {
        Ok(()) | Err(Error::CopyStopped) => {}
        Err(error) => return Err(error),
    }
    let (done, total) = progress.get();
    Ok(start.elapsed().mul_f64(total as f64 / done.max(1) as f64))
}

/// `before_chunk` is given each chunk's place, and may end the copy with an error.
pub(super) fn copy_data(
    source: &Source,
    target: Target<'_>,
    progress: &Progress,
    before_chunk: &dyn Fn(Range<u64>) -> Result<(), Error>,
) -> Result<(), Error> {
    let to = direct::reopen_direct(target.file, true).doing("open the copy")?;
    let write = |chunk: &[u8], at| write_data(&to, chunk, at).map_err(target.write_error);
    read_chunks(source, progress, before_chunk, write)
}

fn read_chunks(
    source: &Source,
    progress: &Progress,
    before_chunk: &dyn Fn(Range<u64>) -> Result<(), Error>,
    take: impl Fn(&[u8], u64) -> Result<(), Error>,
) -> Result<(), Error> {
    progress.add_to_total(source.data_bytes()?);
    let from = direct::reopen_direct(&source.file, false).doing("open the source")?;
    let mut buffer = Buffer::large(CHUNK_BYTES);
    let mut at = 0;
    while let Some(extent) = source.next_data(at)? {
        at = extent.start - extent.start % BLOCK as u64;
        let end = extent.end.next_multiple_of(BLOCK as u64);
        while at < end {
            let chunk = &mut buffer[..(end - at).min(CHUNK_BYTES as u64) as usize];
            before_chunk(at..at + chunk.len() as u64)?;
            from.read_exact_at(chunk, at).doing("read the source")?;
            take(chunk, at)?;
            at += chunk.len() as u64;
            progress.advance(chunk.len() as u64);
        }
    }
    Ok(())
}

fn write_data(to: &File, chunk: &[u8], at: u64) -> io::Result<()> {
    let is_zero: Vec<_> = chunk.chunks(MIN_HOLE_BYTES).map(direct::is_zero).collect();
    let mut start = 0;
    for run in is_zero.chunk_by(|a, b| a == b) {
        let end = (start + run.len() * MIN_HOLE_BYTES).min(chunk.len());
        if !run[0] {
            to.write_all_at(&chunk[start..end], at + start as u64)?;
        }
        start = end;
    }
    Ok(())
}
