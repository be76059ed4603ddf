//! Unpublishing. It needs no device, record or working filesystem, and deletes no data.

use std::path::Path;

use crate::crash;
use crate::mount::ConfinedPath;
use crate::volume::{Error, Outcome, Stack, Volume, holders, mounts, unmount};

pub fn unpublish(volume: Volume<'_>, target: &Path) -> Result<Outcome, Error> {
    unmount_and_remove(volume, target).map_err(holders::name_in)
}

fn unmount_and_remove(volume: Volume<'_>, target: &Path) -> Result<Outcome, Error> {
    let at = volume.shared.roots.confine_if_present("target_path", target)?;
    let target = at.as_ref().map_or(target, ConfinedPath::path);
    let mut staged = volume.staged();
    if let Some(staged) = staged.as_mut().filter(|it| it.path.as_deref() == Some(target)) {
        if staged.options.is_some() {
            // The path is our staging mount, so there is nothing to unpublish.
            return Ok(Outcome::changed(false));
        }
        // Which of another driver's mounts is the staging one was a guess, and it was wrong.
        staged.path = None;
    }

    let mut changed = false;
    if let Some(at) = &at {
        // While the staging mount remains, a freeze is no obstacle, and may be someone else's.
        let has_staging_mount = staged
            .as_ref()
            .is_some_and(|it| matches!(mounts::staging_mount(volume, it), Ok(Some(_))));
        changed |= unmount::all_at(volume, staged.as_ref(), at, !has_staging_mount)?;
        crash::point("unpublish.unmounted");
        changed |= at.remove_if_empty()?;
        crash::point("unpublish.removed");
    }
    if staged.as_ref().is_none_or(|staged| staged.filesystem.is_none()) {
        changed |= Stack::detach_view(volume, target)?;
    }
    if let Some(staged) = &mut staged {
        changed |= staged.publications.remove(target).is_some();
        volume.shared.registry.save_if_possible(staged);
    }
    Ok(Outcome::changed(changed))
}
