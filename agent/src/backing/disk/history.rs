//! The [`History`] and the I/O limits of each disk that the node has used, in a file beneath `state_dir`.
//!
//! Disks come and go for as long as a node lives, so a file expires once its disk has not been
//! staged for 90 days.

use std::path::PathBuf;
use std::sync::PoisonError;
use std::sync::RwLock;

use serde::{Deserialize, Serialize};

use crate::crash;
use crate::filesystem::History;
use crate::id::VolumeId;
use crate::limits::Limits;
use crate::store::{self, Durability, unix_seconds};
use crate::sys::Failure;

const DAY: u64 = 24 * 3600;
const LIFETIME: u64 = 90 * DAY;
/// Renewing costs two syncs, so a stage does it only this often.
const RENEWAL_INTERVAL: u64 = 7 * DAY;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct HistoryFile {
    history: History,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    limits: Limits,
    seen_unix_seconds: u64,
}

impl store::Format for HistoryFile {
    const VERSION: u32 = 1;
}

pub struct HistoryFiles {
    dir: PathBuf,
    /// Operations take this shared, as each has its own file. [`Self::expire`] takes it exclusively.
    expiry_lock: RwLock<()>,
}

pub fn file_name(id: &VolumeId, partition: u32) -> String {
    match partition {
        0 => format!("{}.json", id.file_name()),
        _ => format!("{}.part{partition}.json", id.file_name()),
    }
}

impl HistoryFiles {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, expiry_lock: RwLock::default() }
    }

    pub fn read(&self, name: &str) -> Result<History, store::Error> {
        // A folder that cannot be made must not pass for an empty one.
        store::make_folder(&self.dir, 0o700)?;
        Ok(store::read::<HistoryFile>(&self.dir.join(name))?
            .map(|file| file.history)
            .unwrap_or_default())
    }

    pub fn limits(&self, name: &str) -> Result<Limits, store::Error> {
        Ok(store::read::<HistoryFile>(&self.dir.join(name))?.unwrap_or_default().limits)
    }

    pub fn set_limits(&self, name: &str, limits: Limits) -> Result<(), store::Error> {
        store::make_folder(&self.dir, 0o700)?;
        self.change(name, |file| HistoryFile { limits, ..file })
    }

    /// True also if that cannot be told.
    pub fn has(&self, name: &str) -> bool {
        self.dir.join(name).try_exists().unwrap_or(true)
    }

    /// Syncs the folder, in case an earlier call wrote or removed the file and did not get that far.
    pub fn ensure_durable(&self, name: &str) -> Result<(), Failure> {
        store::ensure_durable(&self.dir)?;
        store::ensure_durable(&self.dir.join(name))
    }

    pub fn write(&self, name: &str, history: History) -> Result<(), store::Error> {
        self.change(name, |file| HistoryFile { history, ..file })
    }

    fn change(
        &self,
        name: &str,
        change: impl FnOnce(HistoryFile) -> HistoryFile,
    ) -> Result<(), store::Error> {
        let _shared = self.expiry_lock.read().unwrap_or_else(PoisonError::into_inner);
        self.renew(name, |file| Some(change(file.unwrap_or_default())))?;
        Ok(self.ensure_durable(name)?)
    }

    /// Removes the file even if it cannot be read. Returns whether there was one.
    pub fn remove(&self, name: &str) -> Result<bool, Failure> {
        let _shared = self.expiry_lock.read().unwrap_or_else(PoisonError::into_inner);
        let removed = store::remove(&self.dir.join(name), Durability::Durable)?;
        crash::point("history.removed");
        Ok(removed)
    }

    /// Renews the files that are `in_use`, and removes those that have expired.
    pub fn expire(&self, in_use: &[String]) -> Result<(), store::Error> {
        let _exclusive = self.expiry_lock.write().unwrap_or_else(PoisonError::into_inner);
        in_use.iter().try_for_each(|name| self.renew(name, |file| file))?;
        for path in store::open_folder(&self.dir)? {
            let Ok(Some(file)) = store::read::<HistoryFile>(&path) else { continue };
            if age(&file) > LIFETIME && !file.history.growth_unfinished {
                store::remove(&path, Durability::Volatile)?;
            }
        }
        Ok(())
    }

    /// Writes the file if `change` alters it, or if its date is due for renewal.
    fn renew(
        &self,
        name: &str,
        change: impl FnOnce(Option<HistoryFile>) -> Option<HistoryFile>,
    ) -> Result<(), store::Error> {
        let path = self.dir.join(name);
        let old = store::read::<HistoryFile>(&path)?;
        let Some(new) = change(old) else { return Ok(()) };
        if old.is_none_or(|old| old != new || age(&old) > RENEWAL_INTERVAL) {
            store::write(
                &path,
                &HistoryFile { seen_unix_seconds: unix_seconds(), ..new },
                Durability::Durable,
            )?;
            crash::point("history.written");
        }
        Ok(())
    }
}

fn age(file: &HistoryFile) -> u64 {
    unix_seconds().saturating_sub(file.seen_unix_seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_history_expires_unless_its_disk_is_staged_or_needs_a_check() {
        let dir = tempfile::tempdir().unwrap();
        let files = HistoryFiles::new(dir.path().into());
        let cases = [
            ("new", 89, false, true),
            ("old", 91, false, false),
            ("staged", 91, false, true),
            ("unchecked", 91, true, true),
        ];
        for (name, days, growth_unfinished, _) in cases {
            let history = History { used: true, growth_unfinished, ..History::default() };
            let file = HistoryFile {
                history,
                seen_unix_seconds: unix_seconds() - days * DAY,
                ..HistoryFile::default()
            };
            store::write(&dir.path().join(format!("{name}.json")), &file, Durability::Volatile)
                .unwrap();
        }
        files.expire(&["staged.json".into()]).unwrap();
        for (name, .., kept) in cases {
            assert_eq!(files.read(&format!("{name}.json")).unwrap().used, kept, "{name}");
        }
    }
}
