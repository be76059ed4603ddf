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
        lab.run(format!("blockctl limit {id} --read-iops {IOPS} --write-bandwidth 128K/s"));
        volume.tear_down();
        assert_eq!(in_kernel(&guest), "");
        volume.bring_up();
        assert!(reads_are_limited(&guest, volume) && is_slow(&guest, &writes), "{id}");

        lab.run(format!("blockctl limit {id} --read-iops none"));
        assert!(!reads_are_limited(&guest, volume), "{id}");
        assert_mentions(&in_kernel(&guest), &["rbps=max wbps=131072 riops=max wiops=max"]);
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

cases!(the_pods_slice_is_bound_and_an_operators_limit_on_services_stays:
    at_the_top = "kubepods.slice", in_a_cgroup_root = "kubelet-kubepods.slice");
fn the_pods_slice_is_bound_and_an_operators_limit_on_services_stays(slice: &str) {
    let guest = guest::shared();
    guest.run(format!("systemctl start {slice}"));
    let volume = create_limited(&guest, "readIops", &IOPS.to_string(), Access::EXT4);
    fill(&guest, &volume);
    let device = volume.inspect().staging.unwrap().device;
    let number = guest.run(format!("cat /sys/block/$(basename {device})/dev"));
    let services = "/sys/fs/cgroup/system.slice/io.max";
    guest.run(format!(
        "echo {number} riops=9999 >{services}; blockctl limit {} --write-iops 9000",
        volume.id
    ));

    // Kubelet sets such properties at its start.
    guest.run(format!(
        "systemctl stop blockagent.socket blockagent
         systemctl set-property --runtime {slice} IOAccounting=yes CPUWeight=50; systemctl daemon-reexec"
    ));
    assert!(is_slow(
        &guest,
        &format!("systemd-run --scope --slice={slice} {}", reads(&volume, READS))
    ));
    guest.run("systemctl start blockagent");

    // Its record is lost too.
    guest.run("rm /run/blockagent/private/staged/*; systemctl restart blockagent");
    discard(&volume);
    let left = guest.run("find /sys/fs/cgroup -name io.max -exec cat {} +");
    assert_eq!(left, format!("{number} rbps=max wbps=max riops=9999 wiops=max"));
    guest.run(format!("echo {number} riops=max >{services}; systemctl stop {slice} kubelet.slice"));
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
    assert_mentions(&in_kernel(&guest), &["riops=10"]);
    retry(|| next.stage()).unwrap();
    assert_eq!((device(&next), in_kernel(&guest)), (first, String::new()));
    [limited, next].iter().for_each(discard);
}

#[test]
fn a_low_limit_stretches_neither_a_snapshots_freeze_nor_the_agents_other_work() {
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

    // Each of these waits for what is in memory. A new agent syncs the volume within 5 s.
    let (trim, grow) =
        (format!("blockctl trim {}", volume.id), format!("blockctl grow {} 64M", volume.id));
    for work in [&trim, &grow, "systemctl restart blockagent; sleep 8"] {
        guest.run(format!(
            "{write} conv=notrunc; {work}; blockctl limit {} --read-iops none",
            volume.id
        ));
        assert_eq!(in_kernel(&guest), before, "{work}");
    }
    guest.run(format!("{write} conv=notrunc"));
    discard(&volume);
    let restored = guest.create(Source::Snapshot(&snapshot), "restored", 0, Access::EXT4).unwrap();
    restored.bring_up();
    restored.assert_holds("unsynced");
    assert_eq!((restored.inspect().limits, in_kernel(&guest)), (None, String::new()));
    discard(&restored);
    guest.csi("local").delete_snapshot(&snapshot).unwrap();
}
