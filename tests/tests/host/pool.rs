//! The pool's accounts, its images' allocation and sector size, and damage to one of its volumes.

use std::fs;

use blockagent_tests::csi::controller_client::ControllerClient;
use blockagent_tests::*;

use crate::snapshots::{node_with_pool, restored, volume_with_data};

pub fn pool_status(node: &Node) -> api::GetPoolStatusResponse {
    node.api.agent(api::GetPoolStatusRequest::default(), AgentClient::get_pool_status).unwrap()
}

for_each_pool!(the_capacity_is_exactly_what_the_overcommit_limit_lets_be_created);
fn the_capacity_is_exactly_what_the_overcommit_limit_lets_be_created(pool: Pool) {
    let builder = Node::builder().pool(pool, GIB);
    let node = builder.set("pool.reserve", "100M").set("pool.overcommit", 3.0).start();
    let (csi, status) = (node.local(), pool_status(&node));
    assert_eq!((status.reserve_bytes, status.reflink), (100 * MIB, pool == Pool::Xfs));
    let limit = 3 * (status.total_bytes - 100 * MIB);
    assert!((2 * GIB..=limit).contains(&csi.capacity(Source::Empty).unwrap()));

    let first = csi.create("first", GIB, Access::Block).unwrap();
    let room = csi.capacity(Source::Empty).unwrap();
    assert!((limit - GIB - MIB..=limit - GIB).contains(&room), "{room} of {limit}");
    let too_large = csi.create("rest", room + 1, Access::Block);
    too_large.refused(Code::ResourceExhausted, &["overcommit"]);
    csi.create("rest", room, Access::Block).unwrap();
    assert_eq!(csi.capacity(Source::Empty).unwrap(), 0);

    node.restart_agent();
    assert_eq!(csi.capacity(Source::Empty).unwrap(), 0);
    first.delete().unwrap();
    assert_eq!(csi.capacity(Source::Empty).unwrap(), GIB);
}

for_each_pool!(with_no_overcommit_every_volume_can_be_filled_beside_other_peoples_files);
fn with_no_overcommit_every_volume_can_be_filled_beside_other_peoples_files(pool: Pool) {
    let builder = Node::builder().pool(pool, 400 * MIB).set("pool.overcommit", 1);
    let node = builder.set("pool.reserve", "5%").start();
    node.fill_pool(100 * MIB);
    let (csi, mut volumes) = (node.local(), Vec::new());
    while csi.capacity(Source::Empty).unwrap() >= 32 * MIB {
        volumes.push(csi.create(&volumes.len().to_string(), 32 * MIB, Access::Block).unwrap());
    }
    csi.create("more", 32 * MIB, Access::Block).refused(Code::ResourceExhausted, &["pool"]);
    assert_eq!(volumes.len(), 2);

    let room = csi.capacity(Source::Empty).unwrap();
    for volume in &volumes {
        volume.bring_up();
        volume.write(&data::noise(1, 32 * MIB));
    }
    // What was promised is not charged again when it is written.
    assert!(csi.capacity(Source::Empty).unwrap().abs_diff(room) <= MIB);
}

for_each_pool!(preallocation_never_takes_the_reserve);
fn preallocation_never_takes_the_reserve(pool: Pool) {
    let node = Node::builder().pool(pool, GIB).set("pool.reserve", "25%").start();
    let (csi, reserve) = (node.local(), pool_status(&node).reserve_bytes);
    assert!((220 * MIB..=256 * MIB).contains(&reserve), "{reserve}");
    let room = csi.capacity(Source::Preallocated).unwrap();
    let create = |size| csi.create_from(Source::Preallocated, "all", size, Access::Block);

    create(room + MIB).refused(Code::ResourceExhausted, &["reserve"]);
    node.assert_clean();
    create(room).unwrap();
    assert!((reserve..reserve + 5 * MIB).contains(&data::free_space(&node.pool_dir)));
}

#[test]
fn concurrent_creates_never_pass_the_limit_together() {
    let node = Node::builder().pool(Pool::Ext4, GIB).set("pool.overcommit", 1.0).start();
    let csi = node.local();
    let created = std::thread::scope(|scope| {
        let create =
            |n: u32| scope.spawn(move || csi.create(&n.to_string(), 300 * MIB, Access::XFS));
        let calls: Vec<_> = (0..8).map(create).collect();
        calls.into_iter().filter_map(|call| call.join().unwrap().ok()).count()
    });
    assert_eq!((created, node.pool_entries().len()), (3, 3));
}

#[test]
fn a_snapshot_counts_against_the_pool_and_never_takes_the_reserve() {
    let node = Node::builder().pool(Pool::Ext4, 128 * MIB).set("pool.reserve", "50M").start();
    let origin = volume_with_data(&node, Access::Block, &data::noise(1, 24 * MIB));
    origin.snapshot("first").unwrap();
    assert!((56 * MIB..57 * MIB).contains(&pool_status(&node).provisioned_bytes));
    origin.snapshot("second").refused(Code::ResourceExhausted, &["reserve"]);
    assert_eq!(node.pool_entries().len(), 2);
}

#[test]
fn sizes_default_to_1_gib_and_round_up_to_a_mib_within_the_limit() {
    let node = Node::start();
    let create = |required: u64, limit: u64| {
        let mut request = Csi::create_request(Source::Empty, "data", required, Access::Block);
        request.capacity_range.as_mut().unwrap().limit_bytes = limit as i64;
        let created = node.local().create_with(request)?;
        assert_eq!(data::allocated(&node.image(&created.volume_id)), 0);
        node.local().volume(&created.volume_id, Access::Block).delete()?;
        Ok::<_, Status>(created.capacity_bytes as u64)
    };
    assert_eq!(create(0, 0).unwrap(), GIB);
    assert_eq!(create(0, 10 * MIB + 1).unwrap(), 10 * MIB);
    assert_eq!(create(5 * MIB + 1, 0).unwrap(), 6 * MIB);
    create(5 * MIB + 1, 5 * MIB + 2).refused(Code::OutOfRange, &["limit"]);
    create(i64::MAX as u64, 0).unwrap_err();
    node.assert_clean();
}

#[test]
fn volumes_are_listed_by_page() {
    let node = Node::start();
    let csi = node.local();
    let mut ids = ["a", "b", "c"].map(|name| csi.create(name, MIB, Access::Block).unwrap().id);
    ids.sort();
    let list = |token: &str| {
        let request = csi::ListVolumesRequest { max_entries: 2, starting_token: token.into() };
        let reply = csi.socket.controller(request, ControllerClient::list_volumes)?;
        let page = reply.entries.into_iter().map(|entry| entry.volume.unwrap().volume_id);
        Ok::<_, Status>((page.collect::<Vec<_>>(), reply.next_token))
    };
    let (first, token) = list("").unwrap();
    assert_eq!(first, ids[..2]);
    assert_eq!(list(&token).unwrap(), (ids[2..].to_vec(), String::new()));
    list("nonsense").refused(Code::Aborted, &["token"]);
}

for_each_pool!(a_preallocated_volume_stays_allocated_through_mkfs_fstrim_and_growth);
fn a_preallocated_volume_stays_allocated_through_mkfs_fstrim_and_growth(pool: Pool) {
    let node = node_with_pool(pool);
    for access in [Access::EXT4, Access::XFS] {
        let size = access.small_size();
        let volume = node.local().create_from(Source::Preallocated, "data", size, access).unwrap();
        let image = node.image(&volume.id);
        volume.bring_up();
        drop(process::try_run("fstrim", &volume.target));
        assert!(data::allocated(&image) >= size, "{access:?}: {}", data::allocated(&image));

        volume.controller_expand(2 * size).unwrap();
        volume.tear_down();
        volume.bring_up();
        volume.tear_down();
        assert!(data::allocated(&image) >= 2 * size, "{access:?}: {}", data::allocated(&image));
        volume.delete().unwrap();
    }

    // The next volume may get the same loop number, and must still be able to give space back.
    let sparse = volume_with_data(&node, Access::Block, &data::noise(1, 8 * MIB));
    run("blkdiscard", &sparse.target);
    assert!(data::allocated(&node.image(&sparse.id)) < MIB);
}

cases!(the_sector_size_is_fixed_at_creation_and_inherited_and_the_io_mode_is_shown:
    ext4_pool = (Pool::Ext4, 512), xfs_pool = (Pool::Xfs, 512),
    ext4_pool_4kn = (Pool::Ext4, 4096), xfs_pool_4kn = (Pool::Xfs, 4096));
fn the_sector_size_is_fixed_at_creation_and_inherited_and_the_io_mode_is_shown(case: (Pool, u32)) {
    let node = Node::builder().pool(case.0, 2 * GIB).pool_sector_size(case.1).start();
    let attached_as = |volume: &Volume| {
        let device = kernel::mount_at(&volume.staging).source;
        let read = |name| kernel::attribute(&device, name).unwrap().parse::<u32>().unwrap();
        let shown = node.inspect(&volume.id);
        assert_eq!(shown.pool.unwrap().sector_size, read("queue/logical_block_size"));
        assert_eq!(shown.staging.unwrap().direct_io, read("loop/dio") == 1);
        (read("queue/logical_block_size"), read("loop/dio") == 1)
    };
    let origin = volume_with_data(&node, Access::XFS, b"data");
    let (sector_size, direct_io) = attached_as(&origin);
    assert!(direct_io);

    let copy = restored(&node, &origin.snapshot("moment").unwrap(), Access::XFS);
    origin.tear_down();
    origin.bring_up();
    for volume in [origin, copy] {
        assert_eq!(attached_as(&volume).0, sector_size);
        volume.assert_holds(b"data");
    }
}

for_each_pool!(a_missing_image_or_a_corrupt_record_fails_that_volume_alone);
fn a_missing_image_or_a_corrupt_record_fails_that_volume_alone(pool: Pool) {
    let node = node_with_pool(pool);
    let create = |name| node.local().create(name, 32 * MIB, Access::EXT4);
    let [lost, corrupt, sound] = ["lost", "corrupt", "sound"].map(|name| create(name).unwrap());
    let record = node.image(&corrupt.id).with_file_name("record.json");
    node.stop_agent();
    fs::remove_file(node.image(&lost.id)).unwrap();
    fs::write(&record, "{\"vers").unwrap();
    node.start_agent();

    for (volume, name, cause) in [(&lost, "lost", "image"), (&corrupt, "corrupt", "record.json")] {
        node.assert_unchanged_by(|| {
            volume.stage().refused(Code::FailedPrecondition, &[&volume.id, cause]);
            volume.snapshot("moment").refused(Code::FailedPrecondition, &[cause]);
            volume.controller_expand(GIB).refused(Code::FailedPrecondition, &[cause]);
            create(name).refused(Code::FailedPrecondition, &[cause]);
        });
        volume.tear_down();
    }
    assert_eq!(node.local().volumes().unwrap().len(), 3);
    node.local().capacity(Source::Empty).unwrap();
    sound.bring_up();
    lost.delete().unwrap();
}

for_each_pool!(a_pool_with_no_byte_free_can_still_be_read_and_emptied);
fn a_pool_with_no_byte_free_can_still_be_read_and_emptied(pool: Pool) {
    let node = Node::builder().pool(pool, 320 * MIB).start();
    let volume = volume_with_data(&node, Access::Block, &data::noise(1, 8 * MIB));
    let snapshot = volume.snapshot("moment").unwrap();
    volume.tear_down();
    node.fill_pool(0);
    node.restart_agent();

    assert_eq!(node.local().capacity(Source::Empty).unwrap(), 0);
    node.local().create("new", MIB, Access::Block).refused(Code::ResourceExhausted, &["full"]);
    volume.bring_up();
    volume.assert_holds(&data::noise(1, 8 * MIB));
    volume.tear_down();
    node.local().delete_snapshot(&snapshot.snapshot_id).unwrap();
    volume.delete().unwrap();
    node.assert_clean();
    // XFS frees a deleted file's blocks in the background.
    wait_until("room for a volume", || node.local().capacity(Source::Preallocated).unwrap() > 0);
    node.local().create("new", MIB, Access::Block).unwrap();
}
