//! The histograms of logical volumes, and of the pools' disks.

use blockagent_tests::guest::{self, Fault, GuestVolume, PoolLab};
use blockagent_tests::*;
use serde_json::Value;

use super::{DISK_SIZE, POOL, discard, pool_on_two_disks};

const COUNT: &str = "blockagent_device_io_latency_seconds_count";

#[test]
fn each_request_to_a_logical_volume_and_to_its_disks_is_counted_once() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disks = pool_on_two_disks(&lab, "lvm");
    let mut request = Csi::create_request(Source::Empty, "busy", 64 * MIB, Access::Block);
    let claim = [("namespace", "shop"), ("name", "db")];
    request
        .parameters
        .extend(claim.map(|(key, it)| (format!("csi.storage.k8s.io/pvc/{key}"), it.into())));
    let busy = lab.volume(
        "local",
        &lab.class(POOL).create_with(request).unwrap().volume_id,
        Access::Block,
    );
    busy.bring_up();
    let idle = lab.volume_in_use(POOL, "idle", 8 * MIB, Access::Block);
    let counts = |id: &str| {
        let metrics = lab.metrics();
        let count = |op| metrics.value(COUNT, &[("volume_id", id), ("op", op)]).unwrap();
        ["read", "write", "flush", "discard"].map(count)
    };
    let disk_writes = || {
        let labels = [("pool", POOL), ("op", "write")];
        let series = ["io_latency_seconds_count", "operations_total"];
        let metrics = lab.metrics();
        series.map(|it| metrics.value(&format!("blockagent_pool_disk_{it}"), &labels).unwrap())
    };
    let (idle_before, before, disks_before) = (counts(&idle.id), counts(&busy.id), disk_writes());

    // The last reads each span both disks, and are still one request each.
    lab.run(format!(
        "volume={}
         for n in 1 2 3 4 5 6 7 8; do
             dd if=$volume of=/dev/null bs=4k skip=${{n}}000 count=500 iflag=direct &
         done
         dd if=/dev/zero of=$volume bs=4k count=300 oflag=direct; wait
         dd if=$volume of=/dev/null bs=8k skip=258048 count=1 iflag=direct,skip_bytes
         sync $volume; sync $volume; blkdiscard -f -l 4096 $volume",
        busy.target.display()
    ));
    let (after, disks_after) = (counts(&busy.id), disk_writes());
    assert_eq!([1, 2, 3].map(|op| after[op] - before[op]), [300.0, 2.0, 1.0]);
    assert_eq!(counts(&idle.id), idle_before);
    assert_eq!(disks_after[0] - disks_before[0], 300.0);
    assert_eq!(after[0] - before[0], 4001.0);

    let mut writer = busy.start_writer();
    let top = lab.run("blockctl top --interval 3 --count 1");
    let row =
        |first: &str| top.lines().find(|line| line.starts_with(first)).unwrap_or(&top).to_owned();
    assert!(row("busy").ends_with("shop/db") && !row("busy").contains(" - "), "{top}");
    assert!(disks.iter().all(|disk| row(&disk.id).ends_with(POOL)), "{top}");
    let json: Value =
        serde_json::from_str(&lab.run("blockctl top --disks --count 1 --json")).unwrap();
    assert_eq!(json.as_array().unwrap().len(), 2);
    writer.expect_next("wrote");
    writer.finish();
    [busy, idle].iter().for_each(discard);
}

/// The tracer's table has 256 slots, and a disk's sequence number chooses its slot.
#[test]
fn volumes_that_compete_for_a_slot_in_the_tracers_table_keep_their_own_counts() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    pool_on_two_disks(&lab, "lvm");
    let sequence_number = |volume: &GuestVolume| -> u64 {
        let device = format!("$(stat -c %Hr:%Lr {})", volume.target.display());
        lab.run(format!("cat /sys/dev/block/{device}/diskseq")).trim().parse().unwrap()
    };
    let reads = |volume: &GuestVolume| {
        lab.metrics().value(COUNT, &[("volume_id", &*volume.id), ("op", "read")]).unwrap()
    };
    let read = |volume: &GuestVolume, blocks: u32| {
        let path = volume.target.display();
        lab.run(format!("dd if={path} of=/dev/null bs=4k count={blocks} iflag=direct"));
    };
    let [first, second, third] = ["first", "second", "third"]
        .map(|name| lab.create_in(POOL, Source::Empty, name, 8 * MIB, Access::Block).unwrap());
    first.bring_up();
    let mut last = sequence_number(&first);
    let mut bring_up_in_the_same_slot = |volume: &GuestVolume| {
        // Each RAM disk uses up a sequence number.
        lab.run("modprobe brd rd_nr=255; udevadm settle; rmmod brd; udevadm settle");
        volume.bring_up();
        last += 256;
        assert_eq!(sequence_number(volume), last);
    };

    bring_up_in_the_same_slot(&second);
    read(&first, 10);
    read(&second, 200);
    assert_eq!([&first, &second].map(reads), [10.0, 200.0]);

    // The second goes on counting while the slot is free, and once the third has it.
    first.tear_down();
    read(&second, 30);
    bring_up_in_the_same_slot(&third);
    read(&second, 4);
    read(&third, 5);
    assert_eq!([&second, &third].map(reads), [234.0, 5.0]);
    second.tear_down();
    read(&third, 1);
    assert_eq!(reads(&third), 6.0);
    [first, second, third].iter().for_each(discard);
}

#[test]
fn a_slow_or_failing_disk_shows_in_its_logical_volumes_histogram_and_health() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disk = lab.ebs(DISK_SIZE);
    lab.attach(&disk);
    lab.configure(&format!("[pools.{POOL}]\ntype = 'lvm'\ndisks = ['{}']", disk.id));
    lab.ready(POOL, 1);
    let volume = lab.volume_in_use(POOL, "data", 8 * MIB, Access::Block);
    let write =
        format!("dd if=/dev/zero of={} bs=4k count=5 oflag=direct", volume.target.display());
    let series = |name: &str, extra: &[(&str, &str)]| {
        let labels = [&[("volume_id", &*volume.id), ("op", "write")], extra].concat();
        lab.metrics().value(&format!("blockagent_device_io_{name}"), &labels).unwrap()
    };
    let fast = || series("latency_seconds_bucket", &[("le", "0.131072")]);
    let before = (fast(), series("latency_seconds_count", &[]));

    lab.set_fault(&disk, Fault::Delay { milliseconds: 200 });
    lab.run(&write);
    assert_eq!((fast(), series("latency_seconds_count", &[])), (before.0, before.1 + 5.0));
    lab.set_fault(&disk, Fault::Fail);
    assert!(!lab.succeeds(&write));
    assert_eq!(series("errors_total", &[]), 1.0);
    lab.set_fault(&disk, Fault::None);
    lab.ready(POOL, 1);
    assert_eq!(super::problems(&volume), ["writes_failed"]);
    discard(&volume);
    lab.forget_pools();
    lab.detach(&disk);
}
