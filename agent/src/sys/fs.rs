//! Filesystem and mount calls that rustix lacks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::ptr;

use linux_raw_sys::ioctl::{EXT4_IOC_RESIZE_FS, FICLONERANGE, FIFREEZE, FITHAW, FITRIM};
use rustix::ioctl::opcode;
use rustix::mount::MountAttrFlags;

use super::ioctl;

/// Freezes the filesystem that holds `dir`. Fails with EBUSY if it is frozen already.
pub fn freeze(dir: &File) -> io::Result<()> {
    // SAFETY: FIFREEZE ignores its argument.
    unsafe { ioctl(dir.as_fd(), FIFREEZE, ptr::null_mut::<()>()) }.map(drop)
}

/// Returns whether the filesystem was frozen.
pub fn thaw(dir: &File) -> io::Result<bool> {
    // SAFETY: FITHAW ignores its argument.
    match unsafe { ioctl(dir.as_fd(), FITHAW, ptr::null_mut::<()>()) } {
        Ok(_) => Ok(true),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Discards the free blocks among these bytes of the filesystem that holds `dir`.
pub fn trim(dir: &File, bytes: Range<u64>) -> io::Result<()> {
    // `struct fstrim_range`: start, length, and the shortest extent worth discarding.
    let mut range = [bytes.start, bytes.end - bytes.start, 0];
    // SAFETY: FITRIM reads and updates one `fstrim_range`.
    unsafe { ioctl(dir.as_fd(), FITRIM, &raw mut range) }.map(drop)
}

/// Makes these bytes of `to` share the blocks of the same bytes of `from`, and have its holes.
pub fn clone_range(to: &File, from: &File, bytes: Range<u64>) -> io::Result<()> {
    // `struct file_clone_range`: the source, the offset there, the length, and the offset here.
    let source = from.as_raw_fd().cast_unsigned().into();
    let mut range = [source, bytes.start, bytes.end - bytes.start, bytes.start];
    // SAFETY: FICLONERANGE reads one `file_clone_range`.
    unsafe { ioctl(to.as_fd(), FICLONERANGE, &raw mut range) }.map(drop)
}

pub fn ext_grow(dir: &File, mut blocks: u64) -> io::Result<()> {
    // SAFETY: EXT4_IOC_RESIZE_FS reads one u64.
    unsafe { ioctl(dir.as_fd(), EXT4_IOC_RESIZE_FS, &raw mut blocks) }.map(drop)
}

/// `struct xfs_fsop_geom`.
#[repr(C)]
#[derive(Default)]
pub struct XfsGeometry {
    pub block_size: u32,
    _realtime_extent_size: u32,
    pub group_blocks: u32,
    _counts_and_sizes: [u32; 4],
    inode_percent: u32,
    pub data_blocks: u64,
    _rest: [u64; 27],
}

/// `struct xfs_growfs_data`.
#[repr(C)]
struct XfsGrowth {
    blocks: u64,
    inode_percent: u32,
}

const _: () = assert!(size_of::<XfsGeometry>() == 256 && size_of::<XfsGrowth>() == 16);

pub fn xfs_geometry(dir: &File) -> io::Result<XfsGeometry> {
    let mut geometry = XfsGeometry::default();
    // SAFETY: XFS_IOC_FSGEOMETRY writes one `xfs_fsop_geom`.
    unsafe { ioctl(dir.as_fd(), opcode::read::<XfsGeometry>(b'X', 126), &raw mut geometry) }?;
    Ok(geometry)
}

pub fn xfs_grow(dir: &File, geometry: &XfsGeometry, blocks: u64) -> io::Result<()> {
    let mut growth = XfsGrowth { blocks, inode_percent: geometry.inode_percent };
    // SAFETY: XFS_IOC_FSGROWFSDATA reads one `xfs_growfs_data`.
    unsafe { ioctl(dir.as_fd(), opcode::write::<XfsGrowth>(b'X', 110), &raw mut growth) }.map(drop)
}

/// Changes the flags of the one mount that `mount` is open on.
pub fn mount_setattr(
    mount: impl AsFd,
    set: MountAttrFlags,
    clear: MountAttrFlags,
) -> io::Result<()> {
    // `struct mount_attr`: set, clear, propagation, user namespace.
    let attributes: [u64; 4] = [set.bits().into(), clear.bits().into(), 0, 0];
    // SAFETY: the path is a C string, and the kernel reads the given number of bytes of attributes.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_fd().as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// True only if `file` is the sole open of its inode on the whole system, loop devices included.
/// The kernel grants a write lease on just that condition.
pub fn is_sole_opener(file: &File) -> bool {
    try_lease(file, libc::F_WRLCK).is_ok()
}

/// Whether the inode of `file`, which must be open read-only, is open for writing anywhere on the
/// system, loop devices included. The kernel refuses a read lease on just that condition. Fails
/// where there are no leases.
pub fn has_writer(file: &File) -> io::Result<bool> {
    match try_lease(file, libc::F_RDLCK) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
        leased => leased.map(|()| false),
    }
}

/// Takes a lease, and gives it back at once.
fn try_lease(file: &File, kind: i32) -> io::Result<()> {
    use linux_raw_sys::general::{F_SETLEASE, F_SETSIG};
    let fcntl = |command: u32, argument: i32| {
        // SAFETY: both commands used here take a plain number.
        match unsafe { libc::fcntl(file.as_raw_fd(), command.cast_signed(), argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // An open during the lease signals us. SIGIO would be fatal, whereas SIGURG is ignored.
    fcntl(F_SETSIG, libc::SIGURG)?;
    fcntl(F_SETLEASE, kind)?;
    fcntl(F_SETLEASE, libc::F_UNLCK)
}

/// Equal for two paths on one filesystem. `st_dev` is not, between the subvolumes of btrfs.
pub fn filesystem_id(path: &Path) -> io::Result<u64> {
    Ok(match rustix::fs::statfs(path)?.f_type {
        // The other half has the subvolume's number mixed in.
        libc::BTRFS_SUPER_MAGIC => rustix::fs::statvfs(path)?.f_fsid << 32,
        _ => rustix::fs::stat(path)?.st_dev,
    })
}
