//! The block devices of a volume, from its backing's up to those that are mounted or published.
//!
//! ```text
//! read-only views    one for each read-only raw block target
//! partition          if one was asked for        ◀── top(), which is otherwise the whole device
//! whole device       from the backing
//! ```

use std::path::Path;

use super::registry::DeviceLock;
use super::views::Views;
use super::{Error, Outcome, Problem, Staged, Volume};
use crate::backing::{AttachRequest, Attached, HistoryKey, Properties};
use crate::device::{BlockDevice, DeviceNode, loops};
use crate::sys::Failure;

pub struct Stack<'a> {
    pub volume: Volume<'a>,
    top: BlockDevice,
    /// The device that `top` is a partition of. It is open only during a stage.
    beneath: Option<BlockDevice>,
    history_file: Option<String>,
    /// It is staged already, as raw block.
    is_raw: bool,
    _lock: Option<DeviceLock<'a>>,
}

impl<'a> Stack<'a> {
    /// Attaches and opens the layers, for a stage. See [`AttachRequest`] for the arguments.
    pub fn open(
        volume: Volume<'a>,
        partition: u32,
        last_seen: Option<&DeviceNode>,
        may_modify: bool,
    ) -> Result<Outcome<(Self, Properties)>, Error> {
        let lock = volume.shared.registry.device_lock(volume.id);
        let lock_device = &|node: &DeviceNode| lock.acquire(node);
        let request = AttachRequest { partition, last_seen, may_modify, lock_device };
        let Attached { device, history_file, properties, warnings } =
            volume.backing.attach(volume.id, request)?;
        let (top, beneath) = match device.open_partition(partition)? {
            Some(partition) => (partition, Some(device)),
            None => (device, None),
        };
        let stack = Self { volume, top, beneath, history_file, is_raw: false, _lock: Some(lock) };
        Ok(Outcome { warnings, ..Outcome::default() }.with_value((stack, properties)))
    }

    /// Opens the very device that was staged, even if the volume's id leads to another by now.
    pub fn reopen(volume: Volume<'a>, staged: &Staged) -> Result<Self, Error> {
        let gone = || Error::Unhealthy(Problem::device_gone(staged));
        let top = match BlockDevice::open(&staged.node().ok_or_else(gone)?) {
            Err(error) if error.is_absent() => return Err(gone()),
            opened => opened?,
        };
        // Another device may have taken its number just before the open.
        staged.node().ok_or_else(gone)?;
        let history_file = staged.history_file.clone();
        Ok(Self {
            volume,
            top,
            beneath: None,
            history_file,
            is_raw: staged.filesystem.is_none(),
            _lock: None,
        })
    }

    /// Releases all layers of a volume that has no mounts left here, and drops its record. Returns
    /// whether anything changed. Needs neither the device nor the record.
    pub fn close(volume: Volume<'_>, staged: Option<&Staged>) -> Result<bool, Error> {
        let is_raw = staged.is_none_or(|staged| staged.filesystem.is_none());
        let mut changed = is_raw && Views::of(volume).detach(None)?;
        if let Some(Stack { top, .. }) = staged.and_then(|it| Stack::reopen(volume, it).ok()) {
            if is_raw && let Err(error) = top.flush() {
                tracing::error!(volume_id = %volume.id, "{error}");
            }
            // The filesystem may live on in another mount namespace. A backing that owns the
            // device finds that out when it releases it.
            if !is_raw && !volume.backing.owns_devices() && !top.can_open_exclusively()? {
                return Err(loops::Error::StillInUse(top.node).into());
            }
        }
        changed |= volume.backing.release(volume.id, staged.and_then(Staged::node).as_ref())?;
        Ok(volume.shared.registry.remove(volume.id)? || changed)
    }

    /// If an unstage finds a raw block volume's device open, the kernel detaches it at its last
    /// close. This cancels that, for a caller that wants the volume again.
    pub fn cancel_deferred_release(volume: Volume<'_>, staged: &Staged) -> Result<(), Error> {
        if staged.filesystem.is_none() {
            volume.backing.cancel_deferred_release(volume.id, staged.node().as_ref())?;
        }
        Ok(())
    }

    /// The device that holds the filesystem, or that is published as raw block.
    pub fn top(&self) -> &BlockDevice {
        &self.top
    }

    /// The backing's own device, in a stack that [`Self::open`] made.
    pub fn bottom(&self) -> &BlockDevice {
        self.beneath.as_ref().unwrap_or(&self.top)
    }

    pub fn history_key(&self) -> HistoryKey<'_> {
        HistoryKey { id: self.volume.id, file: self.history_file.as_deref() }
    }

    /// Adds the read-only view for one target.
    pub fn attach_view(&self, target: &Path) -> Result<BlockDevice, Error> {
        Ok(Views::of(self.volume).attach(&self.top, target)?)
    }

    /// Removes a target's read-only view. Returns whether it had one.
    pub fn detach_view(volume: Volume<'_>, target: &Path) -> Result<bool, Error> {
        Ok(Views::of(volume).detach(Some(target))?)
    }

    /// Whether every read-only view is as large as the device beneath it.
    pub fn views_are_full_size(&self) -> Result<bool, Failure> {
        Ok(self.views()?.iter().all(|view| view.node.size() >= self.top.node.size()))
    }

    /// Makes each layer, from the bottom up, show the size of the one beneath it.
    pub fn refresh_sizes(&self) -> Result<(), Failure> {
        self.volume.backing.refresh_size(&self.top)?;
        self.views()?.iter().try_for_each(loops::refresh_size)
    }

    /// Only a raw block volume has views, and the search for them reads every loop device.
    fn views(&self) -> Result<Vec<BlockDevice>, Failure> {
        match self.is_raw {
            true => Views::of(self.volume).find(None),
            false => Ok(Vec::new()),
        }
    }
}
