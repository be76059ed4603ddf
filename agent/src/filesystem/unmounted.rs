//! Runs the tools on an unmounted device.

use super::direct_file::DirectFile;
use super::{Error, Superblock, ext};
use crate::device::BlockDevice;
use crate::id::VolumeId;
use crate::sys::{self, Doing, Failure};
use crate::tool::{self, Exit, Program, Tool, Tools};

pub struct UnmountedDevice<'a> {
    pub tools: &'a Tools,
    pub id: &'a VolumeId,
    pub device: &'a BlockDevice,
}

impl UnmountedDevice<'_> {
    /// Repairs what is safe to repair unattended in an ext filesystem. XFS is never repaired.
    pub fn check(&self) -> Result<(), Error> {
        let exit = self.run(&self.program(Tool::E2fsck)?, vec!["-fp".into()], None)?;
        crate::crash::point("check.ran");
        match exit.code {
            // 1 and 2 say that errors were corrected.
            0..=3 => Ok(()),
            code if code & 4 != 0 => {
                Err(Error::NeedsRepair { device: self.device.stable_path.clone(), exit })
            }
            _ => Err(self.failed(Tool::E2fsck, exit)),
        }
    }

    /// Fails unless an ext filesystem has no errors. Unlike [`Self::check`] it writes nothing, not
    /// even the flag that would make every later stage demand a repair.
    pub fn check_read_only(&self) -> Result<(), Error> {
        let exit = self.run(&self.program(Tool::E2fsck)?, vec!["-fn".into()], None)?;
        match exit.code {
            0 => Ok(()),
            _ => Err(Error::UnfitToGrow { device: self.device.stable_path.clone(), exit }),
        }
    }

    pub fn program(&self, tool: Tool) -> Result<Program, Error> {
        Ok(self.tools.programs.usable(tool).map_err(tool::Error::from)?)
    }

    pub(super) fn claim(&self, tool: Tool) -> Result<(), Error> {
        match self.device.can_open_exclusively()? {
            true => Ok(()),
            false => Err(Error::Busy { device: self.device.node.clone(), tool }),
        }
    }

    /// The device follows `options`, and `operand` follows the device.
    pub(super) fn run(
        &self,
        program: &Program,
        options: Vec<String>,
        operand: Option<String>,
    ) -> Result<Exit, Error> {
        self.claim(program.tool)?;
        let path = sys::fd_path(&self.device.file).display().to_string();
        let args: Vec<_> = options.into_iter().chain([path.clone()]).chain(operand).collect();
        let Exit { code, output } = self.tools.run(self.id, program, &args, &self.device.file)?;
        Ok(Exit { code, output: output.replace(&path, &self.device.stable_path.to_string_lossy()) })
    }

    /// The primary superblock that a tool has left, once that is on the disk.
    pub fn read_back(&self) -> Result<Option<Superblock>, Failure> {
        self.device.flush()?;
        let read = DirectFile::reader(&self.device.file).and_then(|raw| Superblock::read(&raw));
        read.doing(format_args!("read {} back", self.device.node))
    }

    pub fn ext_superblock(&self) -> Result<Option<ext::Superblock>, Failure> {
        Ok(match self.read_back()? {
            Some(Superblock::Ext(superblock)) => Some(superblock),
            _ => None,
        })
    }

    pub(super) fn failed(&self, tool: Tool, exit: Exit) -> Error {
        Error::ToolFailed { tool, device: self.device.stable_path.clone(), exit }
    }
}
