//! From an open device to a mounted filesystem: probe, format, check, mount, grow.

use super::growth::{self, NOT_GROWN};
use super::{Error, Outcome, Stack, Volume, fsck};
use crate::backing::{self, Properties};
use crate::filesystem::{
    self, Filesystem, FormatBan, FormatOptions, History, Policy, UnmountedDevice, Verdict, verdict,
};
use crate::mount::{self, DetachedMount, MountContext, MountOptions, OptionError};

/// What a caller asks of a volume's filesystem.
#[derive(Clone, Debug)]
pub struct FilesystemRequest {
    /// `None` accepts whichever supported filesystem is there.
    pub filesystem: Option<Filesystem>,
    pub options: MountOptions,
    pub format: FormatOptions,
}

/// What a stage may do to the filesystem besides mounting it.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageMode {
    pub read_only: bool,
    /// A publish has found the staging mount gone. It never formats, repairs or grows.
    pub mount_only: bool,
    /// The filesystem lives on in some other mount. The new one joins that, and no tool may run.
    pub is_mounted_elsewhere: bool,
}

/// Fails unless the filesystem's list, or the config, allows each mount option.
pub fn check_mount_options(
    volume: Volume<'_>,
    options: &MountOptions,
    filesystem: Filesystem,
) -> Result<(), OptionError> {
    let extra = volume.shared.settings.extra_mount_options.get(&filesystem);
    let extra = extra.into_iter().flatten().map(String::as_str);
    let allowed: Vec<_> = filesystem.allowed_options().iter().copied().chain(extra).collect();
    options.check(filesystem.name(), &allowed)
}

/// Returns a mount of the top of the stack that is not yet attached to any path.
pub fn mount_filesystem(
    stack: &Stack<'_>,
    properties: Properties,
    want: &FilesystemRequest,
    mode: StageMode,
) -> Result<Outcome<(Filesystem, DetachedMount)>, Error> {
    run(stack, properties, want, mode).map_err(|error| explain_if_out_of_space(stack.volume, error))
}

fn run(
    stack: &Stack<'_>,
    properties: Properties,
    want: &FilesystemRequest,
    mode: StageMode,
) -> Result<Outcome<(Filesystem, DetachedMount)>, Error> {
    let (volume @ Volume { id, backing, shared }, device) = (stack.volume, stack.top());
    let history = backing.history(stack.history_key())?;
    let is_short_of_space = backing.make_room_to_mount(id);
    let prepare = |filesystem: Filesystem| {
        check_mount_options(volume, &want.options, filesystem)?;
        let ours = filesystem.own_options(properties.is_preallocated);
        Ok::<_, Error>(MountContext::new(filesystem.name(), ours, &want.options, mode.read_only)?)
    };
    let bans = [
        (mode.mount_only, FormatBan::Publish),
        (shared.settings.never_format, FormatBan::Config),
        (want.options.never_format, FormatBan::MountOption),
        (mode.read_only, FormatBan::ReadOnly),
    ];
    let ban = bans.into_iter().find_map(|(applies, ban)| applies.then_some(ban));
    let evidence = backing.gather_evidence(id, device, history)?;
    let policy =
        Policy { wanted: want.filesystem, history, ban, noise_is_blank: properties.noise_is_blank };
    let unmounted = UnmountedDevice { tools: &shared.tools, id, device };
    let mut outcome = Outcome::default();
    // Options come first, so that a bad one is found before anything is written.
    let (filesystem, prepared, mut superblock) = match verdict(&evidence, policy) {
        Verdict::Use(filesystem, superblock) => (filesystem, prepare(filesystem)?, superblock),
        Verdict::Format(proof) => {
            let filesystem = want.filesystem.or(properties.created_for).unwrap_or_default();
            let prepared = prepare(filesystem)?;
            outcome.formatted = true;
            let _udev = stack.bottom().lock_against_udev();
            let announce =
                |intent| Ok::<_, Error>(backing.record_format_intent(id, device, intent)?);
            (filesystem, prepared, unmounted.format(proof, filesystem, &want.format, announce)?)
        }
        Verdict::Refuse(refusal) => {
            let (device, refusal) = (device.stable_path.clone(), Box::new(refusal));
            return Err(filesystem::Error::Refused { device, refusal }.into());
        }
    };

    let may_write = !mode.read_only && !mode.is_mounted_elsewhere;
    let may_repair = may_write && !mode.mount_only;
    if may_write && (outcome.formatted || evidence.has_marker()) {
        backing.erase_format_marker(device)?;
    }
    let needs_check = filesystem.is_ext() && history.needs_check && !outcome.formatted;
    // Someone may have begun a repair while a tool ran.
    let mount_now = |prepared: MountContext| {
        backing.check_no_other_writer(id)?;
        Ok::<_, Error>(prepared.mount(device)?)
    };
    if may_repair && is_short_of_space && !needs_check && superblock.needs_replay() {
        // e2fsck empties the journal even if its replay could not be written. The kernel keeps it.
        drop(mount_now(prepare(filesystem)?)?);
        superblock = unmounted.read_back()?.unwrap_or(superblock);
    }
    if may_repair && (needs_check || superblock.has_errors()) {
        let checked = fsck::repair(volume, &unmounted, is_short_of_space);
        if needs_check
            && matches!(checked, Err(Error::Filesystem(filesystem::Error::NeedsRepair { .. })))
        {
            // The growth would do the same damage again once this is repaired.
            growth::record_failure(stack)?;
        }
        checked?;
    } else if needs_check {
        return Err(Error::NeedsCheck);
    }
    backing.update_history(stack.history_key(), &|it| {
        *it = History { used: true, failed_growth: it.failed_growth, ..History::default() }
    })?;

    let mut mounted = mount_now(prepared)?;
    if !mode.read_only && !mode.mount_only {
        let root = mounted.root(device.node.number)?;
        match growth::grow_online(stack, filesystem, &root) {
            Err(Error::Filesystem(filesystem::Error::NotOnline(_))) if may_repair => {
                drop((root, mounted));
                outcome = outcome.then(growth::grow_offline(stack, &unmounted)?);
                mounted = mount_now(prepare(filesystem)?)?;
            }
            grown => outcome = outcome.then(Outcome::of_optional(NOT_GROWN, grown)),
        }
    }
    if may_repair {
        let consequence = "the image is not wholly allocated";
        outcome = outcome.then(Outcome::of_optional(consequence, backing.reallocate(id)));
    }
    Ok(outcome.with_value((filesystem, mounted)))
}

/// The kernel and the tools see a full pool only as I/O errors, and their advice would mislead.
fn explain_if_out_of_space(volume: Volume<'_>, error: Error) -> Error {
    use filesystem::Error::{NeedsRepair, System, ToolFailed};
    let may_be_a_failed_write = matches!(
        error,
        Error::Mount(mount::Error::Refused { .. })
            | Error::Filesystem(ToolFailed { .. } | NeedsRepair { .. } | System(_))
            | Error::Backing(backing::Error::System(_))
            | Error::System(_)
    );
    match may_be_a_failed_write.then(|| volume.backing.out_of_space_error(volume.id)).flatten() {
        Some(out_of_space) => {
            tracing::warn!("while the pool is full: {error}");
            out_of_space.into()
        }
        None => error,
    }
}
