//! Finds each tool, and proves that it runs before anything depends on it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fmt, io, thread};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::lock;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

/// A program that the agent may run. The code that needs it defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tool {
    pub name: &'static str,
    /// The package to install if it is missing.
    pub package: &'static str,
    /// The arguments that make it print its version.
    pub version_arguments: &'static [&'static str],
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// A tool that has been seen to run.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub tool: Tool,
    pub path: PathBuf,
    /// Major and minor.
    pub version: (u32, u32),
    /// Inode and change time, which tell when the file has been replaced.
    file_version: (u64, i64, i64),
}

impl Program {
    pub fn describe(&self) -> String {
        format!("{} runs, version {}.{}", self.path.display(), self.version.0, self.version.1)
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{problem}. {}", self.fix())]
pub struct Unusable {
    tool: Tool,
    pub problem: String,
}

impl Unusable {
    pub fn fix(&self) -> String {
        let package = self.tool.package;
        format!("Install or reinstall the {package} package for {}", env::consts::ARCH)
    }
}

/// The result of the last check that each tool runs.
#[derive(Default)]
pub struct Programs(Mutex<HashMap<Tool, Result<Program, Unusable>>>);

impl Programs {
    /// The tool, checked again unless the very same file passed before.
    pub fn usable(&self, tool: Tool) -> Result<Program, Unusable> {
        match self.last_check(tool) {
            Some(Ok(program)) if file_version(&program.path) == Some(program.file_version) => {
                Ok(program)
            }
            _ => self.check(tool),
        }
    }

    pub fn last_check(&self, tool: Tool) -> Option<Result<Program, Unusable>> {
        lock(&self.0).get(&tool).cloned()
    }

    pub fn check_all(&self, tools: &[Tool]) {
        thread::scope(|scope| {
            for &tool in tools {
                scope.spawn(move || self.check(tool));
            }
        });
    }

    fn check(&self, tool: Tool) -> Result<Program, Unusable> {
        let result = find_and_check(tool).map_err(|problem| Unusable { tool, problem });
        lock(&self.0).insert(tool, result.clone());
        result
    }
}

fn file_version(path: &Path) -> Option<(u64, i64, i64)> {
    fs::metadata(path).ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}

fn find_and_check(tool: Tool) -> Result<Program, String> {
    let search = env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    let (path, file_version) = env::split_paths(&search)
        .filter(|dir| dir.is_absolute())
        .map(|dir| dir.join(tool.name))
        .find_map(|path| file_version(&path).map(|file_version| (path, file_version)))
        .ok_or_else(|| format!("{tool} is missing from the agent's PATH ({})", search.display()))?;

    let shown = path.display();
    let output = run_for_version(tool, &path).map_err(|error| match error.raw_os_error() {
        Some(libc::EACCES) => format!("{shown} is not executable"),
        Some(libc::ENOEXEC) => format!("{shown} is built for another architecture, or is damaged"),
        Some(libc::ENOENT) => {
            format!("{shown} lacks its loader, so it may be built for another architecture")
        }
        _ => format!("{shown} does not run: {error}"),
    })?;
    match version(&output) {
        Some(version) => Ok(Program { tool, path, version, file_version }),
        None => Err(format!("{shown} did not give its version, but said {output:?}")),
    }
}

fn run_for_version(tool: Tool, path: &Path) -> io::Result<String> {
    let args: Vec<_> = tool.version_arguments.iter().map(ToString::to_string).collect();
    let mut output = File::from(memfd_create("version", MemfdFlags::CLOEXEC)?);
    let mut child = super::start_without_scope(path, &args, [&output; 2])?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > VERSION_TIMEOUT {
            child.kill()?;
            child.wait()?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        thread::sleep(Duration::from_millis(2));
    }
    // The version comes first, and lvm follows it with pages of other things.
    output.set_len(output.metadata()?.len().min(super::OUTPUT_TAIL_BYTES))?;
    Ok(super::tail(&mut output))
}

/// Reads `mke2fs 1.47.0 (5-Feb-2023)` and `mkfs.xfs version 6.1.0`.
fn version(output: &str) -> Option<(u32, u32)> {
    output.split_whitespace().find_map(|word| {
        let mut numbers = word.split(['.', '-']).map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_and_loader_errors_are_not_versions() {
        assert_eq!(version("mke2fs 1.47.0 (5-Feb-2023) Using EXT2FS"), Some((1, 47)));
        assert_eq!(version("resize2fs 1.47-WIP (1-Jan-2023) Usage: resize2fs"), Some((1, 47)));
        assert_eq!(version("LVM version: 2.03.16(2) (2022-05-18)"), Some((2, 3)));
        assert_eq!(version("mkfs.xfs version 6.13.0"), Some((6, 13)));
        assert_eq!(version("error while loading shared libraries: libinih.so.1.2"), None);
    }
}
