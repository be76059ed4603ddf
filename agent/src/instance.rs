//! Keeps a second agent away from the folders that one is using.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::{process, thread};

use anyhow::{Context, bail};

use crate::config::Config;
use crate::{store, sys};

/// Makes the agent's folders, and locks them for as long as the process lives.
pub fn take_folders(config: &Config) -> anyhow::Result<()> {
    let private = config.private_dir();
    let pid_file = private.join("pids");
    store::make_folder(&config.runtime_dir, 0o755)?;
    store::make_folder(&config.state_dir, 0o700)?;
    let earlier = fs::read_to_string(&pid_file).unwrap_or_default();
    let mut pids: Vec<_> = earlier.lines().map(|pid| (pid, is_dying(pid))).collect();
    pids.retain(|(_, dying)| dying.is_some());
    let only_the_dying = !pids.is_empty() && pids.iter().all(|(_, dying)| *dying == Some(true));

    let mut waits = false;
    for dir in [&private, &config.state_dir.join("disks"), &config.pool.dir] {
        store::make_folder(dir, 0o700)?;
        let folder = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
        if sys::while_busy(|| folder.try_lock().or(Err(ErrorKind::ResourceBusy.into()))).is_ok() {
            std::mem::forget(folder);
        } else if only_the_dying {
            waits = true;
            thread::spawn(move || folder.lock().map(|()| std::mem::forget(folder)));
        } else {
            bail!(
                "another agent is using {}. Stop it, or give this one other folders",
                dir.display()
            );
        }
    }
    if waits {
        tracing::warn!("an earlier agent has ended, but is stuck in the kernel on a hung device");
    }
    // Those that hold the locks stay on the list, and our own pid keeps a third agent out.
    let holders = pids.iter().filter(|_| waits).map(|(pid, _)| format!("{pid}\n"));
    fs::write(&pid_file, format!("{}{}\n", holders.collect::<String>(), process::id()))
        .with_context(|| format!("cannot write {}", pid_file.display()))
}

/// A killed process keeps its descriptors, and so its locks, until its last thread leaves the kernel.
/// `None` if the process has gone.
fn is_dying(pid: &str) -> Option<bool> {
    Some(fs::read_to_string(format!("/proc/{pid}/status")).ok()?.contains("State:\tZ"))
}
