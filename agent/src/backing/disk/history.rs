//! The [`History`] of each disk that the node has used, in a file beneath `state_dir`.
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
use crate::store::{self, Durability, unix_seconds};
use crate::sys::Failure;

const DAY: u64 = 24 * 3600;
const LIFETIME: u64 = 90 * DAY;
/// Renewing costs two syncs, so a stage does it only this often.
const RENEWAL_INTERVAL: u64 = 7 * DAY;

#[derive(Serialize, Deserialize)]
struct HistoryFile {
    history: History,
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
        let _shared = self.expiry_lock.read().unwrap_or_else(PoisonError::into_inner);
        self.renew(name, |_| Some(history))?;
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
        in_use.iter().try_for_each(|name| self.renew(name, |history| history))?;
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
        change: impl FnOnce(Option<History>) -> Option<History>,
    ) -> Result<(), store::Error> {
        let path = self.dir.join(name);
        let old = store::read::<HistoryFile>(&path)?;
        let Some(history) = change(old.as_ref().map(|file| file.history)) else { return Ok(()) };
        if old.is_none_or(|old| old.history != history || age(&old) > RENEWAL_INTERVAL) {
            store::write(
                &path,
                &HistoryFile { history, seen_unix_seconds: unix_seconds() },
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
            let file = HistoryFile { history, seen_unix_seconds: unix_seconds() - days * DAY };
            store::write(&dir.path().join(format!("{name}.json")), &file, Durability::Volatile)
                .unwrap();
        }
        files.expire(&["staged.json".into()]).unwrap();
        for (name, .., kept) in cases {
            assert_eq!(files.read(&format!("{name}.json")).unwrap().used, kept, "{name}");
        }
    }
}
