//! `blockctl mount --persist`, as far as it goes with no systemd running. systemctl is the real one,
//! working offline, and a test runs a unit's commands as systemd has parsed them.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use blockagent_tests::process::{command, try_run, unprivileged};
use blockagent_tests::*;
use rustix::mount::{UnmountFlags, unmount};

const UNITS: &str = "/etc/systemd/system";

struct Host(Node);

impl Host {
    /// The test's mount namespace gets its own units, and no way to the machine's systemd.
    fn start() -> Self {
        let node = Node::start();
        for dir in [UNITS, "/run"] {
            run("mount -t tmpfs -o mode=755 tmpfs", Path::new(dir));
        }
        fs::create_dir_all("/run/systemd/system").unwrap();
        Self(node)
    }

    fn place(&self, name: &str) -> PathBuf {
        self.0.kubelet_dir.join("pods").join(name)
    }

    /// Runs a line of words, in which `PATH` stands for `path`.
    fn ctl(&self, line: &str, path: &Path) -> Output {
        let words = line.split(' ').map(|it| if it == "PATH" { path } else { it.as_ref() });
        Output::of(self.0.blockctl_command().env("SYSTEMD_OFFLINE", "1").args(words))
    }

    /// Creates the volume, and returns the name of its unit.
    #[track_caller]
    fn persist(&self, volume: &str, flags: &str, path: &Path) -> String {
        self.ctl(&format!("create {volume} --size 32M {flags}"), path).success();
        let reply = self.ctl(&format!("mount {volume} PATH --persist --json {flags}"), path).json();
        assert_eq!(reply["warnings"], serde_json::json!([]));
        reply["unit"].as_str().unwrap().to_owned()
    }
}

impl Drop for Host {
    /// A test that fails may leave an immutable mount point.
    fn drop(&mut self) {
        for mount in self.0.mounts() {
            unmount(&mount.path, UnmountFlags::DETACH).ok();
        }
        drop(try_run("chattr -R -i", &self.0.kubelet_dir));
    }
}

fn unit_files() -> Vec<PathBuf> {
    data::tree(Path::new(UNITS)).into_iter().filter(|it| !it.is_dir()).collect()
}

/// `key` is `ExecStart` or `ExecStop`.
#[track_caller]
fn run_unit(unit: &str, key: &str) -> Output {
    let mut verify = command("systemd-analyze");
    verify.env("SYSTEMD_LOG_LEVEL", "debug").args(["verify", "--man=no"]);
    let dump = Output::of(verify.arg(Path::new(UNITS).join(unit))).success();
    let (_, commands) = dump.split_once(&format!("{key}:")).expect(&dump);
    let line = commands.split_once("Command Line: ").unwrap().1.lines().next().unwrap();
    Output::of(command("bash").args(["-c", line]))
}

#[track_caller]
fn assert_takes_no_writes(file: &Path) {
    assert_eq!(fs::write(file, "stray").unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[test]
fn a_unit_mounts_its_volume_again_and_meanwhile_the_mount_point_takes_no_writes() {
    let host = Host::start();
    let path = host.place("my \"100%h\" d-b's;");
    let notes = path.join("notes");
    host.ctl("create data --size 32M", &path).success();
    host.ctl("mount data PATH -o noatime", &path).success();
    let persist = || host.ctl("mount data PATH -o noatime --persist --json", &path).json();
    let [first, second] = [persist(), persist()];
    assert_eq!([&first["changed"], &second["changed"]], [true, false]);
    let unit = run("systemd-escape --path --template=blockagent-mount@.service", &path);
    let unit = unit.trim();
    assert_eq!(first["unit"], unit);
    assert!(Path::new(UNITS).join("multi-user.target.wants").join(unit).is_file());
    fs::write(&notes, "kept").unwrap();

    run_unit(unit, "ExecStop").success();
    assert_eq!((host.0.mounts().len(), host.0.loops().len()), (0, 0));
    assert_takes_no_writes(&notes);
    run_unit(unit, "ExecStart").success();
    host.0.reboot();
    assert_takes_no_writes(&notes);
    run_unit(unit, "ExecStart").success();
    assert_eq!(fs::read_to_string(&notes).unwrap(), "kept");
    assert!(kernel::mount_at(&path).has("noatime"));

    assert_mentions(&host.ctl("unmount data", &path).success(), &["not be mounted at boot"]);
    assert_eq!((unit_files(), path.exists()), (vec![], false));
    host.0.assert_released();
}

#[test]
fn each_path_of_a_raw_volume_has_its_own_unit() {
    let host = Host::start();
    let [one, other] = ["one", "other"].map(|name| host.place(name));
    let [unit, _] = [&one, &other].map(|path| host.persist("raw", "--block", path));
    run_unit(&unit, "ExecStop").success();
    assert_takes_no_writes(&one);
    assert_eq!(data::size(&other), 32 * MIB);
    run_unit(&unit, "ExecStart").success();

    host.ctl("unmount raw PATH", &other).success();
    assert_eq!(data::size(&one), 32 * MIB);
    assert!(unit_files().iter().map(|it| it.ends_with(&unit)).eq([true, true]));
    host.ctl("unmount raw", &one).success();
    assert_eq!(unit_files(), [] as [PathBuf; 0]);
    host.0.assert_released();
}

#[test]
fn a_raw_mount_that_is_persisted_later_comes_back_raw() {
    let host = Host::start();
    let path = host.place("raw");
    host.ctl("create raw --size 32M", &path).success();
    host.ctl("mount raw PATH --block", &path).success();
    let mounted = host.ctl("mount raw PATH --persist --json", &path).json();
    let unit = mounted["unit"].as_str().unwrap();
    run_unit(unit, "ExecStop").success();
    run_unit(unit, "ExecStart").success();
    assert_eq!(data::size(&path), 32 * MIB);
    host.ctl("unmount raw", &path).success();
}

#[test]
fn a_volume_that_is_in_use_keeps_its_unit_and_one_that_is_deleted_does_not() {
    let host = Host::start();
    let path = host.place("data");
    let unit = host.persist("data", "--fs=ext4", &path);
    let open = fs::File::create(path.join("open")).unwrap();
    host.ctl("delete data", &path).failure(&["in use"]);
    host.ctl("unmount data", &path).failure(&["still persistent"]);
    drop(open);
    run_unit(&unit, "ExecStop").success();
    assert_takes_no_writes(&path.join("notes"));

    host.ctl("delete data", &path).success();
    assert_eq!((unit_files(), path.exists()), (vec![], false));
    host.0.assert_clean();
}

#[test]
fn a_unit_fails_if_its_volume_is_damaged_and_can_be_removed_once_that_has_gone() {
    let host = Host::start();
    let path = host.place("data");
    let unit = host.persist("data", "--fs=ext4", &path);
    host.0.reboot();
    let id = Node::id_of("pool", "data");
    data::write_at(&host.0.image(&id), 0, &vec![0; 32 << 20]);
    run_unit(&unit, "ExecStart").failure(&["not formatting"]);
    assert_takes_no_writes(&path.join("notes"));

    host.0.local().volume(&id, Access::EXT4).delete().unwrap();
    host.ctl("unmount data", &path).success();
    assert_eq!((unit_files(), path.exists()), (vec![], false));
}

#[test]
fn a_mount_that_cannot_be_made_persistent_is_not_made() {
    let host = Host::start();
    let (taken, free) = (host.place("taken"), host.place("free"));
    run_unit(&host.persist("first", "--fs=ext4", &taken), "ExecStop").success();
    host.ctl("create data --size 32M", &free).success();
    let before = unit_files();
    let refused = |volume: &str, path: &Path, words: &[&str]| {
        let line = format!("mount {volume} PATH --persist");
        host.0.assert_unchanged_by(|| host.ctl(&line, path).failure(words));
    };
    refused("data", &taken, &["has a persistent mount", "blockctl unmount pool-"]);
    refused("first", &free, &["has a persistent mount", "taken"]);
    refused("data", &host.place(&"-".repeat(80)), &["too long"]);
    refused("data", &host.0.scratch.join("outside"), &["mount_roots"]);
    for line in ["mount data /x --persist", "unmount first", "delete first"] {
        let mut ctl = unprivileged(SHIM_UID, &host.0.scratch.public_copy("blockctl"));
        ctl.arg("--socket").arg(&host.0.api.path).args(line.split(' '));
        host.0.assert_unchanged_by(|| Output::of(&mut ctl).failure(&["sudo"]));
    }

    run("mount -o remount,ro", Path::new(UNITS));
    host.ctl("mount data PATH --persist", &free).failure(&[UNITS, "Read-only"]);
    assert_eq!((host.0.loops(), free.exists()), (vec![], false));
    fs::remove_dir("/run/systemd/system").unwrap();
    refused("data", &free, &["systemd is not running"]);
    assert_eq!(unit_files(), before);
}
