//! Loop devices, where nobody else takes or removes any.

use blockagent_tests::{Access, MIB, Source, guest};

#[test]
fn a_device_that_was_left_with_discard_off_is_never_used_and_is_removed() {
    let guest = guest::shared();
    let kept = guest.create(Source::Preallocated, "kept", MIB, Access::Block).unwrap();
    kept.stage().unwrap();
    guest.run(
        "[ $(cat /sys/block/loop10000/queue/discard_max_bytes) = 0 ]; losetup --detach /dev/loop10000
         truncate --size 1M /tmp/filler
         until [ $(losetup --find) = /dev/loop10000 ]; do losetup --find /tmp/filler; done",
    );
    let mut holder =
        guest.start("exec 3</dev/loop10000; echo open; until [ -e /tmp/done ]; do sleep 0.2; done");
    holder.expect("open");

    let sparse = guest.create(Source::Empty, "sparse", MIB, Access::Block).unwrap();
    sparse.bring_up();
    guest
        .run(format!("blkdiscard {}; [ ! -e /sys/block/loop10000/loop ]", sparse.target.display()));
    sparse.tear_down();
    guest.run("touch /tmp/done");
    holder.finish();

    guest.run("systemctl restart blockagent; [ ! -e /sys/block/loop10000 ]");
    guest.run(
        "losetup -nO NAME -j /tmp/filler | xargs -r losetup --detach; rm /tmp/filler /tmp/done",
    );
    blockagent_tests::retry(|| kept.unstage()).unwrap();
    for volume in [kept, sparse] {
        volume.delete().unwrap();
    }
}
