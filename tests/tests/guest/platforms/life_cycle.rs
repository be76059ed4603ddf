//! What must work on every platform.

use blockagent_tests::guest::{Guest, GuestVolume, PoolLab};
use blockagent_tests::{Access, MIB, Source};

use crate::encryption;
use crate::pools::{POOL, discard, problems};
use crate::support::assert_comes_back;

pub fn run(guest: &Guest) {
    guest.run("blockctl doctor");
    assert_eq!(guest.metrics().value("blockagent_latency_tracing_active", &[]), Some(1.0));
    for access in [Access::EXT4, Access::XFS] {
        nvme_disk(guest, access);
    }
    for pool_type in ["images", "lvm"] {
        pool(guest, pool_type);
    }
}

fn nvme_disk(guest: &Guest, access: Access) {
    println!("An NVMe disk: {access:?}");
    let disk = guest.nvme(access.small_size());
    guest.plug(&disk);
    guest.device(&disk);
    let volume = guest.volume("disk", &disk.id, access);
    volume.bring_up();
    volume.write(&volume.id);
    assert_reads_are_counted(guest, &volume);
    volume.tear_down();
    assert_comes_back(&volume);
    guest.unplug(&disk);
}

fn pool(guest: &Guest, pool_type: &str) {
    let lab = PoolLab::new(guest);
    let disks = [(); 2].map(|()| lab.add(lab.nvme(1024 * MIB)));
    lab.configure(&PoolLab::table(POOL, pool_type, &[&disks[0], &disks[1]]));
    lab.ready(POOL, 2);

    for access in [Access::EXT4, Access::XFS, Access::Block] {
        println!("A pool of type {pool_type}: {access:?}");
        pool_volume(guest, access, |source, size| {
            let name = format!("volume{}", guest.next_number());
            lab.create_in(POOL, source, &name, size, access).unwrap()
        });
    }
    println!("A pool of type {pool_type}: encrypted");
    pool_volume(guest, Access::EXT4, |source, size| {
        encryption::create(guest, POOL, source, size, Access::EXT4).unwrap()
    });

    let empty = lab.ready(POOL, 2);
    assert_eq!((empty.volume_count, empty.snapshot_count, empty.provisioned_bytes), (0, 0, 0));
    guest.run("blockctl doctor");
}

fn pool_volume<'a>(guest: &Guest, access: Access, create: impl Fn(Source, u64) -> GuestVolume<'a>) {
    let volume = create(Source::Empty, access.small_size());
    volume.bring_up();
    volume.write("sunday");
    assert_reads_are_counted(guest, &volume);

    let (before, size) = (volume.size_in_pod(), access.small_size() + 32 * MIB);
    assert_eq!(volume.expand(size).unwrap(), size);
    assert!(volume.size_in_pod() > before + 24 * MIB);
    volume.assert_holds("sunday");

    // This is not synced, and stays open, so only the snapshot's own freeze or flush gets it out.
    let path = volume.data_path();
    let mut holder =
        guest.start(format!("exec 3<>{}; echo monday >&3; echo held; cat", path.display()));
    holder.expect("held");
    let snapshot = volume.snapshot("monday").unwrap().snapshot_id;
    holder.finish();
    volume.write("friday");

    let restored = create(Source::Snapshot(&snapshot), size);
    restored.bring_up();
    for (volume, line) in [(restored, "monday"), (volume, "friday")] {
        volume.assert_holds(line);
        assert_eq!(problems(&volume), [""; 0]);
        discard(&volume);
    }
    guest.csi("local").delete_snapshot(&snapshot).unwrap();
}

#[track_caller]
fn assert_reads_are_counted(guest: &Guest, volume: &GuestVolume) {
    let reads = || {
        let labels = [("volume_id", volume.id.as_str()), ("op", "read")];
        guest.metrics().value("blockagent_device_io_latency_seconds_count", &labels).unwrap()
    };
    let path = volume.data_path();
    let path = path.display();
    // A hole is read without any I/O. udevd reads a device after a write to it.
    guest.run(format!(
        "dd if=/dev/zero of={path} bs=1M seek=1 count=1 oflag=direct conv=notrunc,fsync
         udevadm settle"
    ));
    let before = reads();
    guest.run(format!("dd if={path} of=/dev/null bs=4k skip=256 count=200 iflag=direct"));
    assert_eq!(reads() - before, 200.0);
}
