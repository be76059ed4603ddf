//! What the kernel says about mounts and loop devices, read without the agent's code.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::process::{run, try_run};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub path: PathBuf,
    pub filesystem: String,
    pub source: PathBuf,
    /// The per-mount options, such as `ro` and `noatime`.
    pub options: Vec<String>,
    /// The superblock options, such as `nouuid`.
    pub filesystem_options: Vec<String>,
}

impl Mount {
    pub fn has(&self, option: &str) -> bool {
        self.options.iter().chain(&self.filesystem_options).any(|it| it == option)
    }
}

/// The mounts at or beneath `dir`, in the calling thread's namespace.
pub fn mounts_under(dir: &Path) -> Vec<Mount> {
    let table = fs::read("/proc/thread-self/mountinfo").unwrap();
    let mounts = String::from_utf8_lossy(&table).lines().map(parse_mount).collect::<Vec<_>>();
    mounts.into_iter().filter(|mount| mount.path.starts_with(dir)).collect()
}

/// The one mount at `path`.
#[track_caller]
pub fn mount_at(path: &Path) -> Mount {
    let mut mounts = mounts_under(path);
    assert!(mounts.len() == 1 && mounts[0].path == path, "at {path:?}: {mounts:#?}");
    mounts.remove(0)
}

fn parse_mount(line: &str) -> Mount {
    let (own, shared) = line.split_once(" - ").unwrap();
    let own: Vec<_> = own.split(' ').collect();
    let shared: Vec<_> = shared.split(' ').collect();
    let list = |text: &str| text.split(',').map(str::to_owned).collect();
    Mount {
        id: own[0].parse().unwrap(),
        path: unescape(own[4]),
        filesystem: shared[0].into(),
        source: unescape(shared[1]),
        options: list(own[5]),
        filesystem_options: list(shared[2]),
    }
}

fn unescape(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap());
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..3], 8).unwrap());
        bytes.extend(part[3..].bytes());
    }
    OsString::from_vec(bytes).into()
}

/// An attribute of a whole block device, such as `loop/dio`, if it has it.
pub fn attribute(device: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(sysfs(device).join(name)).ok()?;
    Some(text.trim_end().to_owned())
}

pub fn sysfs(device: &Path) -> PathBuf {
    Path::new("/sys/block").join(device.file_name().unwrap_or_default())
}

/// The loop devices that are backed by a file at or beneath `dir`, directly or through one another.
pub fn loops_under(dir: &Path) -> Vec<PathBuf> {
    let names = fs::read_dir("/sys/block").unwrap().flatten().map(|entry| entry.file_name());
    let devices = names.map(|name| Path::new("/dev").join(name));
    let mut loops: Vec<_> = devices.filter(|device| is_backed_by_file_under(device, dir)).collect();
    loops.sort();
    loops
}

pub(crate) fn is_backed_by_file_under(device: &Path, dir: &Path) -> bool {
    attribute(device, "loop/backing_file").map(PathBuf::from).is_some_and(|backing| {
        backing.starts_with(dir)
            || (backing.starts_with("/dev") && is_backed_by_file_under(&backing, dir))
    })
}

/// Whether the volume mounted at `path` is frozen. Only an attempt to freeze it can tell, so this
/// must not race with another freeze.
#[track_caller]
pub fn is_frozen(path: &Path) -> bool {
    // On a bare directory, fsfreeze would stop the machine's own filesystem.
    assert!(mount_at(path).source.to_string_lossy().starts_with("/dev/loop"));
    let attempt = try_run("fsfreeze --freeze", path);
    if attempt.status.success() {
        run("fsfreeze --unfreeze", path);
        return false;
    }
    attempt.failure(&["busy"]);
    true
}

/// Waits for udevd, if this machine runs one. It reads each device that is attached or written to.
pub fn settle() {
    if Path::new("/run/udev/control").exists() {
        crate::Output::of(crate::process::command("udevadm").arg("settle")).success();
    }
}
