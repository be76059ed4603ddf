//! Mounts: where they may go, what options they may have, and making and removing them.

mod attach;
mod confine;
mod options;
mod path_state;
#[cfg(test)]
mod property_tests;
pub mod table;

use std::path::PathBuf;

pub use attach::{DetachedMount, MountContext, MountPointType};
pub use confine::{ConfinedPath, MountRoots, PathError};
pub use options::{MountOptions, OptionError};
pub use path_state::{Mounted, OpenMount, PathState};

use crate::sys::Failure;

const SEE_THE_LOG: &str =
    "Its log (dmesg) has the cause; check the mount options, and then the filesystem";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Path(#[from] PathError),
    #[error(transparent)]
    Option(#[from] OptionError),
    #[error(
        "{path} is not empty, and a mount would hide what is there. Move that, or use another path"
    )]
    NotEmpty { path: PathBuf },
    #[error("{path} is not {wanted}. Move it away, or use another path")]
    WrongType { path: PathBuf, wanted: MountPointType },
    #[error(
        "something else is mounted at {path}. Use another path, or unmount that if nothing needs it"
    )]
    Occupied { path: PathBuf },
    #[error("{path} is no longer a mount of this volume; try again")]
    Moved { path: PathBuf },
    #[error(
        "{path} is busy: {}. Let that finish or shut it down, and try again",
        holders.as_deref().unwrap_or("something is using it, which fuser -m may show")
    )]
    Busy { path: PathBuf, holders: Option<String> },
    #[error("this kernel has no {0} driver. Load or install its module")]
    NoDriver(&'static str),
    #[error("the kernel would not mount {device} as {filesystem}: {reason}. {}", advice.unwrap_or(SEE_THE_LOG))]
    Refused {
        device: PathBuf,
        filesystem: &'static str,
        reason: String,
        advice: Option<&'static str>,
    },
    #[error(transparent)]
    System(#[from] Failure),
}
