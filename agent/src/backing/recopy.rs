//! Copies parts of a volume again, over what an earlier copy has left there.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::thread;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::copy::{MIN_HOLE_BYTES, Target};
use super::{Error, Source};
use crate::latency::DirtyMap;
use crate::lock;
use crate::sys::IoContext;
use crate::sys::direct::{self, Buffer};

/// Scattered blocks are all latency. One thread would not keep up with one writer.
const THREADS: usize = 8;
const PIECE_BYTES: u64 = 256 << 10;
const PIECES_PER_BATCH: usize = 256;
/// Only a longer range is searched for holes, such as a trim leaves. A search can run far past it.
const MAX_BYTES_TO_READ_BLINDLY: u64 = 4 << 20;

/// `before_batch` is told how many bytes come next, and may end the copy with an error.
pub(super) fn copy_again(
    source: &Source,
    target: Target<'_>,
    dirty: &DirtyMap,
    before_batch: &dyn Fn(u64) -> Result<(), Error>,
) -> Result<(), Error> {
    let from = direct::reopen_direct(&source.file, false).doing("open the source")?;
    let to = direct::reopen_direct(target.file, true).doing("open the copy")?;
    let target = Target { file: &to, ..target };
    let copy = |batch: Vec<Range<u64>>| {
        before_batch(batch.iter().map(|it| it.end - it.start).sum())?;
        copy_batch(&from, target, batch)
    };
    let mut batch = Vec::new();
    for mut rest in dirty.ranges() {
        while !rest.is_empty() {
            let data = first_data(source, &rest)?;
            zero(target, rest.start..data.start).map_err(target.write_error)?;
            rest.start = data.end;
            for piece in pieces(data) {
                batch.push(piece);
                if batch.len() == PIECES_PER_BATCH {
                    copy(std::mem::take(&mut batch))?;
                }
            }
        }
    }
    copy(batch)
}

/// In whole blocks. If there is none, it is empty and at the range's end.
fn first_data(source: &Source, within: &Range<u64>) -> Result<Range<u64>, Error> {
    const BLOCK: u64 = direct::BLOCK as u64;
    if within.end - within.start <= MAX_BYTES_TO_READ_BLINDLY {
        return Ok(within.clone());
    }
    let data = source.next_data(within.start)?.unwrap_or(within.end..within.end);
    let start = data.start - data.start % BLOCK;
    Ok(start.min(within.end)..data.end.next_multiple_of(BLOCK).min(within.end))
}

fn pieces(Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (start..end).step_by(PIECE_BYTES as usize).map(move |at| at..end.min(at + PIECE_BYTES))
}

fn copy_batch(from: &File, target: Target<'_>, batch: Vec<Range<u64>>) -> Result<(), Error> {
    let longest = batch.iter().map(|it| it.end - it.start).max().unwrap_or(0);
    let (threads, waiting) = (batch.len().div_ceil(4).min(THREADS), Mutex::new(batch));
    let work = || {
        let mut buffer = Buffer::new(longest as usize);
        let next = || lock(&waiting).pop();
        while let Some(piece) = next() {
            let bytes = &mut buffer[..(piece.end - piece.start) as usize];
            from.read_exact_at(bytes, piece.start).doing("read the source")?;
            match bytes.len() >= MIN_HOLE_BYTES && direct::is_zero(bytes) {
                true => zero(target, piece),
                false => target.file.write_all_at(bytes, piece.start),
            }
            .map_err(target.write_error)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        // This thread works too, so one that cannot be started only makes it slower.
        let start = |_| thread::Builder::new().name("copy".into()).spawn_scoped(scope, work).ok();
        let others = Vec::from_iter((1..threads).filter_map(start));
        others.into_iter().fold(work(), |result, other| {
            result.and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

/// Makes these bytes read as zeros.
fn zero(target: Target<'_>, bytes: Range<u64>) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let how =
        if target.is_sparse { FallocateFlags::PUNCH_HOLE } else { FallocateFlags::ZERO_RANGE };
    match fallocate(
        target.file,
        how | FallocateFlags::KEEP_SIZE,
        bytes.start,
        bytes.end - bytes.start,
    ) {
        Err(Errno::OPNOTSUPP) => {
            let zeros = Buffer::new(PIECE_BYTES as usize);
            let write = |it: Range<u64>| {
                target.file.write_all_at(&zeros[..(it.end - it.start) as usize], it.start)
            };
            pieces(bytes).try_for_each(write)
        }
        zeroed => Ok(zeroed?),
    }
}
