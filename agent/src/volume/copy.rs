//! Copies a volume or a snapshot as it was at one moment.

use super::{Error, Reason, Staged, Volumes};
use crate::backing::images::{self, Draft, Image, Progress};
use crate::device::BlockDevice;
use crate::id::{Kind, VolumeId};
use crate::mount::{OpenMount, table};

impl Volumes {
    /// The copy has all that had been written to the source by that moment.
    pub fn copy_at_rest(
        &self,
        id: &VolumeId,
        image: &Image,
        draft: &Draft<'_>,
        progress: &Progress,
    ) -> Result<(), Error> {
        let copy = |may_go_on: &dyn Fn() -> bool| draft.fill(image, progress, may_go_on);
        let recorded = self.registry.peek(id);
        let last_seen = recorded.as_ref().and_then(Staged::node);
        let attached = match id.kind() {
            Kind::Snapshot => None,
            _ => self.pool.attached_to(id, image, last_seen.as_ref())?,
        };
        let Some(device) = attached else {
            let before = image.modified()?;
            copy(&|| true)?;
            return if image.modified()? == before { Ok(()) } else { Err(Error::Torn) };
        };

        let staged = recorded.map_or_else(|| self.discover(id), |it| Ok(Some(it)))?;
        if let Some(root) = self.writable_root(staged.as_ref(), &device)? {
            // Writers go on during this, which leaves less for the freeze to flush.
            self.sync_filesystem(id, &root);
            let attempt = self.freezer.plan(draft, image)?;
            if self.freezer.hold_still(id, &device, &root, &attempt, copy)? {
                return Ok(());
            }
        }
        // Kubelet holds raw devices open, so closing one has flushed nothing.
        device.flush()?;
        if draft.shares_blocks {
            return Ok(copy(&|| true)?);
        }
        let before = device.node.sectors_written_if_idle();
        let is_still = || before.is_some() && device.node.sectors_written_if_idle() == before;
        match copy(&is_still) {
            Ok(()) if is_still() => Ok(()),
            Ok(()) | Err(images::Error::Stopped) => Err(Error::Torn),
            Err(error) => Err(error.into()),
        }
    }

    /// What to freeze. `None` if no filesystem on the device can have writes in memory.
    fn writable_root(
        &self,
        staged: Option<&Staged>,
        device: &BlockDevice,
    ) -> Result<Option<OpenMount>, Error> {
        if let Some(staged) = staged {
            if staged.filesystem.is_none() || staged.read_only {
                return Ok(None);
            }
            let (root, problem) = self.open_staging(staged)?;
            if root.is_some() || problem.is_some_and(|it| it.reason == Reason::FilesystemShutDown) {
                return Ok(root);
            }
        }
        match table::open_any(device.node.number)? {
            None if !device.can_open_exclusively()? => {
                Err(crate::device::loops::Error::StillInUse(device.node.clone()).into())
            }
            root => Ok(root),
        }
    }
}
