//! The checks of where the agent keeps things: its own folders, and the pools.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Access, access, statvfs};

use crate::backing::{self, Backings, DEFAULT_POOL, NamedPool, Unavailable};
use crate::check::{Check, Severity};
use crate::id::Kind;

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
pub async fn pools(backings: &Backings, mount_roots: &[PathBuf]) -> Vec<Check> {
    let check = |pool: Arc<NamedPool>| {
        let mount_roots = mount_roots.to_vec();
        async move {
            let checks = Arc::clone(&pool).read(move |pool| pool.checks(&mount_roots)).await;
            let checks = checks.unwrap_or_else(|error| vec![unavailable(&error)]);
            let all = pool.storage.prerequisite_checks().into_iter().chain(checks);
            Vec::from_iter(
                all.map(|check| Check { name: name_for(&pool, check.name.clone()), ..check }),
            )
        }
    };
    let by_pool = backings.for_each_pool(check).await;
    let is_fatal = |check: &Check| check.severity == Severity::Fatal;
    let has_working_pool = by_pool.iter().any(|checks| !checks.iter().any(is_fatal));
    let mut all: Vec<Check> = Vec::new();
    for mut check in by_pool.into_iter().flatten() {
        // A fatal check takes the shim out of service, for the other pools too.
        if has_working_pool && is_fatal(&check) {
            check.severity = Severity::Error;
        }
        // Pools share what they need of the node.
        if all.iter().all(|earlier| earlier.name != check.name) {
            all.push(Check { affects: Some(Kind::Pool), ..check });
        }
    }
    all
}

/// The check "pool space" of the pool `fast` is "pool fast: space".
fn name_for(pool: &NamedPool, name: String) -> String {
    match name.strip_prefix("pool").filter(|_| pool.name != DEFAULT_POOL) {
        None => name,
        Some("") => format!("pool {}: status", pool.name),
        Some(subject) => format!("pool {}:{subject}", pool.name),
    }
}

fn unavailable(error: &backing::Error) -> Check {
    let backing::Error::Unavailable(Unavailable { pool, cause, fix, is_hung }) = error else {
        let fix = "Check its disk and the kernel's log";
        return Check::failed("pool", Severity::Fatal, error.to_string(), fix);
    };
    // One that is only slow must not take the shim out of service.
    let severity = if *is_hung { Severity::Error } else { Severity::Fatal };
    Check::failed("pool", severity, format!("{pool} is unavailable: {cause}"), fix)
}
