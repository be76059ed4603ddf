//! Growing a volume: whether it may, and what is remembered if it may not yet.

use std::path::PathBuf;

use super::request::{Expand, SizeRange};
use crate::device::DeviceNode;
use crate::volume::stack::Stack;
use crate::volume::{Error, Outcome, Staged, Volumes};

/// A partition table's own needs, and the alignment of the last partition's end.
const PARTITION_SLACK: u64 = 16 << 20;

#[derive(Clone, Debug, Default)]
struct Situation {
    /// The device, its read-only views and a filesystem that is to be grown all have the size.
    is_large_enough: bool,
    read_only: Option<&'static str>,
    /// Where it is published, if it may grow only offline.
    published_offline: Option<PathBuf>,
    /// A disk that its provider has yet to grow.
    short_disk: Option<DeviceNode>,
    /// A partition that leaves the disk's new space to others.
    short_partition: Option<DeviceNode>,
}

#[derive(Debug, PartialEq)]
enum Step {
    Nothing,
    RefuseReadOnly(&'static str),
    RefusePublished(PathBuf),
    WaitForDisk(DeviceNode),
    RefusePartition(DeviceNode),
    Grow,
}

fn look(stack: &Stack, wanted: u64, offline_only: bool) -> Result<Situation, Error> {
    let attached = stack.node.as_ref().filter(|_| stack.entry.is_none());
    let short_disk = attached.map(DeviceNode::whole).filter(|disk| disk.size() < wanted);
    // The size is the whole disk's, of which a partition that reaches its end has all it can.
    let falls_short = |node: &&DeviceNode| {
        let end = node.value("start").map(|start| start * 512 + node.size());
        end.is_some_and(|end| end + PARTITION_SLACK < wanted)
    };
    let short_partition = attached.filter(falls_short).cloned();
    let device_has_size = match attached {
        Some(_) => short_disk.is_none() && short_partition.is_none(),
        None => stack.size() >= wanted,
    };
    let is_filled = stack.filesystem().map_or(Ok(true), |it| it.fills_device())?;

    let staged = stack.staged.as_ref();
    let read_only = match stack.node.as_ref().is_some_and(DeviceNode::is_read_only) {
        true => Some("a read-only device"),
        false => staged.filter(|staged| staged.read_only).map(|_| "staged read-only"),
    };
    let published = staged.and_then(|staged| staged.publications.keys().next());
    Ok(Situation {
        is_large_enough: device_has_size && stack.views_have_the_size() && is_filled,
        read_only,
        published_offline: published.filter(|_| offline_only).cloned(),
        short_disk,
        short_partition,
    })
}

fn decide(situation: Situation) -> Step {
    match situation {
        Situation { is_large_enough: true, .. } => Step::Nothing,
        Situation { read_only: Some(why), .. } => Step::RefuseReadOnly(why),
        Situation { published_offline: Some(target), .. } => Step::RefusePublished(target),
        Situation { short_disk: Some(disk), .. } => Step::WaitForDisk(disk),
        Situation { short_partition: Some(partition), .. } => Step::RefusePartition(partition),
        _ => Step::Grow,
    }
}

impl Volumes {
    /// Returns the device's size too.
    pub fn expand(&self, want: &Expand) -> Result<(Outcome, u64), Error> {
        let (id, required) = (&want.id, want.size.required.unwrap_or(0));
        let mut stack = self.open_stack(want)?;
        if want.retry {
            self.forget_failed_growth(id, &mut stack)?;
        }
        let wanted = match &stack.entry {
            Some(entry) if required <= entry.size => entry.size,
            Some(_) => want.size.fit(required).ok_or(Error::NoSizeFits(required))?,
            None => required,
        };
        match decide(look(&stack, wanted, want.offline_only)?) {
            Step::Nothing => {
                // An agent that was killed just after growing the image has not synced it.
                stack.entry.iter_mut().try_for_each(|entry| self.pool.grow(id, entry, wanted))?;
                Ok((Outcome::changed(false), stack.size()))
            }
            Step::RefuseReadOnly(why) => Err(Error::ReadOnlyGrowth(why)),
            Step::RefusePublished(target) => {
                if let Some(entry) = stack.entry.as_mut().filter(|entry| entry.size < wanted) {
                    self.pool.check_growth(entry, wanted)?;
                    self.pool.update(id, entry, |it| it.pending_size_bytes = Some(wanted))?;
                }
                self.set_growth_due(stack.staged.as_mut(), true)?;
                let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
                Err(Error::PublishedOffline {
                    node: want.node.clone().unwrap_or_else(host),
                    target,
                })
            }
            Step::WaitForDisk(disk) => {
                if let Err(error) = disk.rescan() {
                    tracing::warn!(volume_id = %id, "{error}");
                }
                Err(Error::NotGrown { size: disk.size(), disk, wanted })
            }
            Step::RefusePartition(partition) => Err(Error::PartitionNotGrown(partition)),
            Step::Grow => {
                // Kubelet asks for the filesystem's part only after a publish, when it is too late.
                if want.offline_only && want.device_only {
                    self.set_growth_due(stack.staged.as_mut(), true)?;
                }
                self.grow_stack(id, &mut stack, wanted)?;
                if !want.device_only {
                    self.set_growth_due(stack.staged.as_mut(), false)?;
                }
                Ok((Outcome::changed(true), stack.size()))
            }
        }
    }

    /// Finishes an offline resize, now that the volume is staged but has no target.
    pub fn take_due_growth(&self, staged: &mut Staged) -> Result<(), Error> {
        let id = staged.id.clone();
        let pending = self.pool.cached(&id).and_then(|entry| entry.record.pending_size_bytes);
        if pending.is_none() && !staged.growth_due {
            return Ok(());
        }
        self.set_growth_due(Some(staged), true)?;
        let size = SizeRange { required: pending, limit: None };
        let (offline_only, device_only, retry) = (false, false, false);
        self.expand(&Expand {
            id,
            size,
            path: None,
            offline_only,
            device_only,
            retry,
            node: None,
        })?;
        self.set_growth_due(Some(staged), false)
    }

    fn set_growth_due(&self, staged: Option<&mut Staged>, due: bool) -> Result<(), Error> {
        let Some(staged) = staged else { return Ok(()) };
        staged.growth_due = due;
        Ok(self.registry.save(staged)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_row_that_fits_decides() {
        let target = PathBuf::from("/t");
        let [disk, partition] =
            [0, 1].map(|minor| DeviceNode { name: String::new(), number: u64::into(minor) });
        let mut situation = Situation {
            is_large_enough: true,
            read_only: Some("staged read-only"),
            published_offline: Some(target.clone()),
            short_disk: Some(disk.clone()),
            short_partition: Some(partition.clone()),
        };
        assert_eq!(decide(situation.clone()), Step::Nothing);
        situation.is_large_enough = false;
        assert_eq!(decide(situation.clone()), Step::RefuseReadOnly("staged read-only"));
        situation.read_only = None;
        assert_eq!(decide(situation.clone()), Step::RefusePublished(target));
        situation.published_offline = None;
        assert_eq!(decide(situation.clone()), Step::WaitForDisk(disk));
        situation.short_disk = None;
        assert_eq!(decide(situation), Step::RefusePartition(partition));
        assert_eq!(decide(Situation::default()), Step::Grow);
    }
}
