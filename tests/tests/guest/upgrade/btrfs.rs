//! A pool on btrfs under Linux 6.1, which checksums a direct write while its buffer may still change.

use blockagent_tests::guest::GuestVolume;
use blockagent_tests::*;

use super::{INSTALL_THIS_BUILD, POOL, guest_with_the_released_package};

#[test]
fn writes_from_a_changing_buffer_stay_readable_in_new_images_and_in_released_ones() {
    let guest = guest_with_the_released_package();
    let disk = guest.virtio(512 * MIB);
    run("mkfs.btrfs -q", &disk.file);
    guest.plug(&disk);
    guest.run(format!("mount {} {POOL}; systemctl restart blockagent", guest.device(&disk)));
    let published = |name| {
        let volume = guest.create(Source::Empty, name, 16 * MIB, Access::Block).unwrap();
        volume.bring_up();
        volume
    };
    let is_readable_after_a_race = |volume: &GuestVolume| {
        let target = volume.target.display();
        guest.run(format!("/lab/guest-racing-writer {target}; echo 1 >/proc/sys/vm/drop_caches"));
        guest.succeeds(format!("dd if={target} of=/dev/null bs=64k iflag=direct"))
    };
    let [unprotected, mounted, at_rest] = ["unprotected", "mounted", "at-rest"].map(published);
    at_rest.tear_down();
    assert!(!is_readable_after_a_race(&unprotected), "this kernel does not have the fault");

    guest.run(INSTALL_THIS_BUILD);
    let shim = guest.csi("local");
    retry(|| shim.probe()).unwrap();
    at_rest.bring_up();
    for volume in [mounted, at_rest, published("new")] {
        assert!(is_readable_after_a_race(&volume), "{}", volume.inspect().name);
    }
}
