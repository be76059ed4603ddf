//! The shim's own work: its sockets, its registration, and its stand-in for the EBS node plugin.

mod api_server;
mod claims;
mod csi_1_13;
mod ebs_node;
mod node_expand;
mod probe;
mod registration;
pub mod relay;
mod selinux;
mod sockets;

use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use blockagent_tests::process::{Daemon, unprivileged};
use blockagent_tests::*;

/// A shim whose whole command line is the test's, and whose folder outlives a restart.
struct Pod<'a> {
    node: &'a Node,
    dir: PathBuf,
    csi: Csi,
}

impl<'a> Pod<'a> {
    fn new(node: &'a Node) -> Self {
        let dir = node.scratch.dir("pod");
        chown(&dir, Some(SHIM_UID), Some(SHIM_UID)).unwrap();
        Self { node, csi: Csi::new(dir.join("csi.sock"), &node.kubelet_dir), dir }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = unprivileged(SHIM_UID, &self.node.scratch.public_copy("blockagent-csi"));
        command.args(["--endpoint=unix:csi.sock", "--agent-socket"]).arg(&self.node.api.path);
        command.args(line.split_whitespace()).current_dir(&self.dir);
        command
    }

    fn spawn(&self, command: &mut Command) -> Daemon {
        Daemon::start(command, &self.node.scratch.join("shims.log"))
    }

    #[track_caller]
    fn start(&self, line: &str) -> Daemon {
        self.start_command(&mut self.command(line))
    }

    #[track_caller]
    fn start_command(&self, command: &mut Command) -> Daemon {
        let mut shim = self.spawn(command);
        shim.wait_until("the shim to listen", || {
            UnixStream::connect(&self.csi.socket.path).is_ok()
        });
        shim
    }
}

#[track_caller]
fn wait_for_log(shim: &Daemon, words: &str) {
    wait_until(&format!("{words:?} in the shim's log"), || shim.log().contains(words));
}
