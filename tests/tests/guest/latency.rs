//! Latency tracing under the packaged unit, on NVMe disks.

use blockagent_tests::guest::{self, Fault, Guest};
use blockagent_tests::*;

use crate::support::attached_ebs;

const COUNT: &str = "blockagent_device_io_latency_seconds_count";
const ERRORS: &str = "blockagent_device_io_errors_total";

fn read_directly(path: impl std::fmt::Display, blocks: u32) -> String {
    format!("dd if={path} of=/dev/null iflag=direct bs=4k count={blocks} status=none")
}

#[track_caller]
fn of_reads(metrics: &Metrics, name: &str, id: &str, more: &[(&str, &str)]) -> f64 {
    let labels = [&[("volume_id", id), ("op", "read")], more].concat();
    metrics.value(name, &labels).unwrap_or_else(|| panic!("no {name} {labels:?}:\n{}", metrics.0))
}

/// Once udevd has ended its own reads.
fn settled(guest: &Guest) -> Metrics {
    guest.run("udevadm settle");
    guest.metrics()
}

#[test]
fn n_direct_reads_on_each_of_two_busy_volumes_raise_their_counts_by_n_and_no_others() {
    let guest = guest::shared();
    let (ebs, disk) = attached_ebs(&guest, Access::Block);
    let [pool, quiet] = ["read-much", "read-never"]
        .map(|name| guest.create(Source::Empty, name, 32 * MIB, Access::Block).unwrap());
    let volumes = [&disk, &pool, &quiet];
    volumes.iter().for_each(|volume| volume.bring_up());
    let reads = |metrics| volumes.map(|volume| of_reads(&metrics, COUNT, &volume.id, &[]));
    let before = reads(settled(&guest));

    let readers = [&disk, &pool].map(|it| guest.start(read_directly(it.target.display(), 3000)));
    readers.into_iter().for_each(|reader| drop(reader.finish()));

    assert_eq!(reads(guest.metrics()), [before[0] + 3000.0, before[1] + 3000.0, before[2]]);
    volumes.iter().for_each(|volume| volume.tear_down());
    [pool, quiet].iter().for_each(|volume| volume.delete().unwrap());
    guest.detach(&ebs);
}

#[test]
fn from_the_first_request_on_each_kind_counts_once_and_so_does_a_requeued_one() {
    let guest = guest::shared();
    let volume = guest.create(Source::Empty, "counted", 32 * MIB, Access::Block).unwrap();
    volume.bring_up();
    let target = volume.target.display();
    let counts = || {
        let metrics = settled(&guest);
        ["write", "flush", "discard"]
            .map(|op| metrics.value(COUNT, &[("volume_id", &volume.id), ("op", op)]).unwrap())
    };
    let write = |options| guest.run(format!("dd if=/dev/zero of={target} bs=4k {options}"));

    write("count=30 oflag=direct");
    assert_eq!(counts(), [30.0, 0.0, 0.0]);
    write("count=0 conv=fsync");
    assert_eq!(counts(), [30.0, 1.0, 0.0]);
    // A loop device has no FUA, so the kernel follows each of these with a flush and ends it again.
    write("count=5 oflag=direct,dsync");
    let [writes, flushes, _] = counts();
    assert!(writes == 35.0 && flushes >= 6.0, "{writes} writes and {flushes} flushes");
    guest.run(format!("blkdiscard --length 1M {target}"));
    assert_eq!(counts()[2], 1.0);

    let reads = || {
        let metrics = guest.metrics();
        [COUNT, ERRORS].map(|name| of_reads(&metrics, name, &volume.id, &[]))
    };
    guest.run("systemctl restart blockagent");
    guest.run(read_directly(&target, 20));
    assert_eq!(reads(), [20.0, 0.0]);

    // The loop driver completes the part that the file has and requeues the rest, which then fails.
    let image = format!("/var/lib/blockagent/pool/{}/image", volume.id);
    guest.run(format!("truncate -s 32K {image}"));
    assert!(!guest.succeeds(format!("dd if={target} of=/dev/null iflag=direct bs=64k count=1")));
    assert_eq!(reads(), [21.0, 1.0]);

    guest.run(format!("truncate -s 32M {image}"));
    volume.tear_down();
    volume.delete().unwrap();
}

#[test]
fn a_disk_delayed_by_100_ms_has_its_median_in_that_bucket_and_its_faults_show() {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, Access::Block);
    volume.bring_up();
    let read = |blocks| read_directly(volume.target.display(), blocks);
    let before = settled(&guest);
    let rise = |now: &Metrics, name: &str, more: &[(&str, &str)]| {
        of_reads(now, name, &ebs.id, more) - of_reads(&before, name, &ebs.id, more)
    };

    guest.set_fault(&ebs, Fault::Delay { milliseconds: 100 });
    guest.run(read(40));
    let delayed = guest.metrics();
    assert_eq!(rise(&delayed, COUNT, &[]), 40.0);
    let within = |le| rise(&delayed, "blockagent_device_io_latency_seconds_bucket", &[("le", le)]);
    assert_eq!(within("0.065536"), 0.0);
    assert!(within("0.131072") > 20.0, "{}", delayed.0);
    assert!(rise(&delayed, "blockagent_device_io_latency_seconds_sum", &[]) > 3.8);

    guest.set_fault(&ebs, Fault::Hang);
    let hung = guest.start(read(1));
    wait_until("a scrape to show the hung read", || {
        guest.metrics().value("blockagent_device_in_flight", &[("volume_id", &ebs.id)]) == Some(1.0)
    });
    guest.set_fault(&ebs, Fault::None);
    hung.finish();

    // The driver tries a failed request several times.
    guest.set_fault(&ebs, Fault::Fail);
    assert!(!guest.succeeds(read(1)));
    let failed = guest.metrics();
    assert_eq!(rise(&failed, COUNT, &[]), 42.0);
    assert_eq!(rise(&failed, ERRORS, &[]), 1.0);

    // The look-alike has no statistics page. It was asked at every scrape.
    assert!(!failed.0.contains("aws_ebs_csi_"), "{}", failed.0);
    let log = guest.run(format!("journalctl -u blockagent -o cat VOLUME_ID={}", ebs.id));
    assert_eq!(log.matches("EBS statistics: the controller answered").count(), 1, "{log}");

    guest.set_fault(&ebs, Fault::None);
    volume.tear_down();
    guest.detach(&ebs);
    assert!(!guest.metrics().0.contains(&ebs.id));
}

#[test]
fn a_filesystem_on_a_partition_counts_its_own_reads_and_not_its_neighbours() {
    let guest = guest::shared();
    let disk = guest.nvme(64 * MIB);
    guest.plug(&disk);
    let device = guest.device(&disk);
    guest.run(format!("printf 'size=16M\\n,\\n' | flock {device} sfdisk -q --label gpt {device}"));
    let volume = guest.volume("ebs", &disk.id, Access::EXT4);
    let volume = volume.but(|volume| volume.with_context("partition", "2"));
    volume.bring_up();
    let data = volume.data_path();
    guest.run(format!("dd if=/dev/urandom of={} bs=1M count=1 conv=fsync", data.display()));

    let before = of_reads(&settled(&guest), COUNT, &disk.id, &[]);
    guest.run(read_directly(format!("{device}p1"), 50));
    guest.run(read_directly(data.display(), 200));
    let after = guest.metrics();
    assert_eq!(of_reads(&after, COUNT, &disk.id, &[]), before + 200.0);
    assert!(after.value(COUNT, &[("volume_id", &disk.id), ("op", "flush")]) > Some(0.0));

    volume.tear_down();
    guest.unplug(&disk);
}
