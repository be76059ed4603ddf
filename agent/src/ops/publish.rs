//! Publishing: binding a staged volume to a target.

use std::path::Path;

use super::request::Publish;
use super::stage::{Mode, StageState, difference};
use crate::backing::images;
use crate::crash;
use crate::mount::{self, ConfinedPath, DetachedMount, MountPointType, OpenMount, PathState};
use crate::volume::registry::Publication;
use crate::volume::{Error, Outcome, Problem, Staged, Volumes};

const MAX_TARGETS: usize = 1024;

impl Volumes {
    pub fn publish(&self, want: &Publish) -> Result<Outcome, Error> {
        let stage = &want.stage;
        let at = self.check_stage(stage)?;
        let target = self.roots.confine("target_path", &want.target)?;
        let remains = match self.stage_state(stage, at.as_ref())? {
            StageState::Whole(staged) => {
                return self.bind(want, staged, &target, Outcome::default());
            }
            _ if self.registry.was_unstaged(&stage.id) => return Err(Error::Unstaged),
            StageState::Unmounted(staged) => Some(staged),
            StageState::Nothing => None,
        };

        let mut stage = stage.clone();
        // As it was staged, which a publish for readers alone would not tell.
        stage.read_only = remains.as_ref().map_or(stage.read_only, |it| it.read_only);
        let (staged, done) = match self.bring_up(&stage, at.as_ref(), remains, Mode::MountOnly) {
            Err(Error::StagedOtherwise(how)) => return Err(Error::UnlikeStage(how)),
            brought_up => brought_up?,
        };
        self.bind(want, staged.clone(), &target, done).inspect_err(|_| {
            match self.unmount_staging(&stage.id, Some(&staged), at.as_ref()) {
                Ok(_) => self.abandon(&stage),
                Err(error) => {
                    tracing::warn!(volume_id = %stage.id, "after a failed publish: {error}")
                }
            }
        })
    }

    fn bind(
        &self,
        want: &Publish,
        mut staged: Staged,
        target: &ConfinedPath,
        mut done: Outcome,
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
        let existing = self.published_at(&mut staged, target)?;
        let mut stage = want.stage.clone();
        stage.read_only = publication.read_only;
        let unlike_stage = difference(&staged, &stage, false);
        if let Some(difference) =
            existing.as_ref().and_then(|it| it.difference(&publication, unlike_stage.is_some()))
        {
            return Err(Error::PublishedOtherwise { target: path.into(), difference });
        }
        if let Some(how) = unlike_stage {
            return Err(Error::UnlikeStage(how));
        }
        let root = self.open_for_publish(want, &staged, publication.read_only)?;
        if existing.is_some() {
            return Ok(done);
        }

        self.check_company(&mut staged, want.exclusive)?;
        self.check_idle_raw_volume(&staged)?;
        // A mounted filesystem needs nothing else of its pool, which may be unreadable.
        match self.check_no_other_writer(&staged.id) {
            Err(Error::Pool(images::Error::System(_))) => {}
            checked => checked?,
        }
        target.check_vacant(if root.is_some() {
            MountPointType::Folder
        } else {
            MountPointType::File
        })?;
        if staged.publications.is_empty() && !staged.read_only {
            let grown = self.take_due_growth(&mut staged);
            done.tolerate("the volume keeps its old size", grown);
        }
        let before = staged.clone();
        let bound = self.attach_target(want, &mut staged, publication, root.as_ref(), target);
        if bound.is_err() {
            drop(self.registry.save(&before));
            drop(self.views(&staged.id).release(Some(path)));
        }
        bound.map(|()| Outcome { changed: true, ..done })
    }

    /// The publication that stands at `target`. A record of one that does not is dropped.
    fn published_at(
        &self,
        staged: &mut Staged,
        target: &ConfinedPath,
    ) -> Result<Option<Publication>, Error> {
        let path = target.path();
        let PathState::Mount(mounted) = target.state()? else {
            staged.publications.remove(path);
            return Ok(None);
        };
        if !staged.matches_mount(path, mounted) {
            let found = self.discover(&staged.id)?.filter(|found| found.device == staged.device);
            let publication = found.and_then(|mut found| found.publications.remove(path));
            let publication = publication.ok_or(mount::Error::Occupied { path: path.into() })?;
            staged.publications.insert(path.into(), publication);
            self.registry.save(staged)?;
        }
        Ok(staged.publications.get(path).cloned())
    }

    /// Proves that the staging path is this volume and is fit for use. `None` for raw block.
    fn open_for_publish(
        &self,
        want: &Publish,
        staged: &Staged,
        read_only: bool,
    ) -> Result<Option<OpenMount>, Error> {
        let Some((mount, filesystem)) = want.stage.mount.as_ref().zip(staged.filesystem) else {
            return self.keep_attached(staged).map(|()| None);
        };
        self.check_mount_options(mount, filesystem)?;
        let (root, problem) = self.open_staging(staged)?;
        match problem.filter(|problem| problem.is_error() && (!read_only || root.is_none())) {
            Some(problem) => Err(Error::Unhealthy(problem)),
            None => root.map(Some).ok_or_else(|| Error::Unhealthy(Problem::mount_gone(staged))),
        }
    }

    fn check_company(&self, staged: &mut Staged, exclusive: bool) -> Result<(), Error> {
        let check = |staged: &Staged| {
            let rival = staged.publications.iter().find(|(_, other)| exclusive || other.exclusive);
            match rival {
                Some((path, _)) => Err(Error::SingleWriter(path.clone())),
                None if staged.publications.len() >= MAX_TARGETS => {
                    Err(Error::TooManyTargets(MAX_TARGETS))
                }
                None => Ok(()),
            }
        };
        if staged.growth_due || check(staged).is_err() {
            self.prune(staged);
        }
        check(staged)
    }

    fn attach_target(
        &self,
        want: &Publish,
        staged: &mut Staged,
        mut publication: Publication,
        root: Option<&OpenMount>,
        target: &ConfinedPath,
    ) -> Result<(), Error> {
        let path: &Path = target.path();
        // The device stays open until its node is bound, so that its number stays its own.
        let (bind, _device) = match want.stage.mount.as_ref().zip(root) {
            Some((mount, root)) => {
                (DetachedMount::bind_folder(root, &mount.options, publication.read_only)?, None)
            }
            None => {
                let mut device = self.open_staged(staged)?;
                if publication.read_only {
                    device = self.views(&staged.id).attach(&device, path)?;
                    publication.view = Some(device.node.number);
                } else {
                    self.mark_used(staged)?;
                }
                (DetachedMount::bind_device(&device)?, Some(device))
            }
        };
        staged.publications.insert(path.into(), publication);
        self.registry.save(staged)?;
        bind.attach(target)?;
        crash::point("publish.mounted");
        Ok(())
    }
}

impl Publication {
    fn difference(&self, wanted: &Self, unlike_stage: bool) -> Option<&'static str> {
        // Of a mount that someone else made, only whether it is writable is known.
        let is_known = self.options.is_some();
        Some(match () {
            () if self.read_only && !wanted.read_only => "read-only",
            () if !self.read_only && wanted.read_only => "writable",
            () if unlike_stage => "with another access type",
            () if is_known && self.options != wanted.options => "with other mount options",
            () if is_known && self.exclusive != wanted.exclusive => "with another access mode",
            () => return None,
        })
    }
}
