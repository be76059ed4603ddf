//! Disks that arrive and grow while the agent runs.

use std::thread;
use std::time::{Duration, Instant};

use blockagent_tests::guest::{self, Guest};
use blockagent_tests::{Access, MIB, api, assert_mentions, cases, retry, wait_for};

use crate::support::*;

const WAITS: &str = "blockagent_disk_wait_seconds_count";
/// A call that is sent second and waits this long in vain shows that the first is waiting too.
const SHORT_WAIT: Duration = Duration::from_secs(2);

cases!(a_stage_returns_soon_after_its_disk_is_plugged: with_udevd = true, udevd_stopped = false);
fn a_stage_returns_soon_after_its_disk_is_plugged(udevd: bool) {
    let guest = guest::shared();
    let disk = guest.nvme(32 * MIB);
    let volume = guest.volume("disk", &disk.id, Access::EXT4);
    guest.plug(&disk);
    volume.bring_up();
    volume.write(&disk.id);
    volume.tear_down();
    guest.unplug(&disk);
    guest.run(if udevd { START_UDEVD } else { STOP_UDEVD });
    let waits = |guest: &Guest| guest.metrics().value(WAITS, &[]).unwrap_or(0.0);

    let mut uevents =
        guest.start("udevadm monitor --kernel --subsystem-match=block & read -r _ || kill $!");
    uevents.expect("the kernel uevent");
    let (waits_before, delay) = thread::scope(|scope| {
        let stage = scope.spawn(|| volume.stage().map(|()| Instant::now()));
        volume.variant(|it| it.with_deadline(SHORT_WAIT)).stage().unwrap_err();
        let waits_before = waits(&guest);
        guest.plug(&disk);
        uevents.expect(" add ");
        let announced = Instant::now();
        (waits_before, stage.join().unwrap().unwrap().saturating_duration_since(announced))
    });
    println!("from the uevent to the answer: {delay:?}");
    // An agent that missed the event would wait out its 60 seconds.
    assert!(delay < Duration::from_secs(30), "{delay:?}");
    assert!(waits(&guest) > waits_before);
    // Nor was it the poll that stands in for uevents.
    assert_mentions(&guest.run("blockctl doctor"), &["listening to the kernel", "same as PID 1"]);

    assert_comes_back(&volume);
    guest.unplug(&disk);
    guest.run(START_UDEVD);
}

#[test]
fn thirty_two_disks_plugged_at_once_are_all_staged_on_the_right_paths() {
    let guest = guest::shared();
    let disks: Vec<_> = (0..32).map(|_| guest.nvme(16 * MIB)).collect();
    let volumes: Vec<_> =
        disks.iter().map(|it| guest.volume("disk", &it.id, Access::EXT4)).collect();
    thread::scope(|scope| {
        disks.iter().for_each(|disk| guest.plug(disk));
        for volume in &volumes {
            scope.spawn(|| retry(|| volume.stage()).unwrap());
        }
    });

    let serials = guest.run(
        "grep ^/dev/nvme /proc/1/mounts | while read -r device path _; do
             read -r serial </sys/block/${device#/dev/}/device/serial; echo $serial $path
         done",
    );
    assert_eq!(serials.lines().count(), 32, "{serials}");
    for (disk, volume) in disks.iter().zip(&volumes) {
        let wanted = format!("{} {}", disk.serial, volume.staging.display());
        assert!(serials.lines().any(|line| line == wanted), "no {wanted} in:\n{serials}");
        volume.unstage().unwrap();
    }
    disks.iter().for_each(|disk| guest.unplug(disk));
}

#[test]
fn blockctl_shows_attachments_as_they_happen() {
    let guest = guest::shared();
    let disk = guest.nvme(32 * MIB);
    let mut watch = guest.start("blockctl devices --watch & read -r _ || kill $!");
    // How many lists a change gives depends on how its events fall, so each is judged by itself.
    let mut next_list_has_it = || {
        let list = watch.expect("\n\n");
        assert_mentions(&list, &["virtio-root"]);
        for row in list.lines().filter(|row| row.contains("/dev/nvme")) {
            assert!(row.starts_with(&disk.id) && row.ends_with("  eligible"), "{list}");
        }
        list.contains(&disk.id)
    };
    assert!(!next_list_has_it());
    // An unplug this soon meets the scans that udevd's new links set off.
    for _ in 0..10 {
        guest.plug(&disk);
        while !next_list_has_it() {}
        guest.unplug(&disk);
        while next_list_has_it() {}
    }
    assert_eq!(listed(&guest, &disk.id), None);
}

#[test]
fn a_virtio_disk_grows_under_its_filesystem() {
    let guest = guest::shared();
    let disk = guest.virtio(32 * MIB);
    let volume = guest.volume("disk", &disk.id, Access::EXT4);
    guest.plug(&disk);
    volume.bring_up();
    thread::scope(|scope| {
        let expand = scope.spawn(|| volume.expand(128 * MIB));
        volume.with_deadline(SHORT_WAIT).expand(128 * MIB).unwrap_err();
        guest.resize(&disk, 128 * MIB);
        assert_eq!(expand.join().unwrap().unwrap(), 128 * MIB);
    });
    assert!(volume.size_in_pod() > 100 * MIB);
    volume.tear_down();
    guest.unplug(&disk);
}

#[test]
fn a_scsi_disk_is_named_by_its_wwid_and_is_not_eligible_unless_allowed() {
    let guest = guest::shared();
    guest.run("modprobe sd_mod; modprobe scsi_debug");
    let is_scsi = |device: &api::Device| device.kind() == api::DeviceKind::Scsi;
    let device = wait_for("the disk", || guest.devices().into_iter().find(is_scsi));
    assert_eq!(device.id, format!("wwid-{}", guest.run("cat /sys/block/sda/device/wwid")));
    assert!(device.ineligible.contains("devices.allow"), "{device:?}");
    guest.wait_until("rmmod scsi_debug");
}
