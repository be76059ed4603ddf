//! The checks of where the agent keeps things: its own folders, and the pool.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockagent_proto::size::Size;
use rustix::fs::{Access, access, statvfs};

use super::{Check, Severity};
use crate::backing::images::{self, Pool, UnavailableCause};
use crate::daemon::config::Config;
use crate::id::Kind;
use crate::volume::Volumes;

/// `key` is the folder's name in the config.
pub fn folder(key: &str, dir: &Path, try_a_write: bool) -> Check {
    let shown = dir.display();
    match check_writable(dir).and_then(|()| if try_a_write { write_in(dir) } else { Ok(()) }) {
        Ok(()) => Check::passed(key, format!("{shown} is writable")),
        Err(error) => Check::failed(
            key,
            Severity::Error,
            format!("{shown} takes no new records, so volumes may fail to stage: {error}"),
            "Free some space on its filesystem, or make that writable. Keep the files in the folder",
        ),
    }
}

fn check_writable(dir: &Path) -> io::Result<()> {
    access(dir, Access::WRITE_OK)?;
    let stat = statvfs(dir)?;
    // btrfs counts no inodes.
    let is_full = stat.f_blocks > 0 && stat.f_bavail == 0 || stat.f_files > 0 && stat.f_favail == 0;
    if is_full { Err(io::Error::other("its filesystem is full")) } else { Ok(()) }
}

/// A filesystem that has stopped writes after an error may show it in no other way.
fn write_in(dir: &Path) -> io::Result<()> {
    match File::options().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(dir) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
        opened => opened?.write_all(&[1; 4096]),
    }
}

/// Never waits long for a pool that hangs.
pub async fn examine_pool(config: &Config, volumes: &Arc<Volumes>) -> Vec<Check> {
    let (roots, state_dir) = (config.mount_roots.clone(), config.state_dir.clone());
    let checks = volumes.read_pool(move |pool| present_pool(pool, &roots, &state_dir)).await;
    let checks = checks.unwrap_or_else(|error| vec![unavailable(&error)]);
    let all = [loop_control()].into_iter().chain(checks);
    all.map(|check| Check { affects: Some(Kind::Pool), ..check }).collect()
}

fn loop_control() -> Check {
    match File::open("/dev/loop-control") {
        Ok(_) => Check::passed("loop devices", "/dev/loop-control opens"),
        Err(error) => {
            let message = format!("/dev/loop-control cannot be opened: {error}");
            let fix = "Run modprobe loop, and run the agent as root";
            Check::failed("loop devices", Severity::Fatal, message, fix)
        }
    }
}

fn unavailable(error: &images::Error) -> Check {
    let images::Error::Unavailable { dir, cause } = error else {
        return Check::failed(
            "pool",
            Severity::Fatal,
            error.to_string(),
            "Check its disk and the kernel's log",
        );
    };
    // One that is only slow must not take the shim out of service.
    let severity = if matches!(**cause, UnavailableCause::NoAnswer) {
        Severity::Error
    } else {
        Severity::Fatal
    };
    Check::failed(
        "pool",
        severity,
        format!("{} is unavailable: {cause}", dir.display()),
        cause.fix(),
    )
}

fn present_pool(
    pool: &Pool,
    mount_roots: &[PathBuf],
    state_dir: &Path,
) -> Result<Vec<Check>, images::Error> {
    let mut checks = vec![space(pool)?, overcommit(pool, mount_roots)];
    checks.extend(identity(pool, state_dir));
    let dir = &pool.config.dir;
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

fn space(pool: &Pool) -> Result<Check, images::Error> {
    let space = pool.filesystem_space()?;
    let message =
        format!("{} has {} free above its reserve", pool.config.dir.display(), Size(space.spare()));
    let fix =
        "Run blockctl trim, enlarge its filesystem, or delete snapshots that are no longer needed";
    Ok(match space.is_nearly_full() {
        true => Check::failed("pool space", Severity::Warning, message, fix),
        false => Check::passed("pool space", message),
    })
}

fn overcommit(pool: &Pool, mount_roots: &[PathBuf]) -> Check {
    let (name, times) = ("pool overcommit", pool.config.overcommit);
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
fn identity(pool: &Pool, state_dir: &Path) -> Option<Check> {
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
