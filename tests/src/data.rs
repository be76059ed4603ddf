//! Test data, and reading and writing it in files and devices.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use sha2::{Digest, Sha256};

/// Pseudorandom bytes (xorshift), the same for the same seed.
pub fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut bytes = Vec::with_capacity(len as usize + 8);
    while bytes.len() < len as usize {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(len as usize);
    bytes
}

pub fn hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// A hash of a regular file's size and contents. A hole hashes like zeros, and costs no time.
pub fn digest(path: &Path) -> String {
    const CHUNK: usize = 64 << 10;
    let file = File::open(path).unwrap();
    let mut hasher = Sha256::new_with_prefix(file.metadata().unwrap().len().to_le_bytes());
    let (mut chunk, zeros) = (vec![0; CHUNK], vec![0; CHUNK]);
    let mut offset = 0;
    loop {
        match rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return format!("{:x}", hasher.finalize()),
            data => offset = data.unwrap() / CHUNK as u64 * CHUNK as u64,
        }
        let len = file.read_at(&mut chunk, offset).unwrap();
        if chunk[..len] != zeros[..len] {
            hasher.update(offset.to_le_bytes());
            hasher.update(&chunk[..len]);
        }
        offset += CHUNK as u64;
    }
}

/// Writes and syncs. Makes a missing file.
#[track_caller]
pub fn write_at(path: &Path, offset: u64, bytes: &[u8]) {
    let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.write_all_at(bytes, offset).unwrap();
    file.sync_all().unwrap();
}

#[track_caller]
pub fn read_at(path: &Path, offset: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    File::open(path).unwrap().read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

/// Returns the size of a file or a device.
#[track_caller]
pub fn size(path: &Path) -> u64 {
    File::open(path).unwrap().seek(SeekFrom::End(0)).unwrap()
}

/// Returns how many bytes are allocated to a file.
#[track_caller]
pub fn allocated(path: &Path) -> u64 {
    fs::metadata(path).unwrap().blocks() * 512
}

/// What is free on the filesystem that holds `path`.
#[track_caller]
pub fn free_space(path: &Path) -> u64 {
    let stat = rustix::fs::statvfs(path).unwrap();
    stat.f_bavail * stat.f_frsize
}

/// Everything beneath `dir`, sorted. Lists mount points and links without entering them.
pub fn tree(dir: &Path) -> Vec<PathBuf> {
    let device =
        |path: &Path| fs::symlink_metadata(path).ok().filter(|it| it.is_dir()).map(|it| it.dev());
    let mut paths = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let path = entry.path();
        if device(&path) == device(dir) {
            paths.extend(tree(&path));
        }
        paths.push(path);
    }
    paths.sort();
    paths
}
