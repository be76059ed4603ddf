//! Unpublishing and unstaging. Neither needs the device, a record or a working filesystem, and
//! neither deletes data.

use std::path::Path;

use crate::id::{Kind, VolumeId};
use crate::mount::{ConfinedPath, Mounted, PathState};
use crate::volume::{Error, Outcome, Staged, Volumes};
use crate::{crash, sys};

impl Volumes {
    pub fn unpublish(&self, id: &VolumeId, target: &Path) -> Result<Outcome, Error> {
        let at = self.roots.confine_if_present("target_path", target)?;
        let target = at.as_ref().map_or(target, ConfinedPath::path);
        let mut staged = self.registry.peek(id);
        if let Some(staged) = staged.as_mut().filter(|it| it.path.as_deref() == Some(target)) {
            if staged.options.is_some() {
                // That is no target, so there is nothing to unpublish.
                return Ok(Outcome::changed(false));
            }
            // Which of another driver's mounts is the staging one was a guess.
            staged.path = None;
        }

        let mut changed = false;
        if let Some(at) = &at {
            // While the staging mount stands, a freeze is no obstacle, and may be someone else's.
            let is_staged =
                staged.as_ref().is_some_and(|it| matches!(self.staging_mount(it), Ok(Some(_))));
            changed |= self.unmount_all(id, staged.as_ref(), at, !is_staged)?;
            crash::point("unpublish.unmounted");
            changed |= at.remove_if_empty()?;
            crash::point("unpublish.removed");
        }
        if staged.as_ref().is_none_or(|staged| staged.filesystem.is_none()) {
            changed |= self.views(id).release(Some(target))?;
        }
        if let Some(staged) = &mut staged {
            changed |= staged.publications.remove(target).is_some();
            self.registry.save_if_possible(staged);
        }
        Ok(Outcome::changed(changed))
    }

    /// With no path, wherever it is staged.
    pub fn unstage(&self, id: &VolumeId, path: Option<&Path>) -> Result<Outcome, Error> {
        let confine = |path: &Path| self.roots.confine_if_present("staging_path", path);
        let mut at = path.map(confine).transpose()?.flatten();
        let asked = at.as_ref().map(ConfinedPath::path).or(path).map(Path::to_owned);
        let is_mount = at.as_ref().map_or(Ok(false), ConfinedPath::is_mount)?;
        let recorded = self.registry.peek(id);
        let mut staged = match &recorded {
            Some(_) => recorded.clone(),
            None if !is_mount && self.registry.was_unstaged(id) && path.is_some() => None,
            None => self.discover(id)?,
        };
        if let Some(staged) = &mut staged {
            match (&asked, &staged.path) {
                (Some(asked), Some(actual)) if asked != actual => {
                    return self.unstage_elsewhere(staged, at.as_ref());
                }
                (None, Some(actual)) => at = confine(actual)?,
                _ => {}
            }
            self.prune(staged);
            // A mount that we adopted can be mistaken for a target.
            let mut targets = staged.publications.keys();
            if let Some(target) = targets.find(|target| Some(*target) != asked.as_ref()) {
                return Err(Error::StillPublished(target.clone()));
            }
            if recorded.is_none() {
                self.note_found(staged);
            }
        }

        // Ids are the caller's to invent, so only real volumes are noted.
        if staged.is_some() || self.pool.contains(id) || self.inventory.find(id).is_ok() {
            if let Err(error) = self.registry.set_unstaged(id, true) {
                tracing::warn!(volume_id = %id, "{error}");
            }
            crash::point("unstage.noted");
        }
        self.trim_before_unstage(id);
        let unmounted = self.unmount_staging(id, staged.as_ref(), at.as_ref())?;
        let released = self.release(id, staged.as_ref())?;
        Ok(Outcome::changed(unmounted || released))
    }

    /// The volume is staged at another path than the one asked for, and stays so.
    fn unstage_elsewhere(
        &self,
        staged: &Staged,
        at: Option<&ConfinedPath>,
    ) -> Result<Outcome, Error> {
        let Some(at) = at else { return Ok(Outcome::changed(false)) };
        let is_target = staged.publications.get(at.path()).is_some_and(|it| it.options.is_some());
        match at.state()? {
            PathState::Mount(_) if is_target => Err(Error::StillPublished(at.path().into())),
            // Another driver's second staging mount.
            PathState::Mount(mounted)
                if self.may_unmount(&staged.id, Some(staged), at.path(), mounted) =>
            {
                self.unmount_all(&staged.id, Some(staged), at, false).map(Outcome::changed)
            }
            _ => Ok(Outcome::changed(false)),
        }
    }

    /// Remembers what it can of a volume that another driver mounted.
    fn note_found(&self, staged: &Staged) {
        if let Err(error) = self.mark_used(staged) {
            tracing::warn!(volume_id = %staged.id, "{error}");
        }
        // So that a retry still knows the device, should its filesystem live on elsewhere.
        if self.registry.get(&staged.id).is_ok() {
            self.registry.save_if_possible(staged);
        }
    }

    pub fn unmount_staging(
        &self,
        id: &VolumeId,
        staged: Option<&Staged>,
        at: Option<&ConfinedPath>,
    ) -> Result<bool, Error> {
        let Some(at) = at else { return Ok(false) };
        let unmounted = self.unmount_all(id, staged, at, true)?;
        crash::point("unstage.unmounted");
        if staged.is_some_and(|staged| staged.made_path) {
            at.remove_if_empty()?;
            crash::point("unstage.removed");
        }
        Ok(unmounted)
    }

    /// Releases the device of a volume that has no mounts left here, and drops its record.
    pub fn release(&self, id: &VolumeId, staged: Option<&Staged>) -> Result<bool, Error> {
        let is_raw = staged.is_none_or(|staged| staged.filesystem.is_none());
        let mut changed = is_raw && self.views(id).release(None)?;
        if let Some(device) = staged.and_then(|staged| self.open_staged(staged).ok()) {
            if is_raw && let Err(error) = device.flush() {
                tracing::error!(volume_id = %id, "{error}");
            }
            if !is_raw && id.kind() == Kind::Disk && !device.can_open_exclusively()? {
                return Err(crate::device::loops::Error::StillInUse(device.node).into());
            }
        }
        if id.kind() == Kind::Pool {
            changed |= self.pool.release(id, staged.and_then(Staged::node).as_ref())?;
        }
        Ok(self.registry.remove(id)? || changed)
    }

    /// Other drivers have been known to stack mounts.
    fn unmount_all(
        &self,
        id: &VolumeId,
        staged: Option<&Staged>,
        at: &ConfinedPath,
        thaw: bool,
    ) -> Result<bool, Error> {
        let mut unmounted = false;
        while let PathState::Mount(mounted) = at.state()? {
            if !self.may_unmount(id, staged, at.path(), mounted) {
                return Err(Error::NotOurs(at.path().into()));
            }
            // A filesystem that is unmounted while frozen keeps its device, with no way to thaw it.
            if let Mounted::Filesystem(device) = mounted
                && let Some(root) = thaw.then(|| at.open_mount(device).ok()).flatten()
                && sys::fs::thaw(root.dir()).unwrap_or(false)
            {
                tracing::warn!(volume_id = %id, "thawed its filesystem in order to unmount it");
                crash::point("unstage.thawed");
            }
            at.unmount()?;
            unmounted = true;
        }
        Ok(unmounted)
    }
}
