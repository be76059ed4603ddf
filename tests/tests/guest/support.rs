//! Steps that tests of several topics take.

use blockagent_tests::guest::{Guest, GuestVolume, Target};
use blockagent_tests::{Access, AgentClient, api, wait_until};

pub const STOP_UDEVD: &str =
    "systemctl stop systemd-udevd-kernel.socket systemd-udevd-control.socket systemd-udevd";
pub const START_UDEVD: &str = "systemctl start systemd-udevd";

/// For a test that counts on names: the next NVMe controller will be nvme0.
pub fn await_free_nvme_names(guest: &Guest) {
    // A controller that has left keeps its number for as long as udevd has its disk open.
    guest.wait_until("[ -z \"$(ls /sys/class/nvme)\" ] && udevadm settle");
}

/// A blank EBS volume, attached but not staged.
pub fn attached_ebs(guest: &Guest, access: Access) -> (Target, GuestVolume<'_>) {
    let ebs = guest.ebs(access.small_size());
    guest.attach(&ebs);
    let volume = guest.volume("ebs", &ebs.id, access);
    (ebs, volume)
}

/// An EBS volume that is published, and holds its own id.
pub fn ebs_in_use(guest: &Guest, access: Access) -> (Target, GuestVolume<'_>) {
    let (ebs, volume) = attached_ebs(guest, access);
    volume.bring_up();
    volume.write(&ebs.id);
    (ebs, volume)
}

/// Checks that the volume comes up with its own id in it, and takes it down again.
#[track_caller]
pub fn assert_comes_back(volume: &GuestVolume) {
    volume.bring_up();
    volume.assert_holds(&volume.id);
    volume.tear_down();
}

/// The device that PID 1 sees mounted at the volume's staging path, if any.
pub fn staged_device(guest: &Guest, volume: &GuestVolume) -> String {
    guest.run(format!("grep -F ' {} ' /proc/1/mounts | cut -d ' ' -f 1", volume.staging.display()))
}

pub fn listed(guest: &Guest, id: &str) -> Option<api::Device> {
    guest.devices().into_iter().find(|device| device.id == id)
}

pub fn wait_for_operation(guest: &Guest, id: &str) {
    wait_until("the agent to take the call", || {
        let request = api::GetNodeStatusRequest::default();
        let status = guest.api().agent(request, AgentClient::get_node_status).unwrap();
        status.operations.iter().any(|operation| operation.id == id)
    });
}

/// Ends the agent with `signal`, and waits for systemd to have the next one ready.
pub fn signal_and_await_next_agent(guest: &Guest, signal: &str) {
    let pid = guest.agent_pid();
    guest.run(format!("kill -{signal} {pid}"));
    guest.wait_until(format!(
        "[ $(systemctl show --value -p MainPID blockagent) != {pid} ] &&
         systemctl is-active blockagent"
    ));
}

/// Lines for the agent's unit, with which [`die_at`] and [`passed_points`] work.
pub const CRASH_POINTS_UNIT: &str = "Restart=no
Environment=BLOCKAGENT_CRASH_LOG=/run/crash.log BLOCKAGENT_CRASH_AT=/run/crash.at";
pub const AGENT_IS_DEAD: &str = "systemctl is-failed blockagent";

/// Each crash point that `step` passes, and which pass of it that is.
pub fn passed_points(guest: &Guest, step: impl FnOnce()) -> Vec<(String, usize)> {
    guest.run(": >/run/crash.log");
    step();
    let log = guest.run("cat /run/crash.log");
    let passed: Vec<_> = log.lines().collect();
    let nth = |at: usize| passed[..=at].iter().filter(|point| **point == passed[at]).count();
    (0..passed.len()).map(|at| (passed[at].to_owned(), nth(at))).collect()
}

/// Has the agent die in `step`, at that pass of the point. It stays dead until it is called or started.
pub fn die_at<T>(guest: &Guest, point: &str, nth: usize, step: impl FnOnce() -> T) {
    guest.run(format!(": >/run/crash.log; printf '{point} {nth}' >/run/crash.at"));
    step();
    guest.wait_until(AGENT_IS_DEAD);
    guest.run("rm /run/crash.at");
}
