//! What is refused with nothing written, and what needs no secret.

use blockagent_tests::guest::{self, GuestVolume, PciDisk, PoolLab};
use blockagent_tests::*;

use super::*;
use crate::pools::{discard, fingerprint};
use crate::support::assert_comes_back;

#[track_caller]
fn assert_refused_unwritten(disk: &PciDisk, volume: &GuestVolume, words: &[&str]) {
    let before = fingerprint(disk);
    volume.stage().refused(Code::FailedPrecondition, words);
    assert_eq!(fingerprint(disk), before);
}

#[test]
fn a_wrong_passphrase_or_a_request_without_encryption_is_refused_and_writes_nothing() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (disk, volume) = blank_disk(&lab, Access::EXT4);
    let without = volume.variant(Volume::without_passphrase);
    assert_refused_unwritten(&disk, &without, &["needs a passphrase", "node-stage secret"]);
    volume.bring_up();
    volume.write(&volume.id);
    volume.tear_down();

    assert_refused_unwritten(&disk, &without, &["needs a passphrase"]);
    let with_newline = volume.variant(|it| it.with_passphrase(&format!("{PASSPHRASE}\n")));
    assert_refused_unwritten(&disk, &with_newline, &["does not open", "ends in a newline"]);
    for access in [Access::EXT4, Access::Block] {
        let plain = lab.volume("disk", &disk.id, access);
        for plain in [plain.variant(|it| it.with_mode(Mode::SingleNodeReaderOnly)), plain] {
            assert_refused_unwritten(&disk, &plain, &["is encrypted", "x-blockagent.encrypted"]);
        }
    }
    assert_all_closed(&guest);

    let by_option = lab.volume("disk", &disk.id, Access::EXT4);
    assert_comes_back(
        &by_option
            .variant(|it| it.with_passphrase(PASSPHRASE).with_flags(&["x-blockagent.encrypted"])),
    );
}

#[test]
fn a_header_that_reads_as_zeros_or_a_damaged_inner_superblock_is_never_formatted() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let (disk, volume) = blank_disk(&lab, Access::EXT4);
    volume.bring_up();
    volume.write(&volume.id);
    volume.tear_down();
    let (device, header) = (lab.device(&disk), data::read_at(&disk.file, 0, MIB));
    let zero_start = |bytes| data::write_at(&disk.file, 0, &vec![0; bytes as usize]);
    // So that nothing but the disk itself can say that it has data.
    lab.run(format!("blockctl forget {} --yes", disk.id));

    zero_start(4 * KIB);
    assert_refused_unwritten(
        &disk,
        &volume,
        &["only its backup copy is left", "cryptsetup repair"],
    );
    zero_start(MIB);
    assert_refused_unwritten(&disk, &volume, &["random bytes"]);
    data::write_at(&disk.file, 0, &header);
    assert_comes_back(&volume);

    // With all of it noise, nothing inside says that there ever was a filesystem.
    open_by_hand(&guest, &device, "dd if=/dev/urandom of=/dev/mapper/by-hand bs=1k seek=1 count=1");
    assert_refused_unwritten(&disk, &volume, &["not formatting", "decrypted inside"]);
    data::write_at(&disk.file, HEADER, &vec![0; 32 * MIB as usize]);
    lab.run(format!("blockctl forget {} --yes", disk.id));
    assert_refused_unwritten(&disk, &volume, &["LUKS header is not new"]);
    assert_all_closed(&guest);
}

#[test]
fn a_new_header_with_no_filesystem_yet_is_finished_by_the_retry_unless_it_has_been_used() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    lab.wrap_tool(
        "mkfs.ext4",
        r#"[ ! -e /run/crash ] || { kill -9 $PPID; exit; }; exec $tool "$@""#,
    );
    lab.restart_agent();
    let [finished, used] = [(); 2].map(|()| {
        let volume = create(&guest, "default", Source::Empty, 32 * MIB, Access::EXT4).unwrap();
        lab.run("touch /run/crash");
        volume.stage().refused(Code::Unavailable, &[]);
        lab.run("rm /run/crash");
        volume
    });
    retry(|| finished.stage()).unwrap();
    finished.publish().unwrap();
    finished.write("formatted");
    assert_mentions(
        &lab.run(format!("blkid -p -o export {}", image(&finished))),
        &["SUBSYSTEM=blockagent\n"],
    );

    // Random data decrypts to noise, as an unwritten block does. No sample lies at this offset.
    used.unstage().unwrap();
    let write = "dd if=/dev/urandom of=/dev/mapper/by-hand bs=4k seek=1777 count=1 conv=fsync";
    open_by_hand(&guest, &image(&used), write);
    used.stage().refused(Code::FailedPrecondition, &["random bytes at byte 7278592"]);
    [finished, used].iter().for_each(discard);
    assert_all_closed(&guest);
}

cases!(growth_a_restart_and_teardown_need_no_secret_and_a_publish_cannot_do_without_one:
    xfs = Access::XFS, raw = Access::Block);
fn growth_a_restart_and_teardown_need_no_secret_and_a_publish_cannot_do_without_one(
    access: Access,
) {
    let (guest, size) = (guest::shared(), access.small_size());
    let volume = create(&guest, "default", Source::Empty, size, access).unwrap();
    volume.bring_up();
    volume.write(&volume.id);
    assert_eq!(volume.inspect().size_bytes, size);

    let without = volume.variant(Volume::without_passphrase);
    guest.run("systemctl restart blockagent");
    retry(|| without.stage()).unwrap();
    let before = volume.size_in_pod();
    assert_eq!(without.expand(size + 32 * MIB).unwrap(), size + 32 * MIB);
    assert_eq!(volume.size_in_pod(), before + 32 * MIB);
    let stats = without.stats().unwrap();
    assert_eq!(stats.usage[0].total as u64, volume.size_in_pod());
    assert!(!stats.volume_condition.unwrap().abnormal);

    // Neither does a lost record.
    guest.run("rm /run/blockagent/private/staged/*; systemctl restart blockagent");
    without.tear_down();
    assert_all_closed(&guest);

    // This is what a reboot leaves.
    guest.run("rm /run/blockagent/private/unstaged/*");
    without.publish().refused(Code::FailedPrecondition, &["is not open", "Stage it again"]);
    assert!(!guest.succeeds(format!("[ -e {} ]", volume.target.display())));
    assert_all_closed(&guest);
    assert_comes_back(&volume);
    volume.delete().unwrap();
}
