//! The checks of where the agent keeps things: its own folders, and the pool.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Access, access, statvfs};

use crate::backing::{self, Backings, Unavailable};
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
pub async fn pool(backings: &Arc<Backings>, mount_roots: Vec<PathBuf>) -> Vec<Check> {
    let checks = backings.read_pool(move |pool| pool.checks(&mount_roots)).await;
    let checks = checks.unwrap_or_else(|error| vec![unavailable(&error)]);
    let all = backings.pool.prerequisite_checks().into_iter().chain(checks);
    all.map(|check| Check { affects: Some(Kind::Pool), ..check }).collect()
}

fn unavailable(error: &backing::Error) -> Check {
    let backing::Error::Unavailable(Unavailable { location, cause, fix, is_hung }) = error else {
        let fix = "Check its disk and the kernel's log";
        return Check::failed("pool", Severity::Fatal, error.to_string(), fix);
    };
    // One that is only slow must not take the shim out of service.
    let severity = if *is_hung { Severity::Error } else { Severity::Fatal };
    Check::failed("pool", severity, format!("{location} is unavailable: {cause}"), *fix)
}
