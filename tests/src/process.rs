//! Running programs.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{assert_mentions, wait_for};

/// Where system tools are found, whatever sudo made of `PATH`.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// One of the workspace's programs, from the same build as the running one.
pub fn built_program(name: &str) -> PathBuf {
    let running = std::env::current_exe().unwrap();
    let found = running.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|p| p.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; `make test-host` builds it"))
}

/// A command with a known environment and no input.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null());
    command
}

/// A command that runs as `uid`, with no capabilities and no way to gain any.
pub fn unprivileged(uid: u32, program: &Path) -> Command {
    let mut command = command("setpriv");
    command.args([format!("--reuid={uid}"), format!("--regid={uid}")]);
    command.args(["--clear-groups", "--inh-caps=-all", "--bounding-set=-all", "--no-new-privs"]);
    command.arg(program);
    command
}

/// Runs a line of words, then `path`, with no shell: `run("mkfs.xfs -q", &disk.device)`. Returns
/// what it printed, or panics if it fails.
#[track_caller]
pub fn run(line: &str, path: &Path) -> String {
    try_run(line, path).success()
}

#[track_caller]
pub fn try_run(line: &str, path: &Path) -> Output {
    let mut words = line.split_whitespace();
    Output::of(command(words.next().unwrap()).args(words).arg(path))
}

/// How a program ended.
#[derive(Debug)]
#[must_use]
pub struct Output {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output = match command.output() {
            Ok(output) => output,
            Err(error) => panic!("cannot run {command:?}: {error}; `make deps` installs the tools"),
        };
        Self {
            command: format!("{command:?}"),
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Checks that it succeeded, and returns its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    /// Checks that it failed in an orderly way, with an error that mentions each of `words`.
    #[track_caller]
    pub fn failure(self, words: &[&str]) {
        let orderly = matches!(self.status.code(), Some(1..100));
        assert!(orderly && !self.stderr.contains("panicked"), "{self:#?}");
        assert_mentions(&self.stderr, words);
    }
}

/// A running program whose output goes to a file. Dropping it kills the program.
#[derive(Debug)]
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Appends to `log`.
    #[track_caller]
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        match command.stdout(file.try_clone().unwrap()).stderr(file).spawn() {
            Ok(child) => Self { child, log: log.into() },
            Err(error) => panic!("cannot start {command:?}: {error}"),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Does nothing once the program has ended, since its pid may then be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("a program to end", || self.exit_status())
    }

    /// Waits until `ready` holds, and panics if the program ends first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut ready: impl FnMut() -> bool) {
        crate::wait_until(what, || {
            if let Some(status) = self.exit_status() {
                panic!("waiting for {what}, but it ended with {status}:\n{}", self.log());
            }
            ready()
        });
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
