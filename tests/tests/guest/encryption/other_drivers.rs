//! Volumes that another driver, or a person, has encrypted.

use blockagent_tests::guest::{self, PoolLab};
use blockagent_tests::*;

use super::*;
use crate::support::assert_comes_back;

cases!(a_volume_that_another_driver_encrypted_opens_and_grows:
    luks1 = "--type luks1 --pbkdf-force-iterations 1000 --cipher aes-cbc-essiv:sha256",
    luks2 = "--pbkdf argon2i --pbkdf-memory 200000 --pbkdf-force-iterations 4 --sector-size 4096",
    serpent = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000 --cipher serpent-xts-plain64");
fn a_volume_that_another_driver_encrypted_opens_and_grows(options: &str) {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (disk, volume) = blank_disk(&lab, Access::EXT4);
    let device = lab.device(&disk);
    lab.run(format!("cryptsetup luksFormat -q {options} {device} {}", key_file(&lab)));
    volume.stage().refused(Code::FailedPrecondition, &["LUKS header is not new"]);

    let files = format!("/run/files{}", lab.next_number());
    lab.run(format!("mkdir {files}; echo {} >{files}/data", volume.id));
    let mkfs = format!("mkfs.ext4 -q -b 4096 -d {files} /dev/mapper/by-hand");
    open_by_hand(&guest, &device, &mkfs);
    let header = data::read_at(&disk.file, 0, MIB);
    volume.bring_up();
    let before = volume.size_in_pod();
    lab.resize(&disk, 96 * MIB);
    volume.variant(Volume::without_passphrase).expand(96 * MIB).unwrap();
    assert!(volume.size_in_pod() > before + 40 * MIB);
    volume.tear_down();
    assert_comes_back(&volume);
    assert!(data::read_at(&disk.file, 0, MIB) == header);

    // A pod may keep a LUKS volume of its own on raw block.
    let raw = lab.volume("disk", &disk.id, Access::Block);
    let with_secret = raw.variant(|it| it.with_passphrase(PASSPHRASE));
    with_secret.stage().refused(Code::FailedPrecondition, &["would get its ciphertext"]);
    raw.bring_up();
    raw.assert_holds("LUKS");
    raw.tear_down();
    assert_all_closed(&guest);
}

#[test]
fn a_volume_with_integrity_protection_is_refused_by_name() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (disk, volume) = blank_disk(&lab, Access::Block);
    let options =
        "--pbkdf pbkdf2 --pbkdf-force-iterations 1000 --integrity hmac-sha256 --integrity-no-wipe";
    lab.run(format!("cryptsetup luksFormat -q {options} {} {}", lab.device(&disk), key_file(&lab)));
    volume.stage().refused(Code::FailedPrecondition, &["integrity protection"]);
    assert_all_closed(&guest);
}

/// The commands are the manual's own.
#[test]
fn a_passphrase_is_changed_under_a_running_writer_and_a_snapshot_keeps_the_old_one() {
    let guest = guest::shared();
    let old = create(&guest, "default", Source::Empty, 32 * MIB, Access::EXT4).unwrap();
    old.bring_up();
    old.write(&old.id);
    let (snapshot, writer) = (old.snapshot("before").unwrap().snapshot_id, old.start_writer());

    let manual = include_str!("../../../../docs/encryption.md");
    let (_, section) = manual.split_once("## Changing a passphrase").unwrap();
    let commands: String =
        section.split("```sh\n").skip(1).take(2).filter_map(|it| it.split("```").next()).collect();
    guest.run(format!(
        "cd /run; cp {} old; printf new >new\n{}",
        key_file(&guest),
        commands.replace("sudo ", "").replace("shop/db", &old.id)
    ));
    writer.finish();
    old.tear_down();

    old.stage().refused(Code::FailedPrecondition, &["does not open"]);
    assert_comes_back(&old.variant(|it| it.with_passphrase("new")));
    assert_mentions(
        &guest.run(format!("cryptsetup luksDump {} | xargs", image(&old))),
        &["Memory: 32768"],
    );
    let restored = create(&guest, "default", Source::Snapshot(&snapshot), 0, Access::EXT4).unwrap();
    restored.bring_up();
    restored.assert_holds(&old.id);
    [old, restored].iter().for_each(crate::pools::discard);
    guest.csi("local").delete_snapshot(&snapshot).unwrap();
}
