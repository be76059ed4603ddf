//! Which process has a file open, as /proc shows it.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process;

use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

/// A process that has the file open for writing, as `e2fsck (pid 12)`. This looks at every
/// descriptor on the node, and misses those of other PID namespaces.
pub fn find_writer(file: &Metadata) -> Option<String> {
    let names = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse::<u32>().ok());
    pids.filter(|&pid| pid != process::id() && is_writer(pid, file)).find_map(|pid| {
        let status = super::read_attribute(format!("/proc/{pid}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        // Until its exec, a child of ours has a copy of each of our descriptors.
        let is_ours = field("PPid:")?.parse() == Ok(process::id());
        field("Name:").filter(|_| !is_ours).map(|name| format!("{name} (pid {pid})"))
    })
}

fn is_writer(pid: u32, file: &Metadata) -> bool {
    let leads_to_file = |link: &Path| {
        // Without DONT_SYNC, a descriptor on a hung network filesystem would block.
        statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO).is_ok_and(|it| {
            (makedev(it.stx_dev_major, it.stx_dev_minor), it.stx_ino) == (file.dev(), file.ino())
        })
    };
    // The link's own mode says how the descriptor was opened.
    let is_writable =
        |link: &Path| fs::symlink_metadata(link).is_ok_and(|it| it.mode() & 0o200 != 0);
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    links.map(|entry| entry.path()).any(|link| leads_to_file(&link) && is_writable(&link))
}
