//! Staging: from a volume's id to a mounted filesystem, or to a device that is ready to publish.

use super::request::Stage;
use crate::backing::images::Progress;
use crate::crash;
use crate::filesystem::marker;
use crate::id::Kind;
use crate::mount::{ConfinedPath, MountPointType};
use crate::volume::backing::{Backing, Origin};
use crate::volume::{Error, Outcome, Staged, Volumes};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Full,
    /// For a publish that finds the staging mount gone: no format, check or growth.
    MountOnly,
}

/// What there is of a volume's stage, by the kernel's word.
pub enum StageState {
    Whole(Staged),
    /// Its device is there, and targets may be, but the staging mount is not.
    Unmounted(Staged),
    Nothing,
}

impl Volumes {
    pub fn stage(&self, want: &Stage) -> Result<Outcome, Error> {
        let at = self.check_stage(want)?;
        let remains = match self.stage_state(want, at.as_ref())? {
            StageState::Whole(staged) => {
                if let Some(difference) = difference(&staged, want, true) {
                    return Err(Error::StagedOtherwise(difference));
                }
                self.keep_attached(&staged)?;
                self.check_idle_raw_volume(&staged)?;
                self.registry.set_unstaged(&want.id, false)?;
                return Ok(Outcome::changed(false));
            }
            StageState::Unmounted(staged) => Some(staged),
            StageState::Nothing => None,
        };
        let (_, done) = self.bring_up(want, at.as_ref(), remains, Mode::Full)?;
        Ok(done)
    }

    /// Checks all that can be checked without the device, and resolves the staging path.
    pub fn check_stage(&self, want: &Stage) -> Result<Option<ConfinedPath>, Error> {
        if let Some(mount) = &want.mount
            && let Some(filesystem) = mount.filesystem
        {
            self.check_mount_options(mount, filesystem)?;
            mount.format.check(filesystem)?;
        }
        let at = want.path.as_ref().map(|path| self.roots.confine("staging_path", path));
        Ok(at.transpose()?)
    }

    pub fn stage_state(
        &self,
        want: &Stage,
        at: Option<&ConfinedPath>,
    ) -> Result<StageState, Error> {
        let Some(mut staged) = self.recall(&want.id, at)? else { return Ok(StageState::Nothing) };
        let is_mounted = self.staging_mount(&staged)?.is_some();
        let is_present = staged.node().is_some();
        let is_whole = is_present && (is_mounted || staged.filesystem.is_none());
        if !is_whole {
            self.prune(&mut staged);
        }
        let mount =
            staged.path.as_ref().filter(|_| is_mounted).or(staged.publications.keys().next());
        if !is_present {
            return mount
                .map_or(Ok(StageState::Nothing), |path| Err(Error::DeadMount(path.clone())));
        }
        if let (Some(path), Some(at)) = (&staged.path, at)
            && path != at.path()
            && (is_whole || mount.is_some())
        {
            return Err(Error::StagedElsewhere(path.clone()));
        }
        Ok(if is_whole { StageState::Whole(staged) } else { StageState::Unmounted(staged) })
    }

    /// An unstage that found a raw volume's loop device open has left it to go at its last close.
    pub fn keep_attached(&self, staged: &Staged) -> Result<(), Error> {
        if staged.id.kind() == Kind::Pool && staged.filesystem.is_none() {
            self.pool.attach(&staged.id, &self.entry(&staged.id)?, staged.node().as_ref())?;
        }
        Ok(())
    }

    pub fn bring_up(
        &self,
        want: &Stage,
        at: Option<&ConfinedPath>,
        remains: Option<Staged>,
        mode: Mode,
    ) -> Result<(Staged, Outcome), Error> {
        let in_use = remains.as_ref().filter(|remains| !remains.publications.is_empty());
        if let Some(difference) = in_use.and_then(|remains| difference(remains, want, false)) {
            return Err(Error::StagedOtherwise(difference));
        }
        let mut done = Outcome::changed(true);
        match self.attach_and_mount(want, at, remains, mode, &mut done) {
            Ok(staged) => Ok((staged, done)),
            Err(error) => {
                self.abandon(want);
                Err(error)
            }
        }
    }

    /// Takes back a stage that failed, or that a failed publish made.
    pub fn abandon(&self, want: &Stage) {
        let mut staged = self.registry.peek(&want.id);
        staged.iter_mut().for_each(|staged| self.prune(staged));
        let has_work = staged.is_some() || want.id.kind() == Kind::Pool;
        if has_work
            && staged.as_ref().is_none_or(|staged| staged.publications.is_empty())
            && let Err(error) = self.release(&want.id, staged.as_ref())
        {
            tracing::warn!(volume_id = %want.id, "after a failed stage: {error}");
        }
    }

    fn attach_and_mount(
        &self,
        want: &Stage,
        at: Option<&ConfinedPath>,
        remains: Option<Staged>,
        mode: Mode,
        done: &mut Outcome,
    ) -> Result<Staged, Error> {
        let mount = want.mount.as_ref().zip(at);
        let made_path = match mount {
            Some((_, at)) => {
                !at.check_vacant(MountPointType::Folder)?
                    || remains.as_ref().is_some_and(|it| it.made_path)
            }
            None => false,
        };
        let mut backing = self.acquire(want, remains.as_ref(), mode, done)?;
        let node = backing.device.node.clone();
        let remains = match remains {
            Some(remains) if remains.device == node.instance() => Some(remains),
            Some(remains) => match remains.publications.into_keys().next() {
                Some(target) => return Err(Error::DeadMount(target)),
                None => None,
            },
            None => None,
        };
        // Only now: later, the claim may be that of the volume's own filesystem, or of a pod's LVM.
        let is_first = remains.is_none() && want.id.kind() != Kind::Pool;
        if is_first {
            backing.disk().check_unused_by_host()?;
        }
        if node.is_read_only() && !want.read_only {
            return Err(Error::ReadOnlyDevice(node));
        }

        let mut staged = Staged {
            path: at.map(|at| at.path().to_owned()),
            made_path,
            options: Some(want.options()),
            read_only: want.read_only,
            mark: match &backing.origin {
                Origin::Disk { mark, .. } => Some(mark.clone()),
                Origin::Pool(_) => None,
            },
            ..remains.unwrap_or_else(|| Staged::on(&want.id, &node))
        };
        let is_shared = !is_first && self.check_not_taken_by_host(&backing.device, &staged)?;
        let Some((mount, at)) = mount else {
            // A marker left here would one day excuse the raw data around it.
            if is_first && !want.read_only {
                marker::erase(&backing.device)?;
            }
            staged.filesystem = None;
            self.record(&staged)?;
            return Ok(staged);
        };
        let mounted = self.mount_filesystem(want, mount, &mut backing, mode, is_shared, done);
        let (filesystem, mounted) =
            mounted.map_err(|error| self.blame_full_pool(backing.origin.entry(), error))?;
        staged.filesystem = Some(filesystem);
        staged.growth_due &= mode == Mode::MountOnly;
        self.record(&staged)?;
        mounted.attach(at)?;
        crash::point("stage.mounted");
        Ok(staged)
    }

    fn acquire(
        &self,
        want: &Stage,
        remains: Option<&Staged>,
        mode: Mode,
        done: &mut Outcome,
    ) -> Result<Backing<'_>, Error> {
        if want.id.kind() == Kind::Disk {
            return self.open_disk(&want.id, want.partition);
        }
        let mut entry = self.entry(&want.id)?;
        self.pool.check_no_other_writer(&want.id)?;
        if mode == Mode::Full && !want.read_only {
            let rewritten = self.pool.rewrite_without_cow(&want.id, &entry, &Progress::default());
            done.tolerate("btrfs needs free space for each overwrite of its image", rewritten);
            if let Some(size) = entry.record.pending_size_bytes {
                done.tolerate(
                    "the volume keeps its old size",
                    self.pool.grow(&want.id, &mut entry, size),
                );
            }
        }
        self.attach(&want.id, entry, remains.and_then(Staged::node).as_ref())
    }

    fn record(&self, staged: &Staged) -> Result<(), Error> {
        self.registry.set_unstaged(&staged.id, false)?;
        Ok(self.registry.save(staged)?)
    }
}

/// How the volume is staged, if that is not as wanted. Unless `exactly`, only what a bind cannot
/// make up for counts.
pub fn difference(staged: &Staged, want: &Stage, exactly: bool) -> Option<String> {
    let wanted = want.mount.as_ref().map(|mount| mount.filesystem);
    let same_options = staged.options.as_ref().is_none_or(|options| *options == want.options());
    Some(match (staged.filesystem, wanted) {
        (None, Some(_)) => "as raw block".into(),
        (Some(filesystem), None) => format!("as {filesystem}"),
        (Some(filesystem), Some(Some(wanted))) if filesystem != wanted => {
            format!("as {filesystem}, not {wanted}")
        }
        _ if staged.partition != want.partition => format!("with partition {}", staged.partition),
        _ if staged.read_only && !want.read_only => "read-only".into(),
        _ if exactly && !staged.read_only && want.read_only => "writable".into(),
        _ if exactly && !same_options => "with other mount options".into(),
        _ => return None,
    })
}
