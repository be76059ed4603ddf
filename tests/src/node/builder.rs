//! Laying a node out in a scratch folder.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use serde_json::{Value, json};

use super::{Node, SHIM_UID};
use crate::{Disk, Scratch, Socket, Tools, run};

/// The kind of filesystem under a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// Copies by copying.
    Ext4,
    /// Copies by reflink. At least 300 MiB.
    Xfs,
    /// Copies by reflink, and on write. At least 256 MiB.
    Btrfs,
}

#[derive(Debug, Default)]
#[must_use]
pub struct NodeBuilder {
    pool: Option<(Pool, u64)>,
    pool_sector_size: Option<u32>,
    runtime_dir_in_memory: bool,
    config: Vec<(String, Value)>,
    env: BTreeMap<String, String>,
    setpriv_options: Vec<String>,
}

impl NodeBuilder {
    /// Gives the pool a filesystem of its own. Otherwise it shares the scratch folder's.
    pub fn pool(mut self, pool: Pool, size: u64) -> Self {
        self.pool = Some((pool, size));
        self
    }

    /// Sets the sector size of the disk under the pool's filesystem.
    pub fn pool_sector_size(mut self, bytes: u32) -> Self {
        self.pool_sector_size = Some(bytes);
        self
    }

    /// Makes the runtime folder a tmpfs, as /run is.
    pub fn runtime_dir_in_memory(mut self) -> Self {
        self.runtime_dir_in_memory = true;
        self
    }

    /// Sets a config key, such as `pool.reserve`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config.push((key.into(), value.into()));
        self
    }

    /// Sets a variable in the agent's environment.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Takes a capability, such as `sys_resource`, from the agent.
    pub fn without_capability(mut self, name: &str) -> Self {
        let options = ["--bounding-set", "--inh-caps"].map(|option| format!("{option}=-{name}"));
        self.setpriv_options.extend(options);
        self
    }

    #[track_caller]
    pub fn start(self) -> Node {
        let node = self.stopped();
        node.start_agent();
        node
    }

    /// A node whose agent has yet to start.
    #[track_caller]
    pub fn stopped(self) -> Node {
        let scratch = Scratch::create();
        let kubelet_dir = scratch.dir("kubelet");
        let roots = ["kubelet/plugins/kubernetes.io/csi", "kubelet/pods"].map(|it| scratch.dir(it));
        fs::set_permissions(&kubelet_dir, Permissions::from_mode(0o750)).unwrap();
        if self.runtime_dir_in_memory {
            run("mount -t tmpfs -o mode=755 tmpfs", &scratch.dir("run"));
        }
        let node = Node {
            api: Socket::new(scratch.join("run/agent.sock")),
            kubelet_dir,
            pool_dir: self.pool_filesystem(&scratch).join("pool"),
            state_dir: scratch.join("state"),
            runtime_dir: scratch.join("run"),
            link_dir: scratch.dir("links"),
            config_file: scratch.join("config.toml"),
            tools: Tools::new(scratch.dir("tools")),
            config: Mutex::default(),
            env: Mutex::new(self.env),
            setpriv_options: self.setpriv_options,
            agent: Mutex::default(),
            local: OnceLock::new(),
            disks: OnceLock::new(),
            scratch,
        };
        let layout = json!({
            "socket": node.api.path,
            "state_dir": node.state_dir,
            "runtime_dir": node.runtime_dir,
            "mount_roots": roots,
            "allowed_uids": [SHIM_UID],
            "devices.link_dir": node.link_dir,
            "pool.dir": node.pool_dir,
            // The default is a share of the disk, which this machine may not have to spare.
            "pool.reserve": "1M",
            "metrics.listen": "127.0.0.1:0",
        });
        for (key, value) in layout.as_object().unwrap().clone().into_iter().chain(self.config) {
            node.set(&key, value);
        }
        node
    }

    fn pool_filesystem(&self, scratch: &Scratch) -> PathBuf {
        let dir = scratch.dir("storage");
        if let Some((pool, size)) = self.pool {
            let options = format!("--sector-size {}", self.pool_sector_size.unwrap_or(512));
            let disk = Disk::with_options(scratch, size, &options);
            let (filesystem, options) = match pool {
                Pool::Ext4 => ("ext4", "-b 4096 -m 0 -E lazy_journal_init=1"),
                Pool::Xfs => ("xfs", "-m reflink=1"),
                Pool::Btrfs => ("btrfs", ""),
            };
            run(&format!("mkfs.{filesystem} -q {options}"), &disk.device);
            disk.mount(filesystem, &dir);
        }
        dir
    }
}
