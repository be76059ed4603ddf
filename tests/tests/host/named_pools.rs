//! Several pools on one node, and the choice of a sector size.

use std::fs;
use std::path::PathBuf;

use blockagent_tests::*;

/// A node with the pool `bulk` beside its default one. Also returns that pool's folder.
fn node_with_two_pools() -> (Node, PathBuf) {
    let node = Node::builder().pool(Pool::Xfs, 400 * MIB).set("pool.overcommit", 1).stopped();
    let dir = node.scratch.join("bulk");
    node.set("pools.Bulk.dir", dir.to_str().unwrap());
    node.set("pools.Bulk.reserve", "2M");
    node.start_agent();
    (node, dir)
}

fn class(node: &Node, pool: &str) -> Csi {
    node.local().with_parameter("pool", pool)
}

fn pool_of(node: &Node, volume: &Volume) -> String {
    node.inspect(&volume.id).pool.unwrap().pool_name
}

#[test]
fn a_class_chooses_its_pool_and_capacity_answers_for_that_pool() {
    let (node, dir) = node_with_two_pools();
    let room = node.local().capacity(Source::Empty).unwrap();
    assert_eq!(class(&node, "default").capacity(Source::Empty).unwrap(), room);
    assert!(class(&node, " BULK").capacity(Source::Empty).unwrap() > GIB);

    let volume = class(&node, "bulk").create("data", GIB, Access::Block).unwrap();
    assert!(dir.join(&volume.id).join("image").exists());
    assert_eq!(node.local().capacity(Source::Empty).unwrap(), room);
    node.local().create("data", GIB, Access::Block).refused(Code::AlreadyExists, &["pool"]);
    let metrics = node.metrics();
    let count = |pool| metrics.value("blockagent_pool_volumes", &[("pool", pool)]);
    assert_eq!([count("default"), count("bulk")], [Some(0.0), Some(1.0)]);
    assert_eq!(
        metrics.value("blockagent_pool_reserve_bytes", &[("pool", "bulk")]),
        Some(2.0 * MIB as f64)
    );

    let lacking = class(&node, "fast");
    assert_eq!(lacking.capacity(Source::Empty).unwrap(), 0);
    lacking
        .create("other", MIB, Access::Block)
        .refused(Code::ResourceExhausted, &["\"fast\"", "default, bulk"]);
    node.restart_agent();
    retry(|| volume.delete()).unwrap();
    assert!(!dir.join(&volume.id).exists());
}

#[test]
fn a_copy_goes_to_the_pool_that_is_asked_for_and_a_snapshot_stays_with_its_source() {
    let (node, dir) = node_with_two_pools();
    let (origin, noise) = (
        class(&node, "bulk").create("origin", 32 * MIB, Access::EXT4).unwrap(),
        data::noise(1, MIB),
    );
    origin.bring_up();
    origin.write(&noise);
    let snapshot = origin.snapshot("moment").unwrap().snapshot_id;
    assert!(dir.join(&snapshot).exists());

    let restored =
        node.local().create_from(Source::Snapshot(&snapshot), "restored", 0, Access::EXT4).unwrap();
    let back = class(&node, "bulk")
        .create_from(Source::Volume(&restored.id), "back", 0, Access::EXT4)
        .unwrap();
    // Unlike a StorageClass, blockctl keeps a copy beside its source unless it is told otherwise.
    node.blockctl(&["clone", "origin", "beside"]).success();
    node.blockctl(&["restore", "moment", "moved", "--pool", "default"]).success();
    let [beside, moved] =
        ["beside", "moved"].map(|it| node.local().volume(&Node::id_of("pool", it), Access::EXT4));
    for (copy, pool) in
        [(restored, "default"), (back, "bulk"), (beside, "bulk"), (moved, "default")]
    {
        assert_eq!(pool_of(&node, &copy), pool);
        copy.bring_up();
        copy.assert_holds(&noise);
        copy.tear_down();
    }
}

#[test]
fn a_pool_that_is_absent_affects_its_own_volumes_alone_and_none_of_them_is_called_missing() {
    let (node, dir) = node_with_two_pools();
    let idle = class(&node, "bulk").create("idle", MIB, Access::Block).unwrap();
    let mounted = class(&node, "bulk").create("mounted", 32 * MIB, Access::EXT4).unwrap();
    mounted.bring_up();
    let aside = node.scratch.join("aside");
    fs::rename(&dir, &aside).unwrap();
    // The next agent has never seen what the pool holds.
    node.restart_agent();

    let absent = [dir.to_str().unwrap(), "accept-pool bulk"];
    retry(|| node.local().probe()).unwrap();
    idle.delete().refused(Code::Unavailable, &absent);
    idle.stage().refused(Code::Unavailable, &absent);
    idle.snapshot("moment").refused(Code::Unavailable, &absent);
    node.local().volumes().refused(Code::Unavailable, &absent);
    assert_eq!(class(&node, "bulk").capacity(Source::Empty).unwrap(), 0);
    mounted.tear_down();
    assert_eq!(node.loops().len(), 0);

    let other = node.local().create("other", 32 * MIB, Access::EXT4).unwrap();
    other.bring_up();
    node.blockctl(&["snapshot", "other", "monday"]).success();
    node.blockctl(&["delete", "monday"]).success();
    other.tear_down();
    other.delete().unwrap();
    node.blockctl(&["doctor"]).failure(&["pool bulk: status"]);
    assert_mentions(
        &node.blockctl(&["pools"]).success(),
        &["unavailable", "the folder is missing"],
    );

    fs::rename(&aside, &dir).unwrap();
    idle.delete().unwrap();
    assert!(!dir.join(&idle.id).exists());
}

#[test]
fn a_volume_that_two_pools_have_is_refused_and_can_still_be_torn_down() {
    let (node, dir) = node_with_two_pools();
    let volume = class(&node, "bulk").create("data", MIB, Access::Block).unwrap();
    volume.bring_up();
    run(&format!("cp -a {}", dir.join(&volume.id).display()), &node.pool_dir);
    node.restart_agent();

    retry(|| volume.unpublish()).unwrap();
    volume.unstage().unwrap();
    assert_eq!(node.loops().len(), 0);
    volume.stage().refused(Code::FailedPrecondition, &["default and bulk"]);
    volume.delete().refused(Code::FailedPrecondition, &["default and bulk"]);
    assert_eq!(node.inspect(&volume.id).problems[0].reason, "in_two_pools");
}

#[test]
fn blockctl_shows_pools_and_claims_and_takes_a_claim_for_its_volume() {
    let (node, dir) = node_with_two_pools();
    let mut request = Csi::create_request(Source::Empty, "pvc-1", 32 * MIB, Access::EXT4);
    let claim = [("namespace", "shop"), ("name", "db")];
    request
        .parameters
        .extend(claim.map(|(key, it)| (format!("csi.storage.k8s.io/pvc/{key}"), it.into())));
    let id = class(&node, "bulk").create_with(request).unwrap().volume_id;
    node.local().volume(&id, Access::EXT4).bring_up();

    let listing = node.blockctl(&["volumes"]).success();
    let column =
        |heading| listing.lines().nth(1).unwrap()[listing.find(heading).unwrap()..].to_owned();
    assert!(
        column("POOL").starts_with("bulk ") && column("CLAIM").starts_with("shop/db "),
        "{listing}"
    );
    assert!(column("ALLOCATED").starts_with(char::is_numeric), "{listing}");
    assert_eq!(node.blockctl(&["volumes", "shop/db", "--json"]).json()["pool"]["name"], "bulk");
    node.blockctl(&["grow", "shop/db", "32M"]).success();
    node.blockctl(&["snapshot", "shop/db", "monday"]).success();
    assert_eq!(node.blockctl(&["snapshots", "shop/db", "--json"]).json()[0]["pool"], "bulk");
    let top = node.blockctl(&["top", "--count=1", "--interval=0.1"]).success();
    assert!(top.lines().nth(1).unwrap().ends_with("shop/db"), "{top}");

    let pools = node.blockctl(&["pools", "--json"]).json();
    assert_eq!(
        [&pools[0]["name"], &pools[1]["name"], &pools[1]["dir"]],
        ["default", "bulk", dir.to_str().unwrap()]
    );
    assert_eq!(node.blockctl(&["pool", "bulk", "--json"]).json()["volume_count"], 1);
    assert_eq!(node.blockctl(&["pool", "--json"]).json()["volume_count"], 0);
    node.blockctl(&["pool", "fast"]).failure(&["no pool named \"fast\"", "default, bulk"]);
    node.blockctl(&["create", "new", "--pool", "fast"]).failure(&["no pool named"]);
}

#[test]
fn a_raw_volume_has_small_sectors_unless_asked_otherwise_and_its_copies_keep_its_size() {
    let node = Node::builder().pool(Pool::Xfs, 400 * MIB).start();
    let sized = |size| node.local().with_parameter("sectorSize", size);
    let sector_size = |volume: &Volume| {
        volume.stage().unwrap();
        let device = node.inspect(&volume.id).staging.unwrap().device;
        run("blockdev --getss", device.as_ref()).trim().parse::<u32>().unwrap()
    };
    let raw = node.local().create("raw", 8 * MIB, Access::Block).unwrap();
    raw.bring_up();
    let image = node.scratch.join("vm.img");
    fs::File::create(&image).unwrap().set_len(8 * MIB).unwrap();
    let copy = "echo label: gpt | sfdisk -q $0 && dd if=$0 of=$1 bs=512 count=64 oflag=direct";
    Output::of(process::command("sh").args(["-c", copy]).args([&image, &raw.target])).success();
    let clone =
        node.local().create_from(Source::Volume(&raw.id), "clone", 0, Access::Block).unwrap();
    clone.bring_up();
    for volume in [&raw, &clone] {
        assert_mentions(&run("sfdisk --dump", &volume.target), &["label: gpt", "sector-size: 512"]);
    }

    let large = sized("4Ki").create("large", MIB, Access::Block).unwrap();
    let large_clone =
        node.local().create_from(Source::Volume(&large.id), "copy", 0, Access::Block).unwrap();
    let filesystem = node.local().create("filesystem", 32 * MIB, Access::EXT4).unwrap();
    node.blockctl(&["create", "small", "--size=32M", "--sector-size=512"]).success();
    let small = node.local().volume(&Node::id_of("pool", "small"), Access::EXT4);
    assert_eq!(
        [&large, &large_clone, &filesystem, &small].map(sector_size),
        [4096, 4096, 4096, 512]
    );

    let unlike = sized("512").create_from(Source::Volume(&large.id), "unlike", 0, Access::Block);
    unlike.refused(Code::InvalidArgument, &["sectors of 4096"]);
    sized("512").create("large", MIB, Access::Block).refused(Code::AlreadyExists, &["sector size"]);
    for bad in ["1024", "", "large", "-512"] {
        sized(bad)
            .create("bad", MIB, Access::Block)
            .refused(Code::InvalidArgument, &["sectorSize", "4096"]);
    }
}
