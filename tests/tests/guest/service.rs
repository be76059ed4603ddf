//! The packaged units.

use std::thread;

use blockagent_tests::guest::{self, Guest, PoolLab};
use blockagent_tests::{Access, Code, MIB, Refusal, SHIM_UID, Source, assert_mentions, wait_until};
use serde_json::Value;

use crate::support::*;

fn process_status(guest: &Guest, unit: &str, field: &str) -> String {
    let pid = format!("$(systemctl show --value -p MainPID {unit})");
    guest.run(format!("grep ^{field}: /proc/{pid}/status | cut -f 2"))
}

#[test]
fn the_service_is_ready_in_the_hosts_mount_namespace_with_few_capabilities() {
    let guest = guest::shared();
    guest.run(format!(
        "systemctl is-active blockagent; systemctl is-enabled blockagent blockagent.socket
         [ $(readlink /proc/{}/ns/mnt) = $(readlink /proc/1/ns/mnt) ]
         blockctl doctor",
        guest.agent_pid()
    ));
    assert_mentions(&guest.run("systemctl show -p Before blockagent"), &["kubelet.service"]);
    let verify =
        "systemd-analyze verify --man=no blockagent.service blockagent-csi@ebs.service 2>&1";
    assert_eq!(guest.run(verify), "");

    // DAC_OVERRIDE, FOWNER, IPC_LOCK, SYS_PTRACE, SYS_ADMIN, SYS_RESOURCE, LEASE, PERFMON and BPF.
    let wanted: u64 = [1, 3, 14, 19, 21, 24, 28, 38, 39].map(|bit| 1 << bit).iter().sum();
    assert_eq!(process_status(&guest, "blockagent", "CapBnd"), format!("{wanted:016x}"));
}

#[test]
fn the_service_can_see_that_roots_process_has_an_image_open_for_writing() {
    let guest = guest::shared();
    let volume = guest.create(Source::Empty, "repaired", 32 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    let image = format!("/var/lib/blockagent/pool/{}/image", volume.id);
    let mut holder = guest.start(format!("exec 3<>{image}; echo open; cat"));
    holder.expect("open");
    let words = ["(pid ", "open for writing"];
    volume.snapshot("torn").refused(Code::FailedPrecondition, &words);
    volume.tear_down();
    volume.stage().refused(Code::FailedPrecondition, &words);
    holder.finish();
    volume.delete().unwrap();
}

#[test]
fn the_shims_unit_has_no_privilege_and_sees_no_disk() {
    let guest = guest::shared();
    guest.csi("local");
    let unit = "blockagent-csi@local";
    assert_eq!(process_status(&guest, unit, "Uid"), SHIM_UID.to_string());
    assert_eq!(process_status(&guest, unit, "CapBnd"), "0".repeat(16));
    guest.run(format!(
        "cd /proc/$(systemctl show --value -p MainPID {unit}); [ -e root/dev/null ]
         [ ! -e root/dev/vda ]; systemd-analyze security --threshold=10 {unit}"
    ));
}

#[test]
fn a_call_starts_a_stopped_agent_through_the_same_socket() {
    let guest = guest::shared();
    let inodes = "stat -c %i /run/blockagent /run/blockagent/agent.sock";
    let before = guest.run(inodes);
    guest.run("systemctl stop blockagent");
    assert_eq!(guest.run("systemctl show --value -p Result blockagent"), "success");
    assert_eq!(guest.agent_pid(), 0);
    assert!(listed(&guest, "virtio-root").is_some());
    assert_eq!(guest.run(inodes), before);
}

#[test]
fn the_service_starts_though_the_pools_disk_fails_to_mount() {
    let guest = guest::shared();
    guest.run(
        "cp /etc/fstab /tmp/fstab
         echo 'LABEL=dead /var/lib/blockagent/pool xfs nofail,x-systemd.device-timeout=1' >>/etc/fstab
         systemctl daemon-reload; systemctl restart blockagent",
    );
    guest.run("journalctl --sync; journalctl -u var-lib-blockagent-pool.mount | grep -i failed");
    assert!(listed(&guest, "virtio-root").is_some());
    guest.run("mv /tmp/fstab /etc/fstab; systemctl daemon-reload");
}

#[test]
fn the_watchdog_is_fed_and_replaces_an_agent_that_has_stopped() {
    let guest = guest::shared();
    let pid = guest.agent_pid();
    let fed = || guest.run("systemctl show -p WatchdogTimestampMonotonic blockagent");
    let first = fed();
    wait_until("the agent to feed the watchdog", || fed() != first);
    assert_eq!(guest.agent_pid(), pid);

    guest.run(
        "cd /run/systemd/system; mkdir blockagent.service.d
         printf '[Service]\\nWatchdogSec=8\\n' >blockagent.service.d/quick.conf
         systemctl daemon-reload; systemctl restart blockagent",
    );
    signal_and_await_next_agent(&guest, "STOP");
    guest.run(
        "rm -r /run/systemd/system/blockagent.service.d
         systemctl daemon-reload; systemctl restart blockagent",
    );
}

#[test]
fn the_journal_has_each_change_under_its_volume_and_caller() {
    let guest = guest::shared();
    let volume = guest.create(Source::Empty, "logged", 32 * MIB, Access::Block).unwrap();
    volume.delete().unwrap();
    let query =
        format!("journalctl --sync; journalctl -o json VOLUME_ID={} UID={SHIM_UID}", volume.id);
    let entries = guest.run(query);
    let entries: Vec<Value> = entries.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!(entries.len(), 2, "{entries:?}");
    for (entry, operation) in entries.iter().zip(["create", "delete"]) {
        assert_eq!(entry["PRIORITY"], "6");
        assert_eq!(entry["_SYSTEMD_UNIT"], "blockagent.service");
        // Plain journalctl shows only the message.
        assert_mentions(entry["MESSAGE"].as_str().unwrap(), &[operation, &volume.id]);
    }
}

#[test]
fn stopping_the_service_thaws_what_a_killed_agent_had_frozen() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    lab.turn_tracing_off();
    let volume = guest.create(Source::Empty, "frozen", 256 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    let (target, pid) = (volume.target.display(), guest.agent_pid());
    // The copy must not end before it is stopped.
    let throttle = "systemctl set-property --runtime blockagent IOReadBandwidthMax=";
    guest.run(format!("{throttle}'/var/lib/blockagent/pool 5M'"));
    let mut stopper = guest.start(format!(
        "dd if=/dev/zero of={target}/bulk bs=1M count=200 conv=fsync; echo ready
         until [ -n \"$(find /var/lib/blockagent/pool -path '*/.tmp-*/image' -printf %b |
             grep '[1-9]..')\" ]; do :; done
         kill -STOP {pid}"
    ));
    stopper.expect("ready");
    thread::scope(|scope| {
        scope.spawn(|| volume.snapshot("frozen").unwrap_err());
        stopper.finish();
        assert!(!guest.succeeds(format!("fsfreeze --freeze {target}")), "it should be frozen");
        guest.run(format!("kill -KILL {pid}; systemctl stop blockagent.socket blockagent"));
    });
    volume.write("thawed");
    guest.run(format!("{throttle}; systemctl start blockagent"));
    volume.tear_down();
    volume.delete().unwrap();
}
