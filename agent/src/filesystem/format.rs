//! Formats a device that is proven empty, so that a retry can finish the job wherever it stops.

use std::io;

use uuid::Uuid;

use super::direct_file::DirectFile;
use super::evidence::{Evidence, Superblock};
use super::{
    Error, Filesystem, FormatOptions, Intent, Policy, ProvenEmpty, UnmountedDevice, Verdict,
};
use super::{ext, marker, verdict, xfs};
use crate::crash;
use crate::sys::direct::BLOCK;
use crate::sys::{Doing, Failure};
use crate::tool::Tool;

impl UnmountedDevice<'_> {
    /// `announce` must make the intent durable. It is called just before mkfs starts.
    pub fn format<E: From<Error>>(
        &self,
        proof: ProvenEmpty,
        filesystem: Filesystem,
        options: &FormatOptions,
        announce: impl FnOnce(Intent) -> Result<(), E>,
    ) -> Result<Superblock, E> {
        let node = &self.device.node;
        options.check(filesystem)?;
        filesystem.check_size(node.size())?;
        let program = self.program(match filesystem {
            Filesystem::Ext4 => Tool::MkfsExt4,
            Filesystem::Ext3 => Tool::MkfsExt3,
            Filesystem::Xfs => Tool::MkfsXfs,
        })?;
        let intent = Intent { filesystem, uuid: Uuid::new_v4() };
        let args = match filesystem {
            Filesystem::Xfs => xfs::mkfs_arguments(intent.uuid, options, program.version),
            _ => ext::mkfs_arguments(intent, options, proof.is_zeroed()),
        };

        self.claim(program.tool)?;
        // The new intent will not excuse what the last one left.
        self.scrub(proof.debris())
            .doing(format_args!("clear an unfinished format from {node}"))
            .map_err(Error::from)?;
        announce(intent)?;
        let exit = self.run(&program, args, None).inspect_err(|_| self.withdraw_marker())?;
        crash::point("format.ran");
        let made = if exit.code == 0 { self.finished(intent).map_err(Error::from)? } else { None };
        made.ok_or_else(|| {
            self.withdraw_marker();
            self.failed(program.tool, exit).into()
        })
    }

    fn scrub(&self, blocks: &[u64]) -> io::Result<()> {
        let Some((last, others)) = blocks.split_last() else { return Ok(()) };
        let raw = DirectFile::writer(&self.device.file)?;
        for &offset in others {
            raw.zero(offset, BLOCK)?;
            crash::point("format.scrubbing");
        }
        raw.flush()?;
        raw.zero(*last, BLOCK)?;
        crash::point("format.scrubbed");
        raw.flush()
    }

    fn finished(&self, intent: Intent) -> Result<Option<Superblock>, Failure> {
        Ok(self.read_back()?.filter(|superblock| match superblock {
            Superblock::Ext(it) => it.uuid == intent.uuid,
            Superblock::Xfs(it) => it.uuid == intent.uuid && !it.in_progress,
        }))
    }

    /// Takes the marker back if mkfs failed before it left anything for the marker to excuse.
    fn withdraw_marker(&self) {
        let policy = Policy { noise_is_blank: true, ..Policy::default() };
        let is_blank = Evidence::gather(&self.device.file, None).is_ok_and(|evidence| {
            matches!(verdict(&Evidence { marker: None, ..evidence }, policy), Verdict::Format(_))
        });
        if is_blank && let Err(error) = marker::erase(self.device) {
            tracing::warn!(volume_id = %self.id, "{error}");
        }
    }
}
