//! The intent of a format excuses what that mkfs wrote, and nothing that someone has written since.

use blockagent_tests::*;

use crate::existing_data::assert_refused;

/// Pages of a database: four fifths rows, and the rest free.
fn pages(len: u64) -> Vec<u8> {
    let mut page = b"a row of someone's table, ".repeat(126);
    page.resize(4096, 0);
    page.repeat(len as usize / 4096)
}

cases!(data_written_into_an_image_after_its_mkfs_failed_is_refused:
    xfs_before_any_write = ("xfs", None), xfs_midway = ("xfs", Some(8)),
    ext4_before_any_write = ("ext4", None), ext4_midway = ("ext4", Some(8)));
fn data_written_into_an_image_after_its_mkfs_failed_is_refused(
    (name, killed_at): (&'static str, Option<u32>),
) {
    let (node, tool) = (Node::start(), format!("mkfs.{name}"));
    // The last lies between the samples that a disk would get.
    for (offset, len) in [(MIB, 1_000_000), (1234 * MIB + 8192, 100)] {
        let volume = node.local().create("data", 4 * GIB, Access::Filesystem(name)).unwrap();
        match killed_at {
            Some(nth) => node.tools.kill_at_write(&tool, nth),
            None => node.tools.wrap(&tool, "exit 1"),
        }
        assert_mentions(volume.stage().unwrap_err().message(), &[&tool]);
        node.tools.restore(&tool);

        let image = node.image(&volume.id);
        data::write_at(&image, offset, &b"someone's text\n".repeat(len / 15));
        let before = data::digest(&image);
        let words = [&format!("unknown data at byte {offset}"), "blockctl wipe"];
        node.assert_unchanged_by(|| volume.stage()).refused(Code::FailedPrecondition, &words);
        assert_eq!(data::digest(&image), before);
        volume.delete().unwrap();
    }
}

cases!(data_written_onto_a_disk_after_its_mkfs_was_killed_is_refused:
    ext4 = "ext4", ext3 = "ext3", xfs = "xfs");
fn data_written_onto_a_disk_after_its_mkfs_was_killed_is_refused(name: &'static str) {
    let (node, tool) = (Node::start(), format!("mkfs.{name}"));
    let disk = node.disk("data", 320 * MIB);
    let volume = node.disks().volume("data", Access::Filesystem(name));
    // Until mkfs has left something, the agent takes its marker back.
    let marker = || data::read_at(&disk.device, 317 * MIB, 4096);
    for nth in (8..).step_by(8).take_while(|_| marker() == [0; 4096]) {
        node.tools.kill_at_write(&tool, nth);
        volume.stage().refused(Code::Unavailable, &["killed"]);
    }
    node.tools.restore(&tool);

    disk.write_at(4096, &pages(16 * MIB));
    assert_refused(&node, &disk, &volume, &["unknown data at byte 4096"]);
}

#[test]
fn one_line_anywhere_in_a_new_image_keeps_it_from_being_formatted() {
    let node = Node::start();
    let volume = node.local().create("data", 4 * GIB, Access::EXT4).unwrap();
    data::write_at(&node.image(&volume.id), 1234 * MIB + 8192, b"someone's text\n");
    volume.stage().refused(Code::FailedPrecondition, &["unknown data"]);
    assert_eq!(node.tools.runs(), [] as [String; 0]);
}
