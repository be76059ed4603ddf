//! The CSI shim, run as its pod would run it.

use std::ops::Deref;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;

use super::Node;
use crate::Csi;
use crate::process::{Daemon, unprivileged};

pub const SHIM_UID: u32 = 19788;

/// A running shim, and a client of it. Dropping it kills the shim.
#[derive(Debug)]
pub struct Shim {
    pub process: Daemon,
    csi: Csi,
}

impl Deref for Shim {
    type Target = Csi;

    fn deref(&self) -> &Csi {
        &self.csi
    }
}

impl Node {
    /// What the shims are told that the node is called.
    pub const ID: &str = "test-node";

    /// The node's `local` shim, started at its first use.
    pub fn local(&self) -> &Shim {
        self.local.get_or_init(|| self.shim("--backend local"))
    }

    /// The node's `disk` shim, started at its first use.
    pub fn disks(&self) -> &Shim {
        self.disks.get_or_init(|| self.shim("--backend disk"))
    }

    /// Starts a further shim. `flags` must name the backend.
    #[track_caller]
    pub fn shim(&self, flags: &str) -> Shim {
        let dir = tempfile::tempdir_in(self.scratch.dir("shims")).unwrap().keep();
        chown(&dir, Some(SHIM_UID), Some(SHIM_UID)).unwrap();
        let socket = dir.join("csi.sock");
        let mut command = unprivileged(SHIM_UID, &self.scratch.public_copy("blockagent-csi"));
        command.args(["--node-id", Self::ID, "--agent-socket"]).arg(&self.api.path);
        command.arg(format!("--endpoint=unix://{}", socket.display()));
        command.args(flags.split_whitespace());
        let mut process = Daemon::start(&mut command, &self.scratch.join("shims.log"));
        process.wait_until("the shim to listen", || UnixStream::connect(&socket).is_ok());
        Shim { process, csi: Csi::new(socket, &self.kubelet_dir) }
    }
}
