//! An operator with blockctl, and no Kubernetes.

use std::fs;
use std::path::PathBuf;

use blockagent_tests::*;
use serde_json::{Value, json};

struct Shell {
    node: Node,
    /// Stands in a command line as `MNT`.
    mnt: PathBuf,
}

impl Shell {
    fn new() -> Self {
        let node = Node::start();
        Self { mnt: node.kubelet_dir.join("pods/by hand"), node }
    }

    fn run(&self, line: &str) -> Output {
        let word = |word| if word == "MNT" { self.mnt.to_str().unwrap() } else { word };
        self.node.blockctl(&line.split(' ').map(word).collect::<Vec<_>>())
    }

    #[track_caller]
    fn says(&self, line: &str, words: &[&str]) {
        assert_mentions(&self.run(line).success(), words);
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).json()
    }
}

#[test]
fn a_pool_volume_is_created_mounted_grown_copied_and_deleted() {
    let shell = Shell::new();
    shell.says("create data --size 1G --fs xfs", &["Created", "data", "1 GiB"]);
    shell.says("mount data MNT", &["Formatted"]);
    shell.says("mount data MNT", &["already"]);
    fs::write(shell.mnt.join("notes"), "monday's").unwrap();
    shell.says("grow data 2Gi", &["Grew", "2 GiB"]);
    assert!(data::free_space(&shell.mnt) > GIB);
    shell.says("volumes", &["NAME", "data", "2 GiB", "xfs"]);

    shell.says("snapshot data monday", &["Created", "monday"]);
    fs::write(shell.mnt.join("notes"), "tuesday's").unwrap();
    shell.says("clone data twin", &["twin"]);
    shell.says("restore monday old --size 3GiB", &["old", "3 GiB"]);
    shell.says("snapshots", &["monday", "data"]);
    shell.run("delete data").failure(&["in use", "by hand", "blockctl unmount"]);
    shell.says("unmount data", &["Unmounted"]);

    for (volume, notes) in [("twin", "tuesday's"), ("old", "monday's")] {
        shell.says(&format!("mount {volume} MNT"), &["Mounted"]);
        assert_eq!(fs::read_to_string(shell.mnt.join("notes")).unwrap(), notes);
        shell.says(&format!("unmount {volume}"), &["Unmounted"]);
    }
    for name in ["data", "twin", "old", "monday"] {
        shell.says(&format!("delete {name}"), &["Deleted"]);
    }
    shell.node.assert_clean();
}

#[test]
fn scripts_get_json_that_says_whether_anything_changed() {
    let shell = Shell::new();
    for (line, field, value) in [
        ("create raw --size 32M --block", "size_bytes", json!(32 * MIB)),
        ("mount raw MNT", "formatted", json!(false)),
        ("grow raw 64M", "size_bytes", json!(64 * MIB)),
        ("snapshot raw moment", "name", json!("moment")),
    ] {
        for changed in [true, false] {
            let reply = shell.json(line);
            assert_eq!((&reply["changed"], &reply[field]), (&json!(changed), &value), "{line}");
        }
    }
    assert_eq!(data::size(&shell.mnt), 64 * MIB);
    let staging = &shell.json("volumes")[0]["staging"];
    assert_eq!(staging["device"], json!(shell.node.loops()[0]));
    assert_eq!(staging["publications"][0]["path"], json!(shell.mnt));
    let pool = shell.json("pool");
    assert_eq!((&pool["volume_count"], &pool["snapshot_count"]), (&json!(1), &json!(1)));

    assert_eq!(shell.json("unmount raw")["changed"], true);
    assert_eq!(shell.json("unmount raw")["changed"], false);
    shell.node.assert_released();
}

#[test]
fn a_linked_disk_is_listed_and_mounted_with_the_filesystem_that_it_has() {
    let shell = Shell::new();
    let disk = shell.node.disk("archive", 320 * MIB);
    disk.format("xfs");
    disk.write_file("xfs", "notes", b"old");
    shell.says("devices", &["archive", disk.device.to_str().unwrap(), "320 MiB"]);

    shell.says("mount archive MNT --read-only", &["Mounted"]);
    assert_eq!(fs::read(shell.mnt.join("notes")).unwrap(), b"old");
    fs::write(shell.mnt.join("notes"), "new").unwrap_err();
    let devices = shell.json("devices");
    let listed = devices.as_array().unwrap().iter().find(|it| it["id"] == "archive").unwrap();
    assert_eq!((&listed["linked"], &listed["staged"]), (&json!(true), &json!(true)));
    shell.says("unmount archive", &["Unmounted"]);

    shell.node.assert_released();
}

#[test]
fn a_pods_volume_is_not_unmounted_by_accident() {
    let shell = Shell::new();
    let volume = shell.node.local().create("claim", 32 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    let unmount = shell.node.assert_unchanged_by(|| shell.run("unmount claim"));
    unmount.failure(&["published", volume.target.to_str().unwrap()]);
}

#[test]
fn a_mistake_gets_its_cause_and_its_fix() {
    let shell = Shell::new();
    shell.run("create data --size 10X").failure(&["10X", "10G"]);
    shell.run("create data --fs btrfs").failure(&["btrfs", "xfs"]);
    shell.run("mount data MNT").failure(&["data", "blockctl volumes"]);
    shell.says("create data --size 32M", &["Created"]);
    shell.run("create data --size 64M").failure(&["taken", "size"]);
    let outside = shell.node.scratch.join("outside");
    shell.run(&format!("mount data {}", outside.display())).failure(&["mount_roots"]);
    shell.node.assert_released();

    shell.node.stop_agent();
    shell.run("volumes").failure(&["agent.sock", "systemctl"]);
}
