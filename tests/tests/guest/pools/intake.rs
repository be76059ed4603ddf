//! Which disks a pool takes, and when.

use blockagent_tests::guest::{self, PoolLab};
use blockagent_tests::*;
use serde_json::json;

use super::{DISK_SIZE, METADATA, POOL, discard, fingerprint, pool_on_two_disks};

#[test]
fn only_disks_that_are_proven_empty_and_unused_are_taken_and_the_rest_are_explained() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let cases = [
        ("mkfs.ext4 -q $disk", "ext4"),
        ("yes database | dd of=$disk bs=4k count=1 iflag=fullblock conv=fsync", "data at byte 0"),
        ("echo , | sfdisk -q $disk", "partition table"),
        (
            "mdadm -C md0 -q -R -l 1 -n 2 $disk missing; udevadm settle; mdadm -S /dev/md/md0",
            "linux_raid_member",
        ),
        ("vgcreate vgother $disk", "volume group vgother"),
        ("pvcreate $disk", "LVM2_member"),
    ];
    let mut left = Vec::from(cases.map(|(script, why)| {
        let disk = lab.add(lab.virtio(64 * MIB));
        lab.run(format!(
            "disk={}; {script}; udevadm settle; mdadm -Ss; sync $disk",
            lab.device(&disk)
        ));
        (disk, why)
    }));
    let empty = lab.add(lab.virtio(DISK_SIZE));
    let mut large_sectors = lab.virtio(64 * MIB);
    large_sectors.properties = json!({"logical_block_size": 4096, "physical_block_size": 4096});
    left.push((lab.add(large_sectors), "sectors have 4096 bytes"));
    left.push((lab.add(lab.virtio(8 * MIB)), "smaller than"));
    let staged = lab.add(lab.virtio(64 * MIB));
    let raw = lab.volume("disk", &staged.id, Access::Block);
    raw.bring_up();
    left.push((staged, "used as a volume"));
    let before: Vec<_> = left.iter().map(|(disk, _)| fingerprint(disk)).collect();

    lab.write_config(&format!("[pools.{POOL}]\ntype = 'lvm'\ndisks = ['virtio-*']"));
    let preview = lab.run("blockagent --check");
    assert_eq!(preview.matches("would take").count(), 1, "{preview}");
    assert_mentions(&preview, &[&format!("would take {} (", empty.id)]);
    assert_eq!(data::allocated(&empty.file), 0);

    lab.restart_agent();
    assert_eq!(lab.ready(POOL, 1).available_bytes, DISK_SIZE - METADATA);
    let listing = lab.run("blockctl pools");
    let explained = left.iter().map(|(disk, why)| (&*disk.id, *why));
    for (id, why) in explained.chain([("virtio-root", "mounted at /")]) {
        for text in [&preview, &listing] {
            let line = text.lines().find(|line| line.contains(&format!("{id} ")));
            assert_mentions(line.unwrap_or(text), &[id, why]);
        }
    }
    assert_eq!(Vec::from_iter(left.iter().map(|(disk, _)| fingerprint(disk))), before);
    assert_mentions(&lab.run("blockagent --check"), &[&format!("has {} (", empty.id)]);

    // Nothing holds the pool's disk, since no volume is active on it.
    let stolen = lab.volume("disk", &empty.id, Access::Block).stage();
    stolen.refused(Code::FailedPrecondition, &["belongs to the pool test"]);
    raw.tear_down();
}

#[test]
fn a_disk_that_is_staged_or_that_two_pools_ask_for_is_not_taken() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let [staged, contested] = [(); 2].map(|()| lab.add(lab.nvme(64 * MIB)));
    let raw = lab.volume("disk", &staged.id, Access::Block);
    raw.stage().unwrap();
    let ebs = lab.ebs(64 * MIB);
    lab.attach(&ebs);
    let other = PoolLab::table("other", "images", &[&contested]);
    lab.configure(&format!("{other}[pools.{POOL}]\ntype = 'lvm'\ndisks = ['*']"));

    let disks = lab.unavailable(POOL, "no disks yet").disks;
    let reason = |id: &str| disks.iter().find(|it| it.id == id).map(|it| it.reason.as_str());
    assert_mentions(reason(&staged.id).unwrap(), &["in use as the volume"]);
    assert_mentions(reason(&contested.id).unwrap(), &["also matches", "other"]);
    assert_eq!(reason(&ebs.id), None);
    assert_eq!([&staged, &contested].map(|disk| data::allocated(&disk.file)), [0, 0]);

    // A pool that has never had a disk holds nothing, so the others can speak for the node.
    assert_eq!(lab.class(POOL).capacity(Source::Empty).unwrap(), 0);
    lab.volume("local", &Node::id_of("pool", "none"), Access::Block).delete().unwrap();
    assert!(lab.csi("local").volumes().unwrap().is_empty());
    lab.stop_agent();
    lab.write_config("");
    lab.restart_agent();
    raw.unstage().unwrap();
    lab.detach(&ebs);
}

cases!(a_disk_that_comes_late_or_grows_enlarges_the_pool: lvm = "lvm", images = "images");
fn a_disk_that_comes_late_or_grows_enlarges_the_pool(pool_type: &str) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (first, late) = (lab.add(lab.virtio(2 * DISK_SIZE)), lab.virtio(DISK_SIZE));
    lab.configure(&PoolLab::table(POOL, pool_type, &[&first, &late]));
    let total = lab.ready(POOL, 1).total_bytes;
    let volume = lab.volume_in_use(POOL, "data", 8 * MIB, Access::Block);
    let mut writer = volume.start_writer();

    lab.add(late);
    let has_grown = |by: u64| move |it: &api::GetPoolStatusResponse| it.total_bytes > total + by;
    lab.wait_for_status(POOL, has_grown(DISK_SIZE - 2 * METADATA));
    lab.resize(&first, 3 * DISK_SIZE);
    lab.wait_for_status(POOL, has_grown(2 * DISK_SIZE - 2 * METADATA));
    assert!(lab.ready(POOL, 2).free_bytes > 3 * DISK_SIZE);
    writer.expect_next("wrote");
    writer.finish();
    volume.assert_holds(&volume.id);
    discard(&volume);
}

cases!(a_disk_is_replaced_as_the_manual_says_while_its_volumes_are_in_use: lvm = "lvm", images = "images");
fn a_disk_is_replaced_as_the_manual_says_while_its_volumes_are_in_use(pool_type: &str) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let ([old, kept], new) = (pool_on_two_disks(&lab, pool_type), lab.nvme(DISK_SIZE));
    lab.configure(&PoolLab::table(POOL, pool_type, &[&old, &kept, &new]));
    let (group, path) = (lab.ready(POOL, 2).volume_group, lab.device(&old));
    let idle = lab.volume_in_use(POOL, "idle", 8 * MIB, Access::Block);
    idle.tear_down();
    let volume = lab.volume_in_use(POOL, "data", 32 * MIB, Access::EXT4);
    let mut writer = volume.start_writer();

    lab.run(format!("pvchange --allocatable n {path}"));
    lab.add(new);
    lab.ready(POOL, 3);
    lab.run(format!("pvmove --interval 1 {path}; vgreduce {group} {path}"));
    lab.wait_for_status(POOL, |it| it.disks.iter().any(|disk| disk.reason.contains("LVM2_member")));
    lab.pull(&old);

    assert_eq!(lab.ready(POOL, 2).volume_count, 2);
    writer.expect_next("wrote");
    writer.finish();
    idle.bring_up();
    for volume in [volume, idle] {
        volume.assert_holds(&volume.id);
        discard(&volume);
    }
}

#[test]
fn without_lvm2_only_the_pools_on_disks_are_unavailable_and_the_doctor_says_why() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disk = lab.add(lab.nvme(64 * MIB));
    lab.run("mv /sbin/lvm /sbin/lvm.away");
    lab.configure(&PoolLab::table(POOL, "lvm", &[&disk]));

    let doctor = lab.start("blockctl doctor").wait();
    assert_eq!(doctor.status, 1);
    assert_mentions(&doctor.stdout, &["lvm is missing", "lvm2 package"]);
    assert!(lab.csi("local").is_ready());
    discard(&lab.volume_in_use("default", "data", 8 * MIB, Access::Block));
    assert_eq!(data::allocated(&disk.file), 0);

    lab.run("mv /sbin/lvm.away /sbin/lvm");
    lab.ready(POOL, 1);
    lab.run("blockctl doctor");
}
