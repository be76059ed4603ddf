//! Grows a filesystem to fill its device: in-process while it is mounted, or else with resize2fs.

use std::io;
use std::os::unix::fs::FileExt;

use rustix::thread::CapabilitySet;

use super::{Error, Filesystem, UnmountedDevice, ext, xfs};
use crate::crash;
use crate::device::BlockDevice;
use crate::mount::OpenMount;
use crate::sys::{self, Doing, Failure};
use crate::tool::Tool;

/// What a new XFS allocation group's headers take, with room to spare.
const XFS_GROUP_HEADER_BYTES: u64 = 64 << 10;

const KEPT_ITS_SIZE: &str = "it kept its size";

/// The largest size that a filesystem can have, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub bytes: u64,
    pub cause: &'static str,
}

/// Why the kernel will not grow an ext filesystem.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("it has recorded errors, which e2fsck must repair first")]
    Errors,
    #[error("its resize_inode feature does not match its other features")]
    ConflictingFeatures,
    #[error("it has the sparse_super2 feature")]
    SparseSuper2,
    #[error("the agent lacks the capability CAP_SYS_RESOURCE")]
    NoCapability,
    #[error("the kernel refused ({0}), and its log says why")]
    Kernel(String),
}

fn obstacle(superblock: &ext::Superblock) -> Option<Obstacle> {
    if superblock.has_errors {
        Some(Obstacle::Errors)
    } else if superblock.has_conflicting_features() {
        Some(Obstacle::ConflictingFeatures)
    } else if superblock.sparse_super2 {
        Some(Obstacle::SparseSuper2)
    } else if !sys::process::has_capability(CapabilitySet::SYS_RESOURCE) {
        Some(Obstacle::NoCapability)
    } else {
        None
    }
}

/// Advises a new stage only if that would help.
fn not_online(superblock: &ext::Superblock, obstacle: Obstacle) -> Error {
    // After the stage's e2fsck, recorded errors are no obstacle to growing online.
    match superblock.is_bigalloc() && obstacle != Obstacle::Errors {
        true => Error::NeitherOnlineNorOffline(obstacle, "resize2fs does not support bigalloc"),
        false => Error::NotOnline(obstacle),
    }
}

/// A mounted filesystem.
pub struct MountedFilesystem<'a> {
    pub filesystem: Filesystem,
    pub root: &'a OpenMount,
    pub device: &'a BlockDevice,
}

impl MountedFilesystem<'_> {
    /// Whether no more than an unusable tail of the device is left over.
    pub fn fills_device(&self) -> Result<bool, Failure> {
        let size = self.device.node.size();
        Ok(match self.filesystem {
            Filesystem::Xfs => self.xfs_growth(size)?.is_none(),
            _ => {
                let superblock = self.ext_superblock()?;
                superblock.growth(size).is_none() && superblock.limit(size).is_none()
            }
        })
    }

    /// Roughly what growing to fill the device would write.
    pub fn bytes_to_write(&self) -> Result<u64, Failure> {
        let size = self.device.node.size();
        Ok(match self.filesystem {
            Filesystem::Xfs => self.xfs_growth(size)?.map_or(0, |(geometry, blocks)| {
                let groups = (blocks - geometry.data_blocks).div_ceil(geometry.group_blocks.into());
                groups * XFS_GROUP_HEADER_BYTES
            }),
            _ => {
                let superblock = self.ext_superblock()?;
                superblock.growth(size).map_or(0, |it| superblock.bytes_written_to_reach(it))
            }
        })
    }

    /// Grows it as far as it can go, and fails if that is short of the device's end.
    pub fn grow(&self) -> Result<(), Error> {
        let size = self.device.node.size();
        if self.filesystem.is_ext() {
            return self.grow_ext(size);
        }
        let Some((geometry, blocks)) = self.xfs_growth(size)? else { return Ok(()) };
        let grown = sys::fs::xfs_grow(self.root.dir(), &geometry, blocks);
        self.verify(grown, || Ok(self.xfs_growth(size)?.is_none()))
    }

    fn grow_ext(&self, size: u64) -> Result<(), Error> {
        let mut superblock = self.ext_superblock()?;
        // The kernel turns meta_bg on as it needs to, which lifts one of the limits.
        while let Some(blocks) = superblock.growth(size) {
            if let Some(obstacle) = obstacle(&superblock) {
                return Err(not_online(&superblock, obstacle));
            }
            let grown = sys::fs::ext_grow(self.root.dir(), blocks);
            if let Err(error) = &grown
                && matches!(error.raw_os_error(), Some(libc::EPERM | libc::EOPNOTSUPP))
            {
                return Err(not_online(&superblock, Obstacle::Kernel(error.to_string())));
            }
            let before = superblock.blocks;
            self.verify(grown, || {
                superblock = self.ext_superblock()?;
                Ok(superblock.blocks > before)
            })?;
        }
        superblock.limit(size).map_or(Ok(()), |limit| Err(Error::AtLimit(limit)))
    }

    fn verify(
        &self,
        ioctl: io::Result<()>,
        has_grown: impl FnOnce() -> Result<bool, Failure>,
    ) -> Result<(), Error> {
        let node = &self.device.node;
        // Another growth is under way, or a full XFS lacks the few blocks that growing takes.
        // Either way the kernel has changed nothing.
        let may_pass = |error: &io::Error| match error.raw_os_error() {
            Some(libc::ENOSPC) => !self.filesystem.is_ext(),
            errno => matches!(errno, Some(libc::EBUSY | libc::EAGAIN)),
        };
        match ioctl {
            Err(error) if may_pass(&error) => {
                Err(Failure::new(format_args!("grow the filesystem on {node}"), error).into())
            }
            Err(error) => {
                Err(Error::DidNotGrow(node.clone(), format!("{error}. The kernel's log says why")))
            }
            Ok(()) => {
                crash::point("grow.online");
                has_grown()?
                    .then_some(())
                    .ok_or_else(|| Error::DidNotGrow(node.clone(), KEPT_ITS_SIZE.into()))
            }
        }
    }

    fn xfs_growth(&self, size: u64) -> Result<Option<(sys::fs::XfsGeometry, u64)>, Failure> {
        let geometry = sys::fs::xfs_geometry(self.root.dir())
            .doing(format_args!("read the size of the filesystem on {}", self.device.node))?;
        let room = size / u64::from(geometry.block_size);
        let blocks = xfs::growth(geometry.data_blocks, geometry.group_blocks.into(), room);
        Ok(blocks.map(|blocks| (geometry, blocks)))
    }

    /// Through the page cache, where ext4 keeps its live copy. The one on the disk lags behind.
    fn ext_superblock(&self) -> Result<ext::Superblock, Failure> {
        let mut bytes = [0; ext::SUPERBLOCK_BYTES];
        let read = self.device.file.read_exact_at(&mut bytes, ext::SUPERBLOCK_AT as u64);
        read.and_then(|()| ext::Superblock::parse(&bytes).ok_or(io::Error::other("it is damaged")))
            .doing(format_args!("read the superblock of {}", self.device.node))
    }
}

fn check_room(superblock: &ext::Superblock, blocks: u64) -> Result<(), Error> {
    match superblock.bytes_lacking_to_reach(blocks) {
        0 => Ok(()),
        lacking => Err(Error::TooFullToGrow(lacking)),
    }
}

impl UnmountedDevice<'_> {
    /// Fails if [`Self::grow_offline`] would refuse its first step. This runs no tool.
    pub fn check_room_to_grow(&self) -> Result<(), Error> {
        let Some(superblock) = self.ext_superblock()? else { return Ok(()) };
        let step = superblock.offline_step(self.device.node.size());
        step.map_or(Ok(()), |blocks| check_room(&superblock, blocks))
    }

    /// Grows an ext filesystem as far as it can go, and fails if that is short of the device's end.
    /// Needs a [`Self::check`] just before, and another after.
    pub fn grow_offline(&self) -> Result<(), Error> {
        let node = &self.device.node;
        let did_not_grow = |why: &str| Error::DidNotGrow(node.clone(), why.into());
        let read =
            || self.ext_superblock()?.ok_or_else(|| did_not_grow("its superblock is damaged"));
        let (size, mut superblock) = (node.size(), read()?);
        while let Some(blocks) = superblock.offline_step(size) {
            check_room(&superblock, blocks)?;
            let exit =
                self.run(&self.program(Tool::Resize2fs)?, Vec::new(), Some(blocks.to_string()))?;
            crash::point("grow.offline");
            if exit.code != 0 {
                return Err(self.failed(Tool::Resize2fs, exit));
            }
            let before = std::mem::replace(&mut superblock, read()?);
            if superblock.blocks <= before.blocks {
                return Err(did_not_grow(KEPT_ITS_SIZE));
            }
        }
        superblock.limit(size).map_or(Ok(()), |limit| Err(Error::AtLimit(limit)))
    }
}
