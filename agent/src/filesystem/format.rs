//! Formats a device that is proven empty, so that a retry can finish the job wherever it stops.

use std::io;

use uuid::Uuid;

use super::direct_file::DirectFile;
use super::driver::MkfsRequest;
use super::{
    Error, Evidence, FormatOptions, Intent, Policy, ProvenEmpty, UnmountedDevice, Verdict,
};
use super::{marker, verdict};
use crate::crash;
use crate::device::BlockDevice;
use crate::sys::IoContext;
use crate::sys::direct::BLOCK;
use crate::tool::Program;

impl UnmountedDevice<'_> {
    /// `record_intent` must make the intent durable. It is called just before mkfs starts.
    pub fn format<E: From<Error>>(
        &self,
        proof: ProvenEmpty,
        options: &FormatOptions,
        record_intent: impl FnOnce(Intent) -> Result<(), E>,
    ) -> Result<(), E> {
        let mkfs = self.prepare_to_format(&proof, options)?;
        let uuid = Uuid::new_v4();
        record_intent(Intent { filesystem: self.filesystem, uuid })?;
        let request = MkfsRequest {
            uuid,
            options,
            device_size: self.device.node.size(),
            sector_size: self.device.node.sector_size(),
            version: mkfs.version,
            is_zeroed: proof.is_zeroed(),
        };
        Ok(self.run_mkfs(&mkfs, request)?)
    }

    fn prepare_to_format(
        &self,
        proof: &ProvenEmpty,
        options: &FormatOptions,
    ) -> Result<Program, Error> {
        let node = &self.device.node;
        options.check(self.filesystem)?;
        self.filesystem.check_size(node.size())?;
        let mkfs = self.program(self.filesystem.0.mkfs())?;
        self.check_not_busy(mkfs.tool)?;
        // An intent covers only its own mkfs, so the last one's debris must go first.
        zero_debris(self.device, proof.debris())
            .doing(format_args!("clear an unfinished format from {node}"))?;
        Ok(mkfs)
    }

    fn run_mkfs(&self, mkfs: &Program, request: MkfsRequest<'_>) -> Result<(), Error> {
        let arguments = self.filesystem.0.mkfs_arguments(request);
        let exit = self.run(mkfs, arguments, None).inspect_err(|_| self.erase_unneeded_marker())?;
        crash::point("format.ran");
        let made = if exit.code == 0 { self.read_superblock()? } else { None };
        if made.is_some_and(|it| it.uuid == request.uuid && !it.in_progress) {
            return Ok(());
        }
        self.erase_unneeded_marker();
        Err(self.tool_failed(mkfs.tool, exit))
    }

    /// Erases the marker if mkfs failed before it left any debris.
    fn erase_unneeded_marker(&self) {
        let policy = Policy { noise_is_blank: true, ..Policy::default() };
        let is_blank = Evidence::gather(&self.device.file, None).is_ok_and(|evidence| {
            matches!(verdict(&Evidence { marker: None, ..evidence }, policy), Verdict::Format(_))
        });
        if is_blank && let Err(error) = marker::erase(self.device) {
            tracing::warn!(volume_id = %self.id, "{error}");
        }
    }
}

/// Zeroes the blocks in order. The last is zeroed only once the others are durable.
pub(super) fn zero_debris(device: &BlockDevice, blocks: &[u64]) -> io::Result<()> {
    let Some((last, others)) = blocks.split_last() else { return Ok(()) };
    let direct = DirectFile::writer(&device.file)?;
    for &offset in others {
        direct.zero(offset, BLOCK)?;
        crash::point("format.scrubbing");
    }
    direct.flush()?;
    direct.zero(*last, BLOCK)?;
    crash::point("format.scrubbed");
    direct.flush()
}
