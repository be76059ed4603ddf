//! A mounted filesystem, and growing it online.

use std::io;

use super::{Error, Filesystem};
use crate::crash;
use crate::device::BlockDevice;
use crate::mount::OpenMount;
use crate::sys::Failure;

pub(super) const KEPT_ITS_SIZE: &str = "it kept its size";

/// Its methods are those of the same names in [`Driver`](super::driver::Driver).
pub struct MountedFilesystem<'a> {
    pub filesystem: Filesystem,
    pub mount: &'a OpenMount,
    pub device: &'a BlockDevice,
    /// The size to grow to. It is read once, because the device may grow again meanwhile.
    pub device_size: u64,
}

impl<'a> MountedFilesystem<'a> {
    pub fn new(filesystem: Filesystem, mount: &'a OpenMount, device: &'a BlockDevice) -> Self {
        Self { filesystem, mount, device, device_size: device.node.size() }
    }

    pub fn fills_device(&self) -> Result<bool, Failure> {
        self.filesystem.0.fills_device(self)
    }

    pub fn bytes_written_by_growth(&self, zeros_take_space: bool) -> Result<u64, Failure> {
        self.filesystem.0.bytes_written_by_growth(self, zeros_take_space)
    }

    pub fn grow_online(&self) -> Result<(), Error> {
        self.filesystem.0.grow_online(self)
    }

    /// Turns a resize ioctl's result into ours. `harmless` lists the filesystem's own errnos that
    /// mean that nothing was changed, so that the growth may be tried again.
    pub(super) fn verify_growth(
        &self,
        ioctl: io::Result<()>,
        harmless: &[i32],
        has_grown: impl FnOnce() -> Result<bool, Failure>,
    ) -> Result<(), Error> {
        let node = &self.device.node;
        // EBUSY and EAGAIN say that another growth is under way.
        let is_harmless =
            |errno| matches!(errno, libc::EBUSY | libc::EAGAIN) || harmless.contains(&errno);
        match ioctl {
            Err(error) if error.raw_os_error().is_some_and(is_harmless) => {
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
}
