//! The block devices of a volume, from its backing's up to those that are mounted or published.
//!
//! ```text
//! read-only views    one for each read-only raw block target
//! dm-crypt device    if it is encrypted          ◀── top(), the highest of these three
//! partition          if one was asked for        ◀── storage(), the higher of these two
//! whole device       from the backing            ◀── bottom()
//! ```

use std::path::Path;

use super::registry::DeviceLock;
use super::views::Views;
use super::{Error, Outcome, Problem, Staged, Volume, limits};
use crate::backing::{AttachRequest, Attached, HistoryKey, Properties};
use crate::device::{BlockDevice, DeviceNode, crypt, loops};
use crate::encryption::LuksDevice;
use crate::sys::Failure;

pub struct Stack<'a> {
    pub volume: Volume<'a>,
    /// The inside of `storage`, if that is encrypted.
    decrypted: Option<BlockDevice>,
    storage: BlockDevice,
    /// The device that `storage` is a partition of. It is open only during a stage.
    beneath: Option<BlockDevice>,
    history_file: Option<String>,
    /// It is staged already, as raw block.
    is_raw: bool,
    _lock: Option<DeviceLock<'a>>,
}

impl<'a> Stack<'a> {
    /// Attaches and opens the layers beneath any encryption, for a stage. See [`AttachRequest`] for the arguments.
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
        let (storage, beneath) = match device.open_partition(partition)? {
            Some(partition) => (partition, Some(device)),
            None => (device, None),
        };
        let stack = Self {
            volume,
            decrypted: None,
            storage,
            beneath,
            history_file,
            is_raw: false,
            _lock: Some(lock),
        };
        Ok(Outcome { warnings, ..Outcome::default() }.with_value((stack, properties)))
    }

    /// Adds the volume's dm-crypt device, which must be on [`Self::storage`].
    pub(super) fn with_decrypted(self, node: &DeviceNode) -> Result<Self, Error> {
        let decrypted = Some(name_after(&self.storage, BlockDevice::open(node)?));
        Ok(Self { decrypted, ..self })
    }

    /// Opens the very device that was staged, even if the volume's id leads to another by now.
    pub fn reopen(volume: Volume<'a>, staged: &Staged) -> Result<Self, Error> {
        let gone = || Error::Unhealthy(Problem::device_gone(staged));
        let open = |node: Option<DeviceNode>| match BlockDevice::open(&node.ok_or_else(gone)?) {
            Err(error) if error.is_absent() => Err(gone()),
            opened => Ok(opened?),
        };
        let storage = open(staged.storage_node())?;
        let decrypted = staged.luks_device.as_ref().map(|_| open(staged.node())).transpose()?;
        // Another device may have taken its number just before the open.
        staged.node().ok_or_else(gone)?;
        let history_file = staged.history_file.clone();
        Ok(Self {
            volume,
            decrypted: decrypted.map(|it| name_after(&storage, it)),
            storage,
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
        if let Some(stack) = staged.and_then(|it| Stack::reopen(volume, it).ok()) {
            let top = stack.top();
            if is_raw && let Err(error) = top.flush() {
                tracing::error!(volume_id = %volume.id, "{error}");
            }
            // The filesystem may live on in another mount namespace. A backing that owns the
            // device finds that out when it releases it.
            if !is_raw && !volume.backing.owns_devices() && !top.can_open_exclusively()? {
                return Err(loops::Error::StillInUse(top.node.clone()).into());
            }
        }
        limits::remove(volume, staged);
        changed |= crypt::remove(volume.id)?;
        let last_seen = staged.and_then(Staged::storage_node);
        changed |= volume.backing.release(volume.id, last_seen.as_ref())?;
        Ok(volume.shared.registry.remove(volume.id)? || changed)
    }

    /// If an unstage finds a raw block volume's device open, the kernel detaches it at its last
    /// close. This cancels that, for a caller that wants the volume again.
    pub fn cancel_deferred_release(volume: Volume<'_>, staged: &Staged) -> Result<(), Error> {
        if staged.filesystem.is_none() {
            volume.backing.cancel_deferred_release(volume.id, staged.storage_node().as_ref())?;
        }
        Ok(())
    }

    /// The device that holds the filesystem, or that is published as raw block.
    pub fn top(&self) -> &BlockDevice {
        self.decrypted.as_ref().unwrap_or(&self.storage)
    }

    /// The backing's device, or the partition of it. Any LUKS header is at its start.
    pub fn storage(&self) -> &BlockDevice {
        &self.storage
    }

    /// [`Self::storage`], for work on its LUKS header.
    pub(super) fn luks(&self) -> LuksDevice<'_> {
        LuksDevice { tools: &self.volume.shared.tools, id: self.volume.id, device: &self.storage }
    }

    pub fn is_encrypted(&self) -> bool {
        self.decrypted.is_some()
    }

    /// The volume's dm-crypt device, if it has one. Needs no record.
    pub fn find_decrypted(volume: Volume<'_>) -> Result<Option<DeviceNode>, Failure> {
        crypt::find(volume.id)
    }

    /// Makes sure that the inside of an encrypted volume is never formatted from now on.
    pub fn clear_format_intent(&self) -> Result<(), Error> {
        if self.is_encrypted() && !self.storage.node.is_read_only() {
            self.luks().clear_format_intent()?;
        }
        Ok(())
    }

    /// The backing's own device, in a stack that [`Self::open`] made.
    pub fn bottom(&self) -> &BlockDevice {
        self.beneath.as_ref().unwrap_or(&self.storage)
    }

    pub fn history_key(&self) -> HistoryKey<'_> {
        HistoryKey { id: self.volume.id, file: self.history_file.as_deref() }
    }

    /// Adds the read-only view for one target.
    pub fn attach_view(&self, target: &Path) -> Result<BlockDevice, Error> {
        let view = Views::of(self.volume).attach(self.top(), target)?;
        limits::clear_new_device(self.volume, &view);
        Ok(view)
    }

    /// Removes a target's read-only view. Returns whether it had one.
    pub fn detach_view(volume: Volume<'_>, target: &Path) -> Result<bool, Error> {
        Ok(Views::of(volume).detach(Some(target))?)
    }

    /// Whether each layer above the storage is as large as the one beneath it allows.
    pub fn layers_are_full_size(&self) -> Result<bool, Error> {
        let size = self.top().node.size();
        Ok(self.larger_decrypted_size()?.is_none()
            && self.views()?.iter().all(|it| it.node.size() >= size))
    }

    /// Makes each layer, from the bottom up, show the size of the one beneath it.
    pub fn refresh_sizes(&self) -> Result<(), Error> {
        self.volume.backing.refresh_size(&self.storage)?;
        self.refresh_decrypted_size()?;
        Ok(self.views()?.iter().try_for_each(loops::refresh_size)?)
    }

    pub(super) fn refresh_decrypted_size(&self) -> Result<(), Error> {
        let larger = self.larger_decrypted_size()?;
        Ok(larger.map_or(Ok(()), |size| crypt::resize(self.volume.id, size))?)
    }

    /// The size that the dm-crypt device could have, if there is one and it is smaller.
    fn larger_decrypted_size(&self) -> Result<Option<u64>, Error> {
        let Some(decrypted) = &self.decrypted else { return Ok(None) };
        let size = self.luks().header()?.inner_size(self.storage.node.size());
        Ok((size > decrypted.node.size()).then_some(size))
    }

    /// Only a raw block volume has views, and the search for them reads every loop device.
    fn views(&self) -> Result<Vec<BlockDevice>, Failure> {
        match self.is_raw {
            true => Views::of(self.volume).find(None),
            false => Ok(Vec::new()),
        }
    }
}

/// The dm-crypt device is gone by the time that an operator follows an error's advice.
fn name_after(storage: &BlockDevice, decrypted: BlockDevice) -> BlockDevice {
    let stable_path = format!("the decrypted inside of {}", storage.stable_path.display()).into();
    BlockDevice { stable_path, ..decrypted }
}
