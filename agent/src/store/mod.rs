//! Records: one versioned JSON file each, replaced in one step.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::sys::{Failure, IoContext, if_exists};
use crate::{crash, lock};

/// A kind of record. Each kind has its own format version, so that raising one leaves the others
/// readable by earlier releases.
pub trait Format: Serialize + DeserializeOwned {
    /// The newest version. The type must deserialize from every earlier one too.
    const VERSION: u32;

    /// The version to write: the oldest one whose readers would not misuse this record.
    fn version(&self) -> u32 {
        Self::VERSION
    }
}

/// The paths whose folder this process has synced since it last changed them.
static SYNCED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
/// The most paths to remember as synced. One that is forgotten is only synced again.
const MAX_SYNCED: usize = 2048;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the record {path} is corrupt ({reason}) and was left as it is. Restore it from a backup, \
         or correct it by hand"
    )]
    Corrupt { path: PathBuf, reason: String },
    #[error(
        "the record {path} has format version {version}, and this release reads up to {known}. \
         Upgrade blockagent"
    )]
    Newer { path: PathBuf, version: u32, known: u32 },
    #[error(transparent)]
    System(#[from] Failure),
}

/// Whether a change must survive a power cut. Records of live mounts need not: the mounts will not.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Durable,
    Volatile,
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

pub fn read<T: Format>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = if_exists(fs::read(path)).doing(format_args!("read {}", path.display()))?;
    bytes.map(|bytes| parse(path, &bytes)).transpose()
}

/// The record on one line, for keeping somewhere other than in a file.
pub fn to_line<T: Format>(record: &T) -> Vec<u8> {
    let versioned = Versioned { version: record.version(), record };
    serde_json::to_vec(&versioned).expect("a record has only text and numbers for keys")
}

/// `path` says in errors where the record is.
pub fn parse<T: Format>(path: &Path, bytes: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let corrupt = |reason: String| Error::Corrupt { path: path.to_owned(), reason };
    let header: Header = serde_json::from_slice(bytes).map_err(|e| corrupt(e.to_string()))?;
    match header.version {
        0 => Err(corrupt("there is no version 0".into())),
        version if version > T::VERSION => {
            Err(Error::Newer { path: path.to_owned(), version, known: T::VERSION })
        }
        _ => serde_json::from_slice(bytes).map_err(|e| corrupt(e.to_string())),
    }
}

/// Callers read a record before they write it, which is what keeps a newer one from being replaced.
pub fn write<T: Format>(path: &Path, record: &T, durability: Durability) -> Result<(), Failure> {
    let draft = draft_of(path);
    let replace = || {
        let mut json = serde_json::to_vec_pretty(&Versioned { version: record.version(), record })?;
        json.push(b'\n');
        // Never an existing file, which could be a link to someone else's.
        if_exists(fs::remove_file(&draft))?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(&json)?;
        if durability == Durability::Durable {
            file.sync_all()?;
        }
        crash::point("record.drafted");
        fs::rename(&draft, path)
    };
    replace()
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .doing(format_args!("write {}", path.display()))?;
    sync_parent(path, durability)
}

/// Returns whether there was a record.
pub fn remove(path: &Path, durability: Durability) -> Result<bool, Failure> {
    let removed =
        if_exists(fs::remove_file(path)).doing(format_args!("remove {}", path.display()))?;
    // Even if it had gone: whoever removed it may have been killed before the sync.
    sync_parent(path, durability)?;
    Ok(removed.is_some())
}

/// Makes a folder of records that only root can enter, clears the drafts that a crash left in it,
/// and lists the records.
pub fn open_folder(dir: &Path) -> Result<Vec<PathBuf>, Failure> {
    make_folder(dir, 0o700)?;
    let mut records = Vec::new();
    for entry in fs::read_dir(dir).doing(format_args!("list {}", dir.display()))? {
        let path = entry.doing(format_args!("list {}", dir.display()))?.path();
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("json") => records.push(path),
            Some("draft") => drop(remove(&path, Durability::Volatile)?),
            _ => {}
        }
    }
    Ok(records)
}

/// Makes `dir` with `mode`, durably. Missing parents get 0755, as a socket may lie beneath them.
pub fn make_folder(dir: &Path, mode: u32) -> Result<(), Failure> {
    if dir.is_dir() {
        return Ok(());
    }
    if let Some(parent) = dir.parent() {
        make_folder(parent, 0o755)?;
    }
    let made = DirBuilder::new().recursive(true).mode(mode).create(dir);
    made.doing(format_args!("make the folder {}", dir.display()))?;
    sync_parent(dir, Durability::Durable)
}

pub fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("draft")
}

pub fn sync_parent(path: &Path, durability: Durability) -> Result<(), Failure> {
    let Some(dir) = path.parent().filter(|_| durability == Durability::Durable) else {
        return Ok(());
    };
    lock(&SYNCED).remove(path);
    File::open(dir).and_then(|it| it.sync_all()).doing(format_args!("sync {}", dir.display()))?;
    let mut synced = lock(&SYNCED);
    if synced.len() >= MAX_SYNCED {
        synced.clear();
    }
    synced.insert(path.to_owned());
    Ok(())
}

/// Syncs the path's folder, in case an earlier call renamed or removed the file, and was killed or
/// failed before it could sync.
pub fn ensure_durable(path: &Path) -> Result<(), Failure> {
    if lock(&SYNCED).contains(path) {
        return Ok(());
    }
    match sync_parent(path, Durability::Durable) {
        // Nothing more can reach that disk, and its volumes must stay readable.
        Err(failure) if failure.cause.raw_os_error() == Some(libc::EROFS) => Ok(()),
        synced => synced,
    }
}

/// The time as records hold it.
pub fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sample {
        size: u64,
    }

    impl Format for Sample {
        const VERSION: u32 = 1;
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct LaterSample {
        size: u64,
        #[serde(default)]
        label: String,
    }

    impl Format for LaterSample {
        const VERSION: u32 = 2;
    }

    #[test]
    fn a_raised_version_reads_the_released_one_and_changes_no_other_kind_of_record() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.json");
        let version = || {
            serde_json::from_slice::<serde_json::Value>(&fs::read(&path).unwrap()).unwrap()["version"].clone()
        };
        write(&path, &Sample { size: 7 }, Durability::Volatile).unwrap();
        assert_eq!(version(), 1);
        let later: LaterSample = read(&path).unwrap().unwrap();
        assert_eq!(later, LaterSample { size: 7, label: String::new() });
        write(&path, &later, Durability::Volatile).unwrap();
        assert_eq!(version(), 2);
    }

    #[test]
    fn a_record_is_never_written_through_a_link() {
        let dir = tempfile::tempdir().unwrap();
        let (path, other) = (dir.path().join("a.json"), dir.path().join("other"));
        fs::write(&other, "keep").unwrap();
        std::os::unix::fs::symlink(&other, draft_of(&path)).unwrap();
        write(&path, &Sample { size: 7 }, Durability::Volatile).unwrap();
        assert_eq!(fs::read_to_string(other).unwrap(), "keep");
    }

    #[test]
    fn a_record_comes_back_as_written() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.json");
        assert_eq!(read::<Sample>(&path).unwrap(), None);
        write(&path, &Sample { size: u64::MAX }, Durability::Durable).unwrap();
        assert_eq!(read(&path).unwrap(), Some(Sample { size: u64::MAX }));
        assert_eq!(open_folder(dir.path()).unwrap(), [path]);
    }

    #[test]
    fn a_newer_or_corrupt_record_is_refused_by_name() {
        let cases: [(&[u8], &str); 4] = [
            (br#"{"version": 2, "shape": "new"}"#, "/a.json has format version 2"),
            (br#"{"version": 1}"#, "/a.json is corrupt (missing field `size`"),
            (br#"{"size": 1}"#, "/a.json is corrupt (missing field `version`"),
            (b"\0\0", "/a.json is corrupt"),
        ];
        for (bytes, expected) in cases {
            let message = parse::<Sample>(Path::new("/a.json"), bytes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
