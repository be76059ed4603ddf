//! Copies an image's data into another image, skipping holes and bypassing the page cache.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use super::error::write_error;
use super::image;
use crate::backing::{COPY_SAMPLE_BYTES, Error, Progress};
use crate::sys::direct::{self, BLOCK, Buffer};
use crate::sys::{IoContext, extents};

const MAX_SAMPLE_TIME: Duration = Duration::from_secs(2);
const CHUNK_BYTES: usize = 4 << 20;
/// Zeros are left as holes, but only in pieces this large, to keep the copy's extents few.
const MIN_HOLE_BYTES: usize = 64 << 10;
const FINDING_DATA: &str = "find the data in an image";

/// How long [`copy_data`] would take, judged by copying a little into a temporary file in `dir`.
pub(super) fn estimate_time(source: &File, dir: &Path) -> Result<Duration, Error> {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
    let sample = options.open(dir).map_err(|error| write_error(error, 0))?;
    let (progress, start) = (Progress::default(), Instant::now());
    image::resize(&sample, source.metadata().doing("examine the source")?.len(), false)?;
    let is_enough =
        |done| done >= COPY_SAMPLE_BYTES || done > 0 && start.elapsed() > MAX_SAMPLE_TIME;
    let until_enough =
        |_| if is_enough(progress.get().0) { Err(Error::CopyStopped) } else { Ok(()) };
    match copy_data(source, &sample, &progress, &until_enough) {
        Ok(()) | Err(Error::CopyStopped) => {}
        Err(error) => return Err(error),
    }
    let (done, total) = progress.get();
    Ok(start.elapsed().mul_f64(total as f64 / done.max(1) as f64))
}

/// `before_chunk` is given each chunk's length, and may end the copy with an error.
pub(super) fn copy_data(
    source: &File,
    target: &File,
    progress: &Progress,
    before_chunk: &dyn Fn(u64) -> Result<(), Error>,
) -> Result<(), Error> {
    progress.set_total(extents::data_bytes(source).doing(FINDING_DATA)?);
    let from = direct::reopen_direct(source, false).doing("open the source")?;
    let to = direct::reopen_direct(target, true).doing("open the copy")?;
    let mut buffer = Buffer::large(CHUNK_BYTES);
    let mut at = 0;
    while let Some(extent) = extents::next(source, at).doing(FINDING_DATA)? {
        at = extent.start - extent.start % BLOCK as u64;
        let end = extent.end.next_multiple_of(BLOCK as u64);
        while at < end {
            let chunk = &mut buffer[..(end - at).min(CHUNK_BYTES as u64) as usize];
            before_chunk(chunk.len() as u64)?;
            from.read_exact_at(chunk, at).doing("read the source")?;
            write_data(&to, chunk, at)?;
            at += chunk.len() as u64;
            progress.advance(chunk.len() as u64);
        }
    }
    Ok(())
}

fn write_data(to: &File, chunk: &[u8], at: u64) -> Result<(), Error> {
    let is_zero: Vec<_> = chunk.chunks(MIN_HOLE_BYTES).map(direct::is_zero).collect();
    let mut start = 0;
    for run in is_zero.chunk_by(|a, b| a == b) {
        let end = (start + run.len() * MIN_HOLE_BYTES).min(chunk.len());
        if !run[0] {
            let written = to.write_all_at(&chunk[start..end], at + start as u64);
            written.map_err(|error| write_error(error, 0))?;
        }
        start = end;
    }
    Ok(())
}
