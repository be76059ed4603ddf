//! mkfs: killed, slow, or with other defaults than ours.

use std::fs;
use std::path::Path;

use blockagent_tests::*;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::existing_data::assert_refused;

#[track_caller]
pub fn assert_sound(filesystem: &str, image: &Path) {
    run(if filesystem == "xfs" { "xfs_repair -n -f" } else { "e2fsck -fn" }, image);
}

/// Calls `attempt` with mkfs killed at its first write, its second, and so on until it survives.
fn at_each_write(node: &Node, filesystem: &str, attempt: impl Fn(&str, &dyn Fn(&Volume) -> bool)) {
    let tool = format!("mkfs.{filesystem}");
    let survived = std::cell::Cell::new(false);
    for nth in 1.. {
        let interrupt = |volume: &Volume| {
            node.tools.kill_at_write(&tool, nth);
            let result = volume.stage();
            node.tools.restore(&tool);
            survived.set(result.is_ok());
            if result.is_err() {
                result.refused(Code::Unavailable, &[&tool, "killed"]);
            }
            !survived.get()
        };
        attempt(&format!("killed-at-{nth}"), &interrupt);
        if survived.get() {
            println!("{tool} was killed at each of {} writes", nth - 1);
            assert!(nth > 5, "{tool} made only {nth} writes, so strace may have missed some");
            return;
        }
    }
}

// At 16 MiB ext4 has 1 KiB blocks. At 32 MiB it has one block group, and so no backup superblock.
cases!(a_disks_format_killed_at_any_write_is_finished_here_or_on_another_node:
    smallest_ext4 = ("ext4", 16 * MIB),
    small_ext4 = ("ext4", 32 * MIB),
    ext4 = ("ext4", 320 * MIB),
    xfs = ("xfs", 320 * MIB),
);
fn a_disks_format_killed_at_any_write_is_finished_here_or_on_another_node(
    (name, size): (&'static str, u64),
) {
    let access = Access::Filesystem(name);
    let (node, other_node) = (Node::start(), Node::start());
    at_each_write(&node, name, |id, interrupt| {
        let disk = node.disk(id, size);
        let volume = node.disks().volume(id, access);
        if !interrupt(&volume) {
            return;
        }
        // The other node gets the same debris, and has no record of the first attempt.
        let copy = other_node.disk(id, size);
        disk.copy_to(&copy);
        for (volume, disk) in [(volume, disk), (other_node.disks().volume(id, access), copy)] {
            volume.stage().unwrap();
            volume.unstage().unwrap();
            assert_sound(name, &disk.image);
            disk.remove();
        }
        node.unlink(id);
        other_node.unlink(id);
    });
}

cases!(a_pool_volumes_format_killed_at_any_write_is_finished_by_the_retry:
    ext4 = "ext4", xfs = "xfs");
fn a_pool_volumes_format_killed_at_any_write_is_finished_by_the_retry(name: &'static str) {
    let access = Access::Filesystem(name);
    let node = Node::start();
    at_each_write(&node, name, |id, interrupt| {
        let volume = node.local().create(id, 320 * MIB, access).unwrap();
        if interrupt(&volume) {
            volume.stage().unwrap();
        }
        volume.unstage().unwrap();
        assert_sound(name, &node.image(&volume.id));
        volume.delete().unwrap();
    });
    node.assert_clean();
}

cases!(a_stale_marker_never_excuses_a_filesystem_that_someone_has_used:
    ext4 = ("ext4", 4 * KIB), ext3 = ("ext3", 4 * KIB), xfs = ("xfs", 512));
fn a_stale_marker_never_excuses_a_filesystem_that_someone_has_used(case: (&'static str, u64)) {
    let (name, damage) = case;
    let node = Node::start();
    let disk = node.disk("data", 320 * MIB);
    let volume = node.disks().volume("data", Access::Filesystem(name));
    node.tools.wrap(&format!("mkfs.{name}"), r#""$tool" "$@"; kill -9 $PPID"#);
    volume.stage().refused(Code::Unavailable, &[]);
    node.restart_agent();

    disk.write_file(name, "data", b"written under another driver");
    disk.zero(0, damage);
    assert_eq!(data::read_at(&disk.device, 317 * MIB, 15), b"blockagent-mkfs");
    assert_refused(&node, &disk, &volume, &["superblock"]);
}

#[test]
fn a_filesystem_is_sound_at_sizes_where_mkfs_overwrites_the_marker() {
    let node = Node::start();
    // Just past a multiple of 128 MiB, the last block group's metadata lies near the end.
    let mut overwritten = 0;
    for mib in (10_240..=10_245).chain(1_153..=1_158) {
        let id = format!("size-{mib}");
        let disk = node.disk(&id, mib * MIB);
        let volume = node.disks().volume(&id, Access::EXT4);
        volume.stage().unwrap();
        volume.unstage().unwrap();
        assert_sound("ext4", &disk.image);
        overwritten += usize::from(data::read_at(&disk.image, (mib - 3) * MIB, 4096) != [0; 4096]);
    }
    assert!(overwritten > 0, "at none of these sizes did mkfs use the marker's block");
}

#[test]
fn a_mkfs_that_outlasts_the_deadline_runs_once_and_no_retry_succeeds_before_it_ends() {
    let node = Node::start();
    node.disk("slow", 32 * MIB);
    let volume = node.disks().volume("slow", Access::EXT4);
    node.tools.hold("mkfs.ext4");
    let hurried = volume.with_deadline(SHORT_DEADLINE);
    hurried.stage().refused(Code::DeadlineExceeded, &[]);
    node.tools.wait_for_run("mkfs.ext4");
    hurried.stage().refused(Code::DeadlineExceeded, &["slow"]);
    assert_eq!(node.mounts(), []);

    // Meanwhile, another volume does not wait.
    node.local().create("other", 320 * MIB, Access::XFS).unwrap().bring_up();

    node.tools.release("mkfs.ext4");
    volume.bring_up();
    assert_eq!(node.tools.count("mkfs.ext4"), 1);
}

#[test]
fn a_disk_that_arrives_during_the_wait_gets_no_final_error_while_its_stage_runs() {
    let node = Node::start();
    node.tools.hold("mkfs.ext4");
    let disk = Disk::new(&node.scratch, 32 * MIB);
    let volume = node.disks().volume("late", Access::EXT4);
    let trace = node.trace_agent("-e trace=%file");
    std::thread::scope(|scope| {
        // The wait for the disk ends before the deadline, and so while mkfs is held.
        let stage = scope.spawn(|| volume.with_deadline(2 * SHORT_DEADLINE).stage());
        trace.wait_for("links/late");
        drop(trace);
        node.link("late", &disk);
        stage.join().unwrap().refused(Code::DeadlineExceeded, &["still running"]);
    });
    node.tools.release("mkfs.ext4");
    volume.stage().unwrap();
    assert_eq!(node.tools.count("mkfs.ext4"), 1);
}

#[test]
fn a_disk_that_arrives_after_the_final_error_is_left_alone() {
    let node = Node::start();
    let volume = node.disks().volume("late", Access::EXT4);
    volume.with_deadline(SHORT_DEADLINE).stage().refused(Code::NotFound, &["attach"]);
    assert_eq!(node.status().operations, []);
    node.assert_unchanged_by(|| {
        node.disk("late", 32 * MIB);
        assert!(node.devices().iter().any(|device| device.id == "late" && !device.staged));
    });
}

#[test]
fn a_mkfs_that_outlives_its_agent_formats_its_own_disk_though_another_has_the_name() {
    let node = Node::start();
    let (disk, other) = (node.disk("data", 32 * MIB), Disk::new(&node.scratch, 32 * MIB));
    other.write_at(0, b"someone else's data");
    let (volume, before) = (node.disks().volume("data", Access::EXT4), other.digest());
    node.tools.hold("mkfs.ext4");
    std::thread::scope(|scope| {
        scope.spawn(|| volume.stage().refused(Code::Unavailable, &[]));
        node.tools.wait_for_run("mkfs.ext4");
        node.kill_agent();
    });

    // Only in this test's mount namespace.
    mount_bind(&other.device, &disk.device).unwrap();
    node.tools.release("mkfs.ext4");
    let output = fs::File::open(node.runtime_dir.join("private/tools/data")).unwrap();
    output.lock().unwrap();
    unmount(&disk.device, UnmountFlags::DETACH).unwrap();
    assert_eq!(other.digest(), before);
    assert_sound("ext4", &disk.device);
}

#[test]
fn a_mkfs_that_outlives_its_agent_is_waited_for_and_not_run_again() {
    let node = Node::start();
    node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::EXT4);
    node.tools.hold("mkfs.ext4");
    let hurried = volume.with_deadline(SHORT_DEADLINE);
    hurried.stage().refused(Code::DeadlineExceeded, &[]);
    node.tools.wait_for_run("mkfs.ext4");
    node.restart_agent();
    hurried.stage().refused(Code::DeadlineExceeded, &[]);

    node.tools.release("mkfs.ext4");
    volume.bring_up();
    assert_eq!(node.tools.count("mkfs.ext4"), 1);
}

#[test]
fn ext4_gets_no_feature_that_the_oldest_kernel_lacks_whatever_the_machines_defaults() {
    let node = Node::start();
    let defaults = node.scratch.join("mke2fs.conf");
    let features = "features = has_journal,extent,64bit,metadata_csum,orphan_file";
    fs::write(&defaults, format!("[fs_types]\next4 = {{\n{features}\n}}\nsmall = {{\n}}\n"))
        .unwrap();
    node.set_env("MKE2FS_CONFIG", defaults.to_str());
    node.restart_agent();
    let disk = node.disk("data", 32 * MIB);
    node.disks().volume("data", Access::EXT4).stage().unwrap();

    let superblock = run("dumpe2fs -h", &disk.device);
    assert_mentions(&superblock, &["has_journal", "extent", "Reserved block count:     0"]);
    assert!(!superblock.contains("orphan_file"), "{superblock}");
}

// A tool rejects an option for a feature that it has never heard of.
cases!(a_feature_is_turned_off_only_in_a_mkfs_that_knows_it:
    old_mke2fs = ("ext4", "1.46.2", &["-O none,"][..], &["orphan_file", "csum_seed"][..]),
    old_xfsprogs = ("xfs", "5.10.0", &[][..], &["nrext64", "exchange", "parent"][..]),
    new_xfsprogs = ("xfs", "6.13.0", &["nrext64=0", "exchange=0", "parent=0"][..], &[][..]),
);
fn a_feature_is_turned_off_only_in_a_mkfs_that_knows_it(
    (name, version, named, unnamed): (&'static str, &str, &[&str], &[&str]),
) {
    let node = Node::start();
    let tool = format!("mkfs.{name}");
    let echo = format!("#!/bin/sh\necho {tool} version {version} \"$@\" >&2\n[ \"$1\" = -V ]\n");
    node.tools.replace(&tool, echo.as_bytes(), 0o755);
    node.disk("data", 320 * MIB);

    let status = node.disks().volume("data", Access::Filesystem(name)).stage().unwrap_err();
    assert_mentions(status.message(), &[version, "/dev/loop"]);
    assert_mentions(status.message(), named);
    assert!(!unnamed.iter().any(|word| status.message().contains(word)), "{status}");
}

#[test]
fn a_volume_too_small_for_its_filesystem_is_refused_with_the_minimum() {
    let node = Node::start();
    let mut small = Csi::create_request(Source::Empty, "small", 100 * MIB, Access::XFS);
    small.capacity_range.as_mut().unwrap().limit_bytes = 200 * MIB as i64;
    node.local().create_with(small).refused(Code::OutOfRange, &["xfs", "300 MiB"]);
    let disk = node.disk("data", 100 * MIB);
    let blank = disk.digest();
    node.disks().volume("data", Access::XFS).stage().refused(Code::OutOfRange, &["300 MiB"]);
    assert_eq!(disk.digest(), blank);
    node.assert_clean();
}

#[test]
fn the_ebs_plugins_format_options_reach_mkfs() {
    let node = Node::start();
    let shim = node.shim("--backend ebs");
    let disk = node.disk("vol-0a1b", 64 * MIB);
    let volume = shim.volume("vol-0a1b", Access::Filesystem(""));
    let options = [
        ("blocksize", "2k"),
        ("inodesize", "512"),
        ("ext4bigalloc", "true"),
        ("ext4clustersize", "16k"),
        ("ext4encryptionsupport", "true"),
    ];
    let volume =
        options.iter().fold(volume, |volume, (key, value)| volume.with_context(key, value));
    volume.stage().unwrap();
    assert_eq!(kernel::mount_at(&volume.staging).filesystem, "ext4");
    let superblock = run("dumpe2fs -h", &disk.device);
    let superblock: Vec<_> = superblock.split_whitespace().collect();
    assert_mentions(
        &superblock.join(" "),
        &["Block size: 2048", "Inode size: 512", "Cluster size: 16384", "encrypt"],
    );
}

#[test]
fn e2fsck_runs_for_recorded_errors_and_never_for_a_read_only_stage() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    disk.format("ext4");
    disk.record_ext_errors();
    let volume = node.disks().volume("data", Access::EXT4);

    let before = disk.digest();
    volume.with_mode(Mode::SingleNodeReaderOnly).stage().unwrap();
    volume.unstage().unwrap();
    assert_eq!((disk.digest(), node.tools.count("e2fsck")), (before, 0));

    volume.stage().unwrap();
    volume.unstage().unwrap();
    assert_eq!(node.tools.count("e2fsck"), 1);
    assert!(!run("dumpe2fs -h", &disk.device).contains("with errors"));
}

cases!(a_journal_that_needs_replay_is_left_to_the_kernel: ext4 = Access::EXT4, xfs = Access::XFS);
fn a_journal_that_needs_replay_is_left_to_the_kernel(access: Access) {
    let node = Node::start();
    node.disk("data", access.small_size());
    let volume = node.disks().volume("data", access);
    volume.bring_up();
    volume.write(b"only in the journal");
    run("xfs_io -x -c shutdown", &volume.target);
    volume.tear_down();

    volume.bring_up();
    volume.assert_holds(b"only in the journal");
    assert_eq!(node.tools.runs().len(), 1, "only mkfs should have run");
}
