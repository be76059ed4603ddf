//! Growing a volume: its storage, then its devices, then its filesystem.

use std::path::PathBuf;

use rustix::fs::FileType;

use super::request::Expand;
use crate::backing::{HistoryKey, NewSize, SizeComparison, SizeRange};
use crate::device::DeviceNode;
use crate::filesystem::{self, Filesystem, MountedFilesystem};
use crate::mount::{OpenMount, PathState};
use crate::volume::{
    Error, Outcome, Problem, Stack, Staged, Volume, growth, health, limits, mounts,
};

#[derive(Clone, Debug, Default)]
struct Situation {
    /// Every layer has the size, and so has a filesystem that is to be grown.
    is_large_enough: bool,
    /// In what way it is read-only, if it is.
    read_only: Option<&'static str>,
    /// Where it is published, if it may grow only offline.
    blocking_target: Option<PathBuf>,
    /// A device that its provider has yet to grow.
    short_device: Option<DeviceNode>,
    /// A partition that does not reach the device's new end.
    short_partition: Option<DeviceNode>,
}

#[derive(Debug, PartialEq)]
enum Step {
    Nothing,
    RefuseReadOnly(&'static str),
    RefusePublished(PathBuf),
    WaitForDevice(DeviceNode),
    RefusePartition(DeviceNode),
    Grow,
}

/// The outcome's value is the storage's size, less what was added for a LUKS header.
pub fn expand(volume: Volume<'_>, want: &Expand) -> Result<Outcome<u64>, Error> {
    let Volume { id, backing, .. } = volume;
    backing.check_intact(id)?;
    backing.check_no_other_writer(id)?;
    let mut staged = find_staged(volume, want)?;
    let stack = staged.as_ref().map(|staged| Stack::reopen(volume, staged)).transpose()?;
    let mount = match &staged {
        Some(staged) if !want.device_only => open_healthy_mount(volume, staged)?,
        _ => None,
    };
    let (device, header) = (stack.as_ref().map(|it| &it.storage().node), volume.header_bytes());
    let range = want.size.plus(header);
    let size = backing.compare_size(id, device, range)?;
    let new_size = NewSize { bytes: size.wanted, requested: range.required, limit: range.limit };
    if want.retry {
        backing.clear_failed_growth(
            staged.as_ref().map_or(HistoryKey { id, file: None }, Staged::history_key),
        )?;
    }

    let layers_are_grown =
        stack.as_ref().map_or(Ok(true), |it| layers_are_grown(it, mount.as_ref()))?;
    // Storage never shrinks, so after it has grown too far, asking for less would not help.
    let check_room_for_filesystem = || match (&stack, &mount) {
        (Some(stack), Some((filesystem, mount))) if size.current < size.wanted => {
            let mounted = MountedFilesystem::new(*filesystem, mount, stack.top());
            let device_size = mounted.device_size + (size.wanted - size.current);
            let grown = MountedFilesystem { device_size, ..mounted };
            growth::check_room_for_metadata(stack, &grown)
        }
        _ => Ok(()),
    };
    match decide(situation(&size, layers_are_grown, staged.as_ref(), want.offline_only)) {
        Step::Nothing => {
            // An agent that was killed just after growing the storage has not synced it.
            backing.grow(id, new_size)?;
            Ok(Outcome::changed(false).with_value(size.current.saturating_sub(header)))
        }
        Step::RefuseReadOnly(why) => Err(Error::ReadOnlyGrowth(why)),
        Step::RefusePublished(target) => {
            check_room_for_filesystem()?;
            backing.defer_growth(id, new_size)?;
            set_growth_deferred(volume, staged.as_mut(), true)?;
            let hostname = || rustix::system::uname().nodename().to_string_lossy().into_owned();
            Err(Error::GrowthNeedsUnpublish {
                node: want.node.clone().unwrap_or_else(hostname),
                target,
            })
        }
        Step::WaitForDevice(device) => {
            if let Err(error) = device.rescan() {
                tracing::warn!(volume_id = %id, "{error}");
            }
            Err(Error::NotGrown { size: device.size(), device, wanted: size.wanted })
        }
        Step::RefusePartition(partition) => Err(Error::PartitionNotGrown(partition)),
        Step::Grow => {
            check_room_for_filesystem()?;
            // Kubelet asks for the filesystem's part only after a publish, when it is too late.
            if want.offline_only && want.device_only {
                set_growth_deferred(volume, staged.as_mut(), true)?;
            }
            let _lifted = limits::lift(staged.as_ref());
            // The storage keeps its new size even if the rest fails. The next stage finishes it.
            backing.grow(id, new_size)?;
            stack.iter().try_for_each(|stack| grow_layers(stack, mount.as_ref(), want.size))?;
            if !want.device_only {
                set_growth_deferred(volume, staged.as_mut(), false)?;
            }
            let stored = || backing.cached_entry(id).map_or(size.wanted, |it| it.size);
            let size = device.map_or_else(stored, DeviceNode::size);
            Ok(Outcome::changed(true).with_value(size.saturating_sub(header)))
        }
    }
}

/// Finishes a growth that had to wait, now that the volume is staged but has no target.
pub(super) fn finish_deferred(volume: Volume<'_>, staged: &mut Staged) -> Result<(), Error> {
    let record = volume.backing.cached_entry(volume.id).map(|it| it.record);
    let pending = record.and_then(|it| Some(it.without_header(it.pending_size_bytes?)));
    if pending.is_none() && !staged.growth_deferred {
        return Ok(());
    }
    set_growth_deferred(volume, Some(staged), true)?;
    let size = SizeRange { required: pending, limit: None };
    drop(expand(volume, &Expand { size, ..Expand::default() })?);
    set_growth_deferred(volume, Some(staged), false)
}

/// The volume's record. Fails if the caller expects the volume at a path where it is not.
fn find_staged(volume: Volume<'_>, want: &Expand) -> Result<Option<Staged>, Error> {
    let at = want.path.as_deref().map(|path| mounts::confine_expected(volume, path)).transpose()?;
    let mut staged = mounts::find_or_adopt(volume, at.as_ref())?;
    staged.iter_mut().for_each(|staged| mounts::drop_unmounted_targets(volume, staged));
    if let Some(at) = at.filter(|at| !staged.as_ref().is_some_and(|it| it.is_at(at.path()))) {
        // Nothing is mounted at a raw volume's staging path, so an adopted record lacks that path.
        if at.state()? == PathState::Entry(FileType::Directory) {
            let found =
                staged.clone().map_or_else(|| mounts::discover(volume), |it| Ok(Some(it)))?;
            if found.is_some_and(|it| it.filesystem.is_none() && it.path.is_none()) {
                return staged.map_or_else(|| mounts::adopt(volume), |it| Ok(Some(it)));
            }
        }
        // Someone else may have published it since it was recorded.
        mounts::discover_at(volume, at.path())?;
    }
    Ok(staged)
}

/// `None` for raw block.
fn open_healthy_mount(
    volume: Volume<'_>,
    staged: &Staged,
) -> Result<Option<(Filesystem, OpenMount)>, Error> {
    let (mount, problem) = health::open_staging_mount(volume, staged)?;
    match problem.filter(Problem::is_error) {
        Some(problem) => Err(Error::Unhealthy(problem)),
        None => Ok(staged.filesystem.zip(mount)),
    }
}

fn layers_are_grown(
    stack: &Stack<'_>,
    mount: Option<&(Filesystem, OpenMount)>,
) -> Result<bool, Error> {
    let fills_device = |(filesystem, mount): &(Filesystem, OpenMount)| {
        MountedFilesystem::new(*filesystem, mount, stack.top()).fills_device()
    };
    Ok(stack.layers_are_full_size()? && mount.map_or(Ok(true), fills_device)?)
}

fn grow_layers(
    stack: &Stack<'_>,
    mount: Option<&(Filesystem, OpenMount)>,
    wanted: SizeRange,
) -> Result<(), Error> {
    stack.refresh_sizes()?;
    if let Some((filesystem, mount)) = mount {
        match growth::grow_online(stack, *filesystem, mount) {
            // The request has been lowered to what the filesystem can have, and now has.
            Err(Error::Filesystem(filesystem::Error::AtLimit(limit)))
                if wanted.required.is_some_and(|required| required <= limit.bytes) => {}
            grown => grown?,
        }
        stack.volume.backing.reallocate(stack.volume.id)?;
    }
    Ok(())
}

fn situation(
    size: &SizeComparison,
    layers_are_grown: bool,
    staged: Option<&Staged>,
    offline_only: bool,
) -> Situation {
    let read_only = match size.is_read_only {
        true => Some("a read-only device"),
        false => staged.filter(|staged| staged.read_only).map(|_| "staged read-only"),
    };
    let target = staged.and_then(|staged| staged.publications.keys().next());
    Situation {
        is_large_enough: size.is_large_enough && layers_are_grown,
        read_only,
        blocking_target: target.filter(|_| offline_only).cloned(),
        short_device: size.short_device.clone(),
        short_partition: size.short_partition.clone(),
    }
}

fn decide(situation: Situation) -> Step {
    match situation {
        Situation { is_large_enough: true, .. } => Step::Nothing,
        Situation { read_only: Some(why), .. } => Step::RefuseReadOnly(why),
        Situation { blocking_target: Some(target), .. } => Step::RefusePublished(target),
        Situation { short_device: Some(device), .. } => Step::WaitForDevice(device),
        Situation { short_partition: Some(partition), .. } => Step::RefusePartition(partition),
        _ => Step::Grow,
    }
}

fn set_growth_deferred(
    volume: Volume<'_>,
    staged: Option<&mut Staged>,
    due: bool,
) -> Result<(), Error> {
    let Some(staged) = staged else { return Ok(()) };
    staged.growth_deferred = due;
    Ok(volume.shared.registry.save(staged)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_row_that_fits_decides() {
        let target = PathBuf::from("/t");
        let [device, partition] =
            [0, 1].map(|minor| DeviceNode { name: String::new(), number: u64::into(minor) });
        let mut situation = Situation {
            is_large_enough: true,
            read_only: Some("staged read-only"),
            blocking_target: Some(target.clone()),
            short_device: Some(device.clone()),
            short_partition: Some(partition.clone()),
        };
        assert_eq!(decide(situation.clone()), Step::Nothing);
        situation.is_large_enough = false;
        assert_eq!(decide(situation.clone()), Step::RefuseReadOnly("staged read-only"));
        situation.read_only = None;
        assert_eq!(decide(situation.clone()), Step::RefusePublished(target));
        situation.blocking_target = None;
        assert_eq!(decide(situation.clone()), Step::WaitForDevice(device));
        situation.short_device = None;
        assert_eq!(decide(situation), Step::RefusePartition(partition));
        assert_eq!(decide(Situation::default()), Step::Grow);
    }
}
