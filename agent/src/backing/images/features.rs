//! What the pool's filesystem can do, found by trying.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use rustix::fs::{AtFlags, StatxFlags, ioctl_ficlone, statx};

use super::image::classify;
use super::{Error, Pool};
use crate::lock;
use crate::sys::direct::{self, BLOCK, Buffer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub reflink: bool,
    pub direct_io: bool,
    /// The smallest that keeps a new volume's loop device on direct I/O.
    pub sector_size: u32,
}

impl Pool {
    pub fn features(&self) -> Result<Features, Error> {
        if let Some(features) = *lock(&self.features) {
            return Ok(features);
        }
        let features = self.try_features().map_err(|error| classify(error, 0))?;
        Ok(*lock(&self.features).insert(features))
    }

    fn try_features(&self) -> io::Result<Features> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
        let (original, copy) = (options.open(&self.config.dir)?, options.open(&self.config.dir)?);
        original.write_all_at(&[1; BLOCK], 0)?;
        let reflink = is_supported(ioctl_ficlone(&copy, &original).map_err(Into::into))?;

        let writes = |len| {
            let file = direct::reopen(&original, true, libc::O_DIRECT);
            is_supported(file.and_then(|file| file.write_all_at(&Buffer::new(len), 0)))
        };
        let direct_io = writes(BLOCK)?;
        let alignment = statx(&original, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
        let asks_for_more = alignment.is_ok_and(|it| it.stx_dio_offset_align > 512);
        // Direct writes to shared blocks must be whole blocks, and any volume may come to share.
        let large = direct_io && (reflink || asks_for_more || !writes(512)?);
        Ok(Features { reflink, direct_io, sector_size: if large { 4096 } else { 512 } })
    }
}

/// Any other failure, such as a lack of space, says nothing about what the filesystem can do.
fn is_supported(trial: io::Result<()>) -> io::Result<bool> {
    let says_no = |error: &io::Error| {
        matches!(
            error.raw_os_error(),
            Some(libc::EOPNOTSUPP | libc::EINVAL | libc::ENOTTY | libc::EXDEV)
        )
    };
    match trial {
        Err(error) if says_no(&error) => Ok(false),
        trial => trial.map(|()| true),
    }
}
