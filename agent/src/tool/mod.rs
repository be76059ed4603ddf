//! The one place that starts a process: mkfs, e2fsck, resize2fs, lvm and cryptsetup.
//!
//! A tool writes its output to a file named after its volume, and holds that file's lock for as
//! long as it lives. So a tool that outlives a killed agent is not hit by SIGPIPE halfway through a
//! resize, and the next agent can wait for it.
//!
//! A tool inherits its device as an open descriptor. A `/dev` name could be another disk's by the
//! time that the tool opens it, since nothing else holds the device once the agent is killed.

mod budget;
mod program;
mod scope;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::BorrowedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use blockagent_proto::size::Size;
use rustix::fs::{MemfdFlags, memfd_create};

pub use budget::{Budget, Share};
pub use program::{Program, Programs, Tool, Unusable};
pub use scope::launch_if_asked;

use crate::id::VolumeId;
use crate::store;
use crate::sys::{self, Failure, IoContext, if_exists};

const MAX_RUNNING: u64 = 16;
const OUTPUT_TAIL_BYTES: u64 = 600;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Unusable(#[from] Unusable),
    #[error("{MAX_RUNNING} mkfs, fsck or cryptsetup programs are running already; try again")]
    TooMany,
    #[error("{tool} was killed by signal {signal}; try again")]
    Killed { tool: Tool, signal: i32 },
    #[error(
        "{tool} was killed for lack of memory. Free some, or raise tools.memory_limit in the \
         agent's config, which is {limit}"
    )]
    OutOfMemory { tool: Tool, limit: Size },
    #[error(transparent)]
    System(#[from] Failure),
}

/// How a tool ended by itself.
#[derive(Clone, Debug)]
pub struct Exit {
    pub code: i32,
    /// The end of what it printed, on one line.
    pub output: String,
}

pub struct Tools {
    pub programs: Programs,
    dir: PathBuf,
    memory_limit: u64,
    slots: Budget,
}

impl Tools {
    pub fn new(dir: PathBuf, memory_limit: u64) -> Result<Self, Failure> {
        store::make_folder(&dir, 0o700)?;
        let programs = Programs::default();
        Ok(Self { programs, dir, memory_limit, slots: Budget::new(MAX_RUNNING) })
    }

    /// Runs `program` for a volume, to its end. `args` name the `inherited` files by [`sys::fd_path`].
    pub fn run(
        &self,
        id: &VolumeId,
        program: &Program,
        args: &[String],
        inherited: &[BorrowedFd<'_>],
    ) -> Result<Exit, Error> {
        let _slot = self.slots.take(1).ok_or(Error::TooMany)?;
        tracing::info!(volume_id = %id, "running {} {}", program.tool, args.join(" "));
        let start = |output: &File| {
            self.start(id, program, args, output, inherited)
                .inspect(|_| crate::crash::point("tool.started"))
        };
        self.start_and_wait(id, program, start)
    }

    /// Runs a program that is brief and needs little memory, and so gets no slot and no scope. Also
    /// returns its standard output. `id` stands for a volume's, and only one may run for each.
    pub fn capture(
        &self,
        id: &VolumeId,
        program: &Program,
        args: &[String],
    ) -> Result<(Exit, Vec<u8>), Error> {
        let running = || format!("run {}", program.path.display());
        let mut printed = File::from(memfd_create("output", MemfdFlags::CLOEXEC).doing(running())?);
        tracing::debug!("running {} {}", program.tool, args.join(" "));
        let start = |errors: &File| start_without_scope(&program.path, args, [&printed, errors]);
        let (exit, mut bytes) = (self.start_and_wait(id, program, start)?, Vec::new());
        printed.rewind().and_then(|()| printed.read_to_end(&mut bytes)).doing(running())?;
        Ok((exit, bytes))
    }

    /// `start` must give the program the file, whose lock it then holds.
    fn start_and_wait(
        &self,
        id: &VolumeId,
        program: &Program,
        start: impl FnOnce(&File) -> io::Result<Child>,
    ) -> Result<Exit, Error> {
        let path = self.dir.join(id.file_name());
        let open = File::options().read(true).write(true).create(true).truncate(true).open(&path);
        let mut output = open.doing(format_args!("create {}", path.display()))?;
        let (tool, memory_kills) = (program.tool, scope::memory_kills());
        let status = output.lock().and_then(|()| start(&output)).and_then(|mut child| child.wait());
        let output = tail(&mut output);
        fs::remove_file(&path).doing(format_args!("remove {}", path.display()))?;
        let status = status.doing(format_args!("run {}", program.path.display()))?;
        match (status.code(), status.signal().unwrap_or_default()) {
            (Some(code), _) => Ok(Exit { code, output }),
            (None, libc::SIGKILL) if scope::memory_kills() > memory_kills => {
                Err(Error::OutOfMemory { tool, limit: Size(self.memory_limit) })
            }
            (None, signal) => Err(Error::Killed { tool, signal }),
        }
    }

    fn start(
        &self,
        id: &VolumeId,
        program: &Program,
        args: &[String],
        output: &File,
        inherited: &[BorrowedFd<'_>],
    ) -> io::Result<Child> {
        let start = |mut command: Command| {
            // For cryptsetup. The kernel makes a device's node, so a stalled udevd need hold nothing up.
            command.env("DM_DISABLE_UDEV", "1");
            spawn(command, args, [output; 2], inherited)
        };
        if !scope::is_available() {
            return start(without_input(&program.path));
        }
        let (launcher, error_reader) = scope::launcher(id, program, self.memory_limit)?;
        let child = start(launcher)?;
        if let Some(why) = io::read_to_string(error_reader).ok().filter(|why| !why.is_empty()) {
            tracing::warn!(volume_id = %id, "{} runs with no memory limit: {why}", program.tool);
        }
        Ok(child)
    }

    /// Waits for any tool that an earlier agent left running on this volume.
    pub fn wait_for_orphan(&self, id: &VolumeId) -> Result<(), Failure> {
        let path = self.dir.join(id.file_name());
        let wait = || {
            let Some(output) = if_exists(File::open(&path))? else { return Ok(()) };
            if output.try_lock().is_err() {
                tracing::warn!(volume_id = %id, "waiting for a tool that an earlier agent started");
                output.lock()?;
            }
            fs::remove_file(&path)
        };
        wait().doing(format_args!("wait for the tool that holds {}", path.display()))
    }
}

fn start_without_scope(program: &Path, args: &[String], output: [&File; 2]) -> io::Result<Child> {
    spawn(without_input(program), args, output, &[])
}

fn without_input(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null());
    command
}

/// `output` is where its standard output and its errors go.
fn spawn(
    mut command: Command,
    args: &[String],
    output: [&File; 2],
    inherited: &[BorrowedFd<'_>],
) -> io::Result<Child> {
    command.args(args).env("LC_ALL", "C").env_remove("NOTIFY_SOCKET");
    command.stdout(output[0].try_clone()?).stderr(output[1].try_clone()?);
    // In a group of its own, a tool is spared the Ctrl-C that stops an agent on a terminal.
    command.process_group(0);
    sys::forks::spawn(command, inherited)
}

fn tail(output: &mut File) -> String {
    let mut bytes = Vec::new();
    let read = output
        .metadata()
        .and_then(|file| output.seek(SeekFrom::Start(file.len().saturating_sub(OUTPUT_TAIL_BYTES))))
        .and_then(|_| output.take(OUTPUT_TAIL_BYTES).read_to_end(&mut bytes));
    match read {
        Ok(_) => String::from_utf8_lossy(&bytes).split_whitespace().collect::<Vec<_>>().join(" "),
        Err(error) => format!("(its output cannot be read: {error})"),
    }
}
