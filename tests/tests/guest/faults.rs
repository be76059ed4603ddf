//! Disks that fail, hang or leave, and filesystems that give up.

use std::thread;
use std::time::Duration;

use blockagent_tests::guest::{self, Fault, Guest, GuestVolume};
use blockagent_tests::{Access, Code, MIB, Refusal, Source, Volume, cases, retry, wait_until};

use crate::support::*;

#[test]
fn a_disk_whose_reads_fail_is_refused_and_later_mounts_its_old_data() {
    let guest = guest::shared();
    // Made elsewhere, so that no mark of this node's protects it.
    let ebs = guest.ebs(32 * MIB);
    let (id, file) = (&ebs.id, ebs.file());
    guest.run(format!(
        "cd $(mktemp -d); echo {id} >data; mkfs.ext4 -q -d . {file}; cp {file} /tmp/old"
    ));
    let device = guest.attach(&ebs);
    let volume = guest.volume("ebs", id, Access::EXT4);

    guest.set_fault(&ebs, Fault::FailReads);
    let refusal = volume.stage().unwrap_err();
    assert!(refusal.message().contains(&device), "{refusal}");
    assert!(refusal.message().contains("Input/output error"), "{refusal}");
    guest.set_fault(&ebs, Fault::None);
    guest.run(format!("cmp {device} /tmp/old"));
    assert_comes_back(&volume);
    guest.detach(&ebs);
}

cases!(a_filesystem_that_was_shut_down_is_reported_and_torn_down:
    ext4 = Access::EXT4, xfs = Access::XFS);
fn a_filesystem_that_was_shut_down_is_reported_and_torn_down(access: Access) {
    let guest = guest::shared();
    let (ebs, volume) = ebs_in_use(&guest, access);
    guest.run(format!("xfs_io -x -c shutdown {}", volume.staging.display()));
    assert_sick(&guest, &volume, "filesystem_shut_down");
    volume.tear_down();
    assert_comes_back(&volume);
    guest.detach(&ebs);
}

#[test]
fn a_filesystem_forced_read_only_is_reported_and_checked_at_its_next_stage() {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, Access::EXT4);
    let volume = volume.variant(|it| it.with_flags(&["errors=remount-ro"]));
    volume.bring_up();
    volume.write(&ebs.id);
    let name = staged_device(&guest, &volume).replace("/dev/", "");
    guest.run(format!("echo test >/sys/fs/ext4/{name}/trigger_fs_error"));
    assert_sick(&guest, &volume, "filesystem_read_only");
    volume.tear_down();

    volume.bring_up();
    volume.assert_holds(&ebs.id);
    assert_eq!(volume.inspect().problems, []);
    volume.tear_down();
    guest.detach(&ebs);
}

cases!(a_pulled_disk_is_reported_and_is_staged_again_only_after_teardown:
    ext4 = Access::EXT4, xfs = Access::XFS, raw = Access::Block);
fn a_pulled_disk_is_reported_and_is_staged_again_only_after_teardown(access: Access) {
    let guest = guest::shared();
    let disk = guest.nvme(access.small_size());
    let volume = guest.volume("disk", &disk.id, access);
    guest.plug(&disk);
    volume.bring_up();
    volume.write(&disk.id);
    guest.unplug(&disk);
    assert_sick(&guest, &volume, "disk_gone");

    guest.plug(&disk);
    wait_until("the disk to be back", || listed(&guest, &disk.id).is_some());
    volume.stage().refused(Code::FailedPrecondition, &["unstage"]);
    volume.tear_down();
    assert_comes_back(&volume);
    guest.unplug(&disk);
}

/// Checks that every report says so, and that no further pod gets the volume to write on.
#[track_caller]
fn assert_sick(guest: &Guest, volume: &GuestVolume, reason: &str) {
    let problems = volume.inspect().problems;
    assert!(problems.iter().any(|problem| problem.reason == reason), "{problems:?}");
    assert!(volume.stats().unwrap().volume_condition.unwrap().abnormal);
    let labels = [("volume_id", volume.id.as_str()), ("reason", reason)];
    wait_until("the metric", || {
        guest.metrics().value("blockagent_volume_problem", &labels) == Some(1.0)
    });

    let second = volume.variant(|it| it.for_pod("second"));
    second.publish().refused(Code::FailedPrecondition, &[&volume.id]);
    assert!(!guest.succeeds(format!("grep -F {} /proc/1/mounts", second.target.display())));
}

#[test]
fn hung_disks_delay_no_other_volume_and_tie_up_few_threads() {
    let guest = guest::shared();
    let (mounted_ebs, mounted) = ebs_in_use(&guest, Access::EXT4);
    let (new_ebs, new) = attached_ebs(&guest, Access::EXT4);
    let threads = || guest.run(format!("ls /proc/{}/task", guest.agent_pid())).lines().count();
    mounted.unpublish().unwrap();
    let threads_before = threads();
    guest.set_fault(&mounted_ebs, Fault::Hang);
    guest.set_fault(&new_ebs, Fault::Hang);

    let [hasty, hasty_new] =
        [&mounted, &new].map(|it| it.variant(|it| it.with_deadline(Duration::from_secs(1))));
    thread::scope(|scope| {
        let stuck = [scope.spawn(|| retry(|| mounted.unstage())), scope.spawn(|| new.stage())];
        wait_for_operation(&guest, &mounted.id);
        wait_for_operation(&guest, &new.id);
        thread::scope(|scope| {
            for _ in 0..10 {
                scope.spawn(|| {
                    for _ in 0..3 {
                        // Stats may answer or not. What counts is what they leave behind.
                        drop(
                            hasty
                                .variant(|it| Volume { target: it.staging.clone(), ..it.clone() })
                                .stats(),
                        );
                        hasty.unstage().unwrap_err();
                        hasty_new.stage().unwrap_err();
                    }
                });
            }
        });
        let threads_now = threads();
        assert!(threads_now <= threads_before + 12, "{threads_before} became {threads_now}");

        let other = guest.create(Source::Empty, "unaffected", 32 * MIB, Access::EXT4).unwrap();
        other.bring_up();
        let size =
            guest.metrics().value("blockagent_volume_size_bytes", &[("volume_id", &other.id)]);
        assert_eq!(size, Some((32 * MIB) as f64));
        other.tear_down();
        other.delete().unwrap();
        assert!(stuck.iter().all(|call| !call.is_finished()));

        guest.set_fault(&mounted_ebs, Fault::None);
        guest.set_fault(&new_ebs, Fault::None);
        for call in stuck {
            call.join().unwrap().unwrap();
        }
    });
    assert_comes_back(&mounted);
    new.unstage().unwrap();
    guest.detach(&mounted_ebs);
    guest.detach(&new_ebs);
}
