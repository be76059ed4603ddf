//! Volumes outlast the agent, the package and the boot.

use blockagent_tests::guest::{self, Guest, GuestVolume};
use blockagent_tests::{Access, MIB, Source};

use crate::support::*;

/// A pool volume that is published, and holds its own id.
fn pool_volume_in_use<'a>(guest: &'a Guest, name: &str, access: Access) -> GuestVolume<'a> {
    let volume = guest.create(Source::Empty, name, access.small_size(), access).unwrap();
    volume.bring_up();
    volume.write(&volume.id);
    volume
}

#[test]
fn writers_outlast_a_restart_a_kill_an_upgrade_and_the_removal_of_the_package() {
    let guest = guest::shared();
    let (ebs, disk) = ebs_in_use(&guest, Access::EXT4);
    let xfs = pool_volume_in_use(&guest, "busy-xfs", Access::XFS);
    let raw = pool_volume_in_use(&guest, "busy-raw", Access::Block);
    let volumes = [&disk, &xfs, &raw];
    let mut writers = volumes.map(GuestVolume::start_writer);

    // Mount ids are in it, so a mount that was made again would show.
    let mounts = || guest.run("grep /var/lib/kubelet /proc/1/mountinfo");
    let before = mounts();
    for volume in volumes {
        assert!(before.contains(volume.target.to_str().unwrap()), "PID 1 sees only:\n{before}");
    }
    let mut assert_undisturbed = || {
        writers.iter_mut().for_each(|writer| writer.expect_next("wrote"));
        assert_eq!(mounts(), before);
    };

    guest.run("systemctl restart blockagent 'blockagent-csi@*'");
    assert_undisturbed();
    signal_and_await_next_agent(&guest, "KILL");
    assert_undisturbed();

    let pid = guest.agent_pid();
    guest.run(
        "cd $(mktemp -d); dpkg-deb --raw-extract /lab/blockagent.deb tree
         sed -i 's/^Version: .*/&+1/' tree/DEBIAN/control; dpkg-deb -Znone --build tree newer.deb
         dpkg --install newer.deb; rm -r $PWD
         systemctl is-active blockagent; grep ^allow.*nvme /etc/blockagent/config.toml",
    );
    assert_ne!(guest.agent_pid(), pid, "the upgrade should restart the agent");
    assert_undisturbed();

    guest.run("dpkg --purge blockagent");
    assert!(!guest.succeeds("pidof blockagent blockagent-csi"));
    assert_undisturbed();

    guest.install();
    guest.csi("local");
    guest.csi("ebs");
    for writer in writers {
        writer.finish();
    }
    for volume in volumes {
        volume.tear_down();
        assert_comes_back(volume);
    }
    xfs.delete().unwrap();
    raw.delete().unwrap();
    guest.detach(&ebs);
}

#[test]
fn volumes_come_back_after_a_reboot_though_their_device_names_are_taken() {
    let guest = guest::shared();
    let pool = pool_volume_in_use(&guest, "rebooted", Access::EXT4);
    let raw = pool_volume_in_use(&guest, "rebooted-raw", Access::Block);
    let disks = [guest.nvme(32 * MIB), guest.nvme(32 * MIB)];
    await_free_nvme_names(&guest);
    let on_disks = disks.each_ref().map(|disk| {
        guest.plug(disk);
        let volume = guest.volume("disk", &disk.id, Access::EXT4);
        volume.bring_up();
        volume.write(&disk.id);
        volume
    });
    let old_loop = staged_device(&guest, &pool);
    let old_first = staged_device(&guest, &on_disks[0]);

    guest.reboot();
    guest.wait_until("systemctl is-active blockagent");
    guest.run(format!(
        "head -c 1M /dev/urandom | tee /tmp/copy >/tmp/other; losetup {old_loop} /tmp/other"
    ));
    guest.plug(&disks[1]);
    assert_eq!(guest.device(&disks[1]), old_first);
    guest.plug(&disks[0]);
    guest.csi("local");
    guest.csi("disk");

    // Kubelet may believe that a volume is still staged, and only publish it.
    pool.publish().unwrap();
    pool.assert_holds(&pool.id);
    assert_ne!(staged_device(&guest, &pool), old_loop);
    for volume in [&pool, &raw, &on_disks[0], &on_disks[1]] {
        assert_comes_back(volume);
    }
    pool.delete().unwrap();
    raw.delete().unwrap();
    guest.run(format!("cmp {old_loop} /tmp/copy; losetup --detach {old_loop}"));
    disks.iter().for_each(|disk| guest.unplug(disk));
}
