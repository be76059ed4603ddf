//! The errors that only an image pool has.

use std::io;
use std::path::PathBuf;

use crate::backing::Error;
use crate::device::DeviceNode;
use crate::sys::Failure;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("the image {0} is missing. Put it back, or restore it from a backup")]
    Missing(PathBuf),
    #[error(
        "the image {path} has {size} bytes, but was made with {made}. Keep a copy of it, and restore \
         it from a backup"
    )]
    Truncated { path: PathBuf, size: u64, made: u64 },
    #[error(
        "the record {0} is missing. Restore it from a backup. The image beside it still holds the \
         data, so keep that"
    )]
    RecordMissing(PathBuf),
    #[error(
        "someone else has attached the image to {device}, so it was left alone. Once they have \
         finished, losetup -j {image} shows their device, and losetup -d detaches it"
    )]
    AttachedByOthers { device: DeviceNode, image: PathBuf },
    #[error(
        "{by} has the image {path} open for writing, so it was left alone. Wait for that to finish"
    )]
    OpenForWriting { path: PathBuf, by: String },
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        Self::FailedPrecondition(error.into())
    }
}

/// The error for a failed write in the pool's folder. `size` is the length that the file was to get.
pub fn write_error(error: io::Error, size: u64) -> Error {
    match error.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => Error::Full,
        Some(libc::EROFS) => Error::ReadOnly,
        Some(libc::EFBIG) => Error::TooLarge(size),
        _ => Failure::new("write in the pool's folder", error).into(),
    }
}
