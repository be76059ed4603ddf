//! `make uninstall`. Only the last test needs a guest.

use std::fs;
use std::path::{Path, PathBuf};

use blockagent_tests::guest::{Guest, Machine};
use blockagent_tests::process::command;
use blockagent_tests::{Output, assert_mentions, data};

use crate::packages::{REPOSITORY, install, installed};

fn uninstall(prefix: &str, from: &Path) -> Output {
    let mut make = command("make");
    make.args(["--silent", "-C", REPOSITORY, "uninstall", &format!("PREFIX={prefix}")]);
    Output::of(make.arg(format!("DESTDIR={}", from.display())))
}

fn files(dir: &Path) -> Vec<PathBuf> {
    data::tree(dir).into_iter().filter(|path| !path.is_dir()).collect()
}

#[test]
fn it_removes_all_that_was_installed_beneath_its_prefix() {
    let dir = installed("/opt/storage");
    let before = data::tree(dir.path());
    uninstall("opt/my storage", dir.path()).failure(&["PREFIX"]);
    assert_mentions(&uninstall("/usr", dir.path()).success(), &["not installed", "PREFIX"]);
    assert_eq!(data::tree(dir.path()), before);

    uninstall("/opt/storage", dir.path()).success();
    assert_eq!(files(dir.path()), [] as [PathBuf; 0]);
    assert!(!data::tree(dir.path()).iter().any(|path| path.ends_with("blockagent")));
    uninstall("/opt/storage", dir.path()).success();
}

#[test]
fn it_keeps_volumes_an_edited_config_and_other_programs() {
    let dir = installed("/usr");
    let kept = ["etc/blockagent/config.toml", "usr/bin/other", "var/lib/blockagent/pool/a/image"]
        .map(|path| dir.path().join(path));
    for path in &kept {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "# mine").unwrap();
    }
    let said = uninstall("/usr", dir.path()).success();
    assert_mentions(&said, &["Kept", "config.toml", "var/lib/blockagent"]);
    let mut left = files(dir.path());
    left.sort();
    assert_eq!(left, kept);
}

#[test]
fn it_keeps_the_config_that_a_packages_agent_reads() {
    let dir = installed("/usr/local");
    install("/usr", dir.path()).success();
    uninstall("/usr/local", dir.path()).success();
    assert!(dir.path().join("etc/blockagent/config.toml").is_file());
}

#[test]
fn on_a_running_node_it_stops_the_units_and_leaves_volumes_mounted() {
    let dir = installed("/usr/local");
    let script = format!("{REPOSITORY}/packaging/uninstall.sh");
    fs::copy(script, dir.path().join("uninstall.sh")).unwrap();
    let guest = Guest::boot(Machine { extra: Some(dir.path().into()), ..Machine::default() });
    guest.run(
        "cd /extra/usr/local; cp -r bin lib /usr/local; cp -r share/blockagent /usr/local/share
         cp -r /extra/etc/blockagent /etc
         systemd-sysusers blockagent.conf; systemd-tmpfiles --create blockagent.conf
         systemctl enable --now blockagent blockagent-csi@local
         /usr/local/bin/blockctl create data --size 32M
         /usr/local/bin/blockctl mount data --persist",
    );
    let said = guest.run("/extra/uninstall.sh /usr/local/");
    assert_mentions(&said, &["Kept /var/lib/blockagent", "mnt-blockagent-data.service"]);
    let left = "pgrep -l blockagent || true; find /usr/local -type f -path '*block*'
                find /etc/systemd -name 'blockagent*' ! -name 'blockagent-mount@*'";
    assert_eq!(guest.run(left), "");
    guest.run("mountpoint /mnt/blockagent/data; touch /mnt/blockagent/data/file");

    guest.install();
    for prefix in ["/usr", "/usr/", "/"] {
        let refused = guest.run(format!("! /extra/uninstall.sh {prefix} 2>&1"));
        assert_mentions(&refused, &["belongs to a package"]);
    }
    // The unit now finds the package's blockctl.
    guest.run(
        "systemctl daemon-reload; systemctl restart blockagent-mount@mnt-blockagent-data
         test -e /mnt/blockagent/data/file",
    );
    assert_mentions(&guest.run("blockctl unmount data"), &["Unmounted data"]);
}
