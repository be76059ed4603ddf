//! Mounting a sparse volume while its pool has little or no space left.

use super::{Error, Volumes};
use crate::backing::images::{Entry, Space};
use crate::{filesystem, mount};

impl Volumes {
    /// Frees some of the pool's headroom if the mount may need it. Returns whether it may.
    pub fn make_room_to_mount(&self, entry: Option<&Entry>) -> bool {
        let Some(space) = self.space_if_sparse(entry).filter(|it| it.is_short()) else {
            return false;
        };
        if let Err(error) = self.pool.release_headroom(&space) {
            tracing::warn!("{error}");
        }
        true
    }

    /// The kernel and the tools see a full pool only as I/O errors, and their advice would mislead.
    pub fn blame_full_pool(&self, entry: Option<&Entry>, error: Error) -> Error {
        use filesystem::Error::{NeedsRepair, System, ToolFailed};
        let may_be_a_failed_write = matches!(
            error,
            Error::Mount(mount::Error::Refused { .. })
                | Error::Filesystem(ToolFailed { .. } | NeedsRepair { .. } | System(_))
                | Error::System(_)
        );
        if !may_be_a_failed_write || !self.space_if_sparse(entry).is_some_and(|it| it.is_full()) {
            return error;
        }
        tracing::warn!("while the pool is full: {error}");
        Error::PoolFull { headroom: self.pool.headroom() }
    }

    /// Only a sparse pool volume depends on the pool's free space.
    fn space_if_sparse(&self, entry: Option<&Entry>) -> Option<Space> {
        entry.filter(|it| !it.record.preallocated).and_then(|_| self.pool.filesystem_space().ok())
    }
}
