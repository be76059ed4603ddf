//! A pool on btrfs, whose images need NOCOW. The guest shows what Linux 6.1 does without it.

use std::fs::{self, File};
use std::path::Path;

use blockagent_tests::*;
use rustix::fs::{FallocateFlags, IFlags, fallocate, ioctl_getflags};

use crate::snapshots::{node_with_pool, restored, volume_with_data};

fn has_nocow(image: &Path) -> bool {
    ioctl_getflags(File::open(image).unwrap()).unwrap().contains(IFlags::NOCOW)
}

fn uses_direct_io(node: &Node, volume: &Volume) -> bool {
    node.inspect(&volume.id).staging.unwrap().direct_io
}

/// Replaces an image with one as the first release made it.
fn take_nocow_away(image: &Path, preallocated: bool) {
    let (bytes, plain) = (fs::read(image).unwrap(), image.with_file_name("plain"));
    let file = File::create(&plain).unwrap();
    if preallocated {
        fallocate(&file, FallocateFlags::empty(), 0, bytes.len() as u64).unwrap();
    }
    data::write_at(&plain, 0, &bytes);
    fs::rename(plain, image).unwrap();
    assert!(!has_nocow(image));
}

cases!(new_images_have_nocow_and_share_blocks_with_their_copies: plain = "-c", compressed = "+c");
fn new_images_have_nocow_and_share_blocks_with_their_copies(attribute: &str) {
    let node = node_with_pool(Pool::Btrfs);
    run(&format!("chattr {attribute}"), &node.pool_dir);
    let origin = volume_with_data(&node, Access::EXT4, b"data");
    let trace = node.trace_agent("-e ioctl");
    let snapshot = origin.snapshot("moment").unwrap();
    let copy = restored(&node, &snapshot, Access::EXT4);
    assert_eq!(trace.finish().matches("FICLONE").count(), 2);
    copy.assert_holds(b"data");
    assert!(
        [&origin.id, &snapshot.snapshot_id, &copy.id].iter().all(|id| has_nocow(&node.image(id)))
    );
    assert!(uses_direct_io(&node, &origin) && uses_direct_io(&node, &copy));
}

#[test]
fn an_image_without_nocow_is_never_written_with_direct_io_and_can_still_be_cloned() {
    let node = node_with_pool(Pool::Btrfs);
    let origin = volume_with_data(&node, Access::EXT4, b"data");
    origin.tear_down();
    take_nocow_away(&node.image(&origin.id), false);
    // Its copies must not inherit NOCOW from the folder either, or the clone would fail.
    run("chattr +C", &node.pool_dir);
    origin.bring_up();
    let copy = restored(&node, &origin.snapshot("moment").unwrap(), Access::EXT4);
    copy.assert_holds(b"data");
    assert!(!uses_direct_io(&node, &origin) && !uses_direct_io(&node, &copy));

    // As the first release left it mounted.
    node.stop_agent();
    let device = kernel::mount_at(&origin.staging).source;
    run("losetup --direct-io=on", &device);
    assert_eq!(kernel::attribute(&device, "loop/dio").unwrap(), "1");
    node.start_agent();
    assert_eq!(kernel::attribute(&device, "loop/dio").unwrap(), "0");
    origin.write(b"more");
}

cases!(a_preallocated_volume_can_be_overwritten_on_a_full_pool: new = false, released = true);
fn a_preallocated_volume_can_be_overwritten_on_a_full_pool(is_released: bool) {
    let node = Node::builder().pool(Pool::Btrfs, 512 * MIB).start();
    let volume =
        node.local().create_from(Source::Preallocated, "data", 32 * MIB, Access::Block).unwrap();
    volume.bring_up();
    volume.write(&data::noise(1, 32 * MIB));
    volume.tear_down();
    if is_released {
        take_nocow_away(&node.image(&volume.id), true);
    }
    volume.bring_up();
    volume.assert_holds(&data::noise(1, 32 * MIB));
    assert!(has_nocow(&node.image(&volume.id)));

    node.fill_pool(0);
    for seed in 2..4 {
        volume.write(&data::noise(seed, 32 * MIB));
    }
    volume.tear_down();
    assert!(fs::read(node.image(&volume.id)).unwrap() == data::noise(3, 32 * MIB));
}

#[test]
fn a_kill_while_an_image_is_given_nocow_loses_nothing_and_leaves_nothing() {
    let node = node_with_pool(Pool::Btrfs);
    let volume =
        node.local().create_from(Source::Preallocated, "data", 32 * MIB, Access::Block).unwrap();
    let (image, bytes) = (node.image(&volume.id), data::noise(1, 32 * MIB));
    data::write_at(&image, 0, &bytes);
    take_nocow_away(&image, true);
    let new = image.with_extension("new");
    let kill = format!("-P {} -e pwrite64 -e inject=pwrite64:signal=KILL:when=3", new.display());
    let _trace = node.trace_agent(&kill);
    volume.stage().refused(Code::Unavailable, &[]);
    assert!(new.exists());

    node.restart_agent();
    assert!(!new.exists());
    volume.bring_up();
    volume.assert_holds(&bytes);
    assert!(has_nocow(&image));
}
