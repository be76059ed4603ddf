//! EBS look-alikes through `--backend ebs`.

use blockagent_tests::guest::{self, GuestVolume, Job};
use blockagent_tests::{Access, Code, MIB, Refusal, Source, api, cases, wait_for};

use crate::support::*;

cases!(a_volume_grows_under_a_writer_whether_announced_or_silently:
    ext4 = Access::EXT4, xfs = Access::XFS, raw = Access::Block);
fn a_volume_grows_under_a_writer_whether_announced_or_silently(access: Access) {
    let guest = guest::shared();
    let (ebs, volume) = ebs_in_use(&guest, access);
    assert_eq!(listed(&guest, &ebs.id).unwrap().kind(), api::DeviceKind::Ebs);
    let mut writer = volume.start_writer();

    guest.grow(&ebs, 512 * MIB);
    assert_grows(&volume, &mut writer, 512 * MIB);

    guest.grow_silently(&ebs, 1024 * MIB);
    assert_eq!(listed(&guest, &ebs.id).unwrap().size_bytes, 512 * MIB);
    assert_grows(&volume, &mut writer, 1024 * MIB);

    writer.finish();
    volume.tear_down();
    guest.detach(&ebs);
    guest.attach(&ebs);
    assert_comes_back(&volume);
    guest.detach(&ebs);
}

#[track_caller]
fn assert_grows(volume: &GuestVolume, writer: &mut Job, size: u64) {
    assert_eq!(volume.expand(size).unwrap(), size);
    assert!((size * 3 / 4..=size).contains(&volume.size_in_pod()));
    writer.expect_next("wrote");
}

#[test]
fn ext4_in_the_pool_grows_under_a_writer() {
    let guest = guest::shared();
    let volume = guest.create(Source::Empty, "growing", 32 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    let mut writer = volume.start_writer();
    volume.controller_expand(512 * MIB).unwrap();
    assert_grows(&volume, &mut writer, 512 * MIB);
    writer.finish();
    volume.tear_down();
    volume.delete().unwrap();
}

#[test]
fn a_volume_that_has_not_grown_is_never_reported_as_grown() {
    let guest = guest::shared();
    let (ebs, volume) = ebs_in_use(&guest, Access::Block);
    // The agent's own wait ends this. Under emulation, a short deadline could pass before its answer.
    volume.expand(64 * MIB).refused(Code::Unavailable, &["has not grown"]);
    volume.tear_down();
    guest.detach(&ebs);
}

#[test]
fn a_partition_is_staged_and_its_whole_disk_is_not_formatted() {
    let guest = guest::shared();
    let ebs = guest.ebs(64 * MIB);
    guest.run(format!("printf 'size=16M\\n,\\n' | sfdisk -q --label gpt {}", ebs.file()));
    let device = guest.attach(&ebs);
    let whole = guest.volume("ebs", &ebs.id, Access::EXT4);
    whole.stage().refused(Code::FailedPrecondition, &["partition table"]);

    let second = whole.variant(|volume| volume.with_context("partition", "2"));
    second.bring_up();
    assert_eq!(staged_device(&guest, &second), format!("{device}p2"));
    assert_eq!(listed(&guest, &ebs.id).unwrap().partitions, [1, 2]);
    second.tear_down();
    guest.run(format!("cmp -n 16M {device}p1 /dev/zero"));
    guest.detach(&ebs);
}

#[test]
fn noise_is_formatted_on_ebs_and_refused_on_instance_store() {
    let guest = guest::shared();
    let (ebs, mut store) = (guest.ebs(16 * MIB), guest.ebs(16 * MIB));
    (store.model, store.serial) = ("Amazon EC2 NVMe Instance Storage".into(), "AWS1F".into());
    guest.run(format!("head -c 16M /dev/urandom | tee {} >{}", ebs.file(), store.file()));
    guest.attach(&ebs);
    guest.attach(&store);

    let volume = guest.volume("ebs", &ebs.id, Access::EXT4);
    volume.stage().unwrap();
    volume.unstage().unwrap();

    let device = wait_for("the disk", || listed(&guest, "nvme-AWS1F"));
    assert_eq!(device.kind(), api::DeviceKind::InstanceStore);
    let volume = guest.volume("disk", &device.id, Access::EXT4);
    volume.stage().refused(Code::FailedPrecondition, &["not formatting"]);
    guest.detach(&ebs);
    guest.detach(&store);
}

#[test]
fn an_instance_store_disk_is_asked_for_its_statistics_though_it_is_not_staged() {
    let guest = guest::shared();
    let mut store = guest.ebs(16 * MIB);
    (store.model, store.serial) = ("Amazon EC2 NVMe Instance Storage".into(), "AWS2E".into());
    guest.attach(&store);
    wait_for("the disk", || listed(&guest, "nvme-AWS2E"));

    // The look-alike has no statistics page, so each scrape counts it as an error.
    let errors =
        || guest.metrics().value("aws_ec2_instance_store_csi_nvme_collector_errors_total", &[]);
    let before = errors().unwrap();
    assert_eq!(errors(), Some(before + 1.0));
    guest.wait_until(
        "journalctl -u blockagent -o cat VOLUME_ID=nvme-AWS2E |
         grep 'instance store statistics: the controller answered'",
    );
    guest.detach(&store);
    wait_for("its series to end", || errors().is_none().then_some(()));
}
