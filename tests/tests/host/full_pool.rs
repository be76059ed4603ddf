//! A volume that has filled its pool. There is always a way out that keeps its data.

use std::fs::{self, File};
use std::io::Write;

use blockagent_tests::*;

use crate::health::reasons;

/// Writes and syncs until the pool is full.
fn fill(volume: &Volume) {
    let mut file = File::create(volume.target.join("large")).unwrap();
    let chunk = data::noise(2, MIB);
    while file.write_all(&chunk).and_then(|()| file.sync_all()).is_ok() {}
}

/// A volume that has filled its pool, and has been torn down.
fn overfilled(pool: Pool, access: Access) -> (Node, Volume) {
    let node = Node::builder().pool(pool, 320 * MIB).start();
    let volume = node.local().create("data", GIB, access).unwrap();
    volume.bring_up();
    volume.write(&data::noise(1, MIB));
    fill(&volume);
    volume.tear_down();
    (node, volume)
}

#[track_caller]
fn assert_can_be_emptied(node: &Node, volume: &Volume) {
    volume.bring_up();
    volume.assert_holds(&data::noise(1, MIB));
    fs::remove_file(volume.target.join("large")).unwrap();
    wait_until("the file to be freed", || data::free_space(&volume.target) > 800 * MIB);
    node.blockctl(&["trim", "data"]).success();
    assert!(data::free_space(&node.pool_dir) > 100 * MIB);
    assert_eq!(reasons(node, volume), [] as [&str; 0]);
    let headroom = || fs::metadata(node.pool_dir.join("headroom")).map_or(0, |it| it.len());
    wait_until("the headroom to be whole again", || headroom() > 3 * MIB);
}

cases!(a_volume_that_has_filled_its_pool_says_so_and_is_mounted_again_to_make_room:
    ext4_on_ext4 = (Pool::Ext4, Access::EXT4), xfs_on_ext4 = (Pool::Ext4, Access::XFS),
    ext4_on_xfs = (Pool::Xfs, Access::EXT4), xfs_on_xfs = (Pool::Xfs, Access::XFS));
fn a_volume_that_has_filled_its_pool_says_so_and_is_mounted_again_to_make_room(
    (pool, access): (Pool, Access),
) {
    let (node, volume) = overfilled(pool, access);
    node.fill_pool(0);
    let problems = node.inspect(&volume.id).problems;
    assert_eq!(reasons(&node, &volume), ["pool_full"]);
    assert_mentions(&problems[0].message, &["headroom", "blockctl trim"]);
    assert_can_be_emptied(&node, &volume);
}

#[test]
fn once_the_stages_share_of_the_headroom_is_spent_the_error_names_the_way_out() {
    let (node, volume) = overfilled(Pool::Ext4, Access::EXT4);
    // This stage frees its share, which other writers then take.
    volume.bring_up();
    volume.tear_down();
    let (image, headroom) = (node.image(&volume.id), node.pool_dir.join("headroom"));
    // Whether a workload leaves a journal whose replay needs room depends on when that was last
    // committed. This one does: it has a write to a free block, which is a hole in the image.
    let mut script = tempfile::NamedTempFile::new().unwrap();
    writeln!(script, "journal_open\njournal_write -b 250000 /dev/zero\njournal_close").unwrap();
    run(&format!("debugfs -w -f {}", script.path().display()), &image);
    node.fill_pool(0);

    let words = ["is full", "data is kept", "stop the workload", headroom.to_str().unwrap()];
    volume.stage().refused(Code::ResourceExhausted, &words);
    node.assert_released();
    fs::remove_file(headroom).unwrap();
    assert_can_be_emptied(&node, &volume);
    volume.tear_down();
    crate::formatting::assert_sound("ext4", &image);
}

#[test]
fn a_pool_is_full_only_once_the_blocks_that_ext4_reserves_for_root_are_gone_too() {
    let node = Node::builder().pool(Pool::Ext4, 320 * MIB).stopped();
    let mount = kernel::mount_at(&node.pool_mount());
    run("umount", &mount.path);
    run("tune2fs -m 10", &mount.source);
    run(&format!("mount {}", mount.source.display()), &mount.path);
    node.start_agent();
    let volume = node.local().create("data", GIB, Access::Block).unwrap();
    volume.bring_up();
    let room = data::free_space(&node.pool_dir);
    run(&format!("fallocate --length {room}"), &mount.path.join("other"));

    volume.write(&data::noise(1, 8 * MIB));
    assert_eq!(reasons(&node, &volume), ["pool_nearly_full"]);
    node.fill_pool(0);
    assert_eq!(reasons(&node, &volume), ["pool_full", "pool_nearly_full"]);
}
