//! Copies of volumes that are being written to, on device-mapper and on this kernel's loop devices.

use blockagent_tests::guest::{self, PoolLab};
use blockagent_tests::*;

use super::every_type::{Type, set_up};
use super::{POOL, discard};

cases!(a_live_clone_is_one_instant_with_every_synced_write:
    striped_ext4 = (Type::LvmOnDisks, Access::EXT4, false),
    striped_raw = (Type::LvmOnDisks, Access::Block, false),
    striped_encrypted_ext4 = (Type::LvmOnDisks, Access::EXT4, true),
    striped_encrypted_raw = (Type::LvmOnDisks, Access::Block, true),
    image_ext4 = (Type::Folder, Access::EXT4, false),
    image_encrypted_raw = (Type::Folder, Access::Block, true));
fn a_live_clone_is_one_instant_with_every_synced_write(
    (pool_type, access, encrypted): (Type, Access, bool),
) {
    const COPIES: usize = 3;
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    set_up(&lab, pool_type);
    let class = lab.class(POOL).with_parameter("encrypted", &encrypted.to_string());
    let bring_up = |source: Source, name: &str| {
        let made = class.create_from(source, name, 32 * MIB, access).unwrap();
        let volume = lab.volume("local", &made.id, access);
        let volume =
            if encrypted { volume.variant(|it| it.with_passphrase("secret")) } else { volume };
        volume.bring_up();
        volume
    };
    let origin = bring_up(Source::Empty, "origin");
    let mut writer = lab.start(format!("/lab/guest-ledger write {}", origin.data_path().display()));
    writer.expect("writing");
    // The kernel splits each of these at the stripes' boundaries.
    let bulk =
        if access == Access::Block { origin.data_path() } else { origin.target.join("bulk") };
    let bulk_writer = lab.start(format!(
        "exec 4<&0; cat <&4 >/dev/null & while kill -0 $! 2>/dev/null; do
             dd if=/dev/urandom of={} bs=1M seek=8 count=1 oflag=direct conv=notrunc status=none; sleep 1
         done",
        bulk.display()
    ));

    let mut last = 0;
    for _ in 0..COPIES {
        let synced: u64 = lab.run("cat /run/synced").parse().unwrap();
        let copy = bring_up(Source::Volume(&origin.id), "copy");
        let verify = format!("/lab/guest-ledger verify {}", copy.data_path().display());
        let found: u64 = lab.run(verify).parse().unwrap();
        assert!(found >= synced && found > last, "{found} of {synced}, after {last}");
        last = found;
        discard(&copy);
    }
    writer.finish();
    bulk_writer.finish();
    let log = lab.run(format!("journalctl -u blockagent _PID={}", lab.agent_pid()));
    assert_eq!(log.matches("copied live").count(), COPIES, "{log}");
    discard(&origin);
}
