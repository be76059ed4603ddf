//! Grows a filesystem to fill its device: in-process while it is mounted, or else with resize2fs.

use std::io;
use std::os::unix::fs::FileExt;

use rustix::thread::CapabilitySet;

use super::{Error, Filesystem, Superblock, Workbench, ext, xfs};
use crate::crash;
use crate::device::BlockDevice;
use crate::mount::MountRoot;
use crate::sys::{self, Doing, Failure};
use crate::tool::Tool;

/// Why the kernel will not grow an ext filesystem.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("it has recorded errors, which e2fsck must repair first")]
    Errors,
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
    } else if superblock.sparse_super2 {
        Some(Obstacle::SparseSuper2)
    } else if !sys::process::has_capability(CapabilitySet::SYS_RESOURCE) {
        Some(Obstacle::NoCapability)
    } else {
        None
    }
}

/// A mounted filesystem.
pub struct Live<'a> {
    pub filesystem: Filesystem,
    pub root: &'a MountRoot,
    pub device: &'a BlockDevice,
}

impl Live<'_> {
    /// Whether no more than an unusable tail of the device is left over.
    pub fn fills_device(&self) -> Result<bool, Failure> {
        let size = self.device.node.size();
        Ok(match self.filesystem {
            Filesystem::Xfs => self.xfs_growth(size)?.is_none(),
            _ => self.ext_superblock()?.growth(size).is_none(),
        })
    }

    /// Returns whether it grew.
    pub fn grow(&self) -> Result<bool, Error> {
        let (node, dir) = (&self.device.node, self.root.dir());
        let size = node.size();
        let grown = if self.filesystem.is_ext() {
            let superblock = self.ext_superblock()?;
            let Some(blocks) = superblock.growth(size) else { return Ok(false) };
            if let Some(obstacle) = obstacle(&superblock) {
                return Err(Error::NotOnline(obstacle));
            }
            match sys::fs::ext_grow(dir, blocks) {
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EOPNOTSUPP)) =>
                {
                    return Err(Error::NotOnline(Obstacle::Kernel(error.to_string())));
                }
                grown => grown,
            }
        } else {
            let Some((geometry, blocks)) = self.xfs_growth(size)? else { return Ok(false) };
            sys::fs::xfs_grow(dir, &geometry, blocks)
        };
        grown.doing(format_args!("grow the filesystem on {node}"))?;
        crash::point("grow.online");
        // A device that has grown again meanwhile is not this growth's failure.
        if node.size() == size && !self.fills_device()? {
            return Err(Error::DidNotGrow(node.clone()));
        }
        Ok(true)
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

impl Superblock {
    /// Whether it is smaller than a device of `size` bytes, and will not grow once mounted. Recorded
    /// errors do not count, since a stage repairs them first.
    pub fn needs_offline_growth(&self, size: u64) -> bool {
        let Self::Ext(superblock) = self else { return false };
        let mut repaired = superblock.clone();
        repaired.has_errors = false;
        superblock.growth(size).is_some() && obstacle(&repaired).is_some()
    }
}

impl Workbench<'_> {
    /// Needs a [`Self::check`] just before. It is not atomic, so it needs another if it fails.
    pub fn grow_offline(&self) -> Result<(), Error> {
        let node = &self.device.node;
        let size = node.size();
        let exit = self.run(&self.program(Tool::Resize2fs)?, Vec::new())?;
        crash::point("grow.offline");
        if exit.code != 0 {
            return Err(self.failed(Tool::Resize2fs, exit));
        }
        match self.read_back()? {
            Some(Superblock::Ext(grown)) if grown.growth(size).is_none() => Ok(()),
            _ => Err(Error::DidNotGrow(node.clone())),
        }
    }
}
