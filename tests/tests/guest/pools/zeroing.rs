//! No logical volume shows what was on its extents before.

use blockagent_tests::guest::{self, PoolLab};
use blockagent_tests::*;
use serde_json::json;

use super::{METADATA, POOL, assert_zeros, discard};

const ROOM: u64 = 64 * MIB;

cases!(a_volume_on_a_deleted_ones_extents_reads_as_zeros_everywhere: offloaded = true, written = false);
fn a_volume_on_a_deleted_ones_extents_reads_as_zeros_everywhere(can_write_zeroes: bool) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let mut disk = lab.virtio(ROOM + METADATA);
    disk.properties = json!({"write-zeroes": can_write_zeroes});
    // No sample of the proof that it is empty sees this.
    data::write_at(&disk.file, 40 * MIB + 77 * KIB, b"an earlier owner's");
    lab.configure(&PoolLab::table(POOL, "lvm", &[&lab.add(disk)]));

    for (name, size) in [("first", ROOM), ("second", ROOM / 2)] {
        let create = || lab.create_in(POOL, Source::Empty, name, size, Access::Block).ok();
        let volume = wait_for("room", create);
        volume.bring_up();
        wait_for("room", || volume.expand(ROOM).ok());
        assert_zeros(&lab, &volume, 0);
        lab.run(format!(
            "yes secret | dd of={} bs=1M count=64 iflag=fullblock conv=fsync",
            volume.target.display()
        ));
        discard(&volume);
    }
}

#[test]
fn an_operators_own_volumes_are_left_alone_and_their_old_data_is_never_shown() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disk = lab.device(&lab.add(lab.nvme(ROOM + MIB)));
    let use_and_free = "lvcreate -qy -l 100%FREE -n scratch vg0
        yes secret | dd of=/dev/vg0/scratch bs=1M count=56 iflag=fullblock conv=fsync
        udevadm settle; lvremove -qy vg0/scratch";
    let twin = Node::id_of("pool", "twin");
    lab.run(format!(
        "vgcreate vg0 {disk}; lvcreate -L 4M -n home vg0; lvcreate -L 4M -n {twin} vg0
         echo mine | dd of=/dev/vg0/home conv=fsync; {use_and_free}"
    ));
    lab.configure(&format!("[pools.{POOL}]\ntype = 'lvm'\nvolume_group = 'vg0'"));
    let assert_all_is_zeroed = || {
        assert_eq!(lab.ready(POOL, 1).available_bytes, ROOM - 8 * MIB);
        let volume =
            lab.create_in(POOL, Source::Empty, "data", ROOM - 8 * MIB, Access::Block).unwrap();
        volume.bring_up();
        assert_zeros(&lab, &volume, 0);
        discard(&volume);
        lab.ready(POOL, 1);
    };
    assert_all_is_zeroed();
    // The agent sees the group as it was before, but for its sequence number.
    lab.stop_agent();
    lab.run(use_and_free);
    lab.restart_agent();
    assert_all_is_zeroed();

    let taken = lab.create_in(POOL, Source::Empty, "twin", 4 * MIB, Access::Block);
    taken.map(drop).refused(Code::FailedPrecondition, &["lacks the tag"]);
    lab.volume("local", &twin, Access::Block).delete().unwrap();
    assert_eq!(lab.run("lvs --noheadings -o lv_name vg0 | xargs"), format!("home {twin}"));
    assert_eq!(lab.run("head -c 4 /dev/vg0/home"), "mine");
    // It is rounded to the group's own extents.
    assert_eq!(
        lab.create_in(POOL, Source::Empty, "odd", MIB, Access::Block).unwrap().inspect().size_bytes,
        4 * MIB
    );
}

#[test]
fn a_delete_does_not_wait_for_a_slow_disk_and_its_space_is_not_free_until_it_is_zeroed() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disk = lab.ebs(ROOM + METADATA);
    lab.attach(&disk);
    lab.configure(&format!("[pools.{POOL}]\ntype = 'lvm'\ndisks = ['{}']", disk.id));
    lab.ready(POOL, 1);
    let volume = lab.create_in(POOL, Source::Empty, "data", ROOM, Access::Block).unwrap();
    // Only the metadata's part of the disk answers.
    lab.hold_requests_from(&disk, METADATA);

    volume.delete().unwrap();
    let status = lab.status(POOL);
    assert_eq!((status.free_bytes, status.available_bytes, status.zeroing_bytes), (0, 0, ROOM));
    let early = lab.create_in(POOL, Source::Empty, "next", MIB, Access::Block);
    early.map(drop).refused(Code::ResourceExhausted, &["64 MiB is being zeroed"]);
    assert_mentions(&lab.run("blockctl pools"), &["zeroing"]);

    lab.release_held_requests(&disk);
    assert_eq!(lab.ready(POOL, 1).available_bytes, ROOM);
    lab.forget_pools();
    lab.detach(&disk);
}

#[test]
fn extents_that_cannot_be_written_are_left_out_and_the_rest_is_zeroed() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disk = lab.ebs(ROOM + METADATA);
    lab.attach(&disk);
    // No sample of the proof that it is empty sees this.
    lab.fail_sector(&disk, METADATA + 77 * KIB);
    lab.configure(&format!("[pools.{POOL}]\ntype = 'lvm'\ndisks = ['{}']", disk.id));

    lab.wait_for_status(POOL, |status| status.available_bytes == ROOM - 16 * MIB);
    assert_mentions(&lab.run("blockctl doctor"), &["extents cannot be written"]);
    let volume =
        lab.create_in(POOL, Source::Empty, "data", ROOM - 16 * MIB, Access::Block).unwrap();
    volume.bring_up();
    assert_zeros(&lab, &volume, 0);
    volume.tear_down();
    lab.forget_pools();
    lab.detach(&disk);
}

#[test]
fn the_reserve_of_an_operators_group_is_never_written() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disk = lab.nvme(ROOM + MIB);
    data::write_at(&disk.file, MIB, &vec![1; ROOM as usize]);
    let disk = lab.add(disk);
    lab.run(format!("vgcreate vg0 {}", lab.device(&disk)));
    lab.configure(&format!("[pools.{POOL}]\ntype = 'lvm'\nvolume_group = 'vg0'\nreserve = '25%'"));

    assert_eq!(lab.ready(POOL, 1).available_bytes, 48 * MIB);
    let kept = data::read_at(&disk.file, MIB, ROOM).into_iter().filter(|&byte| byte == 1).count();
    assert_eq!(kept as u64, 16 * MIB);
}

#[test]
fn creating_and_deleting_a_terabyte_writes_next_to_nothing() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disk = lab.add(lab.virtio(1024 * GIB + METADATA));
    lab.configure(&PoolLab::table(POOL, "lvm", &[&disk]));
    assert_eq!(lab.ready(POOL, 1).available_bytes, 1024 * GIB);

    let written = || {
        let counters = lab.run(format!("cat /sys/block/{}/stat", &lab.device(&disk)[5..]));
        counters.split_whitespace().nth(6).unwrap().parse::<u64>().unwrap() * 512
    };
    let before = written();
    let volume = lab.create_in(POOL, Source::Empty, "large", 1024 * GIB, Access::Block).unwrap();
    assert!(written() - before < MIB);
    volume.delete().unwrap();
    assert!(lab.status(POOL).zeroing_bytes > 1000 * GIB);
    assert_eq!(lab.ready(POOL, 1).available_bytes, 1024 * GIB);
    assert!(data::allocated(&disk.file) < METADATA);
}
