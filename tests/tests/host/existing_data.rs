//! A disk that holds anything is never formatted, and a refusal changes none of its bytes.

use std::fs;

use blockagent_tests::*;

/// Stages the disk that is linked as `data`.
#[track_caller]
pub fn assert_refused(node: &Node, disk: &Disk, volume: &Volume, words: &[&str]) {
    let before = (disk.digest(), node.tools.runs());
    volume.stage().refused(Code::FailedPrecondition, words);
    assert_eq!((disk.digest(), node.tools.runs()), before);
    node.assert_released();
}

#[track_caller]
fn refused_after(access: Access, prepare: impl FnOnce(&Disk), words: &[&str]) {
    let node = Node::start();
    let disk = node.disk("data", Access::XFS.small_size());
    prepare(&disk);
    assert_refused(&node, &disk, &node.disks().volume("data", access), words);
}

cases!(a_filesystem_with_a_damaged_superblock_is_refused:
    ext4_magic = ("ext4", 1024 + 56, 2),
    ext4_first_mib = ("ext4", 0, MIB),
    ext3_first_mib = ("ext3", 0, MIB),
    xfs_sector_0 = ("xfs", 0, 512),
    xfs_first_mib = ("xfs", 0, MIB),
);
fn a_filesystem_with_a_damaged_superblock_is_refused((name, at, len): (&'static str, u64, u64)) {
    let damage = |disk: &Disk| {
        disk.format(name);
        disk.zero(at, len);
    };
    let tool = if name == "xfs" { "xfs_repair" } else { "e2fsck" };
    refused_after(Access::Filesystem(name), damage, &["superblock", tool, "blockctl wipe"]);
}

cases!(a_partition_table_is_refused: dos = "dos", gpt = "gpt");
fn a_partition_table_is_refused(label: &str) {
    refused_after(Access::EXT4, |disk| disk.partition(label), &[label, "partition"]);
}

#[test]
fn the_backup_of_a_partition_table_is_refused() {
    let prepare = |disk: &Disk| {
        disk.partition("gpt");
        disk.zero(0, MIB);
    };
    refused_after(Access::EXT4, prepare, &["gpt"]);
}

cases!(an_encrypted_disk_is_refused: luks1 = "luks1", luks2 = "luks2");
fn an_encrypted_disk_is_refused(version: &str) {
    let encrypt = |disk: &Disk| {
        let key = disk.image.with_extension("key");
        fs::write(&key, "a test's key").unwrap();
        let quick = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";
        let line =
            format!("cryptsetup luksFormat -q --type {version} {quick} -d {}", key.display());
        run(&line, &disk.device);
    };
    refused_after(Access::EXT4, encrypt, &["LUKS"]);
}

#[test]
fn an_lvm_member_is_refused() {
    // By hand, because pvcreate would scan the machine's own disks.
    let mut label = [0; 512];
    label[..8].copy_from_slice(b"LABELONE");
    label[8] = 1;
    label[20] = 32;
    label[24..64].copy_from_slice(b"LVM2 001abcdefghijklmnopqrstuvwxyz012345");
    let bit = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xEDB8_8320);
    let crc = label[20..].iter().fold(0xF597_A6CF, |crc, &b| (0..8).fold(crc ^ u32::from(b), bit));
    label[16..20].copy_from_slice(&crc.to_le_bytes());
    let prepare = |disk: &Disk| {
        disk.write_at(512, &label);
        assert_mentions(&run("blkid --probe", &disk.device), &["LVM2_member"]);
    };
    refused_after(Access::EXT4, prepare, &["LVM"]);
}

#[test]
fn two_signatures_at_once_are_refused() {
    let prepare = |disk: &Disk| {
        disk.format("xfs");
        let superblock = data::read_at(&disk.device, 0, 512);
        run("mkfs.ext4 -q -F", &disk.device);
        disk.write_at(0, &superblock);
    };
    refused_after(Access::EXT4, prepare, &["ext4", "xfs"]);
}

cases!(a_filesystem_with_a_zfs_label_beside_it_is_refused:
    by_its_list = (true, 64), by_its_first_uberblocks = (false, 4));
fn a_filesystem_with_a_zfs_label_beside_it_is_refused((has_list, first_slot): (bool, u64)) {
    let prepare = |disk: &Disk| {
        disk.format("ext4");
        let label = Access::XFS.small_size() - 256 * KIB;
        disk.write_at(label + 16 * KIB, &[has_list.into(), 1]);
        for slot in first_slot..first_slot + 4 {
            disk.write_at(label + (128 + slot) * KIB, &0x00ba_b10c_u64.to_le_bytes());
        }
    };
    refused_after(Access::EXT4, prepare, &["ext4", "zfs_member"]);
}

cases!(another_filesystem_than_the_one_asked_for_is_refused:
    ext4_for_xfs = ("mkfs.ext4 -q", "ext4", "xfs"),
    xfs_for_ext4 = ("mkfs.xfs -q", "xfs", "ext4"),
    ext4_for_ext3 = ("mkfs.ext4 -q", "ext4", "ext3"),
    swap_for_ext4 = ("mkswap", "swap", "ext4"),
);
fn another_filesystem_than_the_one_asked_for_is_refused(case: (&str, &str, &'static str)) {
    let (make, found, asked) = case;
    refused_after(Access::Filesystem(asked), |disk| drop(run(make, &disk.device)), &[found, asked]);
}

cases!(data_with_no_signature_is_refused:
    at_the_start = 0,
    past_a_blank_header = 256 * KIB,
    at_the_end = Access::XFS.small_size() - 8 * KIB,
);
fn data_with_no_signature_is_refused(offset: u64) {
    let page = b"row 17: Ada, 1815\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0".repeat(256);
    let words = ["data", &format!("byte {offset}"), "blockctl wipe"];
    refused_after(Access::EXT4, |disk| disk.write_at(offset, &page), &words);
}

#[test]
fn noise_is_refused_on_a_disk_that_is_not_ebs() {
    let node = Node::start();
    let disk = node.disk("data", 16 * MIB);
    disk.write_at(0, &data::noise(1, 16 * MIB));
    assert_refused(&node, &disk, &node.disks().volume("data", Access::EXT4), &["blockctl wipe"]);
}

cases!(a_used_disk_that_now_reads_as_zeros_is_refused_until_it_is_forgotten:
    mounted = Access::EXT4, raw = Access::Block);
fn a_used_disk_that_now_reads_as_zeros_is_refused_until_it_is_forgotten(earlier_use: Access) {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    let earlier = node.disks().volume("data", earlier_use);
    earlier.bring_up();
    earlier.tear_down();
    disk.zero(0, 32 * MIB);
    node.reboot();

    let volume = node.disks().volume("data", Access::EXT4);
    assert_refused(&node, &disk, &volume, &["blockctl forget"]);
    node.blockctl(&["forget", "data", "--yes"]).success();
    volume.stage().unwrap();
}

#[test]
fn a_used_pool_volume_and_its_clone_are_refused_once_they_read_as_zeros() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    volume.tear_down();
    run("fallocate --punch-hole --length 32MiB", &node.image(&volume.id));
    let clone = node.local().create_from(Source::Volume(&volume.id), "clone", 0, Access::EXT4);

    for volume in [clone.unwrap(), volume] {
        volume.stage().refused(Code::FailedPrecondition, &["blockctl forget"]);
    }
    assert_eq!(node.tools.count("mkfs"), 1);
    node.assert_released();
}

#[test]
fn an_empty_disk_stays_empty_if_the_stage_or_the_config_forbids_formatting() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::EXT4);
    let guard = "x-blockagent.format=never";
    assert_refused(&node, &disk, &volume.with_flags(&[guard]), &[guard]);
    assert_refused(&node, &disk, &volume.with_flags(&["ro"]), &["read-only"]);
    assert_refused(&node, &disk, &volume.with_mode(Mode::SingleNodeReaderOnly), &["read-only"]);
    node.set("filesystem.format", "never");
    node.restart_agent();
    assert_refused(&node, &disk, &volume, &["config", "never"]);
}

#[test]
fn a_raw_disk_is_served_whatever_it_holds() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    disk.format("ext4");
    disk.zero(0, 4 * KIB);
    disk.grow(64 * MIB);
    let before = disk.digest();
    let volume = node.disks().volume("data", Access::Block);
    volume.bring_up();
    volume.expand(64 * MIB).unwrap();
    volume.tear_down();
    assert_eq!((disk.digest(), node.tools.runs()), (before, vec![]));
}

#[test]
fn a_disk_that_arrives_during_the_stage_is_mounted_with_its_data() {
    let node = Node::start();
    let disk = Disk::new(&node.scratch, 32 * MIB);
    disk.format("ext4");
    disk.write_file("ext4", "data", b"from another node");
    let volume = node.disks().volume("late", Access::EXT4);
    volume.with_deadline(SHORT_DEADLINE).stage().refused(Code::NotFound, &["late", "attach"]);

    let trace = node.trace_agent("-e trace=%file");
    std::thread::scope(|scope| {
        let stage = scope.spawn(|| volume.stage());
        trace.wait_for("links/late");
        node.link("late", &disk);
        stage.join().unwrap().unwrap();
    });
    volume.publish().unwrap();
    volume.assert_holds(b"from another node");
    assert_eq!(node.tools.runs(), [] as [String; 0]);
}
