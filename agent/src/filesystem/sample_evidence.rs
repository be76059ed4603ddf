//! Evidence for the tests of the verdict and the plan.

use uuid::Uuid;

use super::evidence::{Contents, Evidence};
use super::ext::EXT4;
use super::scan::{Journal, Scan};
use super::signature::Signature;
use super::xfs::XFS;
use super::{Filesystem, Intent, Superblock};

pub const OURS: Uuid = Uuid::from_u128(1);
pub const THEIRS: Uuid = Uuid::from_u128(2);

pub fn signature(name: &str) -> Signature {
    Signature { name: name.into(), is_partition_table: name == "gpt", ..Signature::default() }
}

pub fn superblock(filesystem: Filesystem) -> Superblock {
    Superblock { family: filesystem.0.family(), uuid: OURS, ..Superblock::default() }
}

/// A finished ext superblock, and signatures with these names.
pub fn finished(names: &[&str]) -> Evidence {
    let signatures = names.iter().map(|name| signature(name)).collect();
    Evidence { signatures, marker: None, contents: Contents::Finished(superblock(EXT4)) }
}

pub fn scanned(scan: Scan) -> Evidence {
    Evidence { contents: Contents::Other { unfinished: None, scan }, ..Evidence::of_holes() }
}

pub fn signed(signature: Signature, evidence: Evidence) -> Evidence {
    Evidence { signatures: vec![signature], ..evidence }
}

pub fn with_marker(filesystem: Filesystem, evidence: Evidence) -> Evidence {
    Evidence { marker: Some(Intent { filesystem, uuid: OURS }), ..evidence }
}

/// What mke2fs leaves before its last write: some data, and a backup superblock at 128 MiB.
pub fn ext_debris(uuid: Uuid, journal: Journal) -> Scan {
    let mut bytes = [0; 1024];
    // 4 KiB blocks, 32768 of them in a group, the magic number, and the extent feature.
    (bytes[0x18], bytes[0x21], bytes[0x38], bytes[0x39], bytes[0x60]) = (2, 0x80, 0x53, 0xEF, 0x40);
    bytes[0x68..0x78].copy_from_slice(uuid.as_bytes());
    let backups = vec![EXT4.0.parse_backup(&bytes, 1 << 27).unwrap()];
    Scan { backups, data: vec![4096, 1 << 27], journal, ..Scan::default() }
}

pub fn unfinished_xfs(uuid: Uuid) -> Evidence {
    let unfinished = Some(Superblock { uuid, in_progress: true, ..superblock(XFS) });
    let contents = Contents::Other { unfinished, scan: Scan { data: vec![0], ..Scan::default() } };
    signed(signature("xfs"), Evidence { contents, ..Evidence::of_holes() })
}
