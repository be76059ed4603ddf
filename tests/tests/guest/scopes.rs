//! mkfs and e2fsck under systemd.

use std::thread;
use std::time::Duration;

use blockagent_tests::guest::{self, Guest};
use blockagent_tests::{Access, Code, GIB, Refusal, retry};

use crate::support::*;

/// Notes where it runs, as its first act.
const RECORD_CGROUP: &str = "read -r cgroup </proc/self/cgroup
    echo $cgroup $(cat /sys/fs/cgroup${cgroup#0::}/memory.max /proc/self/oom_score_adj) >>/tmp/runs";

/// Runs `body` while the agent's `tool` runs `script` first. Returns the lines of /tmp/runs.
fn with_tool_wrapper(guest: &Guest, tool: &str, script: &str, body: impl FnOnce()) -> Vec<String> {
    let wrapper = format!("/usr/local/sbin/{tool}");
    let writer =
        guest.start(format!(": >/tmp/runs; cat >{wrapper}; chmod +x {wrapper}; blockctl doctor"));
    let text = format!("#!/bin/sh\nif [ $1 != -V ]; then {script}; fi\nexec /sbin/{tool} \"$@\"\n");
    writer.send(text.as_bytes());
    writer.finish();
    body();
    guest.run(format!("rm {wrapper}; cat /tmp/runs")).lines().map(Into::into).collect()
}

#[track_caller]
fn assert_one_run_in_a_scope(runs: &[String], tool: &str) {
    let [run] = runs else { panic!("{tool} should run once: {runs:?}") };
    assert!(run.starts_with(&format!("0::/system.slice/blockagent-{tool}-")), "{run}");
    assert!(run.ends_with(&format!(".scope {GIB} 0")), "{run}");
}

#[test]
fn mkfs_and_e2fsck_start_inside_scopes_with_the_memory_limit() {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, Access::EXT4);
    let runs = with_tool_wrapper(&guest, "mkfs.ext4", RECORD_CGROUP, || volume.stage().unwrap());
    assert_one_run_in_a_scope(&runs, "mkfs.ext4");

    let device = staged_device(&guest, &volume);
    volume.unstage().unwrap();
    guest.run(format!("debugfs -w -R 'ssv state 2' {device}"));
    let runs = with_tool_wrapper(&guest, "e2fsck", RECORD_CGROUP, || volume.stage().unwrap());
    assert_one_run_in_a_scope(&runs, "e2fsck");
    volume.unstage().unwrap();
    guest.detach(&ebs);
}

#[test]
fn a_tool_killed_for_memory_is_reported_as_that_and_the_agent_lives() {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, Access::XFS);
    let edit = |change: &str| {
        guest.run(format!(
            "sed -i '{change}' /etc/blockagent/config.toml; systemctl restart blockagent"
        ))
    };
    edit(r#"/^\[tools\]/a memory_limit = "16M""#);
    let pid = guest.agent_pid();
    // tail keeps the last line, and this one never ends.
    with_tool_wrapper(&guest, "mkfs.xfs", "exec tail /dev/zero", || {
        let words = ["mkfs.xfs", "memory", "16 MiB", "tools.memory_limit"];
        volume.stage().refused(Code::ResourceExhausted, &words);
    });
    assert_eq!(guest.agent_pid(), pid);
    guest.wait_until("[ -z \"$(systemctl list-units --all --no-legend 'blockagent-*.scope')\" ]");

    edit("/^memory_limit/d");
    volume.stage().unwrap();
    volume.unstage().unwrap();
    guest.detach(&ebs);
}

#[test]
fn a_tool_that_outlives_a_killed_agent_is_not_raced_by_the_next() {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, Access::EXT4);
    let pause = format!("{RECORD_CGROUP}; until rm /tmp/go; do sleep 0.2; done");
    let runs = with_tool_wrapper(&guest, "mkfs.ext4", &pause, || {
        thread::scope(|scope| {
            scope.spawn(|| volume.stage().unwrap_err());
            guest.wait_until("[ -s /tmp/runs ]");
            signal_and_await_next_agent(&guest, "KILL");
        });
        volume.variant(|it| it.with_deadline(Duration::from_secs(3))).stage().unwrap_err();
        guest.run("touch /tmp/go");
        retry(|| volume.stage()).unwrap();
    });
    assert_one_run_in_a_scope(&runs, "mkfs.ext4");
    volume.unstage().unwrap();
    guest.detach(&ebs);
}

#[test]
fn without_dbus_a_tool_runs_as_a_plain_child_and_the_log_says_so() {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, Access::EXT4);
    guest.run("mv /run/dbus/system_bus_socket /run/dbus/away");
    let runs = with_tool_wrapper(&guest, "mkfs.ext4", RECORD_CGROUP, || volume.stage().unwrap());
    guest.run("mv /run/dbus/away /run/dbus/system_bus_socket");
    assert_eq!(runs, ["0::/system.slice/blockagent.service max 0"]);
    guest
        .wait_until(format!("journalctl -p warning VOLUME_ID={} | grep 'no memory limit'", ebs.id));
    volume.unstage().unwrap();
    guest.detach(&ebs);
}

#[test]
fn udevd_is_kept_away_during_a_format_and_sees_the_filesystem_afterwards() {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, Access::EXT4);
    // udevd skips a disk on which it cannot take a shared lock. The device is the last argument.
    let probe = "for device; do :; done; flock -sn $device echo free >>/tmp/runs || echo locked >>/tmp/runs";
    guest.run("udevadm settle");
    assert_eq!(
        with_tool_wrapper(&guest, "mkfs.ext4", probe, || volume.stage().unwrap()),
        ["locked"]
    );

    let device = staged_device(&guest, &volume);
    guest.wait_until(format!(
        "[ /dev/disk/by-uuid/$(blkid -p -s UUID -o value {device}) -ef {device} ]"
    ));
    volume.unstage().unwrap();
    guest.detach(&ebs);
}
