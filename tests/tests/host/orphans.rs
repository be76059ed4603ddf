//! What Kubernetes made and has forgotten, and deleting what it made.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, SystemTime};

use blockagent_proto::LOCAL_DRIVER;
use blockagent_tests::*;
use serde_json::{Value, json};

use crate::blockctl::answering;

fn uid(number: u32) -> String {
    format!("0a1b2c3d-0000-4000-8000-{number:012}")
}

/// As csi-provisioner makes it.
fn provision(csi: &Csi, number: u32, claim: &str) -> Volume {
    csi.with_parameter("csi.storage.k8s.io/pvc/namespace", "shop")
        .with_parameter("csi.storage.k8s.io/pvc/name", claim)
        .create(&format!("pvc-{}", uid(number)), 8 * MIB, Access::Block)
        .unwrap()
}

fn snapshot(volume: &Volume, number: u32) -> String {
    volume.snapshot(&format!("snapshot-{}", uid(number))).unwrap().snapshot_id
}

fn pv(id: &str) -> Value {
    let csi = json!({"driver": LOCAL_DRIVER, "volumeHandle": id});
    let metadata = json!({"creationTimestamp": "2020-01-01T00:00:00Z"});
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": {"csi": csi}})
}

fn content(number: u32, id: Option<&str>) -> Value {
    json!({
        "apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshotContent",
        "spec": {"driver": LOCAL_DRIVER, "volumeSnapshotRef": {"uid": uid(number)}},
        "status": {"snapshotHandle": id},
    })
}

fn list(items: &[Value]) -> String {
    format!("{:#}\n", json!({"apiVersion": "v1", "items": items, "kind": "List", "metadata": {}}))
}

/// Runs `orphans` with these further words, and with `input` on standard input.
fn orphans(node: &Node, input: &str, words: &str) -> Output {
    // Each list here fits in the pipe's buffer.
    let (pipe, mut writer) = std::io::pipe().unwrap();
    writer.write_all(input.as_bytes()).unwrap();
    drop(writer);
    let mut ctl = node.blockctl_command();
    Output::of(ctl.arg("orphans").args(words.split_whitespace()).stdin(pipe))
}

fn ids(found: &Value) -> Vec<&str> {
    let mut ids = Vec::from_iter(found.as_array().unwrap().iter().flat_map(|it| it["id"].as_str()));
    ids.sort_unstable();
    ids
}

#[test]
fn only_what_kubernetes_made_and_does_not_list_is_an_orphan_and_nothing_is_deleted() {
    let node = Node::start();
    let (known, lost) = (provision(node.local(), 1, "db"), provision(node.local(), 2, "old"));
    let [listed, being_taken, forgotten] = [3, 4, 5].map(|number| snapshot(&known, number));
    for line in [["clone", "shop/old", "mine"], ["snapshot", "shop/db", "snapshot-monday"]] {
        node.blockctl(&line).success();
    }
    lost.bring_up();
    let mut items = vec![pv(&known.id), content(3, Some(&listed)), content(4, None)];
    let input = list(&items);

    let found = node.assert_unchanged_by(|| orphans(&node, &input, "--json").json());
    assert_eq!(ids(&found), [&lost.id, &forgotten]);
    let volume = found.as_array().unwrap().iter().find(|it| it["kind"] == "volume").unwrap();
    let fields = ["claim", "size_bytes", "pool", "mounted", "recent"].map(|it| &volume[it]);
    assert_eq!(json!(fields), json!(["shop/old", 8 * MIB, "default", true, true]));
    let shown = orphans(&node, &input, "-");
    assert_mentions(
        &shown.stderr,
        &["still be making", "lacks a volume that is mounted", "list is fresh"],
    );
    assert_mentions(&shown.success(), &["AGE", "8 MiB", "shop/old", "mounted,recent", &forgotten]);

    // As if saved on Windows, an hour from now.
    let file = node.scratch.join("a list.json");
    fs::write(&file, format!("\u{feff}{}", input.replace('\n', "\r\n"))).unwrap();
    File::open(&file).unwrap().set_modified(SystemTime::now() + Duration::from_secs(3600)).unwrap();
    let later = node.blockctl(&["orphans", "--json", file.to_str().unwrap()]).json();
    assert_eq!((ids(&later), &later[0]["recent"]), (ids(&found), &json!(false)));

    items.extend([pv(&lost.id), content(5, Some(&forgotten))]);
    assert_eq!(orphans(&node, &list(&items), "").success(), "No orphans.\n");
    // As csi-provisioner makes it without --extra-create-metadata.
    let unnamed = node.local().create(&format!("pvc-{}", uid(6)), 8 * MIB, Access::Block).unwrap();
    items[2] = content(7, None);
    assert_eq!(ids(&orphans(&node, &list(&items), "--json").json()), [&unnamed.id, &being_taken]);
}

#[test]
fn a_list_that_may_be_partial_is_refused_with_the_fix() {
    let node = Node::start();
    let volume = provision(node.local(), 1, "db");
    let (volumes, contents) = (list(&[pv(&volume.id)]), list(&[content(9, None)]));
    // A cluster without the snapshot types can list nothing else.
    assert_eq!(orphans(&node, &volumes, "--json").json(), json!([]));
    let taken = snapshot(&volume, 2);
    let cases = [
        ("", "no snapshot types"),
        (&list(&[]), "--cluster-has-no pv,volumesnapshotcontent"),
        (&volumes[..volumes.len() / 2], "ends in the middle"),
        (&volumes.replace("{}", r#"{"continue": "x"}"#), "one page"),
        (&volumes, "no VolumeSnapshotContent"),
        (&contents, "no PersistentVolume"),
        (&volumes.replace("PersistentVolume", "PersistentVolumeClaim"), "PersistentVolumeClaim"),
        (&pv(&volume.id).to_string(), "single object"),
        ("apiVersion: v1\nitems: []\n", "not JSON"),
        ("NAME   CAPACITY   ACCESS MODES\n", "not JSON"),
    ];
    for (input, cause) in cases {
        let refused = orphans(&node, input, "--json");
        assert_eq!(refused.stdout, "");
        refused.failure(&[cause, "kubectl get pv,volumesnapshotcontent -o json"]);
    }
    orphans(&node, "", "/no/such/file").failure(&["/no/such/file", "No such file"]);
    let on_terminal = answering(&node, "orphans", "");
    assert_eq!(on_terminal.status.code(), Some(1));
    assert_mentions(&on_terminal.stdout, &["is a terminal", "kubectl get"]);

    let found = orphans(&node, &volumes, "--json --cluster-has-no volumesnapshotcontent").json();
    assert_eq!(ids(&found), [&taken]);
    let all = orphans(&node, &list(&[]), "--json --cluster-has-no pv,volumesnapshotcontent");
    assert_eq!(ids(&all.json()), [&volume.id, &taken]);
}

#[test]
fn a_pool_that_is_absent_is_not_taken_to_have_no_orphans() {
    let node = Node::builder().stopped();
    let bulk = node.scratch.dir("bulk");
    node.set("pools.bulk.dir", bulk.to_str().unwrap());
    node.set("pools.bulk.reserve", "1M");
    node.start_agent();
    let here = provision(node.local(), 1, "here");
    provision(&node.local().with_parameter("pool", "bulk"), 2, "away");
    node.stop_agent();
    fs::rename(&bulk, node.scratch.join("moved")).unwrap();
    node.start_agent();

    let none = orphans(&node, &list(&[pv(&here.id)]), "");
    assert_eq!(none.stdout, "");
    none.failure(&["may be missing", "bulk", "unavailable"]);
    let some = orphans(&node, &list(&[pv("elsewhere")]), "");
    assert_mentions(&some.stdout, &[&here.id]);
    some.failure(&["may be missing", "bulk"]);
}

#[test]
fn deleting_a_claims_volume_names_the_claim_and_asks_only_on_a_terminal() {
    let node = Node::start();
    let [asked, told, scripted] = [1, 2, 3].map(|n| provision(node.local(), n, &format!("db{n}")));
    let delete = format!("delete {}", asked.id);
    for answer in ["\n", "n\n"] {
        let declined = node.assert_unchanged_by(|| answering(&node, &delete, answer));
        assert_eq!(declined.status.code(), Some(1));
        assert_mentions(&declined.stdout, &["shop/db1", "[y/N]", "nothing was changed"]);
    }
    assert_mentions(&answering(&node, &delete, "y\n").success(), &["Deleted"]);

    node.blockctl(&["create", "mine", "--size", "8M", "--block"]).success();
    for line in [&format!("delete {} --yes", told.id), "delete mine"] {
        let said = answering(&node, line, "n\n").success();
        assert!(said.contains("Deleted") && !said.contains("[y/N]"), "{said}");
    }
    let deleted = node.blockctl(&["delete", &scripted.id, "--json"]);
    assert_mentions(&deleted.stderr, &["shop/db3"]);
    assert_eq!(deleted.json(), json!({"id": scripted.id, "changed": true, "claim": "shop/db3"}));
    node.assert_clean();
}
