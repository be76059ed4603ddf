//! Runs the tools on an unmounted device.

use super::raw::Raw;
use super::{Error, Superblock};
use crate::device::BlockDevice;
use crate::id::VolumeId;
use crate::sys::{Doing, Failure};
use crate::tool::{self, Exit, Program, Tool, Tools};

pub struct Workbench<'a> {
    pub tools: &'a Tools,
    pub id: &'a VolumeId,
    pub device: &'a BlockDevice,
}

impl Workbench<'_> {
    /// Repairs what is safe to repair unattended in an ext filesystem. XFS is never repaired.
    pub fn check(&self) -> Result<(), Error> {
        let exit = self.run(&self.program(Tool::E2fsck)?, vec!["-fp".into()])?;
        crate::crash::point("check.ran");
        match exit.code {
            // 1 and 2 say that errors were corrected.
            0..=3 => Ok(()),
            code if code & 4 != 0 => {
                Err(Error::NeedsRepair { device: self.device.lasting_name.clone(), exit })
            }
            _ => Err(self.failed(Tool::E2fsck, exit)),
        }
    }

    pub fn program(&self, tool: Tool) -> Result<Program, Error> {
        Ok(self.tools.programs.usable(tool).map_err(tool::Error::from)?)
    }

    pub(super) fn claim(&self, tool: Tool) -> Result<(), Error> {
        match self.device.is_unclaimed()? {
            true => Ok(()),
            false => Err(Error::Claimed { device: self.device.node.clone(), tool }),
        }
    }

    /// Adds the device as the last argument.
    pub(super) fn run(&self, program: &Program, mut args: Vec<String>) -> Result<Exit, Error> {
        self.claim(program.tool)?;
        let node = self.device.node.to_string();
        args.push(node.clone());
        let Exit { code, output } = self.tools.run(self.id, program, &args)?;
        Ok(Exit {
            code,
            output: output.replace(&node, &self.device.lasting_name.to_string_lossy()),
        })
    }

    /// The primary superblock that a tool has left, once that is on the disk.
    pub(super) fn read_back(&self) -> Result<Option<Superblock>, Failure> {
        self.device.flush()?;
        let read = Raw::reader(&self.device.file).and_then(|raw| Superblock::read(&raw));
        read.doing(format_args!("read {} back", self.device.node))
    }

    pub(super) fn failed(&self, tool: Tool, exit: Exit) -> Error {
        Error::ToolFailed { tool, device: self.device.lasting_name.clone(), exit }
    }
}
