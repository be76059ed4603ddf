//! Names what keeps a mount or a device busy. The search is slow, so it follows only a failure.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FileType, Statx};

use super::{Error, Volume};
use crate::backing::{self, host_use};
use crate::device::{DeviceNode, DeviceNumber, loops};
use crate::mount::table::{self, Entry};
use crate::mount::{self, Mounted};
use crate::sys::open_files;

const MAX_NAMED: usize = 3;

/// Adds the holders to an error that says that something is busy, if any can be found.
pub fn name_in(error: Error) -> Error {
    match error {
        Error::Mount(mount::Error::Busy { path, .. }) => {
            mount::Error::Busy { holders: join(of_mount(&path)), path }.into()
        }
        Error::Backing(backing::Error::Loop(loops::Error::StillInUse(device))) => {
            match join(of_device(&device)) {
                Some(holders) => loops::Error::Held { device, holders }.into(),
                None => loops::Error::StillInUse(device).into(),
            }
        }
        other => other,
    }
}

/// Fails if any part of the disk is mounted beneath a mount root.
pub fn check_not_mounted(volume: Volume<'_>, disk: &DeviceNode) -> Result<(), Error> {
    let nodes: Vec<_> = disk.partitions().into_iter().chain([disk.clone()]).collect();
    let mut mounts = table::read()?;
    mounts.retain(|entry| nodes.iter().any(|node| is_mount_of(node, entry)));
    mounts.retain(|entry| volume.shared.roots.beneath(&entry.path).is_some());
    match join(mounts.iter().map(describe_mount)) {
        Some(holders) => Err(loops::Error::Held { device: disk.clone(), holders }.into()),
        None => Ok(()),
    }
}

/// Only what uses this one mount. Other pods may be using the same filesystem through theirs.
fn of_mount(path: &Path) -> impl Iterator<Item = String> + use<> {
    let real = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let mut inner = table::read().unwrap_or_default();
    inner.retain(|entry| entry.path.starts_with(&real) && entry.path != real);
    let mut loop_devices = loops::all_attached().unwrap_or_default();
    loop_devices.retain(|node| {
        loops::backing_path(node).is_some_and(|it| Path::new(&it).starts_with(&real))
    });
    let mount_id = open_files::examine(path).map(|it| it.stx_mnt_id);
    let users = open_files::find_users(move |file| Some(file.stx_mnt_id) == mount_id);

    let inner = inner.into_iter().map(|it| format!("{} is mounted within it", it.path.display()));
    inner.chain(loop_devices.into_iter().map(describe_loop)).chain(users.map(describe_user))
}

fn of_device(device: &DeviceNode) -> impl Iterator<Item = String> {
    let number = device.number;
    let mut mounts = table::read().unwrap_or_default();
    mounts.retain(|entry| entry.device == number);
    // A loop device's path to its file means nothing once that file's mount is detached.
    let is_attached_to_it = move |node: &DeviceNode| {
        let is_on_it = |status: &loops::Status| {
            [status.backing().0, status.backing_device()].map(DeviceNumber::from).contains(&number)
        };
        matches!(loops::open_first_matching([node.clone()], is_on_it), Ok(Some(_)))
    };
    let loop_devices = loops::all_attached().unwrap_or_default().into_iter();
    let users = open_files::find_users(move |file| is_on_device(file, number));
    (mounts.into_iter().map(|it| describe_mount(&it)))
        .chain(host_use::describe_holder(device))
        .chain(loop_devices.filter(is_attached_to_it).map(describe_loop))
        .chain(users.map(describe_user))
        .chain(mounts_in_other_namespaces(number))
}

fn mounts_in_other_namespaces(device: DeviceNumber) -> impl Iterator<Item = String> {
    let namespace =
        |process: &str| Some(fs::metadata(format!("/proc/{process}/ns/mnt")).ok()?.ino());
    let mut seen = HashSet::from([namespace("self")]);
    let one_of_each =
        open_files::other_processes().filter(move |pid| seen.insert(namespace(&pid.to_string())));
    one_of_each.filter_map(move |pid| {
        let mount = table::read_of(pid).ok()?.into_iter().find(|entry| entry.device == device)?;
        Some(format!(
            "{} in the mount namespace of {}",
            describe_mount(&mount),
            open_files::describe(pid)?
        ))
    })
}

fn is_mount_of(node: &DeviceNode, entry: &Entry) -> bool {
    matches!(entry.mounted(), Mounted::Filesystem(it) | Mounted::Device(it) if it == node.number)
}

/// Whether the file is in the device's filesystem, or is the device itself.
fn is_on_device(file: &Statx, DeviceNumber { major, minor }: DeviceNumber) -> bool {
    let is_device = FileType::from_raw_mode(file.stx_mode.into()) == FileType::BlockDevice;
    (file.stx_dev_major, file.stx_dev_minor) == (major, minor)
        || is_device && (file.stx_rdev_major, file.stx_rdev_minor) == (major, minor)
}

fn describe_mount(entry: &Entry) -> String {
    format!("it is mounted at {}", entry.path.display())
}

fn describe_loop(node: DeviceNode) -> String {
    format!("the loop device {node} is attached to it or to a file in it")
}

fn describe_user(process: String) -> String {
    format!("{process} has it open")
}

fn join(holders: impl Iterator<Item = String>) -> Option<String> {
    let named: Vec<_> = holders.take(MAX_NAMED).collect();
    (!named.is_empty()).then(|| named.join("; "))
}
