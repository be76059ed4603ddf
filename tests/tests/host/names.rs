//! Two names that differ look different wherever blockctl shows them.

use std::collections::BTreeSet;

use blockagent_tests::*;

/// Each name, and how a list that has them all shows it.
const NAMES: &[(&str, &str)] = &[
    ("data", "data"),
    ("data ", r#""data ""#),
    (" data", r#"" data""#),
    ("\"data \"", r#""\"data \"""#),
    ("da\u{200b}ta", r#""da\u{200b}ta""#),
    ("d\u{430}ta", r#""d\u{430}ta""#),
    ("a\nb", r#""a\nb""#),
    (r"a\nb", r#""a\\nb""#),
    ("café", "café"),
    ("cafe\u{301}", r#""cafe\u{301}""#),
    ("-", r#""-""#),
    ("データ", "データ"),
];

const TOP: [&str; 5] = ["top", "--interval", "0.1", "--count", "1"];

/// The cells of one column, without its heading. Two spaces or more part the columns.
fn column(node: &Node, args: &[&str], index: usize) -> BTreeSet<String> {
    let table = node.blockctl(args).success();
    let cell = |line: &str| {
        let mut cells = line.split("  ").map(str::trim).filter(|cell| !cell.is_empty());
        cells.nth(index).map(str::to_owned)
    };
    table.lines().skip(1).filter(|line| line.contains("  ")).filter_map(cell).collect()
}

fn shown() -> BTreeSet<String> {
    NAMES.iter().map(|(_, shown)| shown.to_string()).collect()
}

#[test]
fn similar_names_look_different_in_the_lists_of_volumes_and_snapshots_and_in_top() {
    let node = Node::start();
    for (name, _) in NAMES {
        let volume = node.local().create(name, MIB, Access::Block).unwrap();
        node.blockctl(&["snapshot", &volume.id, name]).success();
        volume.stage().unwrap();
    }
    assert_eq!(column(&node, &["volumes"], 1), shown());
    assert_eq!(column(&node, &["snapshots"], 1), shown());
    assert_eq!(column(&node, &["snapshots"], 2), shown());
    assert_eq!(column(&node, &TOP, 0), shown());

    let listed = node.blockctl(&["volumes", "--json"]).json();
    let names = listed.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
    assert_eq!(names.collect::<BTreeSet<_>>(), NAMES.iter().map(|(name, _)| *name).collect());
}

#[test]
fn similar_ids_look_different_in_the_list_of_devices() {
    let node = Node::start();
    let disk = node.disk("first", 8 * MIB);
    NAMES.iter().for_each(|(name, _)| node.link(name, &disk));
    let ids = column(&node, &["devices"], 0);
    assert!(ids.is_superset(&shown()), "{ids:?}");
}

#[test]
fn a_name_does_not_pass_for_an_id() {
    let node = Node::start();
    let gone = node.local().create("gone", MIB, Access::Block).unwrap();
    node.blockctl(&["snapshot", "gone", "one"]).success();
    gone.delete().unwrap();
    let mimic = node.local().create(&gone.id, MIB, Access::Block).unwrap();
    node.blockctl(&["snapshot", &mimic.id, "two"]).success();
    let sources = [gone.id.clone(), format!("\"{}\"", gone.id)];
    assert_eq!(column(&node, &["snapshots"], 2), sources.into());

    let _disk = node.disk("scratch", 8 * MIB);
    node.disks().volume("scratch", Access::Block).stage().unwrap();
    let namesake = node.local().create("scratch", MIB, Access::Block).unwrap();
    namesake.stage().unwrap();
    assert_eq!(column(&node, &TOP, 0), ["scratch".into(), namesake.id].into());
}

#[test]
fn a_message_shows_a_name_as_the_lists_do() {
    let node = Node::start();
    let (name, shown) = ("cafe\u{301} ", r#""cafe\u{301} ""#);
    let id = Node::id_of("pool", name);
    let lines: [&[&str]; 4] = [
        &["create", name, "--size", "1M", "--block"],
        &["volumes", name],
        &["grow", name, "2M"],
        &["snapshot", &id, name],
    ];
    for line in lines {
        assert_mentions(&node.blockctl(line).success(), &[shown]);
    }
    node.blockctl(&["delete", name]).failure(&["both", shown]);
    node.blockctl(&["delete", "हिन्दी\u{fe0f}"]).failure(&[r#""हिन्दी\u{fe0f}""#]);
}
