//! Keeps a second agent away from the folders that one is using.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::{process, thread};

use anyhow::{Context, bail};

use crate::daemon::config::Config;
use crate::{store, sys};

/// Makes the agent's folders, and locks them for as long as the process lives. The pool locks its
/// own. Returns whether an earlier agent still holds some lock, because it is stuck in the kernel.
pub fn lock_folders(config: &Config) -> anyhow::Result<bool> {
    let private = config.private_dir();
    let pid_file = private.join("pids");
    store::make_folder(&config.runtime_dir, 0o755)?;
    let earlier = fs::read_to_string(&pid_file).unwrap_or_default();
    let mut pids: Vec<_> = earlier.lines().map(|pid| (pid, is_dying(pid))).collect();
    pids.retain(|(_, dying)| dying.is_some());
    let all_are_dying = !pids.is_empty() && pids.iter().all(|(_, dying)| *dying == Some(true));

    let mut folders = vec![(open(&private)?, private.clone())];
    let histories = config.state_dir.join("disks");
    // Teardown needs nothing in `state_dir`, so a fault there must not stop the agent.
    match open(&config.state_dir).and_then(|_| open(&histories)) {
        Ok(folder) => folders.push((folder, histories)),
        Err(error) => tracing::error!("{error:#}"),
    }
    let mut waits = false;
    for (folder, dir) in folders {
        if sys::retry_while_busy(|| folder.try_lock().or(Err(ErrorKind::ResourceBusy.into())))
            .is_ok()
        {
            std::mem::forget(folder);
        } else if all_are_dying {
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
    if let Err(error) =
        fs::write(&pid_file, format!("{}{}\n", holders.collect::<String>(), process::id()))
    {
        tracing::error!("cannot write {}: {error}", pid_file.display());
    }
    Ok(waits)
}

fn open(dir: &Path) -> anyhow::Result<File> {
    store::make_folder(dir, 0o700)?;
    File::open(dir).with_context(|| format!("cannot open {}", dir.display()))
}

/// A killed process keeps its descriptors, and so its locks, until its last thread leaves the kernel.
/// `None` if the process has gone.
fn is_dying(pid: &str) -> Option<bool> {
    Some(fs::read_to_string(format!("/proc/{pid}/status")).ok()?.contains("State:\tZ"))
}
