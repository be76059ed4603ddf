//! Records that the agent cannot read, and records that earlier releases wrote.

use std::fs::{self, File};
use std::path::Path;

use blockagent_tests::*;

use crate::snapshots::volume_with_data;

cases!(a_newer_or_corrupt_record_is_refused_by_name_and_never_overwritten:
    newer = (r#"{"version": 3, "shape": "new"}"#, "format version 3"),
    cut_short = (r#"{"version": 1, "na"#, "corrupt"),
    empty = ("", "corrupt"));
fn a_newer_or_corrupt_record_is_refused_by_name_and_never_overwritten((text, fault): (&str, &str)) {
    let node = Node::start();
    let pooled = volume_with_data(&node, Access::EXT4, b"data");
    pooled.tear_down();
    let snapshot = pooled.snapshot("moment").unwrap().snapshot_id;
    let _disks = ["marked", "staged"].map(|id| node.disk(id, 32 * MIB));
    let [marked, staged] = ["marked", "staged"].map(|id| node.disks().volume(id, Access::EXT4));
    staged.bring_up();
    let records = [
        node.pool_dir.join(&pooled.id).join("record.json"),
        node.pool_dir.join(&snapshot).join("record.json"),
        node.state_dir.join("disks/marked.json"),
        node.runtime_dir.join("private/staged/staged.json"),
    ];
    node.stop_agent();
    records.iter().for_each(|record| fs::write(record, text).unwrap());
    node.start_agent();

    let refused = |index: usize, call: &dyn Fn() -> Result<(), Status>| {
        let words = [records[index].to_str().unwrap(), fault];
        node.assert_unchanged_by(|| retry(call)).refused(Code::FailedPrecondition, &words);
    };
    let create = |source, name| node.local().create_from(source, name, 32 * MIB, Access::EXT4);
    refused(0, &|| pooled.stage());
    refused(0, &|| pooled.delete());
    refused(0, &|| pooled.controller_expand(GIB).map(drop));
    refused(0, &|| create(Source::Empty, "origin").map(drop));
    refused(1, &|| create(Source::Snapshot(&snapshot), "copy").map(drop));
    refused(1, &|| pooled.snapshot("moment").map(drop));
    refused(1, &|| node.local().delete_snapshot(&snapshot));
    refused(2, &|| marked.stage());
    refused(3, &|| staged.stage());
    refused(3, &|| staged.for_pod("second").publish());
    node.blockctl(&["wipe", &pooled.id, "--yes"]).failure(&[fault]);
    staged.unpublish().unwrap();
    for record in &records {
        assert_eq!(fs::read_to_string(record).unwrap(), text, "{record:?}");
    }

    // A record of mounts goes with them, whatever it holds.
    staged.unstage().unwrap();
    node.assert_released();
}

/// Add a folder of fixtures for each new format, and never change an old one.
#[test]
fn the_records_of_format_1_are_still_understood() {
    let node = Node::builder().stopped();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1");
    run(&format!("cp -r {}/.", fixture.display()), &node.scratch);
    for id in node.pool_entries() {
        File::create(node.image(&id)).unwrap().set_len(32 * MIB).unwrap();
    }
    let (used, snapshot) = (Node::id_of("pool", "used"), Node::id_of("snap", "moment"));
    run("mkfs.ext4 -q -b 4096", &node.image(&snapshot));
    let unfinished = node.image(&Node::id_of("pool", "unfinished"));
    let record = fs::read(unfinished.with_file_name("record.json")).unwrap();
    let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
    let uuid = record["history"]["formatting"]["uuid"].as_str().unwrap();
    run(&format!("mkfs.ext4 -q -b 4096 -U {uuid}"), &unfinished);
    data::write_at(&unfinished, 1024, &[0; 1024]);
    let _disk = node.disk("marked", 32 * MIB);
    node.start_agent();
    assert!(!node.agent_log().contains("the record"), "{}", node.agent_log());

    let volume = node.inspect(&used);
    let pool = volume.pool.unwrap();
    assert_eq!((&*volume.name, volume.problems), ("used", vec![]));
    assert_eq!((pool.sector_size, pool.pending_size_bytes), (4096, 64 * MIB));
    assert_eq!(
        pool.claim.unwrap(),
        api::ObjectName { namespace: "shop".into(), name: "db".into() }
    );
    let raw = node.inspect(&Node::id_of("pool", "raw")).pool.unwrap();
    assert!(raw.preallocated && raw.source.is_some());
    assert_eq!(node.local().snapshots().unwrap()[0].source_volume_id, used);
    let restore = node.local().create_from(Source::Snapshot(&snapshot), "copy", 0, Access::EXT4);
    restore.unwrap().stage().unwrap();

    // Both read as zeros, so only their records can say that they were used.
    for volume in
        [node.local().volume(&used, Access::EXT4), node.disks().volume("marked", Access::EXT4)]
    {
        volume.stage().refused(Code::FailedPrecondition, &["blockctl forget"]);
    }
    node.local().volume(&Node::id_of("pool", "unfinished"), Access::EXT4).stage().unwrap();

    let pulled = node.inspect("vol-0a1b");
    assert_eq!(pulled.problems[0].reason, "disk_gone");
    let publication = &pulled.staging.unwrap().publications[0];
    assert!(publication.read_only && publication.pod.as_ref().unwrap().name == "db-0");
}

#[test]
fn a_pools_identity_and_a_failed_growth_of_format_1_are_still_understood() {
    let node = Node::builder().stopped();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1-identity");
    run(&format!("cp -r {}/.", fixture.display()), &node.scratch);
    let expected = node.state_dir.join("pools/default.json");
    let text = fs::read_to_string(&expected).unwrap();
    fs::write(&expected, text.replace("/var/lib/blockagent/pool", node.pool_dir.to_str().unwrap()))
        .unwrap();
    let disk = node.disk("stunted", 32 * MIB);
    disk.format("ext4");
    disk.grow(64 * MIB);

    let aside = node.scratch.join("aside");
    fs::rename(&node.pool_dir, &aside).unwrap();
    node.start_agent();
    node.local().volumes().refused(Code::Unavailable, &["missing"]);
    fs::rename(&aside, &node.pool_dir).unwrap();
    assert_eq!(node.local().volumes().unwrap(), []);

    let volume = node.disks().volume("stunted", Access::EXT4);
    volume.bring_up();
    volume.expand(64 * MIB).refused(Code::FailedPrecondition, &["has failed before"]);
}
