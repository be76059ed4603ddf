//! Online ext4 growth. A mistake here destroys a filesystem, or upsets the kernel.

use blockagent_tests::guest::{self, Guest, GuestVolume};
use blockagent_tests::*;

/// A linked disk of any size: a sparse file on an XFS of its own, since ext4 has no file that large.
struct SparseDisk<'a> {
    guest: &'a Guest,
    device: String,
}

impl<'a> SparseDisk<'a> {
    fn new(guest: &'a Guest, size: u64) -> Self {
        let device = guest.run(format!(
            "truncate -s 4G /var/tmp/xfs; mkfs.xfs -q /var/tmp/xfs
             mkdir /mnt/xfs; mount /var/tmp/xfs /mnt/xfs
             truncate -s {size} /mnt/xfs/disk; losetup --find --show /mnt/xfs/disk"
        ));
        guest.run(format!("ln -s {device} /etc/blockagent/devices/sparse"));
        Self { guest, device }
    }

    /// Publishes it, and writes its id into it.
    fn in_use(&self) -> GuestVolume<'a> {
        let volume = self.guest.volume("disk", "sparse", Access::EXT4);
        volume.bring_up();
        volume.write(&volume.id);
        volume
    }

    fn grow(&self, size: u64) {
        let device = &self.device;
        self.guest.run(format!("truncate -s {size} /mnt/xfs/disk; losetup -c {device}"));
    }

    /// Checks the unmounted filesystem, and removes the disk. Returns the filesystem's size.
    fn check_and_remove(self) -> u64 {
        let device = &self.device;
        self.guest.run(format!("e2fsck -fn {device}"));
        let header = self.guest.run(format!("dumpe2fs -h {device}"));
        let field = |name| -> u64 {
            header.lines().find_map(|it| it.strip_prefix(name)).unwrap().trim().parse().unwrap()
        };
        self.guest.run(format!(
            "blockctl forget --yes sparse; rm /etc/blockagent/devices/sparse
             losetup --detach {device}"
        ));
        self.guest.wait_until("umount /mnt/xfs");
        self.guest.run("rmdir /mnt/xfs; rm /var/tmp/xfs");
        field("Block count:") * field("Block size:")
    }
}

#[test]
fn ext4_without_64bit_grows_to_its_limit_and_says_why_it_stops_there() {
    let guest = guest::shared();
    let disk = SparseDisk::new(&guest, 16_380 * GIB);
    guest.run(format!(
        "mkfs.ext4 -q -O ^64bit,^resize_inode -T largefile4 -J size=16 {}",
        disk.device
    ));
    let volume = disk.in_use();
    disk.grow(16_400 * GIB);

    let words = ["cannot grow beyond", "16.0 TiB", "64bit", "lower the claim's request"];
    assert_mentions(&guest.run("! blockctl grow sparse 2>&1"), &words);
    volume.expand(16_400 * GIB).refused(Code::FailedPrecondition, &words);
    assert_eq!(volume.inspect().problems, []);
    volume.tear_down();
    crate::support::assert_comes_back(&volume);
    assert_eq!(disk.check_and_remove(), u64::from(u32::MAX) * 4096);
}

cases!(ext4_that_is_hard_to_grow_offline_grows_online:
    past_its_reserved_tables = (None, 64 * MIB, 65 * GIB),
    from_the_smallest_with_its_small_blocks = (None, 16 * MIB, 20 * GIB),
    bigalloc = (Some("-b 4096 -O bigalloc -C 16384"), 64 * MIB, GIB));
fn ext4_that_is_hard_to_grow_offline_grows_online(
    (options, first_size, size): (Option<&str>, u64, u64),
) {
    let guest = guest::shared();
    let disk = SparseDisk::new(&guest, first_size);
    if let Some(options) = options {
        guest.run(format!("mkfs.ext4 -q {options} {}", disk.device));
    }
    let volume = disk.in_use();
    disk.grow(size);
    assert_eq!(volume.expand(size).unwrap(), size);
    volume.tear_down();
    crate::support::assert_comes_back(&volume);
    assert_eq!(disk.check_and_remove(), size);
}
