//! The right disk, or none.

use std::time::Duration;

use blockagent_tests::guest::{self, Guest, Target};
use blockagent_tests::{Access, Code, MIB, Refusal, wait_until};

use crate::support::*;

#[test]
fn a_by_id_link_that_a_stalled_udevd_left_never_leads_to_the_wrong_disk() {
    let guest = guest::shared();
    let (first, second) = (guest.nvme(32 * MIB), guest.nvme(32 * MIB));
    await_free_nvme_names(&guest);
    guest.plug(&first);
    let device = guest.device(&first);
    let by_id = format!("/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_{}", first.serial);
    guest.wait_until(format!("[ -e {by_id} ]"));
    guest.run(format!(
        "udevadm settle; ln -s {by_id} /etc/blockagent/devices/linked
         udevadm control --stop-exec-queue"
    ));
    guest.unplug(&first);
    guest.wait_until(format!("[ ! -e {} ]", device.trim_end_matches("n1")));
    guest.plug(&second);
    assert_eq!(guest.device(&second), device);
    assert_eq!(guest.run(format!("realpath {by_id}")), device, "the link should be stale");

    let volume = guest.volume("disk", &first.id, Access::EXT4);
    for volume in [&volume, &guest.volume("disk", "linked", Access::EXT4)] {
        volume.variant(|it| it.with_deadline(Duration::from_secs(3))).stage().unwrap_err();
        assert_eq!(staged_device(&guest, volume), "");
    }
    guest.plug(&first);
    volume.stage().unwrap();
    assert_eq!(staged_device(&guest, &volume), guest.device(&first));
    guest.run(format!("cmp -n 32M {device} /dev/zero"));

    volume.unstage().unwrap();
    guest.run("rm /etc/blockagent/devices/linked; udevadm control --start-exec-queue");
    guest.unplug(&first);
    guest.unplug(&second);
}

#[test]
fn disks_that_come_back_in_another_order_or_as_n2_are_told_apart() {
    let guest = guest::shared();
    await_free_nvme_names(&guest);
    let (first, first_volume) = ebs_in_use(&guest, Access::EXT4);
    let (mut second, second_volume) = ebs_in_use(&guest, Access::EXT4);
    let first_device = staged_device(&guest, &first_volume);
    for (ebs, volume) in [(&first, &first_volume), (&second, &second_volume)] {
        volume.tear_down();
        guest.detach(ebs);
    }
    await_free_nvme_names(&guest);

    second.namespaces = vec![2];
    assert_eq!(guest.attach(&second), first_device);
    assert_ne!(guest.attach(&first), first_device);
    assert_comes_back(&first_volume);
    assert_comes_back(&second_volume);
    guest.detach(&first);
    guest.detach(&second);
}

#[test]
fn one_serial_on_two_namespaces_is_refused_as_ambiguous() {
    let guest = guest::shared();
    let mut ebs = guest.ebs(32 * MIB);
    ebs.namespaces = vec![1, 2];
    guest.attach(&ebs);
    assert_ambiguous(&guest, &ebs);

    guest.remove_namespace(&ebs, 1);
    wait_until("one disk", || guest.devices().iter().filter(|it| it.id == ebs.id).count() == 1);
    let volume = guest.volume("ebs", &ebs.id, Access::EXT4);
    volume.stage().unwrap();
    assert!(staged_device(&guest, &volume).ends_with("n2"));
    volume.unstage().unwrap();
    guest.detach(&ebs);
}

#[test]
fn one_serial_on_two_controllers_is_refused_until_one_leaves() {
    let guest = guest::shared();
    let (ebs, mut twin) = (guest.ebs(32 * MIB), guest.ebs(32 * MIB));
    twin.serial.clone_from(&ebs.serial);
    guest.attach(&ebs);
    guest.attach(&twin);
    assert_ambiguous(&guest, &ebs);

    guest.detach(&twin);
    let volume = guest.volume("ebs", &ebs.id, Access::EXT4);
    volume.stage().unwrap();
    volume.unstage().unwrap();
    guest.run(format!("cmp -n 32M {} /dev/zero", twin.file()));
    guest.detach(&ebs);
}

#[track_caller]
fn assert_ambiguous(guest: &Guest, ebs: &Target) {
    wait_until("both disks", || guest.devices().iter().filter(|it| it.id == ebs.id).count() == 2);
    let stage = guest.volume("ebs", &ebs.id, Access::EXT4).stage();
    stage.refused(Code::FailedPrecondition, &["ambiguous", "/dev/nvme"]);
    guest.run(format!("cmp -n 32M {} /dev/zero", ebs.file()));
}

#[test]
fn the_root_disk_is_refused_even_when_the_config_allows_it() {
    let guest = guest::shared();
    for access in [Access::EXT4, Access::Block] {
        let volume = guest.volume("disk", "virtio-root", access);
        volume.stage().refused(Code::FailedPrecondition, &["/dev/vda", "mounted at /"]);
        volume.publish().refused(Code::FailedPrecondition, &[]);
        assert!(!guest.succeeds(format!("mountpoint {}", volume.target.display())));
    }
}

#[test]
fn a_disk_that_device_mapper_holds_is_refused_naming_the_holder() {
    let guest = guest::shared();
    let ebs = guest.ebs(32 * MIB);
    let device = guest.attach(&ebs);
    guest.run(format!("dmsetup create hosts-own --table '0 2048 linear {device} 0'"));
    for access in [Access::EXT4, Access::Block] {
        let stage = guest.volume("ebs", &ebs.id, access).stage();
        stage.refused(Code::FailedPrecondition, &[&device, "hosts-own"]);
    }
    guest.run(format!("dmsetup remove --retry hosts-own; cmp -n 32M {device} /dev/zero"));
    guest.detach(&ebs);
}

#[test]
fn the_inventory_is_right_after_uevents_overflow_the_socket() {
    let guest = guest::shared();
    let (leaving, arriving) = (guest.nvme(32 * MIB), guest.nvme(32 * MIB));
    guest.plug(&leaving);
    wait_until("the first disk", || listed(&guest, &leaving.id).is_some());

    // A process's first netlink socket has its pid as its address. The ninth column counts drops.
    let pid = guest.agent_pid();
    guest.run(format!(
        "{STOP_UDEVD}; kill -STOP {pid}
         until grep -Eq '^[^ ]+ +15 +{pid} +([^ ]+ +){{5}}[1-9]' /proc/net/netlink; do
             for _ in $(seq 500); do echo change >/sys/block/vdb/uevent; done
         done"
    ));
    guest.unplug(&leaving);
    guest.plug(&arriving);
    let device = guest.device(&arriving);
    guest.run(format!("kill -CONT {pid}"));

    wait_until("the second disk", || {
        listed(&guest, &arriving.id).is_some_and(|it| it.path == device)
    });
    assert_eq!(listed(&guest, &leaving.id), None);
    guest.unplug(&arriving);
    wait_until("later events to be heard", || listed(&guest, &arriving.id).is_none());
    assert_eq!(guest.agent_pid(), pid);
    guest.run(START_UDEVD);
}
