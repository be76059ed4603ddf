//! Whose a mount is, with or without a record of it.

use std::path::Path;

use super::backing::history_file_name;
use super::registry::Publication;
use super::{Error, Staged, Volumes};
use crate::device::{DeviceNode, DeviceNumber};
use crate::filesystem::Filesystem;
use crate::id::{Kind, VolumeId};
use crate::mount::{ConfinedPath, Mounted, PathError, PathState, table};
use crate::sys::Failure;

impl Staged {
    /// Whether the record accounts for `mounted` being at `path`.
    pub fn matches_mount(&self, path: &Path, mounted: Mounted) -> bool {
        let view = self.publications.get(path).and_then(|publication| publication.view);
        self.is_at(path)
            && match mounted {
                Mounted::Filesystem(number) => {
                    self.filesystem.is_some() && number == self.device.number
                }
                Mounted::Device(number) => {
                    self.filesystem.is_none() && number == view.unwrap_or(self.device.number)
                }
                Mounted::RemovedDevice => self.filesystem.is_none(),
                Mounted::Foreign => false,
            }
    }
}

impl Volumes {
    /// The volume's record. If it has none but is mounted, as by the driver that we replace, this
    /// makes one. `clue` is where the caller expects it, which spares most calls the mount table.
    pub fn recall(
        &self,
        id: &VolumeId,
        clue: Option<&ConfinedPath>,
    ) -> Result<Option<Staged>, Error> {
        if let Some(staged) = self.registry.get(id)? {
            return Ok(Some(staged));
        }
        let is_mount = clue.map_or(Ok(false), ConfinedPath::is_mount)?;
        // A raw pool volume's loop device may be in use with nothing at `clue`.
        if is_mount || id.kind() != Kind::Disk { self.adopt(id) } else { Ok(None) }
    }

    /// Gives a volume that has no record one, if it is mounted.
    pub fn adopt(&self, id: &VolumeId) -> Result<Option<Staged>, Error> {
        let found = self.discover(id)?;
        if let Some(staged) = &found {
            tracing::info!(volume_id = %id, "adopting the mounts of {}", staged.device_path().display());
            self.mark_used(staged)?;
            self.registry.save(staged)?;
        }
        Ok(found)
    }

    /// What the mount table shows of the volume beneath the mount roots.
    pub fn discover(&self, id: &VolumeId) -> Result<Option<Staged>, Failure> {
        let disk = (id.kind() == Kind::Disk).then(|| self.inventory.find(id).ok()).flatten();
        let whole = match id.kind() {
            Kind::Pool => self.pool.attached(id, None)?.map(|device| device.node),
            _ => disk.as_ref().map(|disk| disk.node.clone()),
        };
        let Some(whole) = whole else { return Ok(None) };
        let nodes: Vec<_> = whole.partitions().into_iter().chain([whole.clone()]).collect();
        let views: Vec<_> =
            self.views(id).find(None)?.iter().map(|view| view.node.number).collect();

        let mut found: Option<Staged> = None;
        for entry in table::read()? {
            let (number, filesystem) = match entry.mounted() {
                // Kubelet's subPath binds have another root, and are its own to remove.
                Mounted::Filesystem(number) if entry.root == Path::new("/") => {
                    let Some(filesystem) = Filesystem::named(&entry.filesystem) else { continue };
                    (number, Some(filesystem))
                }
                Mounted::Device(number) => (number, None),
                _ => continue,
            };
            let view = views.contains(&number).then_some(number);
            let node = nodes.iter().find(|node| node.number == number).or(view.map(|_| &whole));
            let Some(node) = node else { continue };
            let path = self.roots.as_configured(&entry.path).filter(|path| path.to_str().is_some());
            let Some(path) = path else { continue };

            let mark = disk
                .as_ref()
                .map(|disk| history_file_name(id, Some(disk), node.partition_number()));
            let staged =
                found.get_or_insert_with(|| Staged { filesystem, mark, ..Staged::on(id, node) });
            // The oldest mount is the staging one, unless it is named as kubelet names its targets.
            if filesystem.is_some() && staged.path.is_none() && !path.ends_with("mount") {
                (staged.path, staged.read_only) = (Some(path), entry.read_only);
            } else if staged.path.as_ref() != Some(&path) {
                let read_only = if filesystem.is_some() { entry.read_only } else { view.is_some() };
                staged
                    .publications
                    .insert(path, Publication { read_only, view, ..Publication::default() });
            }
        }
        Ok(found)
    }

    /// Resolves a path that a caller expects the volume at. Any fault in it means that it is not.
    pub fn expected_at(&self, path: &Path) -> Result<ConfinedPath, Error> {
        self.roots.confine("path", path).map_err(|error| match error {
            PathError::System(failure) => failure.into(),
            error => Error::Unreachable(error),
        })
    }

    /// The path, if the volume is mounted there as its record says.
    pub fn mount_at(&self, staged: &Staged, path: &Path) -> Result<Option<ConfinedPath>, Failure> {
        let at = match self.roots.confine("path", path) {
            Ok(at) => at,
            Err(PathError::System(failure)) => return Err(failure),
            Err(PathError::NoParent { .. }) => return Ok(None),
            // The roots have changed, or a folder above was swapped, and it may still be mounted.
            Err(error) => return Err(Failure::new("reach a mount", std::io::Error::other(error))),
        };
        let stands =
            matches!(at.state()?, PathState::Mount(mounted) if staged.matches_mount(path, mounted));
        Ok(stands.then_some(at))
    }

    /// The staging path, if the filesystem is mounted there.
    pub fn staging_mount(&self, staged: &Staged) -> Result<Option<ConfinedPath>, Failure> {
        match &staged.path {
            Some(path) if staged.filesystem.is_some() => self.mount_at(staged, path),
            _ => Ok(None),
        }
    }

    /// Drops the publications that are no longer mounted. One that cannot be reached is kept.
    pub fn prune(&self, staged: &mut Staged) {
        let record = staged.clone();
        staged.publications.retain(|path, _| !matches!(self.mount_at(&record, path), Ok(None)));
    }

    /// Whether teardown may unmount `mounted`: it is this volume's, or no present device's.
    pub fn may_unmount(
        &self,
        id: &VolumeId,
        staged: Option<&Staged>,
        path: &Path,
        mounted: Mounted,
    ) -> bool {
        let is_unowned = || self.registry.owner(path).is_none_or(|owner| owner == *id);
        staged.is_some_and(|staged| staged.matches_mount(path, mounted))
            || match mounted {
                Mounted::Foreign => false,
                Mounted::RemovedDevice => is_unowned(),
                Mounted::Filesystem(number) | Mounted::Device(number) => {
                    match DeviceNode::numbered(number).filter(|node| node.size() > 0) {
                        Some(node) => self.is_device_of(id, &node) || self.is_view_of(id, number),
                        None => is_unowned(),
                    }
                }
            }
    }

    fn is_device_of(&self, id: &VolumeId, node: &DeviceNode) -> bool {
        match id.kind() {
            Kind::Pool => self.pool.is_loop_of(id, node),
            _ => self.inventory.has_id(&node.whole(), id),
        }
    }

    fn is_view_of(&self, id: &VolumeId, number: DeviceNumber) -> bool {
        self.views(id).find(None).is_ok_and(|views| views.iter().any(|it| it.node.number == number))
    }
}
