//! dm-crypt devices that another program has changed, or has left half made.

use blockagent_tests::csi::node_client::NodeClient;
use blockagent_tests::guest;
use blockagent_tests::*;

use super::*;
use crate::pools::discard;
use crate::support::assert_comes_back;

const SIZE: u64 = 32 * MIB;

/// A raw block volume in use, and the name of its dm-crypt device.
fn raw_volume(guest: &Guest) -> (GuestVolume<'_>, String) {
    let volume = create(guest, "default", Source::Empty, SIZE, Access::Block).unwrap();
    volume.bring_up();
    volume.write(&volume.id);
    let name = format!("blockagent-crypt-{}", volume.id);
    (volume, name)
}

#[test]
fn a_device_that_a_killed_cryptsetup_left_with_no_table_is_replaced() {
    let guest = guest::shared();
    let (volume, name) = raw_volume(&guest);
    volume.tear_down();
    guest.run(format!("dmsetup create --notable {name}"));
    assert_comes_back(&volume);
    volume.delete().unwrap();
    assert_all_closed(&guest);
}

#[test]
fn a_device_whose_table_was_only_loaded_is_not_published_as_if_it_were_open() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (_disk, volume) = blank_disk(&lab, Access::Block);
    volume.bring_up();
    volume.write(&volume.id);
    let (name, size) = (format!("blockagent-crypt-{}", volume.id), volume.size_in_pod());
    let table = lab.run(format!("dmsetup table --showkeys {name}"));
    volume.tear_down();

    // With no note of the unstage, as after a reboot, a publish may stage the volume itself.
    lab.run(format!(
        "rm /run/blockagent/private/unstaged/*
         dmsetup create --notable {name}; echo {table} | dmsetup load {name}"
    ));
    volume.publish().refused(Code::FailedPrecondition, &["not open"]);
    lab.run(format!("dmsetup create --notable {name}; echo {table} | dmsetup load {name}"));
    let publish = csi::NodePublishVolumeRequest {
        secrets: volume.stage_request().secrets,
        ..volume.publish_request()
    };
    volume.csi.socket.node(publish, NodeClient::node_publish_volume).unwrap();
    assert_eq!(volume.size_in_pod(), size);
    volume.assert_holds(&volume.id);
    volume.tear_down();
    assert_all_closed(&guest);
}

#[test]
fn a_suspended_device_is_not_grown_and_the_advice_works() {
    let guest = guest::shared();
    let (volume, name) = raw_volume(&guest);
    // cryptsetup finds the device by a name that udev was told not to make.
    let suspend = format!("dmsetup mknodes {name}; cryptsetup luksSuspend {name}");
    let resume = format!("cryptsetup luksResume --key-file {} {name}", key_file(&guest));

    guest.run(&suspend);
    let advice = ["suspended", "luksResume --disable-keyring"];
    volume.expand(40 * MIB).refused(Code::FailedPrecondition, &advice);
    guest.run(format!("{resume} --disable-keyring"));
    volume.expand(40 * MIB).unwrap();
    assert_eq!(volume.size_in_pod(), 40 * MIB);

    guest.run(format!("{suspend}; {resume}"));
    volume.expand(48 * MIB).refused(Code::FailedPrecondition, &["keyring", "staged again"]);
    volume.tear_down();
    volume.bring_up();
    assert_eq!(volume.size_in_pod(), 48 * MIB);
    volume.assert_holds(&volume.id);
    discard(&volume);
    assert_all_closed(&guest);
}

#[test]
fn a_length_that_the_kernel_refuses_leaves_the_device_running() {
    let guest = guest::shared();
    let (volume, name) = raw_volume(&guest);
    // Its data now starts 1 MiB later than the header says, so the full length does not fit.
    guest.run(format!(
        "dmsetup table --showkeys {name} | awk '{{ $2 -= 2048; $8 += 2048; print }}' |
         dmsetup load {name}; dmsetup resume {name}"
    ));
    volume.expand(2 * SIZE).refused(Code::FailedPrecondition, &["resize", &name]);
    assert_eq!(guest.run(format!("dmsetup info -c --noheadings -o suspended {name}")), "Active");
    assert_eq!(volume.size_in_pod(), SIZE - MIB);
    volume.tear_down();
    assert_comes_back(&volume);
    volume.delete().unwrap();
    assert_all_closed(&guest);
}
