//! Installs, finds and removes the systemd units of persistent mounts.

pub mod mount_point;
mod unit;

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::NamedTempFile;

pub use self::unit::Unit;
use crate::error::{Error, Result};
use crate::output::quote;

const UNIT_FOLDER: &str = "/etc/systemd/system";

/// The units that mount volumes of the agent at `socket`.
pub fn installed(socket: &str) -> Vec<Unit> {
    // A node without systemd has no such folder.
    let files = fs::read_dir(UNIT_FOLDER).into_iter().flatten().flatten();
    let read = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let text = name.starts_with(unit::NAME_PREFIX).then(|| fs::read_to_string(file.path()))?;
        Unit::parse(&text.ok()?).filter(|unit| unit.socket == socket && unit.name() == name)
    };
    files.filter_map(read).collect()
}

pub fn require_root() -> Result {
    match rustix::process::geteuid().is_root() {
        true => Ok(()),
        false => Err(Error::Refused("only root can change a persistent mount; use sudo".into())),
    }
}

/// Fails if `install` could not work, or would take another mount's place.
pub fn check(unit: &Unit) -> Result {
    require_root()?;
    let (installed, place) = (installed(&unit.socket), quote::word(&unit.path));
    let problem = if !is_systemd_running() {
        "systemd is not running. Leave out --persist, and run blockctl mount at each boot".into()
    } else if unit.name().len() > unit::MAX_NAME_BYTES {
        "the path is too long for the name of a systemd unit. Use a shorter one".into()
    } else if let Some(other) = installed.iter().find(|other| conflicts(unit, other)) {
        let (id, path) = (quote::word(&other.volume_id), quote::word(&other.path));
        format!("{id} has a persistent mount at {path}. First run: blockctl unmount {id}")
    } else if file(unit).symlink_metadata().is_ok() && !installed.contains(unit) {
        format!("{} is masked or not this agent's. Remove it first", file(unit).display())
    } else {
        return Ok(());
    };
    Err(Error::Refused(format!("cannot make a persistent mount at {place}: {problem}")))
}

/// A path takes one volume, and a volume has several paths only as raw block.
fn conflicts(new: &Unit, old: &Unit) -> bool {
    match new.volume_id == old.volume_id {
        true => new != old && !(new.is_block && old.is_block),
        false => is_same_place(&new.path, &old.path),
    }
}

/// A mount root may be a symbolic link. The mount itself is not looked at, as it could hang.
pub fn is_same_place(one: &str, other: &str) -> bool {
    let real = |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    one == other || real(one.as_ref()).is_some_and(|one| Some(one) == real(other.as_ref()))
}

/// Writes, enables and starts it. Returns whether its text is new.
pub fn install(unit: &Unit, mount_flags: &[String]) -> Result<bool> {
    let program = std::env::current_exe().map_err(|it| failed("find blockctl's own path", it))?;
    // systemd searches both folders, so the unit outlasts a move from `make install` to a package.
    let is_searched =
        ["/usr/bin/blockctl", "/usr/local/bin/blockctl"].iter().any(|it| program == Path::new(it));
    let program = if is_searched { "blockctl".into() } else { program.to_string_lossy() };
    let (text, path) = (unit.text(&program, mount_flags), file(unit));
    let changed = !fs::read_to_string(&path).is_ok_and(|old| old == text);
    if changed {
        write(&path, &text).map_err(|it| failed(&format!("write {}", path.display()), it))?;
    }
    // This reloads the units too.
    systemctl(&["enable", &unit.name()])?;
    sync()?;
    systemctl(&["start", &unit.name()])?;
    Ok(changed)
}

/// systemd first stops the units that depend on it.
pub fn stop(unit: &Unit) -> Result {
    if is_systemd_running() { systemctl(&["stop", &unit.name()]) } else { Ok(()) }
}

/// The unit's file goes last, so that a repeated command finds it and finishes the work.
pub fn remove(unit: &Unit) -> Result {
    mount_point::remove(&unit.path);
    let link = Path::new(UNIT_FOLDER).join("multi-user.target.wants").join(unit.name());
    for path in [link, file(unit)] {
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)
                .map_err(|it| failed(&format!("remove {}", path.display()), it))?;
        }
    }
    sync()?;
    if is_systemd_running() {
        // This fails unless the unit had failed.
        let _ = systemctl(&["reset-failed", &unit.name()]);
        systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

fn file(unit: &Unit) -> PathBuf {
    Path::new(UNIT_FOLDER).join(unit.name())
}

fn is_systemd_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    let mut draft = NamedTempFile::new_in(UNIT_FOLDER)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}

/// systemctl does not wait for its links to reach the disk.
fn sync() -> Result {
    let sync = || io::Result::Ok(rustix::fs::syncfs(File::open(UNIT_FOLDER)?)?);
    sync().map_err(|error| failed(&format!("sync {UNIT_FOLDER}"), error))
}

fn systemctl(args: &[&str]) -> Result {
    let doing = format!("run systemctl {}", args.join(" "));
    let output = Command::new("systemctl").args(args).output().map_err(|it| failed(&doing, it))?;
    let said = String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ");
    if output.status.success() { Ok(()) } else { Err(failed(&doing, said)) }
}

fn failed(doing: &str, cause: impl std::fmt::Display) -> Error {
    Error::Refused(format!("cannot {doing}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_volume_and_a_filesystem_one_path() {
        let unit = |(id, path, is_block): (&str, &str, bool)| Unit {
            socket: String::new(),
            volume_id: id.into(),
            path: path.into(),
            is_block,
        };
        let cases = [
            (("a", "/x", false), ("a", "/x", false), false),
            (("a", "/x", false), ("b", "/y", false), false),
            (("a", "/x", true), ("a", "/y", true), false),
            (("a", "/x", false), ("a", "/y", false), true),
            (("a", "/x", true), ("a", "/x", false), true),
            (("a", "/x", true), ("b", "/x", true), true),
        ];
        for (new, old, wanted) in cases {
            assert_eq!(conflicts(&unit(new), &unit(old)), wanted, "{new:?} {old:?}");
        }
    }
}
