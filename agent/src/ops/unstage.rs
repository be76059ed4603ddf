//! Unstaging. It needs no device, record or working filesystem, and deletes no data.

use std::path::Path;

use super::trim;
use crate::crash;
use crate::device::BlockDevice;
use crate::mount::{ConfinedPath, PathState};
use crate::volume::{Error, Outcome, Stack, Staged, Volume, holders, limits, mounts, unmount};

/// With no path, this unstages the volume wherever it is staged.
pub fn unstage(volume: Volume<'_>, path: Option<&Path>) -> Result<Outcome, Error> {
    unmount_and_release(volume, path).map_err(holders::name_in)
}

fn unmount_and_release(volume: Volume<'_>, path: Option<&Path>) -> Result<Outcome, Error> {
    let Volume { id, backing, shared, .. } = volume;
    let confine = |path: &Path| shared.roots.confine_if_present("staging_path", path);
    let mut at = path.map(confine).transpose()?.flatten();
    let asked = at.as_ref().map(ConfinedPath::path).or(path).map(Path::to_owned);
    let is_mount = at.as_ref().map_or(Ok(false), ConfinedPath::is_mount)?;
    let recorded = volume.staged();
    let mut staged = match &recorded {
        Some(_) => recorded.clone(),
        None if !is_mount && shared.registry.was_unstaged(id) && path.is_some() => None,
        None => mounts::discover(volume)?,
    };
    if let Some(staged) = &mut staged {
        match (&asked, &staged.path) {
            (Some(asked), Some(actual)) if asked != actual => {
                let outcome = unstage_other_path(volume, staged, at.as_ref())?;
                // Which of another driver's mounts is the staging one is only a guess.
                if let Some(node) = staged.node().filter(|_| staged.options.is_none()) {
                    holders::check_not_mounted(volume, &node.whole())?;
                }
                return Ok(outcome);
            }
            (None, Some(actual)) => at = confine(actual)?,
            _ => {}
        }
        mounts::drop_unmounted_targets(volume, staged);
        // A staging mount that we adopted can be mistaken for a target.
        let mut targets = staged.publications.keys();
        if let Some(target) = targets.find(|target| Some(*target) != asked.as_ref()) {
            return Err(Error::StillPublished(target.clone()));
        }
        if recorded.is_none() {
            adopt_if_possible(volume, staged);
        }
    }

    // A caller can invent any number of ids, so only real volumes are recorded.
    if staged.is_some() || backing.exists(id) {
        if let Err(error) = shared.registry.set_unstaged(id, true) {
            tracing::warn!(volume_id = %id, "{error}");
        }
        crash::point("unstage.noted");
    }
    trim::before_unstage(volume);
    // The unmount waits for the writes that are still in memory.
    limits::remove(volume, staged.as_ref());
    let unmounted = unmount::staging_path(volume, staged.as_ref(), at.as_ref())?;
    clear_other_mounts(volume, staged.as_ref(), at.as_ref())?;
    let released = Stack::close(volume, staged.as_ref())?;
    Ok(Outcome::changed(unmounted || released))
}

/// Frees the copies of the staging mount that containers have. Fails if a volume that the agent did
/// not stage is still mounted beneath a mount root. Releasing any other finds that out.
fn clear_other_mounts(
    volume: Volume<'_>,
    staged: Option<&Staged>,
    at: Option<&ConfinedPath>,
) -> Result<(), Error> {
    let node = match staged {
        Some(staged) => staged.node(),
        None if volume.backing.exists(volume.id) => {
            volume.backing.find_attached(volume.id, None)?
        }
        None => None,
    };
    let Some(node) = Stack::find_decrypted(volume)?.or(node) else { return Ok(()) };
    let may_be_mounted = staged.is_none_or(|it| it.filesystem.is_some());
    let is_held =
        may_be_mounted && BlockDevice::open(&node).is_ok_and(|it| it.is_held_exclusively());
    // When a folder is removed, the kernel detaches what other namespaces have mounted on it.
    if let Some(at) = at.filter(|_| is_held) {
        if let Err(error) = at.remove_if_empty() {
            tracing::warn!(volume_id = %volume.id, "{error}");
        }
        crash::point("unstage.removed");
    }
    match staged.map_or(is_held, |it| it.options.is_none()) {
        true => holders::check_not_mounted(volume, &node.whole()),
        false => Ok(()),
    }
}

/// The volume is staged at another path than the one asked for, and stays staged there.
fn unstage_other_path(
    volume: Volume<'_>,
    staged: &Staged,
    at: Option<&ConfinedPath>,
) -> Result<Outcome, Error> {
    let Some(at) = at else { return Ok(Outcome::changed(false)) };
    let is_target = staged.publications.get(at.path()).is_some_and(|it| it.options.is_some());
    match at.state()? {
        PathState::Mount(_) if is_target => Err(Error::StillPublished(at.path().into())),
        // Another driver has staged it twice.
        PathState::Mount(mounted)
            if unmount::is_allowed(volume, Some(staged), at.path(), mounted) =>
        {
            unmount::all_at(volume, Some(staged), at, false).map(Outcome::changed)
        }
        _ => Ok(Outcome::changed(false)),
    }
}

/// Records what it can of a volume that another driver mounted. No failure stops the unstage.
fn adopt_if_possible(volume: Volume<'_>, staged: &Staged) {
    if let Err(error) = mounts::set_used_flag(volume, staged) {
        tracing::warn!(volume_id = %volume.id, "{error}");
    }
    // This lets a retry find the device, should its filesystem live on in another namespace.
    if volume.shared.registry.get(volume.id).is_ok() {
        volume.shared.registry.save_if_possible(staged);
    }
}
