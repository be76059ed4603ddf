//! Space that a volume no longer uses comes back to the pool.

use std::fs;

use blockagent_tests::*;

const FREED: u64 = 100 * MIB;

/// A published volume that holds `data`, and has just deleted a large file.
fn emptied(node: &Node, source: Source, name: &str, access: Access) -> Volume {
    let volume = node.local().create_from(source, name, 320 * MIB, access).unwrap();
    volume.bring_up();
    volume.write(b"data");
    write_and_delete(&volume);
    volume
}

fn write_and_delete(volume: &Volume) {
    let (large, free) = (volume.target.join("large"), data::free_space(&volume.target));
    data::write_at(&large, 0, &data::noise(1, MIB).repeat((FREED / MIB) as usize));
    fs::remove_file(large).unwrap();
    // XFS frees a deleted file's blocks in the background.
    wait_until("the file to be freed", || data::free_space(&volume.target) + MIB > free);
}

/// With the 64 MiB of an XFS log, an image that is trimmed still takes less than what was freed.
fn is_trimmed(node: &Node, volume: &Volume) -> bool {
    data::allocated(&node.image(&volume.id)) < FREED
}

cases!(blockctl_trim_gives_back_what_a_volume_has_freed:
    ext4 = Access::EXT4, ext3 = Access::EXT3, xfs = Access::XFS);
fn blockctl_trim_gives_back_what_a_volume_has_freed(access: Access) {
    let node = Node::builder().set("trim.interval", "off").start();
    let volumes = ["one", "other"].map(|name| emptied(&node, Source::Empty, name, access));
    let reply = node.blockctl(&["--json", "trim", "one"]).json();
    assert_eq!((&reply["id"], &reply["changed"]), (&volumes[0].id.clone().into(), &true.into()));
    assert!(reply["freed_bytes"].as_u64().unwrap() > FREED - MIB, "{reply}");
    assert_eq!(volumes.each_ref().map(|it| is_trimmed(&node, it)), [true, false]);

    assert_mentions(&node.blockctl(&["trim"]).success(), &["Trimmed one", "Trimmed other"]);
    for volume in volumes {
        assert!(is_trimmed(&node, &volume));
        volume.tear_down();
        volume.bring_up();
        volume.assert_holds(b"data");
    }
}

cases!(an_unstage_trims_a_volume_that_has_much_to_give_back: ext4 = Access::EXT4, xfs = Access::XFS);
fn an_unstage_trims_a_volume_that_has_much_to_give_back(access: Access) {
    let node = Node::start();
    let volume = emptied(&node, Source::Empty, "data", access);
    volume.tear_down();
    assert!(is_trimmed(&node, &volume));

    volume.bring_up();
    volume.assert_holds(b"data");
    let trace = node.trace_agent("-e ioctl");
    volume.tear_down();
    let calls = trace.finish();
    assert!(calls.contains("LOOP_CLR_FD") && !calls.contains("FITRIM"), "{calls}");
}

cases!(space_that_is_counted_as_used_but_never_written_hides_no_gain:
    large_xfs = (Access::XFS, 100 * GIB, 0), fallocated = (Access::EXT4, 2 * GIB, 300 * MIB));
fn space_that_is_counted_as_used_but_never_written_hides_no_gain(
    (access, size, reserved): (Access, u64, u64),
) {
    let node = Node::builder().set("pool.overcommit", 10_000).start();
    let volume = node.local().create("data", size, access).unwrap();
    // Once with no earlier trim to compare with, and once with one.
    for name in ["first", "second"] {
        volume.bring_up();
        run(&format!("fallocate --length {}", reserved + 1), &volume.target.join(name));
        write_and_delete(&volume);
        let before = data::allocated(&node.image(&volume.id));
        volume.tear_down();
        assert!(data::allocated(&node.image(&volume.id)) < before - FREED / 10 * 9);
    }
}

#[test]
fn an_unstage_stops_a_slow_trim_and_survives_a_failed_one() {
    let node = Node::start();
    let volume = emptied(&node, Source::Empty, "data", Access::EXT4);
    let on_mount = format!("-P {} -e ioctl", volume.staging.display());
    // Its three parts would take three calls, and the first uses up the time.
    for fault in ["error=EIO", "delay_exit=2s"] {
        let trace = node.trace_agent(&format!("{on_mount} -e inject=ioctl:{fault}:when=1"));
        volume.tear_down();
        assert_eq!(trace.finish().matches("FITRIM").count(), 1);
        node.assert_released();
        volume.bring_up();
    }
}

#[test]
fn a_schedule_trims_sparse_filesystems_and_never_a_preallocated_or_raw_volume() {
    let node = Node::builder().set("trim.interval", "1s").start();
    let preallocated = emptied(&node, Source::Preallocated, "preallocated", Access::EXT4);
    let raw = node.local().create("raw", 320 * MIB, Access::Block).unwrap();
    raw.bring_up();
    // A filesystem with free space, which is its pod's own business.
    run("mkfs.ext4 -q -E nodiscard", &raw.target);
    data::write_at(&raw.target, 200 * MIB, &data::noise(1, 8 * MIB));
    let before = data::digest(&node.image(&raw.id));

    // By the second, a whole round has passed.
    for name in ["first", "second"] {
        let sparse = emptied(&node, Source::Empty, name, Access::EXT4);
        wait_until("the trim", || is_trimmed(&node, &sparse));
        sparse.assert_holds(b"data");
    }
    node.blockctl(&["trim", "preallocated"]).failure(&["preallocated"]);
    node.blockctl(&["trim", "raw"]).failure(&["raw block"]);
    assert_eq!(node.blockctl(&["--json", "trim"]).json().as_array().unwrap().len(), 2);
    [&preallocated, &raw].iter().for_each(|volume| volume.tear_down());
    assert!(data::allocated(&node.image(&preallocated.id)) >= 320 * MIB);
    assert_eq!(data::digest(&node.image(&raw.id)), before);
}

#[test]
fn a_pool_that_runs_low_trims_its_volumes_at_once() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).start();
    let volume = emptied(&node, Source::Empty, "data", Access::EXT4);
    assert!(!is_trimmed(&node, &volume));
    node.fill_pool(8 * MIB);
    wait_until("the trim", || is_trimmed(&node, &volume));
}

#[test]
fn a_low_pool_does_not_trim_a_limited_volume_again_and_again() {
    let node = Node::builder().pool(Pool::Ext4, 512 * MIB).start();
    let [limited, other] =
        ["limited", "other"].map(|it| emptied(&node, Source::Empty, it, Access::EXT4));
    node.blockctl(&["limit", "limited", "--write-iops", "1e6"]).success();
    node.set("pool.reserve", "480M");
    node.restart_agent();
    wait_until("the first trims", || is_trimmed(&node, &limited) && is_trimmed(&node, &other));

    write_and_delete(&limited);
    // By the second, a whole round has passed.
    for _ in 0..2 {
        write_and_delete(&other);
        wait_until("the other's trim", || is_trimmed(&node, &other));
    }
    assert!(!is_trimmed(&node, &limited));
}

#[test]
fn with_trimming_off_an_unstage_leaves_the_image_as_it_is() {
    let node = Node::builder().set("trim.interval", "off").start();
    let volume = emptied(&node, Source::Empty, "data", Access::EXT4);
    volume.tear_down();
    assert!(!is_trimmed(&node, &volume));
    node.blockctl(&["trim", "data"]).failure(&["not mounted"]);
}

#[test]
fn a_filesystem_with_errors_is_never_trimmed() {
    let node = Node::start();
    let volume = node.local().create("data", 320 * MIB, Access::EXT4).unwrap();
    volume.with_flags(&["errors=continue"]).stage().unwrap();
    crate::health::trigger_an_error(&volume);
    node.blockctl(&["trim", "data"]).failure(&["recorded errors"]);
    node.blockctl(&["trim"]).failure(&["recorded errors", "1 of the volumes"]);
}
