//! Snapshots, restores and clones: what they hold, and what they cost.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use blockagent_tests::csi::controller_client::ControllerClient;
use blockagent_tests::*;

pub fn node_with_pool(pool: Pool) -> Node {
    Node::builder().pool(pool, 2 * GIB).start()
}

pub fn volume_with_data(node: &Node, access: Access, bytes: &[u8]) -> Volume {
    let volume = node.local().create("origin", access.small_size(), access).unwrap();
    volume.bring_up();
    volume.write(bytes);
    volume
}

/// Restores the snapshot, and publishes the result.
pub fn restored(node: &Node, snapshot: &csi::Snapshot, access: Access) -> Volume {
    let id = &snapshot.snapshot_id;
    let volume = node.local().create_from(Source::Snapshot(id), &format!("from {id}"), 0, access);
    let volume = volume.unwrap();
    volume.bring_up();
    volume
}

for_each_pool!(a_snapshot_keeps_its_moment_and_outlives_its_source);
fn a_snapshot_keeps_its_moment_and_outlives_its_source(pool: Pool) {
    let node = node_with_pool(pool);
    for access in [Access::EXT4, Access::EXT3, Access::XFS, Access::Block] {
        let origin = volume_with_data(&node, access, b"before");
        let snapshot = origin.snapshot("moment").unwrap();
        assert!(snapshot.ready_to_use);
        assert_eq!(snapshot.size_bytes as u64, access.small_size());
        origin.write(b"after!");
        origin.tear_down();
        origin.delete().unwrap();
        assert_eq!(node.assert_unchanged_by(|| origin.snapshot("moment")).unwrap(), snapshot);

        let copy = restored(&node, &snapshot, access);
        for _ in 0..2 {
            node.local().delete_snapshot(&snapshot.snapshot_id).unwrap();
        }
        copy.assert_holds(b"before");
        copy.tear_down();
        copy.delete().unwrap();
        node.assert_clean();
    }
}

for_each_pool!(a_snapshot_of_a_mounted_filesystem_has_its_unsynced_writes);
fn a_snapshot_of_a_mounted_filesystem_has_its_unsynced_writes(pool: Pool) {
    for access in [Access::EXT4, Access::XFS] {
        let node = node_with_pool(pool);
        let (origin, unsynced) = (volume_with_data(&node, access, b""), data::noise(1, MIB));
        fs::write(origin.target.join("unsynced"), &unsynced).unwrap();
        let snapshot = origin.snapshot("moment").unwrap();
        assert!(!kernel::is_frozen(&origin.staging));
        let copy = restored(&node, &snapshot, access);
        assert!(fs::read(copy.target.join("unsynced")).unwrap() == unsynced);
    }
}

for_each_pool!(a_snapshot_or_clone_of_a_raw_volume_that_is_held_open_has_its_buffered_writes);
fn a_snapshot_or_clone_of_a_raw_volume_that_is_held_open_has_its_buffered_writes(pool: Pool) {
    let node = node_with_pool(pool);
    let origin = volume_with_data(&node, Access::Block, b"");
    let held = File::options().write(true).open(&origin.target).unwrap();

    held.write_all_at(b"buffered once", 0).unwrap();
    let snapshot = origin.snapshot("moment").unwrap();
    held.write_all_at(b"buffered again", 0).unwrap();
    let clone = node.local().create_from(Source::Volume(&origin.id), "clone", 0, Access::Block);
    let clone = clone.unwrap();

    restored(&node, &snapshot, Access::Block).assert_holds(b"buffered once");
    clone.bring_up();
    clone.assert_holds(b"buffered again");
}

for_each_pool!(an_xfs_clone_is_mounted_beside_its_origin_each_with_its_own_data);
fn an_xfs_clone_is_mounted_beside_its_origin_each_with_its_own_data(pool: Pool) {
    let node = node_with_pool(pool);
    let origin = volume_with_data(&node, Access::XFS, b"shared");
    let clone = node.local().create_from(Source::Volume(&origin.id), "clone", 0, Access::XFS);
    let clone = clone.unwrap();
    clone.bring_up();
    clone.assert_holds(b"shared");

    origin.write(b"origin");
    clone.write(b"clone!");
    for (volume, bytes) in [(origin, b"origin"), (clone, b"clone!")] {
        volume.tear_down();
        volume.bring_up();
        volume.assert_holds(bytes);
    }
}

for_each_pool!(a_restore_into_a_larger_volume_has_the_new_size);
fn a_restore_into_a_larger_volume_has_the_new_size(pool: Pool) {
    for access in [Access::EXT4, Access::XFS, Access::Block] {
        let node = node_with_pool(pool);
        let snapshot = volume_with_data(&node, access, b"small").snapshot("moment").unwrap();
        let source = Source::Snapshot(&snapshot.snapshot_id);
        let larger = node.local().create_from(source, "larger", GIB, access).unwrap();
        larger.bring_up();
        larger.assert_holds(b"small");
        assert!(larger.size_in_pod() > GIB * 8 / 10, "{access:?}: {}", larger.size_in_pod());
    }
}

for_each_pool!(a_snapshot_of_100_gib_that_holds_64_mib_takes_the_space_of_its_data_or_none);
fn a_snapshot_of_100_gib_that_holds_64_mib_takes_the_space_of_its_data_or_none(pool: Pool) {
    let node = Node::builder().pool(pool, 2 * GIB).set("pool.overcommit", 200.0).start();
    let origin = node.local().create("origin", 100 * GIB, Access::Block).unwrap();
    origin.bring_up();
    let pieces = (0..64).map(|piece| (piece * 1600 * MIB, data::noise(piece, MIB)));
    pieces.clone().for_each(|(offset, bytes)| data::write_at(&origin.target, offset, &bytes));
    let free_space = || {
        run("sync --file-system", &node.pool_dir);
        data::free_space(&node.pool_dir)
    };

    let before = free_space();
    let snapshot = origin.snapshot("moment").unwrap();
    let taken = before.saturating_sub(free_space());
    println!("the snapshot took {} KiB on {pool:?}", taken / KIB);
    let expected = if pool == Pool::Xfs { 0..MIB } else { 63 * MIB..66 * MIB };
    assert!(expected.contains(&taken), "{taken}");

    for id in [&origin.id, &snapshot.snapshot_id] {
        let cached = run("fincore --bytes --noheadings --output RES", &node.image(id));
        assert!(cached.trim().parse::<u64>().unwrap() < 8 * MIB, "{id} has {cached} bytes cached");
    }
    let copy = restored(&node, &snapshot, Access::Block);
    for (offset, bytes) in pieces {
        assert!(data::read_at(&copy.target, offset, MIB) == bytes, "at {offset}");
    }
}

#[test]
fn a_name_that_is_taken_or_a_source_that_does_not_fit_is_refused() {
    let node = Node::start();
    let csi = node.local();
    let create = |source, name, size| csi.create_from(source, name, size, Access::Block);
    let [a, b] = ["a", "b"].map(|name| csi.create(name, 32 * MIB, Access::Block).unwrap());
    let [of_a, of_b] = [&a, &b].map(|volume| volume.snapshot(&volume.id).unwrap().snapshot_id);
    create(Source::Snapshot(&of_a), "copy", 32 * MIB).unwrap();

    node.assert_unchanged_by(|| {
        for source in [Source::Snapshot(&of_b), Source::Volume(&a.id), Source::Empty] {
            create(source, "copy", 32 * MIB).refused(Code::AlreadyExists, &["source"]);
        }
        create(Source::Snapshot(&of_a), "copy", 64 * MIB).refused(Code::AlreadyExists, &["size"]);
        csi.create("a", 32 * MIB, Access::EXT4).refused(Code::AlreadyExists, &["access type"]);
        b.snapshot(&a.id).refused(Code::AlreadyExists, &["source"]);

        create(Source::Snapshot(&of_a), "new", 16 * MIB).refused(Code::OutOfRange, &["33554432"]);
        for source in [Source::Snapshot("gone"), Source::Volume("gone"), Source::Volume(&of_a)] {
            create(source, "new", 32 * MIB).refused(Code::NotFound, &[]);
        }
        csi.volume("gone", Access::Block).snapshot("new").refused(Code::NotFound, &["gone"]);
    });
}

#[test]
fn snapshots_are_listed_by_page_and_by_filter() {
    let node = Node::start();
    let csi = node.local();
    let volumes = ["a", "b"].map(|name| csi.create(name, MIB, Access::Block).unwrap());
    let mut all: Vec<_> =
        (0..5).map(|n| volumes[n % 2].snapshot(&n.to_string()).unwrap()).collect();
    all.sort_by(|a, b| a.snapshot_id.cmp(&b.snapshot_id));
    let list = |snapshot_id: &str, source: &str, max_entries, token: &str| {
        let request = csi::ListSnapshotsRequest {
            snapshot_id: snapshot_id.into(),
            source_volume_id: source.into(),
            max_entries,
            starting_token: token.into(),
            ..Default::default()
        };
        let reply = csi.socket.controller(request, ControllerClient::list_snapshots)?;
        let page: Vec<_> = reply.entries.into_iter().flat_map(|entry| entry.snapshot).collect();
        Ok::<_, Status>((page, reply.next_token))
    };
    let get = |id: &str| {
        let request = csi::GetSnapshotRequest { snapshot_id: id.into(), ..Default::default() };
        csi.socket.controller(request, ControllerClient::get_snapshot)
    };

    assert_eq!(list("", &volumes[1].id, 0, "").unwrap().0.len(), 2);
    assert_eq!(list(&all[3].snapshot_id, "", 0, "").unwrap().0, all[3..4]);
    assert_eq!(list("gone", "", 0, "").unwrap().0, []);
    list("", "", 0, "nonsense").refused(Code::Aborted, &["token"]);
    assert_eq!(get(&all[2].snapshot_id).unwrap().snapshot.as_ref(), Some(&all[2]));

    let (first, token) = list("", "", 3, "").unwrap();
    assert_eq!(first, all[..3]);
    // A deletion between two pages makes the second skip nothing.
    csi.delete_snapshot(&all[2].snapshot_id).unwrap();
    assert_eq!(list("", "", 3, &token).unwrap(), (all[3..].to_vec(), String::new()));
    get(&all[2].snapshot_id).refused(Code::NotFound, &[&all[2].snapshot_id]);
}

#[test]
fn a_copy_cannot_be_asked_to_have_another_filesystem() {
    let node = Node::start();
    let source = node.local().create("source", 32 * MIB, Access::EXT4).unwrap();
    let copy =
        |size| node.local().create_from(Source::Volume(&source.id), "copy", size, Access::XFS);
    // A source that was never used holds no filesystem yet.
    let blank = copy(32 * MIB).unwrap();
    assert_eq!(node.inspect(&blank.id).size_bytes, 300 * MIB);
    blank.delete().unwrap();
    source.stage().unwrap();
    copy(320 * MIB).refused(Code::InvalidArgument, &["ext4", "xfs"]);
}
