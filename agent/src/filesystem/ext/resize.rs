//! Grows an ext filesystem: with the kernel's ioctl while it is mounted, or else with resize2fs.

use std::io;
use std::os::unix::fs::FileExt;

use rustix::thread::CapabilitySet;

use super::superblock::{ExtSuperblock, SUPERBLOCK_AT, SUPERBLOCK_BYTES};
use super::{E2FSCK, RESIZE2FS};
use crate::crash;
use crate::filesystem::mounted::KEPT_ITS_SIZE;
use crate::filesystem::{Error, MountedFilesystem, UnmountedDevice};
use crate::sys::{self, Failure, IoContext};

/// Why the kernel will not grow an ext filesystem.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Obstacle {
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

fn find_obstacle(superblock: &ExtSuperblock) -> Option<Obstacle> {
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
fn not_online(superblock: &ExtSuperblock, obstacle: Obstacle) -> Error {
    // After the stage's e2fsck, recorded errors are no obstacle to growing online.
    match superblock.is_bigalloc() && obstacle != Obstacle::Errors {
        true => Error::NeitherOnlineNorOffline(
            obstacle.to_string(),
            "resize2fs does not support bigalloc",
        ),
        false => Error::NotOnline(obstacle.to_string()),
    }
}

/// Reads it through the page cache, where ext4 keeps its live copy. The one on the disk lags behind.
pub fn live_superblock(mounted: &MountedFilesystem<'_>) -> Result<ExtSuperblock, Failure> {
    let mut bytes = [0; SUPERBLOCK_BYTES];
    let read = mounted.device.file.read_exact_at(&mut bytes, SUPERBLOCK_AT as u64);
    read.and_then(|()| ExtSuperblock::parse(&bytes).ok_or(io::Error::other("it is damaged")))
        .doing(format_args!("read the superblock of {}", mounted.device.node))
}

pub fn grow_online(mounted: &MountedFilesystem<'_>) -> Result<(), Error> {
    let (size, mut superblock) = (mounted.device_size, live_superblock(mounted)?);
    // The kernel turns meta_bg on as it needs to, which lifts one of the limits.
    while let Some(blocks) = superblock.blocks_to_fill(size) {
        if let Some(obstacle) = find_obstacle(&superblock) {
            return Err(not_online(&superblock, obstacle));
        }
        let grown = sys::fs::ext_grow(mounted.mount.dir(), blocks);
        if let Err(error) = &grown
            && matches!(error.raw_os_error(), Some(libc::EPERM | libc::EOPNOTSUPP))
        {
            return Err(not_online(&superblock, Obstacle::Kernel(error.to_string())));
        }
        let before = superblock.blocks;
        mounted.verify_growth(grown, &[], || {
            superblock = live_superblock(mounted)?;
            Ok(superblock.blocks > before)
        })?;
    }
    superblock.limit(size).map_or(Ok(()), |limit| Err(Error::AtLimit(limit)))
}

pub fn check_can_grow_offline(unmounted: &UnmountedDevice<'_>) -> Result<(), Error> {
    unmounted.program(RESIZE2FS)?;
    if let Some(superblock) = read_superblock(unmounted)?
        && let Some(blocks) = superblock.next_offline_size(unmounted.device.node.size())
    {
        check_free_space(&superblock, blocks)?;
    }
    // Unlike a repair, this does not set the flag that would make every later stage demand one.
    let exit = unmounted.run(&unmounted.program(E2FSCK)?, vec!["-fn".into()], None)?;
    match exit.code {
        0 => Ok(()),
        _ => Err(Error::UnfitToGrow {
            fsck: E2FSCK,
            device: unmounted.device.stable_path.clone(),
            exit,
        }),
    }
}

pub fn grow_offline(unmounted: &UnmountedDevice<'_>) -> Result<(), Error> {
    let node = &unmounted.device.node;
    let did_not_grow = |why: &str| Error::DidNotGrow(node.clone(), why.into());
    let read =
        || read_superblock(unmounted)?.ok_or_else(|| did_not_grow("its superblock is damaged"));
    let (size, mut superblock) = (node.size(), read()?);
    while let Some(blocks) = superblock.next_offline_size(size) {
        check_free_space(&superblock, blocks)?;
        let exit =
            unmounted.run(&unmounted.program(RESIZE2FS)?, Vec::new(), Some(blocks.to_string()))?;
        crash::point("grow.offline");
        if exit.code != 0 {
            return Err(unmounted.tool_failed(RESIZE2FS, exit));
        }
        let before = std::mem::replace(&mut superblock, read()?);
        if superblock.blocks <= before.blocks {
            return Err(did_not_grow(KEPT_ITS_SIZE));
        }
    }
    superblock.limit(size).map_or(Ok(()), |limit| Err(Error::AtLimit(limit)))
}

/// The primary, if its checksum holds.
pub fn read_superblock(unmounted: &UnmountedDevice<'_>) -> Result<Option<ExtSuperblock>, Failure> {
    let primary =
        unmounted.flush_and_read(|it| ExtSuperblock::read_at(it, SUPERBLOCK_AT as u64))?;
    Ok(primary.filter(|it| it.checksum_ok))
}

fn check_free_space(superblock: &ExtSuperblock, blocks: u64) -> Result<(), Error> {
    match superblock.bytes_lacking_to_reach(blocks) {
        0 => Ok(()),
        lacking => Err(Error::TooFullToGrow { tool: RESIZE2FS, lacking }),
    }
}
