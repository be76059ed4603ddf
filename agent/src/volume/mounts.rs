//! Finds where a volume is mounted, with or without a record of it.

use std::path::Path;

use super::views::Views;
use super::{Error, Publication, Staged, Volume};
use crate::backing::{self, HistoryKey};
use crate::device::crypt;
use crate::filesystem::Filesystem;
use crate::mount::{ConfinedPath, Mounted, PathError, PathState, table};
use crate::sys::Failure;

/// The volume's record. If it has none but is mounted, as by the driver that we replace, this makes
/// one. `expected` is where the caller expects it, which spares most calls the mount table.
pub fn find_or_adopt(
    volume: Volume<'_>,
    expected: Option<&ConfinedPath>,
) -> Result<Option<Staged>, Error> {
    if let Some(staged) = volume.shared.registry.get(volume.id)? {
        return Ok(Some(staged));
    }
    let is_mount = expected.map_or(Ok(false), ConfinedPath::is_mount)?;
    // A device that the agent attached may be published as raw block, with nothing at `expected`.
    let may_be_mounted =
        is_mount || volume.backing.owns_devices() || crypt::find(volume.id)?.is_some();
    if may_be_mounted { adopt(volume) } else { Ok(None) }
}

/// Gives a volume that has no record one, if it is mounted.
pub fn adopt(volume: Volume<'_>) -> Result<Option<Staged>, Error> {
    let found = discover(volume)?;
    if let Some(staged) = &found {
        let device = staged.device_path();
        tracing::info!(volume_id = %volume.id, "adopting the mounts of {}", device.display());
        set_used_flag(volume, staged)?;
        volume.shared.registry.save(staged)?;
    }
    Ok(found)
}

/// Records durably that the volume may hold data, so that it is never formatted.
pub fn set_used_flag(volume: Volume<'_>, staged: &Staged) -> Result<(), backing::Error> {
    volume
        .backing
        .update_history(staged.history_key(), &|it| (it.used, it.formatting) = (true, None))
}

/// Builds a record from what the mount table shows of the volume beneath the mount roots.
pub fn discover(volume: Volume<'_>) -> Result<Option<Staged>, Failure> {
    let Volume { id, backing, shared, .. } = volume;
    let Some(whole) = backing.find_attached(id, None)? else { return Ok(None) };
    let mut nodes: Vec<_> = whole.partitions().into_iter().chain([whole.clone()]).collect();
    let luks_device = |node: &_| crypt::luks_device(id, node);
    let decrypted =
        crypt::find(id)?.filter(|it| luks_device(it).is_some_and(|it| nodes.contains(&it)));
    let viewed = decrypted.clone().unwrap_or(whole);
    nodes.extend(decrypted);
    let views: Vec<_> = Views::of(volume).find(None)?.iter().map(|it| it.node.number).collect();

    let mut found: Option<Staged> = None;
    for entry in table::read()? {
        let (number, filesystem) = match entry.mounted() {
            // Kubelet's subPath binds have another root, and are its own to remove.
            Mounted::Filesystem(number) if entry.root == Path::new("/") => {
                let Some(filesystem) = Filesystem::for_type(&entry.filesystem) else { continue };
                (number, Some(filesystem))
            }
            Mounted::Device(number) => (number, None),
            _ => continue,
        };
        let view = views.contains(&number).then_some(number);
        let node = nodes.iter().find(|node| node.number == number).or(view.map(|_| &viewed));
        let Some(node) = node else { continue };
        let path = shared.roots.as_configured(&entry.path).filter(|path| path.to_str().is_some());
        let Some(path) = path else { continue };

        let staged = found.get_or_insert_with(|| {
            let history_file = backing.history_file(id, luks_device(node).as_ref().unwrap_or(node));
            let key = HistoryKey { id, file: history_file.as_deref() };
            // Teardown must work with a record that cannot be read.
            let limits = backing.limits(key).unwrap_or_default();
            Staged { filesystem, history_file, limits, ..Staged::new(volume, node) }
        });
        // The oldest mount is the staging one, unless it is named as kubelet names its targets.
        if filesystem.is_some() && staged.path.is_none() && !path.ends_with("mount") {
            (staged.path, staged.read_only) = (Some(path), entry.read_only);
        } else if staged.path.as_ref() != Some(&path) {
            let read_only = if filesystem.is_some() { entry.read_only } else { view.is_some() };
            let publication = Publication { read_only, view, ..Publication::default() };
            staged.publications.insert(path, publication);
        }
    }
    Ok(found)
}

/// As [`discover`], but fails unless the volume is mounted at `path`.
pub fn discover_at(volume: Volume<'_>, path: &Path) -> Result<Staged, Error> {
    let at = confine_expected(volume, path)?;
    let found = if at.is_mount()? { discover(volume)? } else { None };
    found.filter(|staged| staged.is_at(at.path())).ok_or_else(|| Error::NotAt(path.into()))
}

/// Resolves a path that a caller expects the volume at. An invalid path means that it is not there.
pub fn confine_expected(volume: Volume<'_>, path: &Path) -> Result<ConfinedPath, Error> {
    volume.shared.roots.confine("path", path).map_err(|error| match error {
        PathError::System(failure) => failure.into(),
        error => Error::InvalidVolumePath(error),
    })
}

/// The staging path, if the filesystem is mounted there.
pub fn staging_mount(volume: Volume<'_>, staged: &Staged) -> Result<Option<ConfinedPath>, Failure> {
    match &staged.path {
        Some(path) if staged.filesystem.is_some() => mount_at(volume, staged, path),
        _ => Ok(None),
    }
}

/// Drops the publications that are no longer mounted. One that cannot be reached is kept.
pub fn drop_unmounted_targets(volume: Volume<'_>, staged: &mut Staged) {
    let record = staged.clone();
    staged.publications.retain(|path, _| !matches!(mount_at(volume, &record, path), Ok(None)));
}

/// The path, if the volume is mounted there as its record says.
fn mount_at(
    volume: Volume<'_>,
    staged: &Staged,
    path: &Path,
) -> Result<Option<ConfinedPath>, Failure> {
    let at = match volume.shared.roots.confine("path", path) {
        Ok(at) => at,
        Err(PathError::System(failure)) => return Err(failure),
        Err(PathError::NoParent { .. }) => return Ok(None),
        // The roots have changed, or a folder above was swapped, and it may still be mounted.
        Err(error) => return Err(Failure::new("reach a mount", std::io::Error::other(error))),
    };
    let is_mounted = matches!(at.state()?, PathState::Mount(it) if staged.matches_mount(path, it));
    Ok(is_mounted.then_some(at))
}
