//! Pools on the guest's disks.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::thread;

use super::{Guest, GuestVolume, PciDisk};
use crate::{Access, AgentClient, Csi, Source, Status, api, wait_for};

const CONFIG: &str = "/etc/blockagent/config.toml";
const WRAPPERS: &str = "/usr/local/sbin";
const DROP_IN: &str = "/etc/systemd/system/blockagent.service.d";

/// Adds pools to a guest's config. Dropping it takes them away again, with their disks.
pub struct PoolLab<'a> {
    guest: &'a Guest,
    plugged: RefCell<Vec<Rc<PciDisk>>>,
}

impl Deref for PoolLab<'_> {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        self.guest
    }
}

impl<'a> PoolLab<'a> {
    pub fn new(guest: &'a Guest) -> Self {
        guest.run(format!("cp {CONFIG} {CONFIG}.before"));
        Self { guest, plugged: RefCell::default() }
    }

    /// Plugs a new disk, and waits for it.
    pub fn add(&self, disk: PciDisk) -> Rc<PciDisk> {
        let disk = Rc::new(disk);
        self.replug(&disk);
        disk
    }

    pub fn replug(&self, disk: &Rc<PciDisk>) {
        self.plug(disk);
        self.plugged.borrow_mut().push(Rc::clone(disk));
        self.device(disk);
    }

    pub fn pull(&self, disk: &PciDisk) {
        self.unplug(disk);
        self.plugged.borrow_mut().retain(|it| it.id != disk.id);
    }

    /// For a guest that has just been powered on. Plugs its disks again, the last one first.
    pub fn replug_all(&self) {
        self.plugged.take().iter().rev().for_each(|disk| self.replug(disk));
    }

    /// A pool's table, for [`Self::configure`].
    pub fn table(name: &str, pool_type: &str, disks: &[&PciDisk]) -> String {
        let ids = Vec::from_iter(disks.iter().map(|disk| &disk.id));
        format!("[pools.{name}]\ntype = \"{pool_type}\"\ndisks = {ids:?}\n")
    }

    /// Makes these tables the config's only named pools, for the agent's next start.
    pub fn write_config(&self, tables: &str) {
        self.run(format!("cat {CONFIG}.before - >{CONFIG} <<'END'\n{tables}\nEND\nsync {CONFIG}"));
    }

    pub fn configure(&self, tables: &str) {
        self.write_config(tables);
        self.restart_agent();
    }

    /// From now on, and until the next [`Self::write_config`], no copy is live.
    pub fn turn_tracing_off(&self) {
        self.run(format!(r"sed -i '/^\[metrics\]/a trace_latency = false' {CONFIG}"));
        self.restart_agent();
    }

    /// Adds lines to the `[Service]` section of the agent's unit, for its next start.
    pub fn override_unit(&self, lines: &str) {
        self.run(format!(
            "mkdir -p {DROP_IN}; cat >{DROP_IN}/lab.conf <<'END'\n[Service]\n{lines}\nEND
             sync; systemctl daemon-reload"
        ));
    }

    /// Puts a shell script before the real program in the agent's PATH, where it finds that as `$tool`.
    pub fn wrap_tool(&self, name: &str, script: &str) {
        self.run(format!(
            "cat >{WRAPPERS}/{name} <<'END'\n#!/bin/sh\ntool=/sbin/{name}\n{script}\nEND
             chmod +x {WRAPPERS}/{name}"
        ));
    }

    /// From the agent's next start, a number in /run/kill.at has the next mkfs killed at that write.
    pub fn kill_mkfs_when_asked(&self, access: Access) {
        let kill = r#"nth=$(cat /run/kill.at 2>/dev/null) && rm /run/kill.at || exec $tool "$@"
        exec strace -f -o /dev/null -e trace=pwrite64 -e inject=pwrite64:signal=KILL:when=$nth $tool "$@""#;
        self.wrap_tool(if access == Access::XFS { "mkfs.xfs" } else { "mkfs.ext4" }, kill);
        self.override_unit("SystemCallFilter=@debug");
    }

    /// Leaves no socket that would start it again.
    pub fn stop_agent(&self) {
        self.run("systemctl stop blockagent.socket blockagent");
    }

    pub fn restart_agent(&self) {
        self.run("systemctl restart blockagent");
    }

    /// A client for a StorageClass that names this pool.
    pub fn class(&self, pool: &str) -> Csi {
        self.csi("local").with_parameter("pool", pool)
    }

    pub fn create_in(
        &self,
        pool: &str,
        source: Source,
        name: &str,
        size: u64,
        access: Access,
    ) -> Result<GuestVolume<'a>, Status> {
        Ok(GuestVolume::new(self.guest, self.class(pool).create_from(source, name, size, access)?))
    }

    /// A volume that is published, and holds its own id.
    #[track_caller]
    pub fn volume_in_use(
        &self,
        pool: &str,
        name: &str,
        size: u64,
        access: Access,
    ) -> GuestVolume<'a> {
        let volume = self.create_in(pool, Source::Empty, name, size, access).unwrap();
        volume.bring_up();
        volume.write(&volume.id);
        volume
    }

    #[track_caller]
    pub fn status(&self, pool: &str) -> api::GetPoolStatusResponse {
        let request = api::GetPoolStatusRequest { pool_name: pool.into() };
        self.api().agent(request, AgentClient::get_pool_status).unwrap()
    }

    #[track_caller]
    pub fn wait_for_status(
        &self,
        pool: &str,
        holds: impl Fn(&api::GetPoolStatusResponse) -> bool,
    ) -> api::GetPoolStatusResponse {
        wait_for("the pool to change", || Some(self.status(pool)).filter(&holds))
    }

    /// Waits until the pool is available on this many disks, with nothing left to zero.
    #[track_caller]
    pub fn ready(&self, pool: &str, disks: usize) -> api::GetPoolStatusResponse {
        self.wait_for_status(pool, |status| {
            let in_use = status.disks.iter().filter(|it| it.state() == api::PoolDiskState::InUse);
            status.unavailable.is_empty() && status.zeroing_bytes == 0 && in_use.count() == disks
        })
    }

    /// Waits until the pool is unavailable for a reason that mentions `words`.
    #[track_caller]
    pub fn unavailable(&self, pool: &str, words: &str) -> api::GetPoolStatusResponse {
        self.wait_for_status(pool, |status| status.unavailable.contains(words))
    }

    /// What `lvs` reports of the pool's logical volumes that are named `volume`, or of all for "".
    #[track_caller]
    pub fn lvs(&self, pool: &str, volume: &str, fields: &str) -> String {
        let name = format!("{}/{volume}", self.status(pool).volume_group);
        self.run(format!("lvs --noheadings -o {fields} {} | xargs", name.trim_end_matches('/')))
    }

    /// Stops the agent, and leaves the node with no trace of its pools on disks.
    pub fn forget_pools(&self) {
        self.stop_agent();
        self.run(
            "cd /var/lib/blockagent; [ -z \"$(losetup --all | grep blockagent/pools/)\" ]
             while pgrep -x 'lvm|mkfs.xfs'; do sleep 0.2; done
             awk '$2 ~ \"^/var/lib/blockagent/pools/\" { print $2 }' /proc/mounts | xargs -r umount
             dmsetup ls | awk '/^(blockagent_|vg)/ { print $1 }' | xargs -r dmsetup remove --retry
             [ ! -d pools ] || find pools -mindepth 1 ! -name default.json -delete",
        );
    }
}

impl Drop for PoolLab<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        self.forget_pools();
        self.plugged.take().iter().for_each(|disk| self.unplug(disk));
        self.run(format!(
            "mv {CONFIG}.before {CONFIG}; rm -f {WRAPPERS}/lvm {WRAPPERS}/mkfs.* {WRAPPERS}/cryptsetup
             if [ -e {DROP_IN}/lab.conf ]; then rm {DROP_IN}/lab.conf; systemctl daemon-reload; fi
             sync; systemctl start blockagent"
        ));
    }
}
