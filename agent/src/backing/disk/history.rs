//! What the node remembers of each disk that it has used, across reboots.
//!
//! Disks come and go for as long as a node lives, so a mark expires once its disk has not been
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
const RENEWAL: u64 = 7 * DAY;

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
    /// Operations share this, as each has its own disk. [`Self::tend`] touches any, and takes it all.
    tending: RwLock<()>,
}

/// `id` is the disk's hardware identity if it has one, since a link's name can be changed.
pub fn name(id: &VolumeId, partition: u32) -> String {
    match partition {
        0 => format!("{}.json", id.file_name()),
        _ => format!("{}.part{partition}.json", id.file_name()),
    }
}

impl HistoryFiles {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, tending: RwLock::default() }
    }

    pub fn read(&self, name: &str) -> Result<History, store::Error> {
        // A folder that cannot be made must not pass for one with no marks.
        store::make_folder(&self.dir, 0o700)?;
        Ok(store::read::<HistoryFile>(&self.dir.join(name))?
            .map(|mark| mark.history)
            .unwrap_or_default())
    }

    /// Returns once the mark, or the lack of one, is on disk as it reads.
    pub fn confirm(&self, name: &str) -> Result<(), Failure> {
        store::ensure_durable(&self.dir)?;
        store::ensure_durable(&self.dir.join(name))
    }

    pub fn write(&self, name: &str, history: History) -> Result<(), store::Error> {
        let _shared = self.tending.read().unwrap_or_else(PoisonError::into_inner);
        self.renew(name, |_| Some(history))?;
        Ok(self.confirm(name)?)
    }

    /// Removes the mark even if it cannot be read. Returns whether there was one.
    pub fn remove(&self, name: &str) -> Result<bool, Failure> {
        let _shared = self.tending.read().unwrap_or_else(PoisonError::into_inner);
        let removed = store::remove(&self.dir.join(name), Durability::Durable)?;
        crash::point("mark.removed");
        Ok(removed)
    }

    pub fn tend(&self, in_use: &[String]) -> Result<(), store::Error> {
        let _alone = self.tending.write().unwrap_or_else(PoisonError::into_inner);
        in_use.iter().try_for_each(|name| self.renew(name, |history| history))?;
        for path in store::open_folder(&self.dir)? {
            let Ok(Some(mark)) = store::read::<HistoryFile>(&path) else { continue };
            if age(&mark) > LIFETIME && !mark.history.needs_check {
                store::remove(&path, Durability::Volatile)?;
            }
        }
        Ok(())
    }

    fn renew(
        &self,
        name: &str,
        change: impl FnOnce(Option<History>) -> Option<History>,
    ) -> Result<(), store::Error> {
        let path = self.dir.join(name);
        let old = store::read::<HistoryFile>(&path)?;
        let Some(history) = change(old.as_ref().map(|mark| mark.history)) else { return Ok(()) };
        if old.is_none_or(|old| old.history != history || age(&old) > RENEWAL) {
            store::write(
                &path,
                &HistoryFile { history, seen_unix_seconds: unix_seconds() },
                Durability::Durable,
            )?;
            crash::point("mark.written");
        }
        Ok(())
    }
}

fn age(mark: &HistoryFile) -> u64 {
    unix_seconds().saturating_sub(mark.seen_unix_seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_mark_expires_unless_its_disk_is_staged_or_needs_a_check() {
        let dir = tempfile::tempdir().unwrap();
        let marks = HistoryFiles::new(dir.path().into());
        let cases = [
            ("new", 89, false, true),
            ("old", 91, false, false),
            ("staged", 91, false, true),
            ("unchecked", 91, true, true),
        ];
        for (name, days, needs_check, _) in cases {
            let history = History { used: true, needs_check, ..History::default() };
            let mark = HistoryFile { history, seen_unix_seconds: unix_seconds() - days * DAY };
            store::write(&dir.path().join(format!("{name}.json")), &mark, Durability::Volatile)
                .unwrap();
        }
        marks.tend(&["staged.json".into()]).unwrap();
        for (name, .., kept) in cases {
            assert_eq!(marks.read(&format!("{name}.json")).unwrap().used, kept, "{name}");
        }
    }
}
