//! The main life cycle on arm64, on the newest kernel, and from the RPM.

mod life_cycle;

use blockagent_tests::guest::{Guest, Machine, Platform, newest_kernel};
use blockagent_tests::{Access, MIB, Source};

use crate::support::assert_comes_back;

const CONFIG: &str = "/etc/blockagent/config.toml";

fn installed(platform: Platform) -> Guest {
    let guest = Guest::boot(Machine { platform, ..Machine::default() });
    println!("{}", guest.run("uname -srvm"));
    guest.install();
    guest
}

#[test]
fn the_life_cycle_runs_on_arm64() {
    let guest = installed(Platform::Arm64);
    assert_eq!(guest.run("uname -m"), "aarch64");
    assert_eq!(guest.run("dpkg-query -W -f '${Architecture}' blockagent"), "arm64");
    life_cycle::run(&guest);
}

#[test]
fn the_life_cycle_runs_on_the_newest_kernel() {
    let guest = installed(Platform::NewestKernel);
    assert_eq!(guest.run("uname -r"), newest_kernel());
    life_cycle::run(&guest);
}

#[test]
fn the_life_cycle_runs_from_the_rpm() {
    let guest = installed(Platform::Rpm);
    assert_eq!(guest.run("rpm --query --qf '%{NAME}' --file /usr/bin/blockagent"), "blockagent");
    assert!(!guest.succeeds("dpkg-query --search /usr/bin/blockagent"));
    life_cycle::run(&guest);
}

#[test]
fn rpm_starts_the_agent_replaces_it_under_a_writer_and_erases_it_without_the_volumes() {
    let guest = Guest::boot(Machine { platform: Platform::Rpm, ..Machine::default() });
    // rpm only warns when a scriptlet fails after the files are in place.
    let rpm = |arguments| {
        let output = guest.run(format!("rpm --nodeps {arguments} 2>&1"));
        assert!(!output.contains("scriptlet") && !output.contains("did not start"), "{output}");
    };
    guest.run("mkdir -p /var/lib/kubelet/plugins/kubernetes.io/csi /var/lib/kubelet/pods");
    rpm("--install /lab/blockagent.rpm");
    let running = "for unit in blockagent blockagent.socket; do
                       systemctl is-active $unit; systemctl is-enabled $unit
                   done";
    guest.run(running);
    guest.run(format!("cmp {CONFIG} /usr/share/blockagent/config.toml; echo '# mine' >>{CONFIG}"));
    let assert_config_is_kept = || assert_eq!(guest.run(format!("tail -n 1 {CONFIG}")), "# mine");

    let volume = guest.create(Source::Empty, "kept", 32 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    volume.write(&volume.id);
    let mut writer = volume.start_writer();

    // As in an upgrade, the new package's scriptlets run, and then the old one's.
    let pid = guest.agent_pid();
    rpm("--reinstall /lab/blockagent.rpm");
    guest.run(running);
    assert_ne!(guest.agent_pid(), pid);
    assert_config_is_kept();
    writer.expect_next("wrote");

    rpm("--erase blockagent");
    assert!(!guest.succeeds("pgrep blockagent"));
    assert_eq!(guest.run("find /usr/bin /etc/systemd -name 'blockagent*' -o -name blockctl"), "");
    writer.expect_next("wrote");
    writer.finish();

    rpm("--install /lab/blockagent.rpm");
    assert_config_is_kept();
    guest.csi("local");
    volume.tear_down();
    assert_comes_back(&volume);
    volume.delete().unwrap();
}
