//! Resolves a caller's path beneath the mount roots, and nowhere else.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::{fmt, fs};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;

use crate::sys::{Failure, IoContext};

const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;

#[derive(Debug, thiserror::Error)]
pub enum PathError {
    #[error("{field} {path:?} {problem}")]
    Refused { field: &'static str, path: PathBuf, problem: String },
    #[error("{field} {path:?} is in a folder that does not exist. Make that folder first")]
    NoParent { field: &'static str, path: PathBuf },
    #[error(transparent)]
    System(#[from] Failure),
}

pub struct MountRoots(pub Vec<PathBuf>);

/// A name in an open folder that lies beneath a mount root. Whatever is renamed or linked
/// afterwards, calls made through it stay in that folder.
pub struct ConfinedPath {
    pub(super) parent: OwnedFd,
    pub(super) name: OsString,
    path: PathBuf,
}

impl ConfinedPath {
    /// The normalized path. It starts with the root as the config gives it, even if that is a link.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl fmt::Display for ConfinedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl MountRoots {
    /// `field` names the path in errors.
    pub fn confine(&self, field: &'static str, given: &Path) -> Result<ConfinedPath, PathError> {
        let refused = |problem: &str| PathError::Refused {
            field,
            path: given.to_string_lossy().chars().take(1024).collect::<String>().into(),
            problem: problem.to_owned(),
        };
        let path = normalize(given).map_err(refused)?;
        let (root, folder, name) = self.split(&path).ok_or_else(|| {
            let roots = &self.0;
            refused(&format!(
                "is not beneath the agent's mount_roots, {roots:?}. Use a path beneath one, or add \
                 a root to the config"
            ))
        })?;

        let path = root.join(&folder).join(&name);

        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        // The root is opened anew each time: it may be a link, or be mounted after we start.
        let parent = open(&root, flags, Mode::empty()).and_then(|root| {
            openat2(root, Path::new(".").join(folder), flags, Mode::empty(), resolve)
        });
        match parent {
            Err(Errno::NOENT) => Err(PathError::NoParent { field, path }),
            Err(Errno::LOOP) => Err(refused("leads through a symbolic link. Use the real path")),
            Err(Errno::NOTDIR) => Err(refused("leads through a file. Use a path through folders")),
            Err(Errno::XDEV) => Err(refused(
                "leads into another mount. Use a path outside it, or make that mount a mount root",
            )),
            parent => {
                let parent = parent.doing(format_args!("resolve {}", path.display()))?;
                Ok(ConfinedPath { parent, name, path })
            }
        }
    }

    /// Like [`Self::confine`], but a missing folder means that there is nothing at the path.
    pub fn confine_if_present(
        &self,
        field: &'static str,
        given: &Path,
    ) -> Result<Option<ConfinedPath>, PathError> {
        match self.confine(field, given) {
            Err(PathError::NoParent { .. }) => Ok(None),
            confined => confined.map(Some),
        }
    }

    /// A path from the mount table as a caller would spell it, if it is beneath a root.
    pub fn as_configured(&self, real: &Path) -> Option<PathBuf> {
        self.root_of(real).map(|(root, beneath)| root.join(beneath))
    }

    /// The part of a path from the mount table that follows its root, if it is beneath one.
    pub fn beneath<'a>(&self, real: &'a Path) -> Option<&'a Path> {
        self.root_of(real).map(|(_, beneath)| beneath)
    }

    fn root_of<'a>(&self, real: &'a Path) -> Option<(&Path, &'a Path)> {
        self.0.iter().find_map(|root| {
            let beneath = real.strip_prefix(fs::canonicalize(root).ok()?).ok()?;
            beneath.file_name().map(|_| (root.as_path(), beneath))
        })
    }

    /// The deepest root above `path`, the folders between, and the last name.
    fn split(&self, path: &Path) -> Option<(PathBuf, PathBuf, OsString)> {
        let beneath = |path: &Path| {
            let (parent, name) = (path.parent()?, path.file_name()?);
            let root = self.0.iter().filter(|root| parent.starts_with(root)).max()?;
            Some((root.clone(), parent.strip_prefix(root).ok()?.to_owned(), name.to_owned()))
        };
        beneath(path).or_else(|| beneath(&self.as_configured(path)?))
    }
}

fn normalize(path: &Path) -> Result<PathBuf, &'static str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if !path.is_absolute() {
        Err("is not absolute. Start it with a slash")
    } else if bytes.contains(&0) {
        Err("holds a NUL byte. Remove it")
    } else if bytes.len() > MAX_PATH_BYTES || path.iter().any(|name| name.len() > MAX_NAME_BYTES) {
        Err("is too long. Linux allows 255 bytes a name and 4095 a path")
    } else if path.components().any(|part| part == Component::ParentDir) {
        Err("holds `..`. Use the real path")
    } else {
        Ok(path.components().collect())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_plain_paths_beneath_a_root_resolve() {
        let dir = tempfile::tempdir().unwrap();
        let top = dir.path().canonicalize().unwrap();
        fs::create_dir_all(top.join("real/pod")).unwrap();
        fs::write(top.join("real/file"), "").unwrap();
        symlink("real", top.join("root")).unwrap();
        symlink("pod", top.join("real/link")).unwrap();
        let roots = MountRoots(vec![top.join("root"), "/".into()]);
        let strict = MountRoots(vec![top.join("root")]);

        for path in ["root/a", "root//pod/./a/", "real/pod/a"] {
            let confined = strict.confine("path", &top.join(path)).unwrap();
            assert!(
                confined.name == "a" && confined.path().starts_with(top.join("root")),
                "{path}"
            );
        }
        let cases = [
            ("root", "is not beneath"),
            ("rootless/a", "is not beneath"),
            ("root/pod/../a", "holds `..`"),
            ("root/link/a", "symbolic link"),
            ("root/file/a", "through a file"),
            ("root/none/a", "does not exist"),
            ("root/a\0", "NUL"),
        ];
        for (path, expected) in cases {
            let message = strict.confine("path", &top.join(path)).err().unwrap().to_string();
            assert!(message.contains(expected), "{message}");
        }
        let crossing = roots.confine("path", Path::new("/proc/a")).err().unwrap().to_string();
        assert!(crossing.contains("another mount"), "{crossing}");
    }
}
