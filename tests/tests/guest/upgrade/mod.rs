//! Upgrades from the released package, each in a guest of its own. `make test-upgrade` runs these.

mod btrfs;
mod config;

use blockagent_tests::guest::{self, Guest, GuestVolume, Machine};
use blockagent_tests::*;

use crate::encryption;
use crate::support::*;

const CONFIG: &str = "/etc/blockagent/config.toml";
const POOL: &str = "/var/lib/blockagent/pool";
/// With no input, dpkg fails where it would prompt.
const INSTALL_RELEASED: &str = "dpkg --install /extra/blockagent.deb </dev/null";
const INSTALL_THIS_BUILD: &str = "dpkg --install /lab/blockagent.deb </dev/null";

fn guest_with_the_released_package() -> Guest {
    let extra = Some(guest::released().join("packages"));
    let guest = Guest::boot(Machine { extra, ..Machine::default() });
    guest.run("mkdir -p /var/lib/kubelet/plugins/kubernetes.io/csi /var/lib/kubelet/pods");
    guest.run(INSTALL_RELEASED);
    guest
}

fn overcommit(guest: &Guest) -> f64 {
    let status =
        guest.api().agent(api::GetPoolStatusRequest::default(), AgentClient::get_pool_status);
    status.unwrap().overcommit
}

fn config_digest(guest: &Guest) -> String {
    guest.run(format!("sha256sum {CONFIG}"))
}

/// A published volume, and the digest of the 2 MiB that lie beyond what its writer touches.
struct FilledVolume<'a> {
    volume: GuestVolume<'a>,
    digest: String,
}

impl<'a> FilledVolume<'a> {
    fn new(guest: &Guest, volume: GuestVolume<'a>) -> Self {
        volume.bring_up();
        volume.write(&volume.id);
        guest.run(format!(
            "dd if=/dev/urandom of={} bs=2M seek=1 count=1 iflag=fullblock conv=notrunc,fsync",
            volume.data_path().display()
        ));
        Self { digest: digest(guest, &volume), volume }
    }

    /// Checks that `copy`, which is published, has this volume's data.
    #[track_caller]
    fn assert_is_in(&self, guest: &Guest, copy: &GuestVolume) {
        copy.assert_holds(&self.volume.id);
        assert_eq!(digest(guest, copy), self.digest, "the data of {}", copy.id);
    }
}

fn digest(guest: &Guest, volume: &GuestVolume) -> String {
    let path = volume.data_path();
    guest.run(format!("dd if={} bs=2M skip=1 count=1 iflag=direct | md5sum", path.display()))
}

#[track_caller]
fn assert_healthy(volume: &GuestVolume) {
    let stats = volume.stats().unwrap();
    assert_eq!(stats.usage[0].total as u64, volume.size_in_pod(), "{}", volume.id);
    assert_eq!(volume.inspect().problems, [], "{}", volume.id);
}

#[test]
fn a_released_agent_is_never_left_to_treat_an_encrypted_volume_as_plain() {
    let guest = guest_with_the_released_package();
    // A new shim and blockctl meet the released agent.
    guest.run("dpkg-deb -x /lab/blockagent.deb /root/new; cd /root/new/usr/bin; cp blockctl blockagent-csi /usr/bin");
    let create = || encryption::create(&guest, "default", Source::Empty, 32 * MIB, Access::Block);
    create().map(drop).refused(Code::ResourceExhausted, &["too old", "encrypted"]);
    let limited =
        guest.csi("local").with_parameter("readIops", "5").create("a", MIB, Access::Block);
    limited.refused(Code::ResourceExhausted, &["too old", "limits"]);
    assert_mentions(&guest.start("blockctl create a --encrypt").wait().stderr, &["too old"]);
    let (_ebs, disk) = attached_ebs(&guest, Access::Block);
    disk.variant(|it| it.encrypted("key")).stage().refused(Code::FailedPrecondition, &["too old"]);

    guest.run(INSTALL_THIS_BUILD);
    let volume = retry(create).unwrap();
    volume.bring_up();
    volume.write(&volume.id);
    volume.tear_down();
    guest.run(format!("{INSTALL_RELEASED}; systemctl restart blockagent"));
    retry(|| volume.stage()).refused(Code::FailedPrecondition, &["format version 2"]);
    guest.run(INSTALL_THIS_BUILD);
    retry(|| volume.stage()).unwrap();
    assert_comes_back(&volume);
}

#[test]
fn volumes_of_the_released_package_outlast_an_upgrade_under_writers_and_keep_working() {
    let guest = guest_with_the_released_package();
    let create = |source, name, access: Access| {
        guest.create(source, name, access.small_size(), access).unwrap()
    };
    let (ebs, disk) = attached_ebs(&guest, Access::EXT4);
    let all = [
        create(Source::Empty, "ext4", Access::EXT4),
        create(Source::Empty, "xfs", Access::XFS),
        create(Source::Empty, "raw", Access::Block),
        create(Source::Preallocated, "preallocated", Access::EXT4),
        disk,
    ]
    .map(|volume| FilledVolume::new(&guest, volume));
    let [ext4, xfs, _, preallocated, _] = &all;
    let volumes = all.each_ref().map(|it| &it.volume);
    let [in_pool @ .., _] = volumes;
    let old_snapshot = ext4.volume.snapshot("old").unwrap().snapshot_id;
    let mut writers = volumes.map(GuestVolume::start_writer);

    // Mount ids are in it, so a mount that was made again would show.
    let mounts = || guest.run("grep /var/lib/kubelet /proc/1/mountinfo; losetup --list | sort");
    let (mounted, config, pid) = (mounts(), config_digest(&guest), guest.agent_pid());
    for volume in volumes {
        assert_mentions(&mounted, &[volume.target.to_str().unwrap()]);
    }
    let mut assert_undisturbed = || {
        writers.iter_mut().for_each(|writer| writer.expect_next("wrote"));
        assert_eq!(mounts(), mounted);
    };

    guest.run(INSTALL_THIS_BUILD);
    assert_ne!(guest.agent_pid(), pid, "the upgrade should restart the agent");
    guest.run(format!("[ /proc/{}/exe -ef /usr/bin/blockagent ]", guest.agent_pid()));
    assert_undisturbed();
    assert_eq!((config_digest(&guest), overcommit(&guest)), (config, 10.0));
    for backend in ["local", "ebs"] {
        let shim = guest.csi(backend);
        retry(|| shim.probe()).unwrap();
    }
    for volume in volumes {
        assert_healthy(volume);
        // A restarted kubelet repeats these.
        volume.bring_up();
    }
    assert_eq!(create(Source::Empty, "ext4", Access::EXT4).id, ext4.volume.id);
    assert_undisturbed();

    let grown = |volume: &GuestVolume| 2 * volume.access.small_size();
    guest.grow(&ebs, 64 * MIB);
    for volume in in_pool {
        volume.controller_expand(grown(volume)).unwrap();
    }
    for volume in volumes {
        assert_eq!(volume.expand(grown(volume)).unwrap(), grown(volume));
        assert!(volume.size_in_pod() > volume.access.small_size(), "{}", volume.id);
    }
    let new_snapshot = xfs.volume.snapshot("new").unwrap().snapshot_id;
    for (origin, snapshot) in [(ext4, &old_snapshot), (xfs, &new_snapshot)] {
        let (size, access) = (grown(&origin.volume), origin.volume.access);
        let restored = guest.create(Source::Snapshot(snapshot), "restored", size, access).unwrap();
        restored.bring_up();
        origin.assert_is_in(&guest, &restored);
        restored.tear_down();
        restored.delete().unwrap();
    }
    assert_undisturbed();
    for writer in writers {
        writer.finish();
    }
    volumes.iter().for_each(|volume| volume.tear_down());
    guest.detach(&ebs);

    guest.reboot();
    guest.wait_until("systemctl is-active blockagent");
    guest.attach(&ebs);
    let pool = guest.csi("local");
    guest.csi("ebs");
    for filled @ FilledVolume { volume, .. } in &all {
        volume.bring_up();
        filled.assert_is_in(&guest, volume);
        assert!(volume.size_in_pod() > volume.access.small_size(), "{}", volume.id);
        assert_healthy(volume);
        volume.tear_down();
    }
    let allocated = format!("du --block-size=1 {POOL}/{}/image | cut -f 1", preallocated.volume.id);
    assert!(guest.run(allocated).parse::<u64>().unwrap() >= grown(&preallocated.volume));

    in_pool.iter().for_each(|volume| volume.delete().unwrap());
    [old_snapshot, new_snapshot].iter().for_each(|id| pool.delete_snapshot(id).unwrap());
    assert_eq!(guest.run(format!("find {POOL} -mindepth 1 -type d")), "");
    assert!(!guest.run("losetup --list").contains(POOL));
}
