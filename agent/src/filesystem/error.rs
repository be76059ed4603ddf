//! Why a filesystem was not formatted, mounted, repaired or grown, and what to do about it.

use std::io;
use std::path::PathBuf;

use blockagent_proto::size::Size;

use super::{Filesystem, Refusal};
use crate::device::DeviceNode;
use crate::sys::Failure;
use crate::tool::{self, Exit, Tool};

/// Kubelet retries for ever, and would mount the volume between two steps of a repair.
pub const BEFORE_A_REPAIR: &str = "First stop the workload, so that nothing mounts it meanwhile, and \
     take a snapshot or a copy. A disk's /dev name can change, so look it up again with blockctl \
     devices";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not {} {device}: {refusal}", refusal.action())]
    Refused { device: PathBuf, refusal: Box<Refusal> },
    #[error(
        "not formatting or mounting {device}: it cannot be read ({cause}), so what it holds is \
         unknown. Check the disk and the kernel's log, and try again"
    )]
    Unreadable { device: PathBuf, cause: io::Error },
    #[error(
        "{} is too small for {filesystem}, which needs at least {}. Ask for more, or for another \
         filesystem", Size(*size), Size(filesystem.0.minimum_size())
    )]
    TooSmall { filesystem: Filesystem, size: u64 },
    #[error("the format option {0} {1}")]
    BadOption(&'static str, String),
    #[error("not formatting: {0}")]
    UnreadableOptions(String),
    #[error("{device} is in use, so {tool} cannot run on it; try again")]
    Busy { device: DeviceNode, tool: Tool },
    #[error("{tool} failed on {device} with status {}: {}", exit.code, exit.output)]
    ToolFailed { tool: Tool, device: PathBuf, exit: Exit },
    #[error(
        "not mounting {device}: its filesystem has errors that {fsck} will not repair unattended \
         ({}). {BEFORE_A_REPAIR}. Then run {fsck} -f on it by hand", exit.output
    )]
    NeedsRepair { fsck: Tool, device: PathBuf, exit: Exit },
    #[error(
        "the filesystem cannot grow while it is mounted: {0}. It grows offline at its next stage, \
         so stop the workload and start it again"
    )]
    NotOnline(String),
    #[error(
        "the filesystem cannot grow while it is mounted: {0}. Nor can it grow offline, as {1}. \
         Lower the claim's request, or remove the first cause"
    )]
    NeitherOnlineNorOffline(String, &'static str),
    #[error(
        "the filesystem cannot grow beyond {}, as {}. Lower the claim's request, or copy the data \
         to a new volume", Size(.0.bytes), .0.cause
    )]
    AtLimit(Limit),
    #[error(
        "the filesystem was not grown, as {fsck} finds errors in it ({}). {BEFORE_A_REPAIR}. Then \
         run {fsck} -f on {device}", exit.output
    )]
    UnfitToGrow { fsck: Tool, device: PathBuf, exit: Exit },
    #[error(
        "the filesystem is too full for {tool} to move its tables safely. Free {} in it, and it \
         grows at its next stage", Size(*lacking)
    )]
    TooFullToGrow { tool: Tool, lacking: u64 },
    #[error("the filesystem on {0} did not grow: {1}")]
    DidNotGrow(DeviceNode, String),
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error(transparent)]
    System(#[from] Failure),
}

/// The largest size that a filesystem can have, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub bytes: u64,
    pub cause: &'static str,
}
