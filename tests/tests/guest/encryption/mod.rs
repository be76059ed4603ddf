//! Encrypted volumes.

mod interventions;
mod life_cycle;
mod other_drivers;
mod refusals;
mod secrets;
mod walks;

use std::rc::Rc;

use blockagent_tests::guest::{Guest, GuestVolume, PciDisk, PoolLab};
use blockagent_tests::{Access, MIB, Source, Status};

pub const PASSPHRASE: &str = "correct horse é $(x) 'staple'";
const HEADER: u64 = 16 * MIB;

/// Writes [`PASSPHRASE`] to a file in the guest, and returns that file's path.
fn key_file(guest: &Guest) -> &'static str {
    guest.run(format!("head -c -1 >/run/key <<'END'\n{PASSPHRASE}\nEND"));
    "/run/key"
}

/// Creates a volume in a class with `encrypted`, which has the passphrase as its secret.
pub fn create<'a>(
    guest: &'a Guest,
    pool: &str,
    source: Source,
    size: u64,
    access: Access,
) -> Result<GuestVolume<'a>, Status> {
    let class = guest.csi("local").with_parameter("pool", pool).with_parameter("encrypted", "true");
    let volume =
        class.create_from(source, &format!("secret{}", guest.next_number()), size, access)?;
    Ok(GuestVolume::new(guest, volume.with_passphrase(PASSPHRASE)))
}

/// A blank disk with room for `access` inside, and a handle that asks for encryption.
fn blank_disk<'a>(lab: &'a PoolLab, access: Access) -> (Rc<PciDisk>, GuestVolume<'a>) {
    let disk = lab.add(lab.virtio(HEADER + access.small_size()));
    let volume = lab.volume("disk", &disk.id, access).variant(|it| it.encrypted(PASSPHRASE));
    (disk, volume)
}

fn image(volume: &GuestVolume) -> String {
    format!("/var/lib/blockagent/pool/{}/image", volume.id)
}

#[track_caller]
fn assert_all_closed(guest: &Guest) {
    let left = "dmsetup ls --target crypt | grep blockagent; ls /dev/mapper | grep blockagent-
                losetup --all | grep -e /image -e /dev/dm-; :";
    assert_eq!(guest.run(format!("set +e; {left}")), "");
}

/// Runs `script` while stock cryptsetup has `path` open at /dev/mapper/by-hand.
#[track_caller]
fn open_by_hand(guest: &Guest, path: &str, script: &str) -> String {
    guest.run(format!(
        "cryptsetup open --key-file {} {path} by-hand
         trap 'udevadm settle; cryptsetup close by-hand' EXIT; {script}",
        key_file(guest)
    ))
}
