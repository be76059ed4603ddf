//! What blockctl shows, asks and declines, on a terminal and off one.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;

use blockagent_tests::process::Daemon;
use blockagent_tests::*;
use serde_json::Value;

/// Runs a line of words. `@` stands for a folder where volumes may be mounted.
#[track_caller]
fn ctl(node: &Node, line: &str) -> Output {
    let line = line.replace('@', place(node, "").to_str().unwrap());
    node.blockctl(&line.split(' ').collect::<Vec<_>>())
}

fn place(node: &Node, name: &str) -> PathBuf {
    node.kubelet_dir.join("pods").join(name)
}

pub fn answering(node: &Node, line: &str, answer: &str) -> Output {
    let typed = node.scratch.join("typed");
    fs::write(&typed, answer).unwrap();
    Output::of(node.blockctl_on_terminal(line).stdin(fs::File::open(typed).unwrap()))
}

/// Runs a line twice. Only the first may change something.
#[track_caller]
fn twice(node: &Node, line: &str) -> Value {
    let [first, second] = [(); 2].map(|()| ctl(node, &format!("--json {line}")).json());
    assert_eq!([&first["changed"], &second["changed"]], [true, false], "{line}");
    first
}

#[test]
fn a_verb_given_the_wrong_kind_of_thing_says_what_it_takes() {
    let node = Node::start();
    let disk = node.disk("linked", 8 * MIB);
    twice(&node, "create raw --size 8M --block");
    let by_path = format!("mount {} @x", disk.device.display());
    let cases = [
        ("create x --size 0", "more than 0"),
        ("create x --from nothing", "blockctl volumes"),
        ("mount raw @x -o noatime", "raw block"),
        (&by_path, "linked"),
        ("snapshot linked x", "only pool volumes"),
        ("restore raw x", "blockctl snapshots"),
        ("volumes linked", "blockctl devices"),
        ("delete linked", "no pool volume"),
    ];
    for (line, fix) in cases {
        node.assert_unchanged_by(|| ctl(&node, line).failure(&[fix]));
    }
}

#[test]
fn a_pods_raw_volume_is_unpublished_only_when_its_path_is_given() {
    let node = Node::start();
    let volume = node.local().create("claim", 8 * MIB, Access::Block).unwrap();
    volume.bring_up();
    node.assert_unchanged_by(|| ctl(&node, "unmount claim").failure(&["published"]));
    twice(&node, &format!("unmount claim {}", volume.target.display()));
    twice(&node, "unmount claim");
    node.assert_released();
}

#[test]
fn a_name_cannot_act_on_the_terminal() {
    let node = Node::start();
    let name = "a\n\u{202e}b";
    let id = node.local().create(name, 8 * MIB, Access::Block).unwrap().id;
    for line in ["volumes", &format!("volumes {id}"), &format!("grow {id} 9M")] {
        assert_mentions(&ctl(&node, line).success(), &[r"a\n\u{202e}b"]);
    }
    let listed = ctl(&node, "volumes --json");
    assert!(listed.stdout.is_ascii());
    assert_eq!(listed.json()[0]["name"], name);
}

#[test]
fn wipe_shows_what_is_there_and_erases_it_only_with_consent() {
    let node = Node::start();
    let disk = node.disk("old", 320 * MIB);
    disk.format("ext4");
    let before = disk.digest();
    assert_mentions(&ctl(&node, "wipe old --dry-run").success(), &["ext4"]);
    ctl(&node, "wipe old").failure(&["ext4", "--yes"]);
    let declined = answering(&node, "wipe old", "\n");
    assert_eq!(declined.status.code(), Some(1));
    assert_mentions(&declined.stdout, &["ext4", "[y/N]", "nothing was changed"]);
    assert_eq!(disk.digest(), before);

    assert_mentions(&answering(&node, "wipe old", "y\n").success(), &["Wiped old"]);
    assert_eq!(twice(&node, "mount old @old --fs xfs")["formatted"], true);
    ctl(&node, "wipe old --yes").failure(&["old"]);
    twice(&node, "unmount old");
    let before = disk.digest();
    ctl(&node, "forget old").failure(&["--yes"]);
    twice(&node, "forget old --yes");
    assert_eq!(disk.digest(), before);
}

#[test]
fn a_copy_shows_its_progress_on_a_terminal() {
    let node = Node::builder().pool(Pool::Ext4, 128 * MIB).start();
    let volume = node.local().create("data", 32 * MIB, Access::Block).unwrap();
    volume.bring_up();
    volume.write(&data::noise(1, 24 * MIB));
    let paused = node.trace_agent("-e pwrite64 -e inject=pwrite64:delay_enter=600s:when=2");
    let screen = node.scratch.join("screen");
    let mut clone =
        Daemon::start(&mut node.blockctl_on_terminal("create copy --from data"), &screen);
    clone.wait_until("a bar", || {
        fs::read_to_string(&screen).is_ok_and(|it| it.contains("of 24.00 MiB"))
    });
    drop(paused);
    assert!(clone.wait().success());
    assert_mentions(&clone.log(), &["Copying", "Created volume copy"]);
}

#[test]
fn volumes_shows_a_problem_in_full() {
    let node = Node::start();
    let id = twice(&node, "create data --size 8M --block")["id"].clone();
    fs::remove_file(node.image(id.as_str().unwrap())).unwrap();
    let problem = ctl(&node, "volumes data --json").json()["problems"][0].clone();
    assert_eq!([&problem["severity"], &problem["reason"]], ["error", "image_missing"]);
    let words = ["image_missing", problem["message"].as_str().unwrap()];
    assert_mentions(&ctl(&node, "volumes").success(), &words);
}

#[test]
fn watching_devices_shows_one_arrive_and_fails_when_the_agent_goes() {
    let node = Node::start();
    let mut watch = node.blockctl_command();
    watch.args(["devices", "--watch", "--json"]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut watch = watch.spawn().unwrap();
    let mut lists = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(!lists.next().unwrap().contains("\"arrival\""));
    let _disk = node.disk("arrival", 8 * MIB);
    assert!(lists.any(|list| list.contains("\"arrival\"")));
    assert_mentions(&ctl(&node, "devices").success(), &["arrival", "8 MiB"]);
    node.kill_agent();
    assert_eq!(watch.wait().unwrap().code(), Some(1));
}

#[test]
fn the_manual_and_the_completions_name_the_verbs_and_need_no_agent() {
    let node = Node::builder().stopped();
    for line in ["man", "completions bash", "completions zsh", "completions fish"] {
        assert_mentions(&ctl(&node, line).success(), &["snapshots", "preallocate"]);
    }
}
