//! Which processes have a file open, as /proc shows it. Each search looks at every descriptor on
//! the node, and misses those of other PID namespaces.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process;

use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, makedev, statx};

/// A process that has the file open for writing.
pub fn find_writer(file: &Metadata) -> Option<String> {
    let leads_to_file = |link: &Path| {
        examine(link).is_some_and(|it| {
            (makedev(it.stx_dev_major, it.stx_dev_minor), it.stx_ino) == (file.dev(), file.ino())
        })
    };
    // The link's own mode says how the descriptor was opened.
    let is_writable =
        |link: &Path| fs::symlink_metadata(link).is_ok_and(|it| it.mode() & 0o200 != 0);
    other_processes()
        .filter(|&pid| descriptors(pid).any(|link| leads_to_file(&link) && is_writable(&link)))
        .find_map(describe)
}

/// The processes that have a matching file open, or as their program, root or working directory.
pub fn find_users(matches: impl Fn(&Statx) -> bool) -> impl Iterator<Item = String> {
    let is_user = move |&pid: &u32| {
        let others = ["cwd", "root", "exe"].map(|name| format!("/proc/{pid}/{name}").into());
        descriptors(pid).chain(others).filter_map(|link| examine(&link)).any(|it| matches(&it))
    };
    other_processes().filter(is_user).filter_map(describe)
}

pub fn other_processes() -> impl Iterator<Item = u32> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|it| it.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(|&pid| pid != process::id())
}

/// Such as `e2fsck (pid 12)`. `None` for a child of ours, which until its exec has a copy of each
/// of our descriptors.
pub fn describe(pid: u32) -> Option<String> {
    let status = super::read_attribute(format!("/proc/{pid}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    let is_ours = field("PPid:")?.parse() == Ok(process::id());
    field("Name:").filter(|_| !is_ours).map(|name| format!("{name} (pid {pid})"))
}

/// Follows links. Without DONT_SYNC, a file on a hung network filesystem would block.
pub fn examine(path: &Path) -> Option<Statx> {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::INO | StatxFlags::MNT_ID).ok()
}

fn descriptors(pid: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().map(|it| it.path())
}
