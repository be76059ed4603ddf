//! A node in a scratch folder: the agent, its shims, its pool and its linked disks.

mod builder;
mod pool;
mod shim;

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::process::Signal;
use serde_json::Value;

pub use builder::{NodeBuilder, Pool};
pub use shim::{SHIM_UID, Shim};

use crate::process::{Daemon, built_program, command};
use crate::{AgentClient, Disk, Metrics, Output, Scratch, Socket, Tools, Trace, api, wait_for};

/// Dropping it stops the programs and cleans up. If the test is failing, it prints their logs.
#[derive(Debug)]
pub struct Node {
    /// The agent's socket, called as root.
    pub api: Socket,
    pub kubelet_dir: PathBuf,
    pub pool_dir: PathBuf,
    pub state_dir: PathBuf,
    pub runtime_dir: PathBuf,
    link_dir: PathBuf,
    config_file: PathBuf,
    pub tools: Tools,
    config: Mutex<BTreeMap<String, Value>>,
    env: Mutex<BTreeMap<String, String>>,
    setpriv_options: Vec<String>,
    agent: Mutex<Option<Daemon>>,
    local: OnceLock<Shim>,
    disks: OnceLock<Shim>,
    // Last, so that it is dropped after the programs that use it.
    pub scratch: Scratch,
}

impl Node {
    #[track_caller]
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> NodeBuilder {
        NodeBuilder::default()
    }

    /// Sets a config key, such as `pool.reserve`, for the agent's next start.
    pub fn set(&self, key: &str, value: impl Into<Value>) {
        let mut config = lock(&self.config);
        config.insert(key.into(), value.into());
        // JSON's strings, numbers and arrays are also TOML's.
        let lines: String =
            config.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        fs::write(&self.config_file, lines).unwrap();
    }

    /// Sets or removes a variable for the agent's next start.
    pub fn set_env(&self, name: &str, value: Option<&str>) {
        match value {
            Some(value) => lock(&self.env).insert(name.into(), value.into()),
            None => lock(&self.env).remove(name),
        };
    }

    /// The command that starts this node's agent. Add `--check` or `--thaw` to it.
    pub fn agent_command(&self) -> Command {
        let mut command = command("setpriv");
        command.args(&self.setpriv_options).arg("env");
        // The last setting of a name wins, so the node's own may replace PATH.
        command.arg(format!("PATH={}", self.tools.dir.display()));
        command.args(lock(&self.env).iter().map(|(name, value)| format!("{name}={value}")));
        command.arg(built_program("blockagent")).arg("--config").arg(&self.config_file);
        command
    }

    /// Starts the agent, and waits until it answers.
    #[track_caller]
    pub fn start_agent(&self) {
        let mut agent = Daemon::start(&mut self.agent_command(), &self.scratch.join("agent.log"));
        let request = api::GetNodeStatusRequest::default();
        let answers = || self.api.agent(request, AgentClient::get_node_status).is_ok();
        agent.wait_until("the agent to answer", answers);
        *lock(&self.agent) = Some(agent);
    }

    pub fn agent_pid(&self) -> u32 {
        self.with_agent(|agent| agent.pid())
    }

    pub fn signal_agent(&self, signal: Signal) {
        self.with_agent(|agent| agent.signal(signal));
    }

    /// How the agent ended, if it has.
    pub fn agent_exit(&self) -> Option<ExitStatus> {
        self.with_agent(Daemon::exit_status)
    }

    /// kill -9.
    #[track_caller]
    pub fn kill_agent(&self) {
        self.end_agent(Signal::KILL);
    }

    /// Stops the agent as systemd would.
    #[track_caller]
    pub fn stop_agent(&self) -> ExitStatus {
        self.end_agent(Signal::TERM)
    }

    /// kill -9, then a new start.
    #[track_caller]
    pub fn restart_agent(&self) {
        self.kill_agent();
        self.start_agent();
    }

    /// Takes away what a reboot would: the agent, the mounts, the pool's loop devices and the
    /// runtime folder. Linked disks stay, and unsynced data is not lost.
    #[track_caller]
    pub fn reboot(&self) {
        self.kill_agent();
        assert!(self.scratch.release(&self.kubelet_dir, &self.pool_dir), "something stays in use");
        for view in self.loops() {
            crate::scratch::detach(&view, &self.scratch);
        }
        fs::remove_dir_all(&self.runtime_dir).unwrap();
        self.start_agent();
    }

    /// Returns the log of all the agent's runs so far.
    pub fn agent_log(&self) -> String {
        self.log("agent.log")
    }

    /// Attaches strace, with these options, to the agent.
    #[track_caller]
    pub fn trace_agent(&self, options: &str) -> Trace {
        Trace::start(&self.scratch, self.agent_pid(), options)
    }

    /// A disk of zeros, linked as `id`.
    pub fn disk(&self, id: &str, size: u64) -> Disk {
        let disk = Disk::new(&self.scratch, size);
        self.link(id, &disk);
        disk
    }

    pub fn link(&self, id: &str, disk: &Disk) {
        symlink(&disk.device, self.link_dir.join(id)).unwrap();
    }

    pub fn unlink(&self, id: &str) {
        fs::remove_file(self.link_dir.join(id)).unwrap();
    }

    /// The id that a name gets. `kind` is `pool` or `snap`.
    pub fn id_of(kind: &str, name: &str) -> String {
        format!("{kind}-{:.20}", crate::data::hash(name.as_bytes()))
    }

    /// The image of a pool volume or a snapshot.
    pub fn image(&self, id: &str) -> PathBuf {
        self.pool_dir.join(id).join("image")
    }

    #[track_caller]
    pub fn status(&self) -> api::GetNodeStatusResponse {
        self.api.agent(api::GetNodeStatusRequest::default(), AgentClient::get_node_status).unwrap()
    }

    #[track_caller]
    pub fn devices(&self) -> Vec<api::Device> {
        self.api.agent(api::ListDevicesRequest {}, AgentClient::list_devices).unwrap().devices
    }

    /// A volume as the agent describes it.
    #[track_caller]
    pub fn inspect(&self, id: &str) -> api::Volume {
        let volume = Some(api::VolumeRef { id: id.into(), ..Default::default() });
        let request = api::InspectVolumeRequest { volume, ..Default::default() };
        self.api.agent(request, AgentClient::inspect_volume).unwrap().volume.unwrap()
    }

    #[track_caller]
    pub fn metrics_address(&self) -> SocketAddr {
        wait_for("the metrics address in the log", || {
            let log = self.agent_log();
            let (_, rest) = log.rsplit_once("serving metrics address=")?;
            rest.split_whitespace().next()?.parse().ok()
        })
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics::scrape(self.metrics_address())
    }

    /// Runs blockctl as root.
    #[track_caller]
    pub fn blockctl(&self, args: &[&str]) -> Output {
        Output::of(self.blockctl_command().args(args))
    }

    pub fn blockctl_command(&self) -> Command {
        let mut command = command(built_program("blockctl"));
        command.env("BLOCKAGENT_SOCKET", &self.api.path);
        command
    }

    /// Runs a line of blockctl's on a terminal of its own.
    pub fn blockctl_on_terminal(&self, line: &str) -> Command {
        let mut script = command("script");
        script.env("BLOCKAGENT_SOCKET", &self.api.path).env("TERM", "xterm");
        script.args(["--quiet", "--return", "--command", &format!("\"$CTL\" {line}"), "/dev/null"]);
        script.env("CTL", built_program("blockctl"));
        script
    }

    /// A process with its own copy of every mount that there is now.
    #[track_caller]
    pub fn container(&self) -> Daemon {
        self.container_after(":")
    }

    /// As [`Self::container`], but its process, `sleep`, first runs `script`.
    pub fn container_after(&self, script: &str) -> Daemon {
        let mut unshare = command("unshare");
        unshare.args(["--mount", "sh", "-ec", &format!("{script}; exec sleep 600")]);
        let mut container = Daemon::start(&mut unshare, &self.scratch.join("container.log"));
        let name = format!("/proc/{}/comm", container.pid());
        container
            .wait_until("its script to end", || fs::read(&name).is_ok_and(|it| it == b"sleep\n"));
        container
    }

    #[track_caller]
    fn end_agent(&self, signal: Signal) -> ExitStatus {
        self.signal_agent(signal);
        wait_for("the agent to end", || self.agent_exit())
    }

    fn with_agent<T>(&self, action: impl FnOnce(&mut Daemon) -> T) -> T {
        action(lock(&self.agent).as_mut().expect("the agent was never started"))
    }

    fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.join(name)).unwrap_or_default()).into()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // A process that waits on a frozen filesystem cannot be killed.
        self.scratch.thaw();
        let logs = ["agent.log", "shims.log"].map(|name| format!("--- {name}\n{}", self.log(name)));
        let logs = logs.concat();
        if std::thread::panicking() {
            eprintln!("{logs}");
        } else {
            assert!(!logs.contains("panicked at"), "a program panicked:\n{logs}");
        }
    }
}

/// Clean-up must work after a panic too.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
