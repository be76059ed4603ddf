//! What `mount`, `unmount` and `delete` do about persistent mounts.

use std::time::{Duration, Instant};

use blockagent_proto::{id, v1};
use clap::ValueEnum;

use super::Session;
use super::mount::absolute;
use crate::cli::Mount;
use crate::error::{Error, Result};
use crate::output::quote;
use crate::persist::{self, Unit, mount_point};
use crate::resolve;

/// As long as systemd waits for a device in fstab.
const BOOT_WAIT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Session {
    pub(super) fn unit_for(&self, volume: &v1::Volume, path: &str, is_block: bool) -> Unit {
        let (socket, volume_id) = (self.agent.real_socket(), volume.id.clone());
        Unit { socket, volume_id, path: path.to_owned(), is_block }
    }

    /// The persistent mounts of a volume: all of them, or the one at `path`.
    pub(super) fn units_of(&self, volume_id: &str, path: Option<&str>) -> Vec<Unit> {
        let mut units = persist::installed(&self.agent.real_socket());
        units.retain(|unit| {
            unit.volume_id == volume_id
                && path.is_none_or(|path| persist::is_same_place(path, &unit.path))
        });
        units
    }

    /// A volume that has gone, with its disk or its pool, is still known by its units.
    pub(super) fn volume_of_units(&self, name: &str) -> Option<v1::Volume> {
        let mut ids = [name.to_owned(), id::for_pool_volume(name)].into_iter();
        let id = ids.find(|id| !self.units_of(id, None).is_empty())?;
        Some(v1::Volume { id, ..Default::default() })
    }

    /// Returns whether the unit is new or changed. A first attempt that fails leaves no unit, and
    /// no mount if `was_just_mounted`.
    pub(super) async fn install_or_roll_back(
        &self,
        unit: &Unit,
        args: &Mount,
        was_just_mounted: bool,
    ) -> Result<bool> {
        let is_first = self.units_of(&unit.volume_id, Some(&unit.path)).is_empty();
        let installed = persist::install(unit, &mount_flags(args, unit.is_block)?);
        if installed.is_err() && is_first {
            // The install's error is the one that the user needs.
            if was_just_mounted
                && let Ok(volume) = resolve::volume(&self.agent, &unit.volume_id).await
            {
                let _ = self.tear_down(&volume, Some(unit.path.clone())).await;
            }
            let _ = persist::remove(unit);
        }
        installed
    }

    /// At boot, a disk or a pool may appear after the agent has started.
    pub(super) async fn wait_for_volume(&self, id: &str) -> Result<v1::Volume> {
        let deadline = Instant::now() + BOOT_WAIT;
        loop {
            let found = resolve::volume(&self.agent, id).await.and_then(|it| match it.id == id {
                true => Ok(it),
                // Another volume has that id as its name.
                false => Err(Error::Refused(format!("no volume has the id {}", quote::word(id)))),
            });
            let is_ready =
                |it: &v1::Volume| it.problems.iter().all(|it| it.reason != "pool_unavailable");
            if found.as_ref().is_ok_and(is_ready) || Instant::now() >= deadline {
                return found;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// Returns a warning if it cannot. The unit's dependants are safe even then.
pub fn protect_mount_point(path: &str) -> Option<String> {
    let error = mount_point::set_immutable(path, true).err()?;
    Some(format!(
        "cannot make the mount point immutable: {error}. While the volume is not mounted, a program \
         that does not depend on its unit can write to {}",
        quote::word(path)
    ))
}

/// The flags with which the unit repeats this mount. After a reboot, no stage implies `--block`.
fn mount_flags(args: &Mount, is_block: bool) -> Result<Vec<String>> {
    let key_file = args.key_file.as_deref().map(absolute).transpose()?;
    let filesystem = args.access.fs.and_then(|it| it.to_possible_value());
    let flags = [
        filesystem.map(|it| format!("--fs={}", it.get_name())),
        is_block.then(|| "--block".to_owned()),
        args.read_only.then(|| "--read-only".to_owned()),
        args.partition.map(|number| format!("--partition={number}")),
        key_file.map(|path| format!("--key-file={path}")),
    ];
    let options = args.options.iter().map(|it| format!("--options={it}"));
    Ok(flags.into_iter().flatten().chain(options).collect())
}
