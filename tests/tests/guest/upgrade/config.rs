//! What each way of installing does with the config. Only a first install writes one.

use std::fs;
use std::path::Path;

use blockagent_tests::guest::{self, package, released};
use blockagent_tests::process::command;
use blockagent_tests::*;
use tempfile::tempdir;

use super::{CONFIG, INSTALL_RELEASED, INSTALL_THIS_BUILD, POOL};
use super::{config_digest, guest_with_the_released_package, overcommit};
use crate::packages::install;

/// What a node has done with its config.
#[derive(Clone, Copy)]
enum Config {
    Unedited,
    Edited,
    Deleted,
}

/// Checks that `upgrade` leaves the config's folder beneath `root` as it is.
fn assert_config_is_kept(root: &Path, state: Config, upgrade: impl Fn()) {
    let folder = root.join("etc/blockagent");
    let config = folder.join("config.toml");
    assert_mentions(&fs::read_to_string(&config).unwrap(), &["#overcommit = 10"]);
    match state {
        Config::Unedited => {}
        Config::Edited => fs::write(&config, "# mine").unwrap(),
        Config::Deleted => fs::remove_file(&config).unwrap(),
    }
    let look = || (data::tree(&folder), fs::read_to_string(&config).ok());
    let before = look();
    upgrade();
    assert!(root.join("usr/share/blockagent/config.toml").exists(), "nothing was installed");
    assert_eq!(look(), before);
}

cases!(an_upgrade_of_the_released_rpm_leaves_the_config_as_it_is:
    unedited = Config::Unedited, edited = Config::Edited, deleted = Config::Deleted);
fn an_upgrade_of_the_released_rpm_leaves_the_config_as_it_is(state: Config) {
    let (dir, root) = (tempdir().unwrap(), tempdir().unwrap());
    let install = |package: &Path| {
        let mut rpm = command("rpm");
        rpm.arg("--root").arg(root.path()).args(["--upgrade", "--nodeps", "--noscripts"]);
        Output::of(rpm.arg(package)).success();
    };
    install(&released().join("packages/blockagent.rpm"));
    assert_config_is_kept(root.path(), state, || install(&package("rpm", dir.path())));
}

cases!(an_install_over_the_released_one_leaves_the_config_as_it_is:
    unedited = Config::Unedited, edited = Config::Edited, deleted = Config::Deleted);
fn an_install_over_the_released_one_leaves_the_config_as_it_is(state: Config) {
    let root = tempdir().unwrap();
    let mut script = command(released().join("source/packaging/install.sh"));
    Output::of(script.arg(released().join("debug")).arg("/usr").arg(root.path())).success();
    assert_config_is_kept(root.path(), state, || drop(install("/usr", root.path()).success()));
}

#[test]
fn only_a_first_install_writes_a_config_and_only_a_purge_removes_it() {
    let guest = guest_with_the_released_package();
    let purge = || {
        let said = guest.run("dpkg --purge blockagent");
        assert!(!guest.succeeds("ls /etc/blockagent"), "{said}");
        said
    };
    let files = || guest.run("ls /etc/blockagent");

    guest.run(format!("echo '# mine' >>{CONFIG}"));
    let edited = config_digest(&guest);
    guest.run(INSTALL_THIS_BUILD);
    assert_eq!((config_digest(&guest), overcommit(&guest)), (edited, 10.0));
    assert_eq!(files(), "config.toml\ndevices");
    guest.run(format!("touch {POOL}/not-a-volume"));
    assert!(!purge().contains("are kept"));

    guest.run(format!("rm {POOL}/not-a-volume; {INSTALL_RELEASED}; rm {CONFIG}"));
    guest.run(INSTALL_THIS_BUILD);
    assert_eq!((files().as_str(), overcommit(&guest)), ("devices", 10.0));
    purge();

    guest.run(INSTALL_THIS_BUILD);
    assert_eq!(overcommit(&guest), 1.0);
    guest.run(format!("blockctl create kept --size 32M; echo '# mine' >>{CONFIG}"));
    let edited = config_digest(&guest);
    guest.run(format!("dpkg --remove blockagent; {INSTALL_THIS_BUILD}"));
    assert_eq!(config_digest(&guest), edited);
    assert_mentions(&purge(), &["are kept"]);
}

/// The shared guest has no rpm, so this runs the scriptlet as rpm would, on the Debian package.
#[test]
fn the_rpms_scriptlet_writes_a_config_only_at_a_first_install() {
    let dir = tempdir().unwrap();
    let scriptlet = run("rpm -qp --qf %{POSTIN}", &package("rpm", dir.path()));
    let guest = guest::shared();
    let post = |installed: u32| guest.run(format!("set -- {installed}\n{scriptlet}"));
    let own = config_digest(&guest);
    post(1);
    assert_eq!(config_digest(&guest), own);

    guest.run(format!("mv {CONFIG} /tmp/own.toml"));
    post(2);
    assert!(!guest.succeeds(format!("ls {CONFIG}")));
    post(1);
    guest.run(format!("cmp {CONFIG} /usr/share/blockagent/config.toml"));
    guest.run(format!("mv /tmp/own.toml {CONFIG}; systemctl restart blockagent"));
}
