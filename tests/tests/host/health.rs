//! Each problem of a volume, in the agent API, CSI's volume condition, blockctl and the metrics.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use blockagent_tests::api::Severity;
use blockagent_tests::*;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};

use crate::snapshots::{node_with_pool, volume_with_data};

/// Checks that every view shows this problem and no other, or that the volume is healthy.
#[track_caller]
fn assert_health(node: &Node, volume: &Volume, expected: Option<(&str, Severity)>) {
    let problems = node.inspect(&volume.id).problems;
    let found: Vec<_> = problems.iter().map(|it| (it.reason.as_str(), it.severity())).collect();
    assert_eq!(found, Vec::from_iter(expected), "{problems:?}");

    let condition = volume.stats().unwrap().volume_condition.unwrap();
    let table = node.blockctl(&["volumes"]).success();
    let json = node.blockctl(&["--json", "volumes"]).json();
    let metrics = node.metrics();
    let series = |labels| metrics.lines("blockagent_volume_problem", labels).len();
    assert_eq!(condition.abnormal, expected.is_some(), "{condition:?}");
    assert_eq!(json[0]["problems"].as_array().unwrap().len(), found.len(), "{json}");
    assert_eq!(series(&[]), found.len(), "{metrics:?}");

    let Some((reason, severity)) = expected else { return assert_mentions(&table, &[" ok "]) };
    let severity = if severity == Severity::Error { "error" } else { "warning" };
    let beginning = &problems[0].message[..16];
    assert_mentions(&condition.message, &[reason, beginning]);
    assert_mentions(&table, &[reason, &format!("{severity}: {}: {beginning}", volume.id)]);
    assert_eq!(json[0]["problems"][0]["reason"], reason);
    let labels = [("volume_id", &*volume.id), ("reason", reason), ("severity", severity)];
    assert_eq!(metrics.value("blockagent_volume_problem", &labels), Some(1.0), "{metrics:?}");
}

/// A fault that stops writes refuses a new writer, and a teardown and a new stage end it.
#[track_caller]
fn assert_cured_by_a_new_stage(node: &Node, volume: &Volume, refusal: &str) {
    volume.for_pod("second").publish().refused(Code::FailedPrecondition, &[refusal]);
    volume.tear_down();
    node.assert_released();
    volume.bring_up();
    volume.assert_holds(b"data");
    assert_health(node, volume, None);
}

/// Has ext4 report an error, as it would for damage.
pub fn trigger_an_error(volume: &Volume) {
    let device = kernel::mount_at(&volume.staging).source;
    let folder = std::path::Path::new("/sys/fs/ext4").join(device.file_name().unwrap());
    fs::write(folder.join("trigger_fs_error"), "a test").unwrap();
    // A worker thread records it.
    let count = || fs::read_to_string(folder.join("errors_count")).unwrap();
    wait_until("the error to be counted", || count().trim() != "0");
}

cases!(a_filesystem_that_has_shut_down_is_reported: ext4 = Access::EXT4, xfs = Access::XFS);
fn a_filesystem_that_has_shut_down_is_reported(access: Access) {
    let node = node_with_pool(Pool::Ext4);
    let volume = volume_with_data(&node, access, b"data");
    assert_health(&node, &volume, None);
    // On a bare folder, this would shut the machine's own filesystem down.
    assert_eq!(node.loops(), [kernel::mount_at(&volume.staging).source]);
    run("xfs_io -x -c shutdown", &volume.staging);
    assert_health(&node, &volume, Some(("filesystem_shut_down", Severity::Error)));
    assert_cured_by_a_new_stage(&node, &volume, "shut down");
}

#[test]
fn a_filesystem_that_an_error_has_forced_read_only_is_reported() {
    let node = node_with_pool(Pool::Ext4);
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let volume = volume.with_flags(&["errors=remount-ro"]);
    volume.bring_up();
    volume.write(b"data");
    trigger_an_error(&volume);
    assert_health(&node, &volume, Some(("filesystem_read_only", Severity::Error)));
    assert_cured_by_a_new_stage(&node, &volume, "read-only");
}

#[test]
fn a_filesystem_that_someone_has_remounted_read_only_is_reported() {
    let node = node_with_pool(Pool::Ext4);
    let volume = volume_with_data(&node, Access::XFS, b"data");
    mount_remount(&volume.target, MountFlags::RDONLY, "").unwrap();
    assert_health(&node, &volume, Some(("filesystem_read_only", Severity::Error)));
    assert_cured_by_a_new_stage(&node, &volume, "read-only");
}

#[test]
fn recorded_errors_are_a_warning_until_the_next_stage_has_checked_them() {
    let node = node_with_pool(Pool::Ext4);
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let volume = volume.with_flags(&["errors=continue"]);
    volume.bring_up();
    trigger_an_error(&volume);
    assert_health(&node, &volume, Some(("filesystem_errors", Severity::Warning)));
    volume.tear_down();
    volume.bring_up();
    assert_eq!(node.tools.count("e2fsck"), 1);
    assert_health(&node, &volume, None);
}

#[test]
fn a_staging_mount_that_has_gone_is_reported_until_it_is_staged_again() {
    let node = node_with_pool(Pool::Ext4);
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    unmount(&volume.staging, UnmountFlags::empty()).unwrap();
    assert_health(&node, &volume, Some(("mount_gone", Severity::Error)));
    volume.stage().unwrap();
    assert_health(&node, &volume, None);
}

#[test]
fn a_disk_that_has_gone_is_reported_and_can_be_torn_down() {
    let node = node_with_pool(Pool::Ext4);
    let disk = node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::Block);
    volume.bring_up();
    assert_health(&node, &volume, None);
    node.unlink("data");
    disk.detach();
    assert_health(&node, &volume, Some(("disk_gone", Severity::Error)));
    volume.for_pod("second").publish().refused(Code::FailedPrecondition, &["gone"]);
    volume.tear_down();
    node.assert_clean();
    assert_eq!(node.metrics().value("blockagent_volume_problem", &[]), None);
}

cases!(a_file_missing_from_the_pool_is_reported_until_it_is_back:
    image = ("image", "image_missing"), record = ("record.json", "record_damaged"));
fn a_file_missing_from_the_pool_is_reported_until_it_is_back((name, reason): (&str, &str)) {
    let node = node_with_pool(Pool::Ext4);
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    let file = node.pool_dir.join(&volume.id).join(name);
    let aside = node.pool_dir.with_file_name("aside");
    fs::rename(&file, &aside).unwrap();
    assert_health(&node, &volume, Some((reason, Severity::Error)));
    fs::rename(&aside, &file).unwrap();
    assert_health(&node, &volume, None);
}

#[test]
fn a_pool_that_is_nearly_full_is_a_warning_for_a_sparse_volume() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).start();
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    assert_health(&node, &volume, None);
    let filler = node.pool_dir.with_file_name("filler");
    let size = data::free_space(&node.pool_dir) - 8 * MIB;
    fallocate(File::create(&filler).unwrap(), FallocateFlags::empty(), 0, size).unwrap();
    assert_health(&node, &volume, Some(("pool_nearly_full", Severity::Warning)));
    fs::remove_file(filler).unwrap();
    wait_until("the space to come back", || data::free_space(&node.pool_dir) > size);
    assert_health(&node, &volume, None);
}

#[test]
fn a_filesystem_that_does_not_answer_is_reported_and_holds_one_thread() {
    let node = node_with_pool(Pool::Ext4);
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    let hang = node.trace_agent("-e fgetxattr -e inject=fgetxattr:delay_enter=600s");
    assert_health(&node, &volume, Some(("unresponsive", Severity::Error)));
    assert_eq!(hang.finish().matches("fgetxattr(").count(), 1);
    wait_until("it to answer", || node.inspect(&volume.id).problems.is_empty());
    assert_health(&node, &volume, None);
}

cases!(an_operation_that_has_run_for_two_minutes_is_a_warning:
    within_the_limit = (None, None),
    past_a_shortened_limit = (Some("1"), Some(("operation_stuck", Severity::Warning))));
fn an_operation_that_has_run_for_two_minutes_is_a_warning(
    (limit, problem): (Option<&str>, Option<(&str, Severity)>),
) {
    let node = Node::builder().pool(Pool::Ext4, 2 * GIB).stopped();
    node.set_env("BLOCKAGENT_SHORTEN_TO_SECONDS", limit);
    node.start_agent();
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    let second = volume.for_pod("second");
    second.publish().unwrap();
    let hang = node.trace_agent("-e umount2 -e inject=umount2:delay_enter=600s");
    second.with_deadline(SHORT_DEADLINE).unpublish().refused(Code::DeadlineExceeded, &[]);
    hang.wait_for("umount2");
    wait_until("a second to pass", || node.status().operations[0].running_seconds > 1.0);
    assert_health(&node, &volume, problem);
    drop(hang);
    second.unpublish().unwrap();
    assert_health(&node, &volume, None);
}

/// The reasons of the volume's problems.
pub fn reasons(node: &Node, volume: &Volume) -> Vec<String> {
    node.inspect(&volume.id).problems.into_iter().map(|problem| problem.reason).collect()
}

/// What is running when a write fails.
#[derive(Clone, Copy, PartialEq)]
enum Observer {
    Tracer,
    Agent,
    Nobody,
}

cases!(failed_writes_are_reported_until_the_unstage_though_their_cause_has_gone:
    ext4 = (Access::EXT4, Observer::Tracer), raw = (Access::Block, Observer::Tracer),
    untraced = (Access::EXT4, Observer::Agent), during_a_restart = (Access::EXT4, Observer::Nobody));
fn failed_writes_are_reported_until_the_unstage_though_their_cause_has_gone(
    (access, observer): (Access, Observer),
) {
    let builder = Node::builder().pool(Pool::Ext4, 256 * MIB).set("trim.interval", "off");
    let node = builder.set("metrics.trace_latency", observer != Observer::Agent).start();
    let volume = volume_with_data(&node, access, b"data");
    if access != Access::Block {
        // With its journal and tables allocated, the filesystem outlives the full pool.
        let image = File::options().write(true).open(node.image(&volume.id)).unwrap();
        fallocate(image, FallocateFlags::KEEP_SIZE, 0, 8 * MIB).unwrap();
        // An inode holds four extents. If the failing write made a fifth, the block for them would
        // be in a hole too, so this has that block written first.
        for mebibyte in 32..37 {
            data::write_at(&volume.data_path(), mebibyte * MIB, b"extent");
        }
        // fsync leaves that block in the journal. A freeze writes it to its own place.
        run("fsfreeze --freeze", &volume.staging);
        run("fsfreeze --unfreeze", &volume.staging);
    }
    let device = node.inspect(&volume.id).staging.unwrap().device;
    node.fill_pool(0);
    if observer == Observer::Nobody {
        node.stop_agent();
    }
    let pod = File::options().write(true).open(volume.data_path()).unwrap();
    pod.write_all_at(&data::noise(1, 16 * MIB), MIB).unwrap();
    pod.sync_all().unwrap_err();
    // Metadata is written in place now, and not whenever something on the machine calls sync.
    if access != Access::Block {
        File::open(device).unwrap().sync_all().unwrap();
    }
    drop(pod);
    if observer == Observer::Nobody {
        node.start_agent();
    }
    wait_until("the failure to show", || reasons(&node, &volume).contains(&"writes_failed".into()));

    node.unfill_pool();
    assert_health(&node, &volume, Some(("writes_failed", Severity::Error)));
    node.restart_agent();
    assert_health(&node, &volume, Some(("writes_failed", Severity::Error)));
    volume.tear_down();
    volume.bring_up();
    volume.assert_holds(b"data");
    assert_health(&node, &volume, None);
}

#[test]
fn a_disks_failed_writes_are_reported_too() {
    let node = Node::start();
    let storage = node.scratch.dir("disks/small");
    run("mount -t tmpfs -o size=1m tmpfs", &storage);
    File::create(storage.join("disk")).unwrap().set_len(32 * MIB).unwrap();
    node.link("data", &Disk::attach(&storage.join("disk"), ""));
    let volume = node.disks().volume("data", Access::Block);
    volume.bring_up();
    let pod = File::options().write(true).open(&volume.target).unwrap();
    pod.write_all_at(&data::noise(1, 16 * MIB), 0).unwrap();
    pod.sync_all().unwrap_err();
    assert_health(&node, &volume, Some(("writes_failed", Severity::Error)));
}

#[test]
fn a_mounted_volume_whose_pool_has_gone_is_reported_until_the_pool_is_back() {
    let node = node_with_pool(Pool::Ext4);
    let volume = volume_with_data(&node, Access::EXT4, b"data");
    node.without_pool(|| {
        assert_health(&node, &volume, Some(("pool_unavailable", Severity::Error)))
    });
    assert_health(&node, &volume, None);
}
