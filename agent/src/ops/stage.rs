//! Staging: from a volume's id to a mounted filesystem, or to a device that is ready to publish.

use super::request::Stage;
use crate::crash;
use crate::filesystem::plan::StageMode;
use crate::mount::{ConfinedPath, MountPointType};
use crate::volume::encrypted::{self, OpenRequest};
use crate::volume::host_use::DeviceUse;
use crate::volume::prepare;
use crate::volume::{Error, Outcome, Stack, Staged, Volume, host_use, limits, mounts};

/// How much of a volume's stage the kernel still has.
pub(super) enum StageState {
    Staged(Staged),
    /// Its device is there, and targets may be, but the staging mount is not.
    MountMissing(Staged),
    NotStaged,
}

pub fn stage(volume: Volume<'_>, want: &Stage) -> Result<Outcome, Error> {
    let at = confine_path(volume, want)?;
    let previous = match current_state(volume, at.as_ref())? {
        StageState::Staged(staged) => {
            if let Some(difference) = difference(&staged, want, Match::Exact) {
                return Err(Error::AlreadyStagedDifferently(difference));
            }
            Stack::cancel_deferred_release(volume, &staged)?;
            host_use::check_unpublished_raw_volume(volume, &staged)?;
            volume.shared.registry.set_unstaged(volume.id, false)?;
            return Ok(limits::apply(&staged));
        }
        StageState::MountMissing(staged) => Some(staged),
        StageState::NotStaged => None,
    };
    Ok(stage_or_roll_back(volume, want, at.as_ref(), previous, false)?.without_value())
}

/// Resolves the staging path beneath a mount root.
pub(super) fn confine_path(
    volume: Volume<'_>,
    want: &Stage,
) -> Result<Option<ConfinedPath>, Error> {
    let at = want.path.as_ref().map(|path| volume.shared.roots.confine("staging_path", path));
    Ok(at.transpose()?)
}

/// `at` is the staging path that the caller wants. Fails if the volume is in use at another.
pub(super) fn current_state(
    volume: Volume<'_>,
    at: Option<&ConfinedPath>,
) -> Result<StageState, Error> {
    let Some(mut staged) = mounts::find_or_adopt(volume, at)? else {
        return Ok(StageState::NotStaged);
    };
    let is_mounted = mounts::staging_mount(volume, &staged)?.is_some();
    let has_device = staged.node().is_some();
    let is_complete = has_device && (is_mounted || staged.filesystem.is_none());
    if !is_complete {
        mounts::drop_unmounted_targets(volume, &mut staged);
    }
    let mount = staged.path.as_ref().filter(|_| is_mounted).or(staged.publications.keys().next());
    if !has_device {
        return mount.map_or(Ok(StageState::NotStaged), |path| Err(Error::DeadMount(path.clone())));
    }
    if let (Some(path), Some(at)) = (&staged.path, at)
        && path != at.path()
        && (is_complete || mount.is_some())
    {
        return Err(Error::StagedElsewhere(path.clone()));
    }
    Ok(if is_complete { StageState::Staged(staged) } else { StageState::MountMissing(staged) })
}

/// `previous` is the record of a stage whose mount has gone. See [`StageMode`] for `mount_only`.
pub(super) fn stage_or_roll_back(
    volume: Volume<'_>,
    want: &Stage,
    at: Option<&ConfinedPath>,
    previous: Option<Staged>,
    mount_only: bool,
) -> Result<Outcome<Staged>, Error> {
    let published = previous.as_ref().filter(|it| !it.publications.is_empty());
    if let Some(difference) = published.and_then(|it| difference(it, want, Match::EnoughToPublish))
    {
        return Err(Error::AlreadyStagedDifferently(difference));
    }
    attach_and_mount(volume, want, at, previous, mount_only).inspect_err(|_| roll_back(volume))
}

/// Undoes a stage that failed, or that a failed publish made, unless the volume has targets.
pub(super) fn roll_back(volume: Volume<'_>) {
    let mut staged = volume.staged();
    staged.iter_mut().for_each(|staged| mounts::drop_unmounted_targets(volume, staged));
    // Before its record is written, a stage has at most attached a device.
    let may_have_attached =
        || volume.backing.owns_devices() || !matches!(Stack::find_decrypted(volume), Ok(None));
    let has_work = staged.as_ref().map_or_else(may_have_attached, |it| it.publications.is_empty());
    if has_work && let Err(error) = Stack::close(volume, staged.as_ref()) {
        tracing::warn!(volume_id = %volume.id, "after a failed stage: {error}");
    }
}

fn attach_and_mount(
    volume: Volume<'_>,
    want: &Stage,
    at: Option<&ConfinedPath>,
    previous: Option<Staged>,
    mount_only: bool,
) -> Result<Outcome<Staged>, Error> {
    let (mount, read_only) = (want.mount.as_ref().zip(at), want.read_only);
    let made_path = match mount {
        Some((_, at)) => {
            !at.check_vacant(MountPointType::Folder)?
                || previous.as_ref().is_some_and(|it| it.made_path)
        }
        None => false,
    };
    let last_seen = previous.as_ref().and_then(Staged::storage_node);
    let opened =
        Stack::open(volume, want.partition, last_seen.as_ref(), !mount_only && !read_only)?;
    let (outcome, (stack, properties)) = Outcome::changed(true).then(opened).take_value();
    let storage = &stack.storage().node;
    if storage.is_read_only() && !read_only {
        return Err(Error::ReadOnlyDevice(storage.clone()));
    }
    limits::remove_inherited(&stack);
    let lifted = limits::lift(previous.as_ref());
    let request = open_request(want, previous.as_ref(), mount_only);
    let (outcome, stack) = outcome.then(encrypted::open(stack, properties, request)?).take_value();
    let node = &stack.top().node;

    let previous = match previous {
        Some(previous) if previous.device != node.instance() => {
            let target = previous.publications.into_keys().next();
            target.map_or(Ok(None), |target| Err(Error::DeadMount(target)))?
        }
        same_device => same_device,
    };
    let is_first = previous.is_none();
    let mut staged = Staged {
        path: at.map(|at| at.path().to_owned()),
        made_path,
        options: Some(want.options()),
        read_only,
        history_file: stack.history_key().file.map(str::to_owned),
        ..previous.unwrap_or_else(|| Staged::new(volume, node))
    };
    let device_use = host_use::refuse_if_used_by_host(&stack, &staged, is_first)?;
    let (outcome, limits) = outcome.then(limits::kept_for(&stack)).take_value();
    staged.limits = limits;

    let Some((mount, at)) = mount else {
        // A marker that stayed would one day let the raw data around it pass for debris.
        if is_first && !read_only {
            volume.backing.erase_format_marker(stack.top())?;
        }
        staged.filesystem = None;
        drop(lifted);
        return Ok(outcome.then(save_and_limit(volume, &staged)?).with_value(staged));
    };
    let is_mounted_elsewhere = device_use == DeviceUse::HeldExclusively;
    let mode = StageMode { read_only, mount_only, is_mounted_elsewhere };
    let mounted = prepare::mount_filesystem(&stack, properties, mount, mode)?;
    let (outcome, (filesystem, detached)) = outcome.then(mounted).take_value();
    staged.filesystem = Some(filesystem);
    staged.growth_deferred &= mount_only;
    drop(lifted);
    let outcome = outcome.then(save_and_limit(volume, &staged)?);
    detached.attach(at)?;
    crash::point("stage.mounted");
    Ok(outcome.with_value(staged))
}

fn open_request<'a>(
    want: &'a Stage,
    previous: Option<&Staged>,
    mount_only: bool,
) -> OpenRequest<'a> {
    let was_encrypted = previous.is_some_and(|it| it.luks_device.is_some());
    OpenRequest {
        is_asked_for: want.encrypted || was_encrypted,
        passphrase: want.passphrase.as_ref(),
        filesystem: want.mount.as_ref(),
        mode: StageMode { read_only: want.read_only, mount_only, is_mounted_elsewhere: false },
        multi_node: want.multi_node,
        may_be_open: was_encrypted || mount_only,
    }
}

/// The limits come last, so that they slow none of the stage's own work.
fn save_and_limit(volume: Volume<'_>, staged: &Staged) -> Result<Outcome, Error> {
    volume.shared.registry.set_unstaged(volume.id, false)?;
    volume.shared.registry.save(staged)?;
    Ok(limits::apply(staged))
}

/// How closely an existing stage must match a request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Match {
    Exact,
    /// The mount options may differ, and the stage may be writable where read-only is wanted.
    EnoughToPublish,
}

/// Describes how the existing stage differs from `want`, if it does.
pub(super) fn difference(staged: &Staged, want: &Stage, needed: Match) -> Option<String> {
    let exactly = needed == Match::Exact;
    let wanted = want.mount.as_ref().map(|mount| mount.filesystem);
    let same_options = staged.options.as_ref().is_none_or(|options| *options == want.options());
    Some(match (staged.filesystem, wanted) {
        (None, Some(_)) => "as raw block".into(),
        (Some(filesystem), None) => format!("as {filesystem}"),
        (Some(filesystem), Some(Some(wanted))) if filesystem != wanted => {
            format!("as {filesystem}, not {wanted}")
        }
        _ if staged.partition != want.partition => format!("with partition {}", staged.partition),
        _ if want.encrypted && staged.luks_device.is_none() => "without encryption".into(),
        _ if staged.read_only && !want.read_only => "read-only".into(),
        _ if exactly && !staged.read_only && want.read_only => "writable".into(),
        _ if exactly && !same_options => "with other mount options".into(),
        _ => return None,
    })
}
