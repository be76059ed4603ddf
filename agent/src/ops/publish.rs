//! Publishing: bind-mounting a staged volume at a target path.

use super::expand;
use super::request::Publish;
use super::stage::{self, StageState};
use crate::mount::{self, ConfinedPath, DetachedMount, MountPointType, OpenMount, PathState};
use crate::volume::{Error, Outcome, Problem, Publication, Stack, Staged, Volume};
use crate::volume::{health, host_use, limits, mounts, unmount};
use crate::{backing, crash};

const MAX_TARGETS: usize = 1024;

pub fn publish(volume: Volume<'_>, want: &Publish) -> Result<Outcome, Error> {
    let at = stage::confine_path(volume, &want.stage)?;
    let target = volume.shared.roots.confine("target_path", &want.target)?;
    let previous = match stage::current_state(volume, at.as_ref())? {
        StageState::Staged(staged) => return publish_staged(volume, want, staged, &target),
        _ if volume.shared.registry.was_unstaged(volume.id) => return Err(Error::Unstaged),
        StageState::MountMissing(staged) => Some(staged),
        StageState::NotStaged => None,
    };

    // Kubelet does not repeat a stage whose mount has gone, as after a reboot. So this does.
    let mut again = want.stage.clone();
    // A read-only publish does not tell whether the stage was writable, but the record does.
    again.read_only = previous.as_ref().map_or(again.read_only, |it| it.read_only);
    let (outcome, staged) =
        match stage::stage_or_roll_back(volume, &again, at.as_ref(), previous, true) {
            Err(Error::AlreadyStagedDifferently(how)) => {
                return Err(Error::PublishConflictsWithStage(how));
            }
            restaged => restaged?.take_value(),
        };
    let published = publish_staged(volume, want, staged.clone(), &target).inspect_err(|_| {
        match unmount::staging_path(volume, Some(&staged), at.as_ref()) {
            Ok(_) => stage::roll_back(volume),
            Err(error) => tracing::warn!(volume_id = %volume.id, "after a failed publish: {error}"),
        }
    });
    Ok(outcome.then(published?))
}

fn publish_staged(
    volume: Volume<'_>,
    want: &Publish,
    mut staged: Staged,
    target: &ConfinedPath,
) -> Result<Outcome, Error> {
    let publication = Publication {
        read_only: want.read_only || want.stage.read_only,
        exclusive: want.exclusive,
        options: Some(want.stage.options()),
        pod: want.pod.clone(),
        view: None,
    };
    let path = target.path();
    if staged.filesystem.is_some() && staged.path.as_deref() == Some(path) {
        return Err(mount::Error::Occupied { path: path.into() }.into());
    }
    let existing = publication_at(volume, &mut staged, target)?;
    let mut needed_stage = want.stage.clone();
    needed_stage.read_only = publication.read_only;
    let unlike_stage = stage::difference(&staged, &needed_stage, stage::Match::EnoughToPublish);
    if let Some(existing) = &existing
        && let Some(difference) = difference(existing, &publication, unlike_stage.is_some())
    {
        return Err(Error::PublishedOtherwise { target: path.into(), difference });
    }
    if let Some(how) = unlike_stage {
        return Err(Error::PublishConflictsWithStage(how));
    }
    let mount = open_healthy_mount(volume, &staged, publication.read_only)?;
    if existing.is_some() {
        return Ok(Outcome::changed(false));
    }

    check_other_targets(volume, &mut staged, want.exclusive)?;
    host_use::check_unpublished_raw_volume(volume, &staged)?;
    // A mounted filesystem needs nothing else from its backing, so a failed read is no obstacle.
    match volume.backing.check_no_other_writer(volume.id) {
        Err(backing::Error::System(_)) => {}
        checked => checked?,
    }
    target.check_vacant(if mount.is_some() {
        MountPointType::Folder
    } else {
        MountPointType::File
    })?;
    let grown = match staged.publications.is_empty() && !staged.read_only {
        true => expand::finish_deferred(volume, &mut staged),
        false => Ok(()),
    };
    let (before, limited) = (staged.clone(), limits::apply(&staged));
    bind(volume, want, &mut staged, publication, mount.as_ref(), target).inspect_err(|_| {
        drop(volume.shared.registry.save(&before));
        drop(Stack::detach_view(volume, path));
    })?;
    let grown = Outcome::warn_on_error("the volume keeps its old size", grown);
    Ok(Outcome::changed(true).then(grown).then(limited))
}

/// The publication that is mounted at `target`. A record of one that is not is dropped.
fn publication_at(
    volume: Volume<'_>,
    staged: &mut Staged,
    target: &ConfinedPath,
) -> Result<Option<Publication>, Error> {
    let path = target.path();
    let PathState::Mount(mounted) = target.state()? else {
        staged.publications.remove(path);
        return Ok(None);
    };
    if !staged.matches_mount(path, mounted) {
        let found = mounts::discover(volume)?.filter(|found| found.device == staged.device);
        let publication = found.and_then(|mut found| found.publications.remove(path));
        let publication = publication.ok_or(mount::Error::Occupied { path: path.into() })?;
        staged.publications.insert(path.into(), publication);
        volume.shared.registry.save(staged)?;
    }
    Ok(staged.publications.get(path).cloned())
}

/// Proves that the staging mount is this volume's and is fit for use. `None` for raw block.
fn open_healthy_mount(
    volume: Volume<'_>,
    staged: &Staged,
    read_only: bool,
) -> Result<Option<OpenMount>, Error> {
    if staged.filesystem.is_none() {
        return Stack::cancel_deferred_release(volume, staged).map(|()| None);
    }
    let (mount, problem) = health::open_staging_mount(volume, staged)?;
    match problem.filter(|problem| problem.is_error() && (!read_only || mount.is_none())) {
        Some(problem) => Err(Error::Unhealthy(problem)),
        None => mount.map(Some).ok_or_else(|| Error::Unhealthy(Problem::mount_gone(staged))),
    }
}

/// Fails if the volume has too many targets, or if it or one of them must be the only one.
fn check_other_targets(
    volume: Volume<'_>,
    staged: &mut Staged,
    exclusive: bool,
) -> Result<(), Error> {
    let check = |staged: &Staged| {
        let conflict = staged.publications.iter().find(|(_, other)| exclusive || other.exclusive);
        match conflict {
            Some((path, _)) => Err(Error::SingleWriter(path.clone())),
            None if staged.publications.len() >= MAX_TARGETS => {
                Err(Error::TooManyTargets(MAX_TARGETS))
            }
            None => Ok(()),
        }
    };
    // Asking the kernel takes time for each target, so it is done only where the answer matters.
    if staged.growth_deferred || check(staged).is_err() {
        mounts::drop_unmounted_targets(volume, staged);
    }
    check(staged)
}

/// Records the publication, and then mounts it. `mount` is `None` for raw block.
fn bind(
    volume: Volume<'_>,
    want: &Publish,
    staged: &mut Staged,
    mut publication: Publication,
    mount: Option<&OpenMount>,
    target: &ConfinedPath,
) -> Result<(), Error> {
    // The devices stay open until the node is bound, so that no other can take their numbers.
    let (detached, _open) = match want.stage.mount.as_ref().zip(mount) {
        Some((request, mount)) => {
            (DetachedMount::bind_folder(mount, &request.options, publication.read_only)?, None)
        }
        None => {
            let stack = Stack::reopen(volume, staged)?;
            let view =
                publication.read_only.then(|| stack.attach_view(target.path())).transpose()?;
            match &view {
                Some(view) => publication.view = Some(view.node.number),
                None => {
                    stack.clear_format_intent()?;
                    mounts::set_used_flag(volume, staged)?;
                }
            }
            (DetachedMount::bind_device(view.as_ref().unwrap_or(stack.top()))?, Some((stack, view)))
        }
    };
    staged.publications.insert(target.path().into(), publication);
    volume.shared.registry.save(staged)?;
    detached.attach(target)?;
    crash::point("publish.mounted");
    Ok(())
}

/// How the volume is published already, if that is not as wanted.
fn difference(
    existing: &Publication,
    wanted: &Publication,
    unlike_stage: bool,
) -> Option<&'static str> {
    // Of a mount that someone else made, only whether it is writable is known.
    let is_known = existing.options.is_some();
    Some(match () {
        () if existing.read_only && !wanted.read_only => "read-only",
        () if !existing.read_only && wanted.read_only => "writable",
        () if unlike_stage => "with another access type",
        () if is_known && existing.options != wanted.options => "with other mount options",
        () if is_known && existing.exclusive != wanted.exclusive => "with another access mode",
        () => return None,
    })
}
