//! What the doctor checks in an image pool, and the faults that a volume's health reports.

use std::fs::File;
use std::path::{Path, PathBuf};

use blockagent_proto::size::Size;
use rustix::fs::{Access, access};

use super::ImagePool;
use crate::backing::{Error, Fault, Pool, PoolEntry};
use crate::check::{Check, Severity};
use crate::id::VolumeId;

impl ImagePool {
    pub(super) fn faults(&self, id: &VolumeId, entry: &PoolEntry) -> Vec<Fault> {
        let missing = self.check_image(id, entry).err();
        let mut faults = Vec::from_iter(missing.map(|it| Fault::DataMissing(it.to_string())));
        let can_run_out = !id.is_snapshot() && !entry.record.preallocated;
        let Some(Ok(space)) = can_run_out.then(|| self.filesystem_space()) else { return faults };
        if space.is_full() {
            let advice = self.advice_when_full();
            faults
                .push(Fault::PoolFull(format!("the pool is full, so writes to it fail. {advice}")));
        }
        if space.is_nearly_full() {
            faults.push(Fault::PoolNearlyFull(format!(
                "the pool is nearly full, with {} left above its reserve. Run blockctl trim, \
                 enlarge its filesystem, or delete snapshots that are no longer needed",
                Size(space.free_above_reserve())
            )));
        }
        faults
    }
}

pub(super) fn loop_control() -> Check {
    match File::open("/dev/loop-control") {
        Ok(_) => Check::passed("loop devices", "/dev/loop-control opens"),
        Err(error) => {
            let message = format!("/dev/loop-control cannot be opened: {error}");
            let fix = "Run modprobe loop, and run the agent as root";
            Check::failed("loop devices", Severity::Fatal, message, fix)
        }
    }
}

pub(super) fn all(pool: &ImagePool, mount_roots: &[PathBuf]) -> Result<Vec<Check>, Error> {
    let mut checks = vec![space(pool)?, overcommit(pool, mount_roots)];
    checks.extend(match &pool.on_disks {
        Some(filesystem) => Some(filesystem.group.disks_check()),
        None => identity(pool, &pool.state_dir),
    });
    let dir = &pool.settings.dir;
    let features = match access(dir, Access::WRITE_OK) {
        Ok(()) => pool.features().map_err(|error| error.to_string()),
        Err(errno) => Err(format!("{} cannot be written to: {errno}", dir.display())),
    };
    let features = match features {
        Ok(features) => features,
        Err(message) => {
            let fix = format!("Make {} writable, with some space free", dir.display());
            checks.push(Check::failed("pool", Severity::Error, message, fix));
            return Ok(checks);
        }
    };
    let supports = [
        (
            "pool reflink",
            features.reflink,
            "snapshots and clones copy their data",
            "For instant ones, move the pool to XFS or btrfs",
        ),
        (
            "pool direct I/O",
            features.direct_io,
            "data is cached twice",
            "Move the pool to ext4 or XFS",
        ),
    ];
    checks.extend(supports.map(|(name, supported, consequence, fix)| match supported {
        true => Check::passed(name, "supported"),
        false => {
            Check::failed(name, Severity::Warning, format!("not supported, so {consequence}"), fix)
        }
    }));
    Ok(checks)
}

fn space(pool: &ImagePool) -> Result<Check, Error> {
    let space = pool.filesystem_space()?;
    let message = format!(
        "{} has {} free above its reserve",
        pool.settings.dir.display(),
        Size(space.free_above_reserve())
    );
    let fix =
        "Run blockctl trim, enlarge its filesystem, or delete snapshots that are no longer needed";
    Ok(match space.is_nearly_full() {
        true => Check::failed("pool space", Severity::Warning, message, fix),
        false => Check::passed("pool space", message),
    })
}

fn overcommit(pool: &ImagePool, mount_roots: &[PathBuf]) -> Check {
    let (name, times) = ("pool overcommit", pool.settings.overcommit);
    match mount_roots.iter().find(|root| pool.shares_filesystem_with(root)) {
        _ if times == 1.0 => Check::passed(name, "it promises no more than it holds"),
        None => {
            Check::passed(name, format!("{times} times, on a filesystem that kubelet does not use"))
        }
        Some(root) => Check::failed(
            name,
            Severity::Warning,
            format!(
                "it promises {times} times what it holds, on the filesystem of {}. One volume can \
                 fill that, and break the other volumes and kubelet",
                root.display()
            ),
            "Set pool.overcommit = 1, or move the pool to a filesystem of its own",
        ),
    }
}

/// Only `state_dir` knows that there should be a pool, so it must not go when the pool does.
fn identity(pool: &ImagePool, state_dir: &Path) -> Option<Check> {
    let is_mounted_with_it =
        pool.shares_filesystem_with(state_dir) && !pool.shares_filesystem_with(state_dir.parent()?);
    let message = format!(
        "the pool's disk is mounted at state_dir, {}. Without that mount, the agent would take the \
         empty folder for a new pool",
        state_dir.display()
    );
    let fix = "Keep the mount in /etc/fstab, so that systemd starts the agent only after it. Better, \
         keep state_dir on the root disk";
    is_mounted_with_it.then(|| Check::failed("pool identity", Severity::Warning, message, fix))
}
