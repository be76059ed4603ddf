//! Filesystems as other drivers make them.

use blockagent_tests::*;

use crate::existing_data::assert_refused;
use crate::formatting::assert_sound;

cases!(an_older_ext_filesystem_mounts_and_grows_as_ext4_and_stays_what_it_is:
    ext3 = ("ext3", "ext4"), ext2 = ("ext2", "ext4"), ext2_with_no_type = ("ext2", ""));
fn an_older_ext_filesystem_mounts_and_grows_as_ext4_and_stays_what_it_is(
    (made, asked): (&str, &'static str),
) {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    disk.format(made);
    disk.write_file(made, "data", b"from long ago");
    disk.grow(64 * MIB);
    let volume = node.disks().volume("data", Access::Filesystem(asked));
    volume.bring_up();
    volume.stage().unwrap();
    volume.assert_holds(b"from long ago");
    assert_eq!(kernel::mount_at(&volume.staging).filesystem, "ext4");
    assert!(volume.size_in_pod() > 48 * MIB);
    assert_eq!(node.inspect("data").problems, []);
    volume.write(b"and from today");
    volume.tear_down();
    assert_sound("ext4", &disk.device);
    assert_eq!(run("blkid -p -o value -s TYPE", &disk.device).trim(), made);
}

cases!(a_filesystem_used_with_no_journal_is_checked_only_if_it_was_not_unmounted_cleanly:
    ext2 = ("ext2", "defaults"), noload = ("ext4", "noload"));
fn a_filesystem_used_with_no_journal_is_checked_only_if_it_was_not_unmounted_cleanly(
    (made, option): (&str, &'static str),
) {
    let node = Node::start();
    let (disk, crashed) = (node.disk("data", 32 * MIB), node.disk("crashed", 32 * MIB));
    disk.format(made);
    let volume = node.disks().volume("data", Access::EXT4).with_flags(&[option]);
    volume.bring_up();
    volume.write(b"synced");
    disk.copy_to(&crashed);
    volume.tear_down();
    volume.bring_up();
    assert_eq!(node.tools.count("e2fsck"), 0);

    let survivor = node.disks().volume("crashed", Access::EXT4);
    survivor.bring_up();
    assert_eq!(node.tools.count("e2fsck"), 1);
    survivor.assert_holds(b"synced");
}

cases!(format_attributes_are_read_only_when_formatting:
    not_a_power_of_two = ("blocksize", "3535", "3535"),
    not_a_number = ("blocksize", "big", "big"),
    too_large = ("inodesize", "99999999999", "99999999999"),
    without_bigalloc = ("ext4clustersize", "16384", "bigalloc"),
    not_a_boolean = ("ext4bigalloc", "yes", "yes"));
fn format_attributes_are_read_only_when_formatting((key, value, named): (&str, &str, &str)) {
    let node = Node::start();
    let shim = node.shim("--backend ebs");
    let disk = node.disk("vol-0a1b", 32 * MIB);
    let volume = shim.volume("vol-0a1b", Access::EXT4).with_context(key, value);
    let blank = disk.digest();
    volume.stage().refused(Code::InvalidArgument, &[named]);
    assert_eq!(disk.digest(), blank);

    disk.format("ext4");
    disk.write_file("ext4", "data", b"formatted elsewhere");
    volume.bring_up();
    volume.assert_holds(b"formatted elsewhere");
}

#[test]
fn ext2_is_named_when_another_filesystem_is_asked_for() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    disk.format("ext2");
    let volume = node.disks().volume("data", Access::XFS);
    assert_refused(&node, &disk, &volume, &["holds ext2", "ask for ext4"]);
}

cases!(a_small_ext4_volume_has_as_much_room_and_as_many_inodes_as_stock_mkfs_gives:
    small_sectors = 512, large_sectors = 4096);
fn a_small_ext4_volume_has_as_much_room_and_as_many_inodes_as_stock_mkfs_gives(sector_size: u32) {
    let node = Node::start();
    for mebibytes in [16, 24, 31, 32, 64, 127, 128, 200, 256, 400, 511, 512] {
        let [stock, ours] = ["stock", "ours"].map(|maker| {
            let (id, options) =
                (format!("{maker}-{mebibytes}"), format!("--sector-size {sector_size}"));
            let disk = Disk::with_options(&node.scratch, mebibytes * MIB, &options);
            if maker == "stock" {
                run("mkfs.ext4 -q -m0", &disk.device);
            }
            node.link(&id, &disk);
            let volume = node.disks().volume(&id, Access::EXT4);
            volume.stage().unwrap();
            let stat = rustix::fs::statvfs(&volume.staging).unwrap();
            volume.unstage().unwrap();
            assert_sound("ext4", &disk.device);
            node.unlink(&id);
            disk.remove();
            (100 * stat.f_bavail * stat.f_frsize / (mebibytes * MIB), stat.f_files)
        });
        // mke2fs rounds the inodes of each block group, and 1 KiB blocks make more groups.
        let is_as_good = ours.0 >= stock.0 && ours.1 >= stock.1 * 99 / 100;
        assert!(is_as_good, "percent and inodes at {mebibytes} MiB: {ours:?} against {stock:?}");
    }
}
