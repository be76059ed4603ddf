//! Decides what a stage does to a filesystem. It reads nothing and writes nothing.

use super::refusal::FormatBan;
use super::{
    Evidence, Filesystem, History, Policy, ProvenEmpty, Refusal, Superblock, Verdict, verdict,
};

/// Everything but the device's contents that the plan depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// `None` accepts whichever supported filesystem is there.
    pub wanted: Option<Filesystem>,
    /// What to format with if none is wanted.
    pub created_for: Option<Filesystem>,
    pub history: History,
    pub mode: StageMode,
    pub config_forbids_format: bool,
    pub mount_option_forbids_format: bool,
    /// Blocks that were never written may read as random bytes.
    pub noise_is_blank: bool,
    /// It is the inside of a LUKS volume whose header has no format intent.
    pub has_old_header: bool,
    /// A write to the device may fail for lack of space behind it.
    pub is_short_of_space: bool,
}

/// What keeps a stage from doing more than mounting. The default allows everything.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageMode {
    pub read_only: bool,
    /// A publish has found the staging mount gone. It never formats, repairs or grows.
    pub mount_only: bool,
    /// The filesystem lives on in some other mount. The new one joins that, and no tool may run.
    pub is_mounted_elsewhere: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub filesystem: Filesystem,
    pub before_mount: Vec<Step>,
    /// These run before the mount is attached to its path.
    pub after_mount: Vec<OptionalStep>,
}

/// If one of these fails, so does the stage.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Format(ProvenEmpty),
    EraseMarker,
    /// Mounts and unmounts it, so that the kernel replays the journal.
    ReplayJournal,
    /// Reads the superblock that the replay has left. `had_errors` decides if that is unreadable.
    RepairIfErrorsRemain {
        had_errors: bool,
    },
    Repair,
    /// If the repair fails, this also keeps the growth from being tried again.
    RepairInterruptedGrowth,
    /// Also clears the format intent in a LUKS header.
    SetUsedFlag,
}

/// If one of these fails, the stage succeeds with a warning.
#[derive(Debug, PartialEq, Eq)]
pub enum OptionalStep {
    GrowOnline,
    /// If it cannot grow online, it is unmounted, grown and mounted again.
    GrowOnlineOrOffline,
    /// Allocates again whatever a tool's discards have freed in a preallocated volume.
    Reallocate,
}

#[derive(Debug, PartialEq, Eq)]
pub enum NoPlan {
    Refused(Refusal),
    /// An offline growth was interrupted, and this stage may not run the fsck that must follow.
    GrowthInterrupted,
}

pub fn plan(evidence: &Evidence, request: &Request) -> Result<Plan, NoPlan> {
    let Request { wanted, history, mode, noise_is_blank, .. } = *request;
    let may_write = !mode.read_only && !mode.is_mounted_elsewhere;
    let may_run_tools = may_write && !mode.mount_only;

    let policy = Policy { wanted, history, ban: format_ban(request), noise_is_blank };
    let (filesystem, format, repairs) = match verdict(evidence, policy) {
        // With some ciphers, even unwritten blocks decrypt to a pattern.
        Verdict::Refuse(Refusal::Data(_)) if request.has_old_header => {
            return Err(NoPlan::Refused(Refusal::Banned(FormatBan::OldHeader)));
        }
        Verdict::Refuse(refusal) => return Err(NoPlan::Refused(refusal)),
        Verdict::Format(proof) => (
            wanted.or(request.created_for).unwrap_or_default(),
            Some(Step::Format(proof)),
            Vec::new(),
        ),
        Verdict::Use(filesystem, superblock) => {
            (filesystem, None, repairs(filesystem, superblock, request, may_run_tools)?)
        }
    };
    let erase_marker = may_write && (format.is_some() || evidence.has_marker());
    let first = format.into_iter().chain(erase_marker.then_some(Step::EraseMarker));
    let before_mount = first.chain(repairs).chain([Step::SetUsedFlag]).collect();

    let after_mount = match mode {
        _ if may_run_tools => vec![OptionalStep::GrowOnlineOrOffline, OptionalStep::Reallocate],
        StageMode { read_only: false, mount_only: false, .. } => vec![OptionalStep::GrowOnline],
        _ => Vec::new(),
    };
    Ok(Plan { filesystem, before_mount, after_mount })
}

/// What keeps the request from formatting even an empty device.
pub fn format_ban(request: &Request) -> Option<FormatBan> {
    let bans = [
        (request.has_old_header, FormatBan::OldHeader),
        (request.mode.mount_only, FormatBan::Publish),
        (request.config_forbids_format, FormatBan::Config),
        (request.mount_option_forbids_format, FormatBan::MountOption),
        (request.mode.read_only, FormatBan::ReadOnly),
    ];
    bans.into_iter().find_map(|(applies, ban)| applies.then_some(ban))
}

fn repairs(
    filesystem: Filesystem,
    superblock: Superblock,
    request: &Request,
    may_run_tools: bool,
) -> Result<Vec<Step>, NoPlan> {
    let growth_was_interrupted = request.history.growth_unfinished && filesystem.fsck().is_some();
    let had_errors = superblock.has_errors;
    Ok(match (may_run_tools, growth_was_interrupted) {
        (false, true) => return Err(NoPlan::GrowthInterrupted),
        (false, false) => Vec::new(),
        (true, true) => vec![Step::RepairInterruptedGrowth],
        // fsck empties the journal even if its replay could not be written. The kernel keeps it.
        (true, false) if request.is_short_of_space && superblock.needs_replay => {
            vec![Step::ReplayJournal, Step::RepairIfErrorsRemain { had_errors }]
        }
        (true, false) => Vec::from_iter(had_errors.then_some(Step::Repair)),
    })
}

#[cfg(test)]
#[path = "plan_tests.rs"]
mod tests;
