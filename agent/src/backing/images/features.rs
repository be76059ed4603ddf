//! What the pool's filesystem can do, found by trying.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use rustix::fs::{AtFlags, StatxFlags, ioctl_ficlone, statx};

use super::ImagePool;
use super::error::write_error;
use crate::backing::{Error, Features};
use crate::sys::direct::{self, BLOCK, Buffer};

impl ImagePool {
    pub(super) fn probe_features(&self) -> Result<Features, Error> {
        self.try_features().map_err(|error| write_error(error, 0))
    }

    /// The sector size is the smallest that keeps a loop device on direct I/O.
    fn try_features(&self) -> io::Result<Features> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
        let (original, copy) =
            (options.open(&self.settings.dir)?, options.open(&self.settings.dir)?);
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
        let sector_size = if large { 4096 } else { 512 };
        Ok(Features { reflink, direct_io, sector_size, has_fixed_sector_size: false })
    }
}

/// Any other failure, such as a lack of space, says nothing about what the filesystem can do.
fn is_supported(result: io::Result<()>) -> io::Result<bool> {
    let says_no = |error: &io::Error| {
        matches!(
            error.raw_os_error(),
            Some(libc::EOPNOTSUPP | libc::EINVAL | libc::ENOTTY | libc::EXDEV)
        )
    };
    match result {
        Err(error) if says_no(&error) => Ok(false),
        result => result.map(|()| true),
    }
}
