//! Disks that go, come back, move to another node, or come back blank.

use blockagent_tests::guest::{self, Fault, Guest, GuestVolume, Machine, PoolLab, Target};
use blockagent_tests::*;

use super::{DISK_SIZE, POOL, blank, discard, fingerprint, pool_on_two_disks, problems, two_disks};
use crate::support::assert_comes_back;

const RECREATE: &str = "on_loss = 'recreate'\n";
const SHORT_WAITS: &str = "Environment=BLOCKAGENT_SHORTEN_TO_SECONDS=6";

#[track_caller]
fn assert_lost(lab: &PoolLab, volume: &GuestVolume, name: &str) {
    volume.stage().refused(Code::FailedPrecondition, &["is lost"]);
    let again = lab.create_in(POOL, Source::Empty, name, 8 * MIB, volume.access);
    again.map(drop).refused(Code::FailedPrecondition, &["is lost"]);
    assert_eq!(problems(volume), ["volume_lost"]);
    let listing = lab.run("blockctl volumes");
    assert_mentions(
        listing.lines().find(|it| it.contains(&volume.id)).unwrap(),
        &[name, "volume_lost"],
    );
    volume.unstage().unwrap();
    volume.delete().unwrap();
    assert!(lab.csi("local").volumes().unwrap().iter().all(|it| it.volume_id != volume.id));
}

#[test]
fn pools_come_back_with_their_volumes_after_a_reboot_and_on_another_node() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let pools =
        ["lvm", "images"].map(|pool_type| (pool_type, two_disks(&lab, pool_type, pool_type)));
    let config: String = pools.iter().map(|(_, (_, table))| table.clone() + RECREATE).collect();
    lab.configure(&config);
    let groups = pools.each_ref().map(|(pool, _)| lab.ready(pool, 2).volume_group);
    let volumes =
        pools.each_ref().map(|(pool, _)| lab.volume_in_use(pool, pool, 32 * MIB, Access::EXT4));
    let disks: Vec<_> = pools.iter().flat_map(|(_, (disks, _))| disks).collect();
    let first_name = lab.device(disks[0]);

    // The agent starts before any of them is there.
    lab.reboot();
    lab.csi("local");
    volumes[0].stage().refused(Code::Unavailable, &["disks are missing"]);
    volumes[1].delete().refused(Code::Unavailable, &["disks are missing"]);
    lab.replug_all();
    assert_ne!(lab.device(disks[0]), first_name);
    assert_eq!(pools.each_ref().map(|(pool, _)| lab.ready(pool, 2).volume_group), groups);
    volumes.iter().for_each(assert_comes_back);

    lab.forget_pools();
    disks.iter().for_each(|disk| lab.pull(disk));
    let other = Guest::boot(Machine::default());
    other.install();
    let there = PoolLab::new(&other);
    disks.iter().for_each(|disk| there.replug(disk));
    there.configure(&config);
    assert_eq!(pools.each_ref().map(|(pool, _)| there.ready(pool, 2).volume_group), groups);
    for volume in &volumes {
        assert_comes_back(&there.volume("local", &volume.id, Access::EXT4));
    }
}

cases!(disks_that_all_come_back_blank_are_refused_until_an_operator_accepts: lvm = "lvm", images = "images");
fn disks_that_all_come_back_blank_are_refused_until_an_operator_accepts(pool_type: &str) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disks = pool_on_two_disks(&lab, pool_type);
    let volume = lab.volume_in_use(POOL, "data", 8 * MIB, Access::Block);
    volume.tear_down();
    disks.iter().for_each(|disk| lab.pull(disk));
    disks.iter().for_each(|disk| blank(disk));
    disks.iter().for_each(|disk| lab.replug(disk));

    lab.wait_for_status(POOL, |it| {
        it.disks.iter().filter(|it| it.reason.contains("it is empty")).count() == 2
    });
    let way_out = ["missing or blank", "blockctl accept-pool test", "on_loss"];
    volume.stage().refused(Code::Unavailable, &way_out);
    volume.delete().refused(Code::Unavailable, &way_out);
    assert_eq!(disks.each_ref().map(|disk| data::allocated(&disk.file)), [0, 0]);

    lab.run("blockctl accept-pool test --yes");
    assert_eq!(lab.ready(POOL, 2).volume_count, 0);
    assert_lost(&lab, &volume, "data");
    discard(&lab.volume_in_use(POOL, "data", 8 * MIB, Access::Block));
}

cases!(lost_volumes_can_be_deleted_before_the_pool_has_a_new_disk: lvm = "lvm", images = "images");
fn lost_volumes_can_be_deleted_before_the_pool_has_a_new_disk(pool_type: &str) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disks = pool_on_two_disks(&lab, pool_type);
    let volume = lab.create_in(POOL, Source::Empty, "data", 8 * MIB, Access::Block).unwrap();
    disks.iter().for_each(|disk| lab.pull(disk));
    lab.unavailable(POOL, "all of its disks");
    lab.run("blockctl accept-pool test --yes");

    volume.stage().refused(Code::FailedPrecondition, &["is lost"]);
    volume.delete().unwrap();
    assert_eq!(lab.csi("local").volumes().unwrap(), []);
}

#[test]
fn a_copy_of_a_disk_or_a_missing_lvm2_is_never_taken_for_an_empty_pool() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (disk, copy) = (lab.add(lab.nvme(64 * MIB)), lab.nvme(64 * MIB));
    lab.configure(&PoolLab::table(POOL, "lvm", &[&disk, &copy]));
    lab.ready(POOL, 1);
    let volume = lab.create_in(POOL, Source::Empty, "data", 8 * MIB, Access::Block).unwrap();

    // As on a node that has been set up anew.
    lab.forget_pools();
    lab.run("mv /sbin/lvm /sbin/lvm.away");
    lab.restart_agent();
    volume.delete().refused(Code::Unavailable, &["lvm2"]);
    lab.stop_agent();
    lab.run("mv /sbin/lvm.away /sbin/lvm");
    std::fs::copy(&disk.file, &copy.file).unwrap();
    let copy = lab.add(copy);
    lab.restart_agent();
    volume.delete().refused(Code::Unavailable, &["the same LVM label"]);
    lab.pull(&copy);
    assert_eq!(lab.ready(POOL, 1).volume_count, 1);
}

#[test]
fn a_matching_disk_that_hangs_does_not_hold_up_the_pool() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (good, late, spare) =
        (lab.add(lab.nvme(2 * DISK_SIZE)), lab.nvme(DISK_SIZE), lab.ebs(DISK_SIZE));
    lab.configure(&PoolLab::table(POOL, "images", &[&good]));
    lab.ready(POOL, 1);
    lab.attach(&spare);
    lab.run("udevadm settle");
    lab.set_fault(&spare, Fault::Hang);
    lab.configure(&format!("[pools.{POOL}]\ndisks = {:?}", [&good.id, &late.id, &spare.id]));

    lab.add(late);
    assert_eq!(lab.ready(POOL, 2).disks[2].reason, "it does not answer");
    lab.set_fault(&spare, Fault::None);
    lab.ready(POOL, 3);
    lab.forget_pools();
    lab.detach(&spare);
}

fn instance_store(lab: &PoolLab) -> Target {
    let mut disk = lab.ebs(DISK_SIZE);
    (disk.model, disk.serial) =
        ("Amazon EC2 NVMe Instance Storage".into(), format!("AWS{}", lab.next_number()));
    lab.attach(&disk);
    disk
}

cases!(instance_store_that_comes_back_blank_makes_a_new_pool_and_its_volumes_are_reported_lost:
    lvm = "lvm", images = "images");
fn instance_store_that_comes_back_blank_makes_a_new_pool_and_its_volumes_are_reported_lost(
    pool_type: &str,
) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disks = [(); 2].map(|()| instance_store(&lab));
    lab.override_unit(SHORT_WAITS);
    lab.configure(&format!(
        "[pools.{POOL}]\ntype = '{pool_type}'\ndisks = ['instance-store']\n{RECREATE}"
    ));
    let group = lab.ready(POOL, 2).volume_group;
    let volume = lab.volume_in_use(POOL, "data", 8 * MIB, Access::Block);
    let snapshot = volume.snapshot("monday").unwrap().snapshot_id;
    volume.tear_down();

    // After a stop and a start, the disks have other serial numbers.
    lab.stop_agent();
    disks.iter().for_each(|disk| lab.detach(disk));
    let disks = [(); 2].map(|()| instance_store(&lab));
    lab.restart_agent();
    assert_ne!(lab.ready(POOL, 2).volume_group, group);
    lab.restart_agent();
    lab.ready(POOL, 2);
    let restored =
        lab.create_in(POOL, Source::Snapshot(&snapshot), "restored", 8 * MIB, Access::Block);
    restored.map(drop).refused(Code::FailedPrecondition, &["is lost"]);
    assert!(!lab.csi("local").snapshots().unwrap()[0].ready_to_use);
    lab.csi("local").delete_snapshot(&snapshot).unwrap();
    assert_lost(&lab, &volume, "data");
    lab.forget_pools();
    disks.iter().for_each(|disk| lab.detach(disk));
}

cases!(one_disk_of_two_that_is_late_or_blank_is_never_taken_for_a_loss: lvm = "lvm", images = "images");
fn one_disk_of_two_that_is_late_or_blank_is_never_taken_for_a_loss(pool_type: &str) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let ([kept, lost], table) = two_disks(&lab, POOL, pool_type);
    lab.override_unit("Environment=BLOCKAGENT_SHORTEN_TO_SECONDS=3");
    lab.configure(&(table + RECREATE));
    let group = lab.ready(POOL, 2).volume_group;
    let volume = lab.volume_in_use(POOL, "data", 8 * MIB, Access::Block);

    // Its device stays dead until it is staged again.
    lab.pull(&lost);
    lab.unavailable(POOL, &format!("some of its disks are missing or blank: {}", lost.id));
    assert!(problems(&volume).contains(&"pool_unavailable".into()));
    assert_eq!(lab.metrics().value("blockagent_pool_disks_missing", &[("pool", POOL)]), Some(1.0));
    volume.tear_down();
    lab.restart_agent();
    volume.stage().refused(Code::Unavailable, &[&lost.id]);
    lab.replug(&lost);
    assert_eq!(lab.ready(POOL, 2).volume_group, group);
    assert_comes_back(&volume);

    lab.pull(&lost);
    blank(&lost);
    lab.replug(&lost);
    lab.wait_for_status(POOL, |it| it.disks.iter().any(|disk| disk.reason.contains("it is empty")));
    let before = fingerprint(&kept);
    lab.restart_agent();
    let create = lab.create_in(POOL, Source::Empty, "new", 8 * MIB, Access::Block);
    create.map(drop).refused(Code::Unavailable, &[&lost.id, "accept-pool test"]);
    volume.delete().refused(Code::Unavailable, &[&lost.id]);
    assert_mentions(&lab.run("sleep 5; blockctl accept-pool test --dry-run"), &["will be lost"]);
    assert_eq!((fingerprint(&kept), data::allocated(&lost.file)), (before, 0));

    lab.run("blockctl accept-pool test --yes");
    assert_eq!(lab.ready(POOL, 2).volume_group, group);
    assert_lost(&lab, &volume, "data");
}

#[test]
fn a_logical_volume_that_has_all_its_disks_outlasts_the_loss_of_another() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (first, second) = (lab.add(lab.nvme(DISK_SIZE)), lab.nvme(DISK_SIZE));
    lab.configure(&PoolLab::table(POOL, "lvm", &[&first, &second]));
    lab.ready(POOL, 1);
    let safe = lab.volume_in_use(POOL, "safe", 32 * MIB, Access::EXT4);
    safe.tear_down();
    let second = lab.add(second);
    lab.ready(POOL, 2);
    let striped = lab.volume_in_use(POOL, "striped", 8 * MIB, Access::Block);

    lab.pull(&second);
    lab.unavailable(POOL, "some of its disks");
    assert_comes_back(&safe);
    assert_eq!(problems_while_staged(&striped), ["disk_gone", "pool_unavailable"]);
    striped.tear_down();
    let found = lab.run("blockctl accept-pool test --yes");
    assert!(found.contains("striped") && !found.contains("safe"), "{found}");
    lab.ready(POOL, 1);
    assert_lost(&lab, &striped, "striped");
    assert_comes_back(&safe);
}

fn problems_while_staged(volume: &GuestVolume) -> Vec<String> {
    let mut reasons = problems(volume);
    reasons.retain(|reason| reason != "writes_failed");
    reasons
}

#[test]
fn lvm_hanging_on_a_dead_disk_holds_up_no_other_pool_disk_or_scrape() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (dying, good) = (instance_store(&lab), lab.add(lab.nvme(DISK_SIZE)));
    let other = PoolLab::table("other", "lvm", &[&good]);
    // The disk dies just as lvcreate starts.
    lab.wrap_tool(
        "lvm",
        r#"if [ $1 = lvcreate ] && rm /run/hold 2>/dev/null; then
               until rm /run/go 2>/dev/null; do sleep 0.1; done
           fi
           exec $tool "$@""#,
    );
    lab.override_unit(SHORT_WAITS);
    lab.configure(&format!("{other}[pools.{POOL}]\ntype = 'lvm'\ndisks = ['instance-store']"));
    lab.ready(POOL, 1);
    lab.ready("other", 1);
    let held = lab.start("touch /run/hold; blockctl create held --pool test --size 8M --block");
    lab.wait_until("pgrep -f '[l]vm lvcreate'");
    lab.set_fault(&dying, Fault::Hang);
    lab.run("touch /run/go");

    lab.unavailable(POOL, "do not answer");
    let refused = lab.create_in(POOL, Source::Empty, "next", 8 * MIB, Access::Block);
    refused.map(drop).refused(Code::Unavailable, &["do not answer"]);
    for pool in ["other", "default"] {
        discard(&lab.volume_in_use(pool, "data", 8 * MIB, Access::Block));
    }
    let disk = lab.add(lab.nvme(8 * MIB));
    let raw = lab.volume("disk", &disk.id, Access::Block);
    raw.stage().and_then(|()| raw.unstage()).unwrap();
    let up = |pool| lab.metrics().value("blockagent_pool_up", &[("pool", pool)]);
    assert_eq!([up(POOL), up("other")], [Some(0.0), Some(1.0)]);
    lab.restart_agent();
    assert!(lab.csi("local").is_ready() && lab.class("other").capacity(Source::Empty).unwrap() > 0);

    lab.set_fault(&dying, Fault::None);
    held.wait();
    assert_eq!(lab.ready(POOL, 1).volume_count, 1);
    lab.forget_pools();
    lab.detach(&dying);
}
