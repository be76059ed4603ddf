//! Limits on every kind of volume, through restarts, detaches and snapshots.

use super::*;

#[test]
fn blockctl_sets_and_lifts_limits_live_on_every_kind_of_volume_and_the_next_stage_has_them() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    pool_on_two_disks(&lab, "lvm");
    let disk = lab.add(lab.nvme(64 * MIB));
    lab.run(format!("echo , | sfdisk -q {}; udevadm settle", lab.device(&disk)));
    let ebs = lab.ebs(32 * MIB);
    lab.attach(&ebs);
    let volumes = [
        lab.create_in(POOL, Source::Empty, "data", 32 * MIB, Access::EXT4).unwrap(),
        encryption::create(&guest, "default", Source::Empty, 32 * MIB, Access::EXT4).unwrap(),
        lab.volume("disk", &disk.id, Access::EXT4).variant(|it| it.with_context("partition", "1")),
        lab.volume("ebs", &ebs.id, Access::Block),
    ];
    for volume in &volumes {
        let (id, path) = (&volume.id, volume.data_path());
        let writes =
            format!("dd if=/dev/zero of={} bs=64k count=8 conv=notrunc,fsync", path.display());
        fill(&guest, volume);
        lab.run(format!("blockctl limit {id} --read-iops {IOPS} --write-bandwidth 192K/s"));
        volume.tear_down();
        assert_eq!(in_kernel(&guest), "");
        volume.bring_up();
        assert!(reads_are_limited(&guest, volume) && is_slow(&guest, &writes), "{id}");

        lab.run(format!("blockctl limit {id} --read-iops none"));
        assert!(!reads_are_limited(&guest, volume), "{id}");
        assert_mentions(&in_kernel(&guest), &["rbps=max wbps=196608 riops=max wiops=max"]);
        lab.run(format!("blockctl limit {id} --clear"));
        assert!(in_kernel(&guest).is_empty() && !is_slow(&guest, &writes), "{id}");
        volume.tear_down();
    }
    volumes[..2].iter().for_each(discard);
    lab.detach(&ebs);
}

#[test]
fn a_limit_outlasts_restarts_of_the_agent_and_systemd_and_is_put_back_if_it_is_lifted() {
    let guest = guest::shared();
    let volume = create_limited(&guest, "readIops", &IOPS.to_string(), Access::EXT4);
    fill(&guest, &volume);
    let before = in_kernel(&guest);
    // With no agent, nothing could put them back.
    guest.run("systemctl stop blockagent.socket blockagent");
    for command in ["daemon-reload", "daemon-reexec", "restart systemd-journald"] {
        guest.run(format!("systemctl {command}; systemd-run --wait true"));
        assert_eq!(in_kernel(&guest), before, "{command}");
    }
    assert!(reads_are_limited(&guest, &volume));

    guest.run(
        "echo -io >/sys/fs/cgroup/system.slice/cgroup.subtree_control
               echo -io >/sys/fs/cgroup/cgroup.subtree_control",
    );
    assert_eq!(in_kernel(&guest), "");
    guest.run("systemctl start blockagent");
    wait_until("the limits to be back", || in_kernel(&guest) == before);
    discard(&volume);
}

#[test]
fn the_next_user_of_a_loop_device_inherits_no_limit() {
    let guest = guest::shared();
    let [limited, next] = [IOPS.to_string(), "none".into()]
        .map(|it| create_limited(&guest, "readIops", &it, Access::Block));
    let device = |volume: &GuestVolume| volume.inspect().staging.unwrap().device;

    // Someone else detaches it, and the agent still has its record.
    limited.stage().unwrap();
    let first = device(&limited);
    guest.run(format!("udevadm settle; losetup --detach {first}"));
    wait_until("the limits to go", || in_kernel(&guest).is_empty());

    // Nor is there a record.
    limited.stage().unwrap();
    guest.run(format!(
        "systemctl stop blockagent; rm /run/blockagent/private/staged/*; udevadm settle; losetup --detach {first}"
    ));
    assert_mentions(&in_kernel(&guest), &["riops=20"]);
    retry(|| next.stage()).unwrap();
    assert_eq!((device(&next), in_kernel(&guest)), (first, String::new()));
    [limited, next].iter().for_each(discard);
}

#[test]
fn a_low_limit_stretches_neither_a_snapshots_freeze_nor_an_unstage() {
    let guest = guest::shared();
    // At this rate, the writes below would take over half an hour.
    let volume = create_limited(&guest, "writeBandwidth", "4K", Access::EXT4);
    volume.bring_up();
    let (path, before) = (volume.data_path(), in_kernel(&guest));
    let write = format!("yes unsynced | dd of={} bs=1M count=8 iflag=fullblock", path.display());
    let throttled = guest.start(format!("{write} conv=fsync"));
    guest.wait_until(format!("[ $(stat -c %s {}) = {} ]", path.display(), 8 * MIB));
    let snapshot = volume.snapshot("moment").unwrap().snapshot_id;
    throttled.finish();
    assert_eq!(in_kernel(&guest), before);

    guest.run(format!("{write} conv=notrunc"));
    discard(&volume);
    let restored = guest.create(Source::Snapshot(&snapshot), "restored", 0, Access::EXT4).unwrap();
    restored.bring_up();
    restored.assert_holds("unsynced");
    assert_eq!((restored.inspect().limits, in_kernel(&guest)), (None, String::new()));
    discard(&restored);
    guest.csi("local").delete_snapshot(&snapshot).unwrap();
}
