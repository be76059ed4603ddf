//! What `blockctl wipe` and `forget` show, refuse and change. Their questions are in `blockctl`.

use std::fs;

use blockagent_tests::*;

use crate::snapshots::volume_with_data;

#[track_caller]
fn assert_both_refused(node: &Node, id: &str) {
    for verb in ["wipe", "forget"] {
        node.assert_unchanged_by(|| node.blockctl(&[verb, id, "--yes"])).failure(&["in use"]);
    }
}

cases!(a_volume_in_use_is_neither_wiped_nor_forgotten: ext4 = Access::EXT4, raw = Access::Block);
fn a_volume_in_use_is_neither_wiped_nor_forgotten(access: Access) {
    let node = Node::start();
    let _disk = node.disk("disk", 32 * MIB);
    let on_disk = node.disks().volume("disk", access);
    on_disk.bring_up();
    on_disk.write(b"data");
    let volumes = [volume_with_data(&node, access, b"data"), on_disk];
    volumes.iter().for_each(|volume| assert_both_refused(&node, &volume.id));

    // As if another driver had mounted them.
    node.stop_agent();
    fs::remove_dir_all(&node.runtime_dir).unwrap();
    node.start_agent();
    for volume in volumes {
        assert_both_refused(&node, &volume.id);
        volume.assert_holds(b"data");
    }
}

#[test]
fn a_disk_is_not_wiped_while_the_host_or_another_id_uses_it() {
    let node = Node::start();
    let disk = node.disk("disk", 32 * MIB);
    node.link("alias", &disk);
    disk.format("ext4");
    let alias = node.disks().volume("alias", Access::Block);
    alias.stage().unwrap();
    assert_both_refused(&node, "disk");
    alias.unstage().unwrap();

    let place = node.scratch.join("the host's");
    disk.mount("ext4", &place);
    node.blockctl(&["wipe", "disk", "--yes"]).failure(&["in use by the host", "the host's"]);
    assert_mentions(&run("blkid -p", &disk.device), &["ext4"]);
}

#[test]
fn wiping_a_pool_volume_shows_what_was_there_and_spares_its_snapshot() {
    let node = Node::start();
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    volume.tear_down();
    let snapshot = volume.snapshot("moment").unwrap();
    let (image, findings) = (node.image(&volume.id), ["ext4", "has been used"]);
    let before = data::digest(&image);
    node.assert_unchanged_by(|| {
        assert_mentions(&node.blockctl(&["wipe", "origin", "--dry-run"]).success(), &findings);
        node.blockctl(&["wipe", "origin"]).failure(&["ext4", "--yes"]);
        node.blockctl(&["forget", "origin"]).failure(&["has been used", "--yes"]);
    });
    assert_eq!(data::digest(&image), before);

    assert_mentions(&node.blockctl(&["wipe", "origin", "--yes"]).success(), &findings);
    assert_mentions(&node.blockctl(&["wipe", "origin"]).success(), &["nothing to wipe"]);
    volume.bring_up();
    assert!(!volume.data_path().exists());
    crate::snapshots::restored(&node, &snapshot, Access::EXT4).assert_holds(b"data");
}

#[test]
fn whatever_a_stage_refuses_is_named_by_wipe_and_formatted_after_it() {
    type Fill = fn(&Disk);
    let contents: [(Fill, &str); 4] = [
        (|disk| disk.format("xfs"), "xfs"),
        (|disk| disk.write_at(MIB, b"a database"), "data at byte 1048576"),
        (|disk| disk.write_at(0, &data::noise(1, 4 * MIB)), "random bytes"),
        (|disk| (disk.format("ext3"), disk.zero(0, MIB)).1, "backup superblock"),
    ];
    let node = Node::start();
    for (index, (fill, finding)) in contents.into_iter().enumerate() {
        let id = format!("disk-{index}");
        fill(&node.disk(&id, 320 * MIB));
        let volume = node.disks().volume(&id, Access::EXT4);
        volume.stage().refused(Code::FailedPrecondition, &["blockctl wipe"]);
        assert_mentions(&node.blockctl(&["wipe", &id, "--yes"]).success(), &[finding]);
        volume.stage().unwrap();
    }
}

#[test]
fn forget_works_on_a_disk_that_has_left_and_never_lets_data_be_formatted() {
    let node = Node::start();
    let disk = node.disk("disk", 32 * MIB);
    let volume = node.disks().volume("disk", Access::EXT4);
    volume.bring_up();
    volume.write(b"data");
    volume.tear_down();
    node.unlink("disk");
    assert_mentions(&node.blockctl(&["forget", "disk", "--yes"]).success(), &["has been used"]);
    assert_eq!(data::tree(&node.state_dir), [node.state_dir.join("disks")]);
    node.link("disk", &disk);
    volume.bring_up();
    volume.assert_holds(b"data");
}
