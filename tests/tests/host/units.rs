//! A size with no unit is accepted, and the programs say how they read it.

use std::fs;

use blockagent_tests::*;

/// Checks that the line succeeds, and returns its standard output and its standard error.
#[track_caller]
fn ctl(node: &Node, line: &str) -> (String, String) {
    let output = node.blockctl(&line.split(' ').collect::<Vec<_>>());
    let stderr = output.stderr.clone();
    (output.success(), stderr)
}

fn check(node: &Node) -> Output {
    Output::of(node.agent_command().arg("--check"))
}

#[test]
fn a_grow_that_changes_nothing_says_what_was_asked_for_and_that_the_volume_is_larger() {
    let node = Node::start();
    ctl(&node, "create data --size 8M --block");
    let words = ["read as 20 bytes", "20G", "at 8 MiB, data is already larger than the 20 B asked"];
    let (said, notes) = ctl(&node, "grow data 20");
    assert_eq!(said, "data is already 8 MiB, and volumes never shrink.\n");
    assert_mentions(&notes, &words);

    let (json, notes) = ctl(&node, "grow data 20 --json");
    let id = Node::id_of("pool", "data");
    let expected = serde_json::json!({"changed": false, "id": id, "size_bytes": 8 * MIB});
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap(), expected);
    assert_mentions(&notes, &words);
}

#[test]
fn each_verb_that_takes_a_size_says_how_it_was_read_and_what_was_made() {
    let node = Node::start();
    let notes = ctl(&node, "create data --size 20 --block").1;
    assert_mentions(&notes, &["read as 20 bytes", "20 B asked for was rounded up", "is 1 MiB"]);
    ctl(&node, "snapshot data monday");
    for line in ["clone data a --size", "restore monday b --size", "grow data"] {
        let notes = ctl(&node, &format!("{line} 5MB")).1;
        assert_mentions(&notes, &["power of 1000", "5000000 B asked for", "is 5 MiB"]);
    }
    node.blockctl(&["clone", "data", "c", "--size", "20"]).failure(&["read as 20 bytes", "source"]);
}

#[test]
fn a_size_that_is_clear_and_is_met_exactly_gets_no_note() {
    let node = Node::start();
    for line in ["create data --size 8M --block", "grow data 9MiB", "grow data 9M", "grow data"] {
        assert_eq!(ctl(&node, line).1, "", "{line}");
    }
}

#[test]
fn a_reserve_with_no_unit_is_bytes_and_the_check_and_the_log_say_so() {
    let node = Node::builder().set("pool.reserve", 10).start();
    assert_eq!(node.blockctl(&["pool", "--json"]).json()["reserve_bytes"], 10);
    let (checked, words) = (check(&node), ["pool.reserve", "read as 10 bytes", "10G", "10%"]);
    assert_mentions(&node.agent_log(), &words);
    assert_mentions(&checked.stderr, &words);
    assert_mentions(&checked.success(), &["reserve = \"10 B\""]);
}

#[test]
fn the_check_prints_every_key_of_the_manual_as_a_config_that_gives_the_same_settings() {
    let node = Node::builder().set("tools.memory_limit", "1.5g").stopped();
    let report = check(&node).success();
    let path = node.scratch.join("config.toml");
    let file = path.to_str().unwrap();
    let words = ["The config is valid.", file, "memory_limit = \"1536 MiB\"", "overcommit = 10"];
    assert_mentions(&report, &words);

    let rows = include_str!("../../../docs/configuration.md").lines();
    let rows = rows.skip_while(|row| !row.starts_with("| `")).take_while(|row| !row.is_empty());
    let keys: Vec<_> = rows.map(|row| row.split('`').nth(1).unwrap()).collect();
    assert!(keys.len() > 15, "{keys:?}");
    for key in keys {
        assert_mentions(&report, &[&format!("\n{} = ", key.rsplit('.').next().unwrap())]);
    }

    fs::write(file, &report).unwrap();
    let again = check(&node);
    assert_eq!(again.stderr, "");
    assert_eq!(again.success(), report);
}
