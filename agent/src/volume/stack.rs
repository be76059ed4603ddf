//! The layers of a volume that growth passes through: its image or disk, its device, its read-only
//! views and its filesystem.

use super::{Error, Problem, Staged, Volumes};
use crate::backing::images::Entry;
use crate::device::loops;
use crate::device::{BlockDevice, DeviceNode};
use crate::filesystem::{History, MountedFilesystem};
use crate::id::{Kind, VolumeId};
use crate::mount::OpenMount;
use crate::ops::request::Expand;

pub struct Stack {
    /// `None` for a disk.
    pub entry: Option<Entry>,
    pub staged: Option<Staged>,
    /// `None` for a pool volume that is not staged.
    pub node: Option<DeviceNode>,
    device: Option<BlockDevice>,
    views: Vec<BlockDevice>,
    /// Only if the filesystem is to be grown.
    root: Option<OpenMount>,
}

impl Stack {
    pub fn size(&self) -> u64 {
        let image = self.entry.as_ref().map(|entry| entry.size);
        self.node.as_ref().map(DeviceNode::size).or(image).unwrap_or(0)
    }

    pub fn views_have_the_size(&self) -> bool {
        self.views.iter().all(|view| view.node.size() >= self.size())
    }

    pub fn filesystem(&self) -> Option<MountedFilesystem<'_>> {
        let filesystem = self.staged.as_ref()?.filesystem?;
        Some(MountedFilesystem {
            filesystem,
            root: self.root.as_ref()?,
            device: self.device.as_ref()?,
        })
    }
}

impl Volumes {
    pub fn open_stack(&self, want: &Expand) -> Result<Stack, Error> {
        let id = &want.id;
        let entry = if id.kind() == Kind::Disk { None } else { Some(self.entry(id)?) };
        entry.iter().try_for_each(|entry| self.pool.check_image(id, entry))?;
        self.check_no_other_writer(id)?;
        let mut stack =
            Stack { entry, staged: None, node: None, device: None, views: Vec::new(), root: None };

        let Some(staged) = self.staged_where_expected(want)? else {
            if stack.entry.is_none() {
                stack.node = Some(match self.inventory.find(id) {
                    // A stage would wait for it.
                    Err(error) if error.is_absent() => return Err(Error::NoSuchVolume),
                    found => found?.node,
                });
            }
            return Ok(stack);
        };
        let device = self.open_staged(&staged)?;
        if staged.filesystem.is_none() {
            stack.views = self.views(id).find(None)?;
        } else if !want.device_only {
            let (root, problem) = self.open_staging(&staged)?;
            let problem = problem.filter(Problem::is_error);
            stack.root = problem.map_or(Ok(root), |problem| Err(Error::Unhealthy(problem)))?;
        }
        Ok(Stack {
            staged: Some(staged),
            node: Some(device.node.clone()),
            device: Some(device),
            ..stack
        })
    }

    /// From the bottom up. An image keeps its new size even if the filesystem then cannot grow, so
    /// that the next stage finds it grown.
    pub fn grow_stack(&self, id: &VolumeId, stack: &mut Stack, size: u64) -> Result<(), Error> {
        if let Some(entry) = &mut stack.entry {
            self.pool.grow(id, entry, size)?;
            stack.device.iter().try_for_each(loops::refresh_size)?;
        }
        stack.views.iter().try_for_each(loops::refresh_size)?;
        if let Some((filesystem, staged)) = stack.filesystem().zip(stack.staged.as_ref()) {
            self.grow_mounted(id, &mut self.origin_of(staged)?, &filesystem)?;
            stack.entry.iter().try_for_each(|entry| self.pool.keep_allocated(id, entry))?;
        }
        Ok(())
    }

    /// Lets a growth that failed be tried once more.
    pub fn forget_failed_growth(&self, id: &VolumeId, stack: &mut Stack) -> Result<(), Error> {
        let forget = |history: &mut History| history.failed_growth = None;
        match (&mut stack.entry, &stack.staged) {
            (Some(entry), _) => Ok(self.pool.update(id, entry, |it| forget(&mut it.history))?),
            (None, Some(staged)) => self.change_history(id, &mut self.origin_of(staged)?, forget),
            (None, None) => Err(Error::NotStagedForRetry),
        }
    }

    fn staged_where_expected(&self, want: &Expand) -> Result<Option<Staged>, Error> {
        let at = want.path.as_deref().map(|path| self.expected_at(path)).transpose()?;
        let mut staged = self.recall(&want.id, at.as_ref())?;
        staged.iter_mut().for_each(|staged| self.prune(staged));
        if let Some(at) = at.filter(|at| !staged.as_ref().is_some_and(|it| it.is_at(at.path()))) {
            // Someone else may have published it since it was recorded.
            self.find_unrecorded(&want.id, at.path())?;
        }
        Ok(staged)
    }
}
