//! `blockctl mount --persist` under systemd, with a service that depends on the mount.

use blockagent_tests::guest::{Guest, Machine, PoolLab};
use blockagent_tests::{MIB, Node, assert_mentions};

/// Quoted for the shell. systemd would split it, and expand `%h` and `${HOME}`.
const PATH: &str = r#"'/mnt/blockagent/my "d-b" 100%h ${HOME} é\'"#;

/// Runs `mount` with these arguments, and starts a service that adds a line to `log` there at each
/// start, with the dependency that blockctl prints. Returns the mount's unit, quoted for the shell.
fn persist_with_writer(guest: &Guest, service: &str, volume: &str, path: &str) -> String {
    let said = guest.run(format!("blockctl mount {volume} {path} --persist"));
    let needs: Vec<_> = said.lines().filter_map(|line| line.strip_prefix("  ")).collect();
    guest.run(format!(
        "cat >/root/{service} <<'END'\nmkdir -p {path}; echo started >>{path}/log; sync\nEND
         cat >/etc/systemd/system/{service}.service <<'END'\n[Unit]\n{}
[Service]\nExecStartPre=sh -e /root/{service}\nExecStart=sleep infinity
[Install]\nWantedBy=multi-user.target\nEND
         systemctl enable --now {service}",
        needs.join("\n")
    ));
    format!("'{}'", needs[0].strip_prefix("BindsTo=").unwrap())
}

#[test]
fn a_service_finds_its_volume_after_a_reboot_and_never_writes_beneath_it() {
    let guest = Guest::boot(Machine::default());
    guest.install();
    let [disk, pool_disk] = [(); 2].map(|()| guest.nvme(128 * MIB));
    let plug = || [&disk, &pool_disk].map(|it| guest.plug(it));
    plug();
    let pool = PoolLab::table("fast", "lvm", &[&pool_disk]);
    guest.run(format!("echo '{pool}' >>/etc/blockagent/config.toml; systemctl restart blockagent"));
    guest.wait_until("blockctl pools | grep '^fast .* ok '");
    guest.run("blockctl create logical --size 32M --pool fast");
    persist_with_writer(&guest, "pooled", "logical", "/mnt/blockagent/logical");
    guest.wait_until(format!("blockctl devices | grep -w {}", disk.id));
    guest.run("blockctl create data --size 32M; blockctl create frail --size 32M");
    let unit = persist_with_writer(&guest, "db", "data -o noatime", PATH);
    persist_with_writer(&guest, "late", &disk.id, "/mnt/blockagent/late");
    let frail = persist_with_writer(&guest, "frail", "frail", "/mnt/blockagent/frail");
    let starts = |path: &str| guest.run(format!("mountpoint -q {path}; wc -l <{path}/log"));
    let state = |unit: &str| guest.run(format!("systemctl show --value -P ActiveState {unit}"));
    let settle = || guest.wait_until("[ -z \"$(systemctl list-jobs --no-legend)\" ]");

    guest.run("systemctl restart blockagent");
    assert_eq!([state("db"), starts(PATH)], ["active", "1"]);
    let image = format!("/var/lib/blockagent/pool/{}/image", Node::id_of("pool", "frail"));
    guest.run(format!("udevadm settle; systemctl stop {frail}; rm {image}"));
    assert_eq!(state("frail"), "inactive");

    guest.reboot();
    guest.wait_until("systemctl is-active db");
    assert_eq!([starts(PATH), state("late")], ["2", "inactive"]);
    assert_mentions(&guest.run(format!("findmnt -no OPTIONS {PATH}")), &["noatime"]);
    assert_eq!(state("pooled"), "inactive");
    plug();
    settle();
    assert_eq!([state("pooled"), starts("/mnt/blockagent/logical")], ["active", "2"]);
    assert_eq!([state("late"), starts("/mnt/blockagent/late")], ["active", "2"]);
    assert_eq!([state(&frail), state("frail")], ["failed", "inactive"]);
    assert!(!guest.succeeds("sh -e /root/frail"));
    // At shutdown, the agent unmounted it.
    let last_boot = guest.run(format!("journalctl --boot -1 -o cat _SYSTEMD_UNIT={unit}"));
    assert_mentions(&last_boot, &["Unmounted data."]);

    guest.run(format!("systemctl restart {unit}"));
    settle();
    assert_eq!([state("db"), starts(PATH)], ["active", "3"]);
    guest.run(format!("umount {PATH}"));
    guest.wait_until(format!("[ $(systemctl show -P ActiveState {unit}) = inactive ]"));
    assert_eq!(state("db"), "inactive");
    guest.run("systemctl start db");
    assert_eq!(starts(PATH), "4");

    guest.run("udevadm settle; blockctl unmount data; blockctl delete frail");
    guest.run(format!("blockctl unmount logical; blockctl unmount {}", disk.id));
    assert_eq!([state("db"), state("late")], ["inactive", "inactive"]);
    assert!(!guest.succeeds("systemctl start db"));
    let left = "find /mnt/blockagent -mindepth 1; find /etc/systemd -name 'blockagent-mount*'
                systemctl list-units --failed --no-legend 'blockagent*'";
    assert_eq!(guest.run(left), "");
}
