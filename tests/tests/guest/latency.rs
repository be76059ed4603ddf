//! Under the packaged unit, the latency histograms count each request to a volume once, and nothing
//! else.

use blockagent_tests::guest::{self, Fault, Guest, GuestVolume};
use blockagent_tests::*;

use crate::support::attached_ebs;

const COUNT: &str = "blockagent_device_io_latency_seconds_count";
const SUM: &str = "blockagent_device_io_latency_seconds_sum";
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

cases!(n_direct_reads_on_each_of_two_busy_volumes_raise_their_counts_by_n_and_no_others:
    raw = Access::Block, ext4 = Access::EXT4, xfs = Access::XFS);
fn n_direct_reads_on_each_of_two_busy_volumes_raise_their_counts_by_n_and_no_others(
    access: Access,
) {
    let guest = guest::shared();
    let (ebs, disk) = attached_ebs(&guest, Access::Block);
    let pool = guest.create(Source::Empty, "read-much", access.small_size(), access).unwrap();
    let quiet = guest.create(Source::Empty, "read-never", 32 * MIB, Access::Block).unwrap();
    let volumes = [&disk, &pool, &quiet];
    volumes.iter().for_each(|volume| volume.bring_up());
    let data = pool.data_path();
    guest.run(format!(
        "dd if=/dev/zero of={} bs=4M count=3 oflag=direct conv=fsync",
        data.display()
    ));
    let reads = |metrics| volumes.map(|volume| of_reads(metrics, COUNT, &volume.id, &[]));
    let before = settled(&guest);

    // The last is no volume's.
    let paths = [disk.target.to_str().unwrap(), data.to_str().unwrap(), "/dev/vdb"];
    let readers = paths.map(|path| guest.start(read_directly(path, 3000)));
    readers.into_iter().for_each(|reader| drop(reader.finish()));

    let ([of_disk, of_pool, of_quiet], after) = (reads(&before), guest.metrics());
    assert_eq!(reads(&after), [of_disk + 3000.0, of_pool + 3000.0, of_quiet]);
    assert!(of_reads(&after, SUM, &pool.id, &[]) > of_reads(&before, SUM, &pool.id, &[]));
    assert_eq!(of_reads(&after, ERRORS, &pool.id, &[]), 0.0);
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

    assert_eq!(counts(), [0.0; 3]);
    write("count=30 oflag=direct");
    assert_eq!(counts(), [30.0, 0.0, 0.0]);
    write("count=0 conv=fsync");
    assert_eq!(counts(), [30.0, 1.0, 0.0]);
    // A loop device has no FUA, so the kernel follows each of these with a flush and ends it again.
    // The sync is a second flush.
    write("count=5 oflag=direct,dsync");
    assert_eq!(counts(), [35.0, 11.0, 0.0]);
    guest.run(format!("blkdiscard --length 1M {target}"));
    assert_eq!(counts()[2], 1.0);

    let reads = || {
        let metrics = guest.metrics();
        [COUNT, ERRORS].map(|name| of_reads(&metrics, name, &volume.id, &[]))
    };
    guest.run("systemctl restart blockagent");
    assert_eq!(reads(), [0.0, 0.0]);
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
    assert!(rise(&delayed, SUM, &[]) > 3.8);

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
    let is_of_a_volume = |line: &str| line.starts_with("aws_") && line.contains("volume_id=");
    assert!(!failed.0.lines().any(is_of_a_volume), "{}", failed.0);
    assert!(failed.value("aws_ebs_csi_nvme_collector_errors_total", &[]) >= Some(3.0));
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
    let volume = volume.variant(|volume| volume.with_context("partition", "2"));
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

#[test]
fn a_raw_partition_counts_requests_from_its_first_sector_to_its_last() {
    let guest = guest::shared();
    let ebs = guest.ebs(32 * MIB);
    guest.run(format!("printf ',4M\\n,4M\\n,4M\\n' | sfdisk -q --label gpt {}", ebs.file()));
    let device = guest.attach(&ebs);
    guest.run("udevadm settle");
    let volume = guest.volume("ebs", &ebs.id, Access::Block);
    let volume = volume.variant(|volume| volume.with_context("partition", "2"));
    volume.bring_up();
    let reads = || of_reads(&settled(&guest), COUNT, &ebs.id, &[]);

    // The whole of each, so that the first and last sectors are among them.
    for neighbour in ["p1", "p3"] {
        guest.run(read_directly(format!("{device}{neighbour}"), 1024));
    }
    assert_eq!(reads(), 0.0);
    guest.run(read_directly(volume.target.display(), 1024));
    assert_eq!(reads(), 1024.0);

    volume.tear_down();
    guest.detach(&ebs);
}

#[test]
fn a_volumes_series_end_when_it_leaves_and_the_next_on_its_device_starts_from_zero() {
    let guest = guest::shared();
    let device = guest.run("truncate -s 8M /tmp/reused; losetup --find --show /tmp/reused");
    let link = |id| format!("/etc/blockagent/devices/{id}");
    let bring_up = |id| {
        guest.run(format!("udevadm settle; ln -s {device} {}", link(id)));
        let volume = guest.volume("disk", id, Access::Block);
        volume.bring_up();
        volume
    };
    let tear_down = |volume: &GuestVolume, id| {
        volume.tear_down();
        guest.run(format!("rm {}", link(id)));
    };
    let first = bring_up("first");
    guest.run(read_directly(first.target.display(), 50));
    tear_down(&first, "first");
    let metrics = guest.metrics().0;
    assert!(!metrics.contains("volume_id=\"first\""), "{metrics}");

    guest.run(read_directly(&device, 50));
    let second = bring_up("second");
    let counts = || {
        let metrics = settled(&guest);
        [COUNT, "blockagent_device_operations_total"]
            .map(|it| of_reads(&metrics, it, "second", &[]))
    };
    let [traced, of_the_stage] = counts();
    assert_eq!(traced, 0.0);
    assert!(of_the_stage < 50.0, "{of_the_stage} reads were inherited");
    guest.run(read_directly(second.target.display(), 7));
    assert_eq!(counts(), [7.0, of_the_stage + 7.0]);
    // A further publish saves the volume's record again, which must not start the count again.
    let other = second.variant(|volume| volume.for_pod("other"));
    other.publish().unwrap();
    assert_eq!(counts(), [7.0, of_the_stage + 7.0]);

    other.unpublish().unwrap();
    tear_down(&second, "second");
    guest.run(format!("losetup --detach {device}; rm /tmp/reused"));
}
