//! Pools on the node's own disks.

mod backup;
mod every_type;
mod intake;
mod latency;
mod live_copies;
mod logical_volumes;
mod loss;
mod zeroing;

use std::fs::File;
use std::rc::Rc;

use blockagent_tests::guest::{GuestVolume, PciDisk, PoolLab};
use blockagent_tests::{MIB, data};

pub const POOL: &str = "test";
/// Two of these hold an XFS.
pub const DISK_SIZE: u64 = 272 * MIB;
/// What LVM's metadata takes of each disk.
pub const METADATA: u64 = 16 * MIB;

/// Two new NVMe disks, and the table of a pool on them.
pub fn two_disks(lab: &PoolLab, name: &str, pool_type: &str) -> ([Rc<PciDisk>; 2], String) {
    let disks = [(); 2].map(|()| lab.add(lab.nvme(DISK_SIZE)));
    let table = PoolLab::table(name, pool_type, &[&disks[0], &disks[1]]);
    (disks, table)
}

/// The pool [`POOL`], ready on two new NVMe disks.
pub fn pool_on_two_disks(lab: &PoolLab, pool_type: &str) -> [Rc<PciDisk>; 2] {
    let (disks, table) = two_disks(lab, POOL, pool_type);
    lab.configure(&table);
    lab.ready(POOL, 2);
    disks
}

/// Of all the disk's bytes, read outside the guest.
pub fn fingerprint(disk: &PciDisk) -> String {
    data::hash(&std::fs::read(&disk.file).unwrap())
}

/// Makes it all zeros, from outside the guest.
pub fn blank(disk: &PciDisk) {
    let (file, size) =
        (File::options().write(true).open(&disk.file).unwrap(), data::size(&disk.file));
    file.set_len(0).and_then(|()| file.set_len(size)).unwrap();
}

#[track_caller]
pub fn problems(volume: &GuestVolume) -> Vec<String> {
    volume.inspect().problems.into_iter().map(|problem| problem.reason).collect()
}

/// Checks that a raw volume that is published reads as zeros from byte `from` to its end.
#[track_caller]
pub fn assert_zeros(lab: &PoolLab, volume: &GuestVolume, from: u64) {
    let length = volume.size_in_pod() - from;
    lab.run(format!("cmp -i {from}:0 -n {length} {} /dev/zero", volume.target.display()));
}

#[track_caller]
pub fn discard(volume: &GuestVolume) {
    volume.tear_down();
    volume.delete().unwrap();
}
