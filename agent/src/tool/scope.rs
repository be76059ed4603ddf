//! Under systemd, each tool runs in a transient scope with a memory limit.
//!
//! The agent starts a copy of itself, the launcher, which asks systemd to move it into a new scope
//! and then becomes the tool. So the tool does no work outside the scope, and the agent neither
//! holds a D-Bus connection nor waits for one with its descriptors shared with a child.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, PipeReader, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use zbus::{Connection, Variant};

use super::Program;
use crate::id::VolumeId;

/// The launcher's `argv[0]`.
const LAUNCHER: &str = "blockagent-launcher";
const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn is_available() -> bool {
    sd_notify::booted().unwrap_or(false)
}

/// A command that becomes `program`, and a pipe that ends when it does. If the launcher had to do
/// without a scope, the pipe says why.
pub(super) fn launcher(
    id: &VolumeId,
    program: &Program,
    memory_limit: u64,
) -> io::Result<(Command, PipeReader)> {
    let (error_reader, error_writer) = io::pipe()?;
    // This is still our own version after an upgrade has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(LAUNCHER).args([memory_limit.to_string(), id.to_string()]).arg(&program.path);
    // Output and errors belong to the tool, which leaves only this descriptor to pass a pipe in.
    command.stdin(error_writer);
    Ok((command, error_reader))
}

/// Returns only if this process is not a launcher.
pub fn launch_if_asked() {
    let args: Vec<OsString> = env::args_os().collect();
    let [name, memory_limit, id, program, args @ ..] = &args[..] else { return };
    if name != LAUNCHER {
        return;
    }
    let program = Path::new(program);
    // The agent's unit shields it from the kernel's choice of a victim, which a tool would inherit.
    drop(fs::write("/proc/self/oom_score_adj", "0"));
    if let Err(error) = enter_scope(memory_limit, id, program) {
        // A node without D-Bus must still get its volumes. The agent may be gone by now.
        let pipe = io::stdin().as_fd().try_clone_to_owned().map(fs::File::from);
        drop(pipe.and_then(|mut pipe| write!(pipe, "{error:#}")));
    }
    let error = Command::new(program).args(args).stdin(Stdio::null()).exec();
    eprintln!("cannot run {}: {error}", program.display());
    process::exit(127)
}

fn enter_scope(memory_limit: &OsStr, id: &OsStr, program: &Path) -> anyhow::Result<()> {
    let tool = program.file_name().unwrap_or_default().display();
    let name = format!("blockagent-{tool}-{}.scope", process::id());
    let properties = [
        ("Description", Variant::from(format!("{tool} on {}", id.display()))),
        // Zero is the caller, whichever PID namespace that is in.
        ("PIDs", vec![0u32].into()),
        ("MemoryMax", memory_limit.to_string_lossy().parse::<u64>()?.into()),
        ("CollectMode", "inactive-or-failed".into()),
    ];
    let enter = async {
        start_unit(&name, &properties).await?;
        // The reply only means that a job is queued. It sets the limit before it moves us.
        while !fs::read_to_string("/proc/self/cgroup")?.contains(&name) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let entered = runtime.block_on(async { tokio::time::timeout(SYSTEMD_TIMEOUT, enter).await });
    entered.with_context(|| format!("systemd did not start {name}"))?
}

async fn start_unit(name: &str, properties: &[(&str, Variant<'_>)]) -> anyhow::Result<()> {
    let bus = Connection::system().await.context("cannot reach D-Bus")?;
    let other_units: &[(&str, &[(&str, Variant)])] = &[];
    bus.call_method(
        Some("org.freedesktop.systemd1"),
        "/org/freedesktop/systemd1",
        Some("org.freedesktop.systemd1.Manager"),
        "StartTransientUnit",
        &(name, "fail", properties, other_units),
    )
    .await
    .with_context(|| format!("systemd refused {name}"))?;
    Ok(())
}

/// How many processes the kernel has killed for memory since the boot. A scope has its own count,
/// but systemd removes that the moment that the scope is empty.
pub(super) fn memory_kills() -> Option<u64> {
    let counters = fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
