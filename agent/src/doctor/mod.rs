//! Checks what the agent needs of its node. Each failure comes with its fix.

mod optional;
mod storage;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, fsopen};
use rustix::thread::CapabilitySet;

use crate::check::{Check, Severity};
use crate::encryption::CRYPTSETUP;
use crate::filesystem::Filesystem;
use crate::latency::Tracer;
use crate::sys::process::has_capability;
use crate::tool::Tool;
use crate::volume::Volumes;
use crate::{lock, sys};

/// Has the config keys of the same names, whose values it checks.
pub struct Doctor {
    pub socket: PathBuf,
    pub allowed_uids: Vec<u32>,
    pub mount_roots: Vec<PathBuf>,
    pub state_dir: PathBuf,
    pub runtime_dir: PathBuf,
}

impl Doctor {
    /// Checks all but the pools. Only with `run_tools` does this start a process or write anything.
    /// Otherwise it reports the tools' last results.
    pub fn check_node(&self, volumes: &Volumes, run_tools: bool) -> Vec<Check> {
        if run_tools {
            static CHECKING: Mutex<()> = Mutex::new(());
            let _one_at_a_time = lock(&CHECKING);
            volumes.tools.programs.check_all(&[Filesystem::all_tools(), vec![CRYPTSETUP]].concat());
        }
        let mut checks = vec![kernel(), system_calls()];
        checks.extend(capabilities());
        checks.extend(Filesystem::ALL.iter().copied().map(driver));
        checks.extend(Filesystem::all_tools().into_iter().filter_map(|it| tool(volumes, it)));
        checks.extend(optional::checks(volumes));
        checks.extend([
            uevents(volumes),
            latency_tracing(volumes),
            mount_namespace(),
            socket(self),
        ]);
        checks.extend(self.mount_roots.iter().map(|root| mount_root(root)));
        let folders = [("state_dir", &self.state_dir), ("runtime_dir", &self.runtime_dir)];
        checks.extend(folders.map(|(key, dir)| storage::folder(key, dir, run_tools)));
        checks
    }

    pub async fn check_pools(&self, volumes: &Volumes) -> Vec<Check> {
        storage::pools(&volumes.backings, &self.mount_roots).await
    }
}

pub fn log(checks: &[Check]) {
    for Check { name, severity, message, fix, .. } in checks {
        match severity {
            Severity::Passed => tracing::info!("{name}: {message}"),
            Severity::Warning => tracing::warn!("{name}: {message}. {fix}"),
            Severity::Error | Severity::Fatal => tracing::error!("{name}: {message}. {fix}"),
        }
    }
}

fn kernel() -> Check {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    match sys::kernel_version() >= (5, 14) {
        true => Check::passed("kernel", format!("Linux {release}")),
        false => Check::failed(
            "kernel",
            Severity::Fatal,
            format!("Linux {release} is too old"),
            "Upgrade to 5.14 or later",
        ),
    }
}

fn system_calls() -> Check {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let results = [
        ("openat2", openat2(CWD, "/", flags, Mode::empty(), ResolveFlags::empty()).err()),
        ("fsopen", fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).err()),
    ];
    match results.into_iter().find_map(|(name, errno)| Some((name, errno?))) {
        None => Check::passed("system calls", "openat2 and the mount API work"),
        Some((name, errno)) => {
            let fix =
                "Run the agent as root, outside any container or filter that forbids the call";
            Check::failed("system calls", Severity::Fatal, format!("{name} fails: {errno}"), fix)
        }
    }
}

fn capabilities() -> [Check; 2] {
    let needs = [
        ("CAP_SYS_ADMIN", CapabilitySet::SYS_ADMIN, Severity::Fatal, "nothing can be mounted"),
        (
            "CAP_SYS_RESOURCE",
            CapabilitySet::SYS_RESOURCE,
            Severity::Warning,
            "ext4 and ext3 grow only offline",
        ),
    ];
    needs.map(|(capability, bit, severity, consequence)| {
        let name = format!("capability {capability}");
        match has_capability(bit) {
            true => Check::passed(name, "present"),
            false => {
                let fix = format!(
                    "Run the agent as root, with {capability} in its CapabilityBoundingSet"
                );
                Check::failed(name, severity, format!("missing, so {consequence}"), fix)
            }
        }
    })
}

fn driver(filesystem: Filesystem) -> Check {
    let name = format!("filesystem {filesystem}");
    match fsopen(filesystem.name(), FsOpenFlags::FSOPEN_CLOEXEC) {
        Ok(_) => Check::passed(name, "the kernel has its driver"),
        Err(Errno::NODEV) => Check::failed(
            name,
            Severity::Error,
            "the kernel has no driver for it",
            "Install or load its module",
        ),
        Err(errno) => Check::failed(
            name,
            Severity::Error,
            format!("cannot be mounted: {errno}"),
            "Run the agent as root",
        ),
    }
}

fn tool(volumes: &Volumes, tool: Tool) -> Option<Check> {
    let name = format!("tool {tool}");
    Some(match volumes.tools.programs.last_check(tool)? {
        Ok(program) => Check::passed(name, program.describe()),
        Err(unusable) => Check::failed(name, Severity::Error, &unusable.problem, unusable.fix()),
    })
}

fn uevents(volumes: &Volumes) -> Check {
    match volumes.backings.disks.inventory.watcher.polling_reason() {
        None => Check::passed("uevents", "listening to the kernel"),
        Some(why) => {
            let message = format!("{why}, so new disks are noticed up to a second late");
            Check::failed(
                "uevents",
                Severity::Warning,
                message,
                "Allow AF_NETLINK sockets, and raise fs.inotify.max_user_instances",
            )
        }
    }
}

fn latency_tracing(volumes: &Volumes) -> Check {
    let name = "latency tracing";
    match &volumes.registry.tracer {
        Tracer::On(_) => Check::passed(name, "the eBPF program is attached"),
        Tracer::Off => {
            Check::passed(name, "turned off by metrics.trace_latency, so snapshots are not live")
        }
        Tracer::Unavailable(why) => {
            let message =
                format!("{why}, so there are no latency histograms, and snapshots are not live");
            Check::failed(name, Severity::Warning, message, why.fix())
        }
    }
}

fn mount_namespace() -> Check {
    let name = "mount namespace";
    // Reading another process's namespace takes a capability that we lack. But a mount has an id
    // of its own in each namespace, and anyone may read those.
    let first_mount = |pid| {
        let table = BufReader::new(File::open(format!("/proc/{pid}/mountinfo")).ok()?);
        table.split(b' ').next()?.ok()
    };
    match ["self", "1"].map(first_mount) {
        [Some(ours), Some(hosts)] if ours != hosts => {
            let message = "not the same as PID 1's, so kubelet may not see the agent's mounts";
            Check::failed(
                name,
                Severity::Warning,
                message,
                "Remove unit options that make a private one, such as ProtectSystem and PrivateTmp",
            )
        }
        [_, None] => Check::passed(name, "not compared, as PID 1's cannot be read"),
        _ => Check::passed(name, "the same as PID 1's"),
    }
}

fn socket(config: &Doctor) -> Check {
    let shown = config.socket.display();
    let failed =
        |severity, message: String, fix: &str| Check::failed("socket", severity, message, fix);
    let Ok(socket) = fs::metadata(&config.socket) else {
        return failed(
            Severity::Error,
            format!("{shown} is not there"),
            "Restart the agent, and blockagent.socket if it has one",
        );
    };
    let may_write = |uid: &u32| *uid == 0 || socket.uid() == *uid || socket.mode() & 0o022 != 0;
    if let Some(uid) = config.allowed_uids.iter().find(|uid| !may_write(uid)) {
        let fix = "Give it mode 0666: the agent checks each caller's uid itself";
        return failed(
            Severity::Error,
            format!("uid {uid} is allowed, but cannot write to {shown}"),
            fix,
        );
    }
    if let Some(dir) = config.socket.parent()
        && let Ok(folder) = fs::metadata(dir)
    {
        let mode = folder.permissions().mode();
        if mode & 0o1002 == 0o002 {
            let message =
                format!("anyone can replace {shown}, as {} is writable by all", dir.display());
            return failed(Severity::Warning, message, "Give that folder mode 0755");
        }
        if let Some(uid) = config
            .allowed_uids
            .iter()
            .find(|&&uid| uid != 0 && uid != folder.uid() && mode & 0o011 == 0)
        {
            let message = format!("uid {uid} is allowed, but cannot enter {}", dir.display());
            return failed(Severity::Error, message, "Give that folder mode 0755");
        }
    }
    Check::passed("socket", format!("{shown} serves root and the uids {:?}", config.allowed_uids))
}

fn mount_root(root: &Path) -> Check {
    let name = format!("mount root {}", root.display());
    match fs::metadata(root) {
        Ok(folder) if folder.is_dir() => Check::passed(name, "exists"),
        Ok(_) => Check::failed(
            name,
            Severity::Error,
            "is not a directory",
            "Correct mount_roots in the config",
        ),
        Err(error) => {
            let fix = "Make it or correct mount_roots, unless kubelet has yet to make it";
            Check::failed(name, Severity::Warning, format!("cannot be opened: {error}"), fix)
        }
    }
}
