//! Shares an image's blocks with its copy, in pieces. The kernel blocks the image's writers for the
//! whole of a call, and that takes about 10 µs for each extent.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::fstatvfs;

use super::error::write_error;
use crate::backing::Error;
use crate::sys::{self, IoContext, extents};

const EXTENTS_PER_PIECE: usize = 256;
/// After a piece that took this long, the writes that it held up get their turn.
const SLOW_PIECE: Duration = Duration::from_millis(1);

pub(super) fn is_one_piece(image: &File) -> bool {
    let whole = image.metadata().map(|it| 0..it.len());
    whole.is_ok_and(|whole| first_piece(image, whole.clone()).is_ok_and(|piece| piece == whole))
}

pub(super) fn clone_ranges(
    from: &File,
    to: &File,
    ranges: impl Iterator<Item = Range<u64>>,
    may_continue: &dyn Fn() -> bool,
) -> Result<(), Error> {
    let block = fstatvfs(from).doing("examine the pool")?.f_frsize;
    let size = from.metadata().doing("examine an image")?.len();
    for Range { start, end } in ranges {
        let mut rest = start - start % block..end.next_multiple_of(block).min(size);
        while !rest.is_empty() {
            if !may_continue() {
                return Err(Error::CopyStopped);
            }
            let piece = match rest.end - rest.start <= EXTENTS_PER_PIECE as u64 * block {
                true => rest.clone(),
                false => first_piece(from, rest.clone()).doing("map an image")?,
            };
            rest.start = piece.end;
            let began = Instant::now();
            sys::fs::clone_range(to, from, piece).map_err(|error| write_error(error, 0))?;
            if !rest.is_empty() && began.elapsed() > SLOW_PIECE {
                thread::sleep(SLOW_PIECE / 2);
            }
        }
    }
    Ok(())
}

/// A filesystem that has no extent maps gives all of it.
fn first_piece(image: &File, bytes: Range<u64>) -> io::Result<Range<u64>> {
    let map = match extents::map_at_most(EXTENTS_PER_PIECE, image, bytes.clone()) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Vec::new(),
        map => map?,
    };
    let end =
        map.get(EXTENTS_PER_PIECE - 1).map(|last| last.end()).filter(|&end| end > bytes.start);
    Ok(bytes.start..end.unwrap_or(bytes.end).min(bytes.end))
}
