//! A device that is not mounted, and running a filesystem's tools on it.

use std::io;
use std::os::fd::AsFd;

use super::direct_file::DirectFile;
use super::{Error, Filesystem, Superblock, evidence};
use crate::device::BlockDevice;
use crate::id::VolumeId;
use crate::mount::MountOptions;
use crate::sys::{self, Failure, IoContext};
use crate::tool::{self, Exit, Program, Tool, Tools};

pub struct UnmountedDevice<'a> {
    pub tools: &'a Tools,
    pub id: &'a VolumeId,
    pub device: &'a BlockDevice,
    /// The filesystem that it holds, or is about to get.
    pub filesystem: Filesystem,
}

impl UnmountedDevice<'_> {
    /// Runs fsck, which repairs what is safe to repair unattended.
    pub fn repair(&self) -> Result<(), Error> {
        self.filesystem.0.repair(self)
    }

    /// Writes nothing.
    pub fn check_can_grow_offline(&self) -> Result<(), Error> {
        self.filesystem.0.check_can_grow_offline(self)
    }

    /// Needs a [`Self::repair`] just before, and another after.
    pub fn grow_offline(&self) -> Result<(), Error> {
        self.filesystem.0.grow_offline(self)
    }

    /// The cause and the cure of a mount that the kernel has refused, if they are known.
    pub fn explain_refused_mount(&self, options: &MountOptions) -> Option<&'static str> {
        self.filesystem.0.explain_refused_mount(self, options)
    }

    /// The primary superblock, after all that a tool has written is flushed.
    pub fn read_superblock(&self) -> Result<Option<Superblock>, Failure> {
        self.flush_and_read(evidence::read_primary)
    }

    /// Finds the tool, and proves that it runs.
    pub fn program(&self, tool: Tool) -> Result<Program, Error> {
        Ok(self.tools.programs.usable(tool).map_err(tool::Error::from)?)
    }

    /// The error for an fsck that found damage which it will not repair unattended.
    pub fn needs_repair(&self, fsck: Tool, exit: Exit) -> Error {
        Error::NeedsRepair { fsck, device: self.device.stable_path.clone(), exit }
    }

    pub(super) fn tool_failed(&self, tool: Tool, exit: Exit) -> Error {
        Error::ToolFailed { tool, device: self.device.stable_path.clone(), exit }
    }

    pub(super) fn check_not_busy(&self, tool: Tool) -> Result<(), Error> {
        match self.device.can_open_exclusively()? {
            true => Ok(()),
            false => Err(Error::Busy { device: self.device.node.clone(), tool }),
        }
    }

    /// The command line is `options`, the device, and `operand`.
    pub(super) fn run(
        &self,
        program: &Program,
        options: Vec<String>,
        operand: Option<String>,
    ) -> Result<Exit, Error> {
        self.check_not_busy(program.tool)?;
        let path = sys::fd_path(&self.device.file).display().to_string();
        let args: Vec<_> = options.into_iter().chain([path.clone()]).chain(operand).collect();
        let Exit { code, output } =
            self.tools.run(self.id, program, &args, &[self.device.file.as_fd()])?;
        Ok(Exit { code, output: output.replace(&path, &self.device.stable_path.to_string_lossy()) })
    }

    pub(super) fn flush_and_read<T>(
        &self,
        read: impl FnOnce(&DirectFile) -> io::Result<T>,
    ) -> Result<T, Failure> {
        self.device.flush()?;
        let result = DirectFile::reader(&self.device.file).and_then(|device| read(&device));
        result.doing(format_args!("read {} back", self.device.node))
    }
}
