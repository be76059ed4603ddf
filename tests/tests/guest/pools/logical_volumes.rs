//! What is particular to logical volumes.

use blockagent_tests::guest::{self, PoolLab};
use blockagent_tests::*;
use serde_json::json;

use super::{DISK_SIZE, METADATA, POOL, discard, pool_on_two_disks};
use crate::support::{START_UDEVD, STOP_UDEVD, assert_comes_back};

#[test]
fn a_volume_is_striped_where_there_is_room_and_all_that_capacity_promises_can_be_made() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let [small, large] = [64 * MIB, 128 * MIB].map(|room| lab.add(lab.nvme(room + METADATA)));
    lab.configure(&(PoolLab::table(POOL, "lvm", &[&small, &large]) + "reserve = '8M'"));
    lab.ready(POOL, 2);
    let capacity = || lab.class(POOL).capacity(Source::Preallocated).unwrap();
    let create = |name, size| lab.create_in(POOL, Source::Empty, name, size, Access::Block);
    assert_eq!(capacity(), 184 * MIB);

    let striped = create("striped", 99 * MIB).unwrap();
    assert_eq!(
        (striped.inspect().size_bytes, lab.lvs(POOL, &striped.id, "stripes")),
        (100 * MIB, "2".into())
    );
    assert_eq!(create("striped", 99 * MIB).unwrap().id, striped.id);
    let snapshot_of_too_much = striped.snapshot("monday");
    snapshot_of_too_much.refused(Code::ResourceExhausted, &["room for 84 MiB"]);
    let unstriped = create("unstriped", 40 * MIB).unwrap();
    assert_eq!(lab.lvs(POOL, &unstriped.id, "stripes"), "1");

    assert_eq!(capacity(), 44 * MIB);
    create("rest", 45 * MIB)
        .map(drop)
        .refused(Code::ResourceExhausted, &["room for 44 MiB", "add a disk"]);
    let rest = create("rest", 44 * MIB).unwrap();
    assert_eq!(capacity(), 0);
    rest.bring_up();
    rest.expand(45 * MIB).refused(Code::FailedPrecondition, &["room for 0"]);
    rest.tear_down();
    assert_eq!(lab.lvs(POOL, "", "lv_attr"), ["-wn------k"; 3].join(" "));
}

#[test]
fn an_xfs_volume_works_without_udevd_and_an_operator_can_rescue_it_with_lvm() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    lab.run(STOP_UDEVD);
    pool_on_two_disks(&lab, "lvm");
    let volume = lab.volume_in_use(POOL, "data", 300 * MIB, Access::XFS);
    assert_eq!(volume.expand(400 * MIB).unwrap(), 400 * MIB);
    assert!(volume.size_in_pod() > 320 * MIB);
    // Nothing but the disks is beneath it.
    let device = volume.inspect().staging.unwrap().device;
    assert_eq!(
        lab.run(format!("ls /sys/block/{}/slaves | cut -c -4 | xargs", &device[5..])),
        "nvme nvme"
    );
    volume.tear_down();
    lab.run(START_UDEVD);

    let name = format!("{}/{}", lab.status(POOL).volume_group, volume.id);
    assert_mentions(&lab.lvs(POOL, &volume.id, "lv_tags"), &["blockagent.name=data"]);
    lab.run(format!("lvchange -ay -K {name}; mkdir -p /mnt/rescue; mount /dev/{name} /mnt/rescue"));
    assert_eq!(lab.run("cat /mnt/rescue/data"), volume.id);
    volume.stage().refused(Code::FailedPrecondition, &["mounted at /mnt/rescue"]);
    volume.delete().refused(Code::FailedPrecondition, &["in use"]);
    lab.run("umount /mnt/rescue");
    assert_comes_back(&volume);
    lab.run(format!("lvcreate -qy --snapshot -L 8M -n backup {name}"));
    volume.delete().refused(Code::FailedPrecondition, &["LVM snapshot"]);
    lab.run(format!("lvremove -qy {}/backup", lab.status(POOL).volume_group));
    // One that is left active does not block its delete for ever.
    lab.run(format!("lvchange -ay -K {name}"));
    volume.delete().unwrap();
}

#[test]
fn a_raw_volume_that_is_written_to_during_its_copy_gives_no_torn_snapshot() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    pool_on_two_disks(&lab, "lvm");
    // A live copy would succeed if the scheduler happened to hold the writer up for a round.
    lab.turn_tracing_off();
    lab.ready(POOL, 2);
    let volume = lab.volume_in_use(POOL, "data", 128 * MIB, Access::Block);
    let mut writer = lab.start(format!(
        "dd if=/dev/urandom of={} bs=512 oflag=direct status=none & sleep 0.5; echo writing; cat; kill $!",
        volume.target.display()
    ));
    writer.expect("writing");
    volume.snapshot("monday").refused(Code::FailedPrecondition, &["torn"]);
    writer.finish();
    // The snapshotter retries for ever, so a refusal must leave nothing to zero.
    let status = lab.status(POOL);
    assert_eq!((status.provisioned_bytes, status.zeroing_bytes), (128 * MIB, 0));
    lab.wait_until("! pgrep -x dd");
    let snapshot = volume.snapshot("monday").unwrap().snapshot_id;
    assert_eq!(lab.lvs(POOL, &snapshot, "lv_permissions,lv_active"), "read-only");
    volume.tear_down();
}

#[test]
fn a_growth_that_was_cut_short_before_it_reached_the_device_is_finished_by_the_retry() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    pool_on_two_disks(&lab, "lvm");
    let volume = lab.volume_in_use(POOL, "data", 8 * MIB, Access::Block);
    let name = format!("{}/{}", lab.status(POOL).volume_group, volume.id);
    lab.run(format!("lvextend --driverloaded n -L 16M {name}; dmsetup suspend /dev/{name}"));
    lab.wait_for_status(POOL, |status| status.provisioned_bytes == 16 * MIB);
    assert_eq!(volume.size_in_pod(), 8 * MIB);

    assert_eq!(volume.expand(16 * MIB).unwrap(), 16 * MIB);
    volume.assert_holds(&volume.id);
    discard(&volume);
}

#[test]
fn a_logical_volume_has_its_disks_sector_size_and_says_so() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let mut disk = lab.nvme(DISK_SIZE);
    disk.properties = json!({"logical_block_size": 4096, "physical_block_size": 4096});
    lab.configure(&PoolLab::table(POOL, "lvm", &[&lab.add(disk)]));
    assert_eq!(lab.ready(POOL, 1).sector_sizes, [4096]);

    let class = |size| lab.class(POOL).with_parameter("sectorSize", size);
    assert_eq!(
        ["512", "4096"].map(|it| class(it).capacity(Source::Empty).unwrap()),
        [0, DISK_SIZE - METADATA]
    );
    class("512")
        .create("vm", MIB, Access::Block)
        .refused(Code::InvalidArgument, &["512", "images pool"]);
    let image = lab.create(Source::Empty, "image", MIB, Access::Block).unwrap();
    let copy = lab.create_in(POOL, Source::Volume(&image.id), "copy", MIB, Access::Block);
    copy.map(drop).refused(Code::InvalidArgument, &["needs sectors of 512"]);
    image.delete().unwrap();
    let volume = lab.volume_in_use(POOL, "data", 32 * MIB, Access::EXT4);
    assert_eq!(volume.inspect().pool.unwrap().sector_size, 4096);
    discard(&volume);
}

cases!(the_host_neither_scans_nor_activates_what_a_pod_puts_on_its_raw_volume: lvm = "lvm", images = "images");
fn the_host_neither_scans_nor_activates_what_a_pod_puts_on_its_raw_volume(pool_type: &str) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let disks = pool_on_two_disks(&lab, pool_type);
    let physical_volumes = || {
        lab.run(
            "udevadm trigger --action=change --subsystem-match=block; udevadm settle
             udevadm info --export-db |
                 awk '/^E: DEVNAME=/ { name = $2 } /ID_FS_TYPE=LVM2_member/ { print name }' | sort",
        )
    };
    // Besides the pool's disks, these include what backed earlier tests' EBS volumes.
    let before = physical_volumes();
    disks.iter().for_each(|disk| assert_mentions(&before, &[&lab.device(disk)]));
    // What a pod would write, made on a loop device that is nobody's.
    lab.run(
        "cd /root; rm -f lvm gpt; truncate -s 12M lvm gpt; loop=$(losetup --find --show lvm)
         vgcreate vgpod $loop; lvcreate -l 1 -n inner vgpod; udevadm settle
         vgchange -an vgpod; losetup -d $loop; printf 'label: gpt\\nname=podpart\\n' | sfdisk -q gpt",
    );
    let pods = ["lvm", "gpt"].map(|name| {
        let volume = lab.volume_in_use(POOL, name, 12 * MIB, Access::Block);
        lab.run(format!("dd if=/root/{name} of={} bs=1M conv=fsync", volume.target.display()));
        volume.tear_down();
        volume.bring_up();
        let reader = volume.variant(|it| it.for_pod("reader").read_only());
        reader.publish().unwrap();
        // Kubelet holds a raw volume in this way.
        let held = lab.run(format!("losetup --find --show {}", volume.target.display()));
        (volume, reader, held)
    });
    assert_eq!(physical_volumes(), before);
    let seen_by_the_host = "dmsetup ls | grep -c vgpod || :
        udevadm info --export-db | grep -c -e vgpod -e podpart -e ID_PART_TABLE_TYPE=gpt || :";
    assert_eq!(lab.run(seen_by_the_host), "0\n0");
    lab.restart_agent();
    lab.ready(POOL, 2);

    for (volume, reader, held) in pods {
        lab.run(format!("losetup -d {held}"));
        retry(|| reader.unpublish()).unwrap();
        discard(&volume);
    }
}
