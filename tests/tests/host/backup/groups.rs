//! Snapshots of several volumes at one instant.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use super::*;
use crate::interrupted_copies::{CopyPause, one_pass_node};
use crate::snapshots::node_with_pool;

/// `data` and `wal`, published, each with the number 0 as its data.
pub fn pair(node: &Node, access: [Access; 2]) -> [Volume; 2] {
    [("data", access[0]), ("wal", access[1])].map(|(name, access)| {
        let volume = node.local().create(name, access.small_size(), access).unwrap();
        volume.bring_up();
        volume.write(&[0; 8]);
        volume
    })
}

/// The number in the volume's snapshot of that group.
pub fn restored_number(node: &Node, snapshot: &str, access: Access) -> u64 {
    let id = Node::id_of("snap", snapshot);
    let copy = node.local().create_from(Source::Snapshot(&id), "copy", 0, access).unwrap();
    copy.bring_up();
    let bytes = data::read_at(&copy.data_path(), 0, 8);
    copy.tear_down();
    copy.delete().unwrap();
    u64::from_le_bytes(bytes.try_into().unwrap())
}

/// Writes each number to the first volume and then to the second, for as long as `work` runs.
fn while_writing(volumes: &[Volume; 2], work: impl FnOnce(&dyn Fn())) {
    let (count, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let files =
        volumes.each_ref().map(|it| File::options().write(true).open(it.data_path()).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let number = count.fetch_add(1, SeqCst) + 1;
                files.iter().for_each(|file| file.write_all_at(&number.to_le_bytes(), 0).unwrap());
            }
        });
        let await_writes = || {
            let before = count.load(SeqCst);
            wait_until("the writer to go on", || count.load(SeqCst) > before + 2);
        };
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&await_writes)));
        is_done.store(true, SeqCst);
        result.unwrap();
    });
}

cases!(a_group_never_has_a_later_write_without_the_earlier_one:
    copied = (Pool::Ext4, [Access::EXT4; 2]), cloned = (Pool::Xfs, [Access::XFS, Access::EXT4]),
    one_raw = (Pool::Xfs, [Access::Block, Access::EXT4]));
fn a_group_never_has_a_later_write_without_the_earlier_one((pool, access): (Pool, [Access; 2])) {
    let node = Node::builder().pool(pool, 4 * GIB).start();
    let volumes = pair(&node, access);
    let mut last = 0;
    while_writing(&volumes, |await_writes| {
        for (round, order) in ["data,wal", "wal,data"].repeat(3).into_iter().enumerate() {
            await_writes();
            node.blockctl(&["snapshot", order, &round.to_string()]).success();
            let first = restored_number(&node, &format!("{round}-data"), access[0]);
            let second = restored_number(&node, &format!("{round}-wal"), access[1]);
            assert!(
                (second..=second + 1).contains(&first) && second > last,
                "{first} and {second}"
            );
            last = second;
        }
    });
}

for_each_pool!(raw_volumes_that_are_both_written_to_during_the_copy_are_refused);
fn raw_volumes_that_are_both_written_to_during_the_copy_are_refused(pool: Pool) {
    let node = one_pass_node(pool).start();
    let volumes = pair(&node, [Access::Block; 2]);
    let write_both = || {
        for volume in &volumes {
            // Not synced, and so seen only by a flush.
            File::options()
                .write(true)
                .open(&volume.target)
                .unwrap()
                .write_all_at(&[1], 0)
                .unwrap();
        }
    };
    let _held_by_kubelet = volumes.each_ref().map(|it| File::open(&it.target).unwrap());
    volumes[1].write(&[0, 0, 0, 0, 0, 0, 0, 0, 1]);
    CopyPause::at(
        &node,
        (if pool == Pool::Xfs { "ioctl" } else { "pwrite64" }, 1),
        "snap",
        "x-wal",
    )
    .during(|| node.blockctl(&["snapshot", "data,wal", "x"]), write_both)
    .failure(&["written to"]);
    assert_eq!(node.pool_entries().len(), 2);
    node.blockctl(&["snapshot", "data,wal", "x"]).success();
    assert_eq!(["x-data", "x-wal"].map(|it| restored_number(&node, it, Access::Block)), [1, 1]);
}

cases!(a_live_group_has_the_cached_writes_that_were_made_during_its_copy:
    raw = Access::Block, beside_a_filesystem = Access::EXT4);
fn a_live_group_has_the_cached_writes_that_were_made_during_its_copy(first: Access) {
    let node = node_with_pool(Pool::Ext4);
    let volumes = pair(&node, [first, Access::Block]);
    let held =
        volumes.each_ref().map(|it| File::options().write(true).open(it.data_path()).unwrap());
    volumes[1].write(&[0, 0, 0, 0, 0, 0, 0, 0, 1]);
    let write_both = || held.iter().for_each(|file| file.write_all_at(&[1], 0).unwrap());
    CopyPause::at(&node, ("pwrite64", 1), "snap", "x-wal")
        .during(|| node.blockctl(&["snapshot", "data,wal", "x"]), write_both)
        .success();
    assert_mentions(&node.agent_log(), &["copied live"]);
    let found = [("x-data", first), ("x-wal", Access::Block)];
    assert_eq!(found.map(|(name, access)| restored_number(&node, name, access)), [1, 1]);
}

#[test]
fn a_group_that_outlasts_the_freezes_bound_is_all_thawed_and_discarded() {
    let node = one_pass_node(Pool::Ext4).set("pool.freeze_seconds", 5).start();
    let volumes = pair(&node, [Access::EXT4; 2]);
    let take = || node.blockctl(&["snapshot", "data,wal", "x"]);
    CopyPause::at(&node, ("pwrite64", 1), "snap", "x-data")
        .during(take, || volumes.iter().for_each(|volume| volume.write(b"the pod goes on")))
        .failure(&["frozen", "freeze_seconds"]);
    take().failure(&["not frozen again"]);
    assert_eq!(node.pool_entries().len(), 2);
}

#[test]
fn a_group_is_taken_whole_or_not_at_all_and_never_added_to() {
    let node = Node::builder().stopped();
    node.set("pools.bulk.dir", node.scratch.join("bulk").to_str().unwrap());
    node.set("pools.bulk.reserve", "1M");
    node.start_agent();
    let script =
        "blockctl create data --size 1M --block; blockctl create wal --size 1M --block --pool bulk
        blockctl create a,b --size 1M --block; blockctl snapshot wal taken-wal";
    sh(&node, script).success();
    let cases = [
        ("data,wal taken", "exists already"),
        ("data,nothing x", "nothing"),
        ("data,data x", "twice"),
        ("data, x", "no volume"),
        ("data,wal ''", "empty"),
        ("data,wal $(printf %0126d)", "Shorten"),
    ];
    for (arguments, words) in cases {
        node.assert_unchanged_by(|| {
            sh(&node, &format!("blockctl snapshot {arguments}")).failure(&[words])
        });
    }
    assert_eq!(sh(&node, "blockctl snapshot a,b single --json").json()["name"], "single");

    let take = || sh(&node, "blockctl snapshot 'data, wal' x --json");
    let (first, second) = (take().json(), take().json());
    assert_eq!([&first["changed"], &second["changed"]], [true, false]);
    assert_eq!([&first["snapshots"][1]["name"], &first["snapshots"][1]["pool"]], ["x-wal", "bulk"]);
    sh(&node, "blockctl delete x-wal").success();
    take().failure(&["exists already"]);
    sh(&node, "blockctl snapshot wal x-wal").success();
    take().failure(&["exists already"]);
}

#[test]
fn what_a_killed_agent_left_of_a_group_goes_as_soon_as_each_pool_is_available() {
    let node = Node::builder()
        .pool(Pool::Ext4, 200 * MIB)
        .env("BLOCKAGENT_SHORTEN_TO_SECONDS", "1")
        .stopped();
    let (log, crash_at, bulk) =
        ["crash.log", "crash.at", "bulk"].map(|it| node.scratch.join(it)).into();
    node.set("pools.bulk.dir", bulk.to_str().unwrap());
    node.set("pools.bulk.reserve", "1M");
    node.set_env("BLOCKAGENT_CRASH_LOG", log.to_str());
    node.set_env("BLOCKAGENT_CRASH_AT", crash_at.to_str());
    std::fs::write(crash_at, "group.committed 1").unwrap();
    node.start_agent();
    sh(
        &node,
        "blockctl create data --size 1M --block; blockctl create wal --size 1M --block --pool bulk",
    )
    .success();
    sh(&node, "blockctl snapshot data,wal x").failure(&["cannot reach"]);
    let in_bulk = bulk.join(Node::id_of("snap", "x-wal"));
    assert!(in_bulk.exists() && snapshot_image(&node, "x-data").exists());
    node.without_pool(|| {
        node.restart_agent();
        assert!(!in_bulk.exists());
    });
    wait_until("the record to go", || {
        data::tree(&node.state_dir.join("unfinished-groups")).is_empty()
    });
    assert_eq!(node.local().snapshots().unwrap(), []);
}
