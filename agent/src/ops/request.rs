//! What callers ask for, after validation.

use std::path::PathBuf;

use crate::backing::images::{ObjectName, Purpose};
use crate::filesystem::{Filesystem, FormatOptions};
use crate::id::VolumeId;
use crate::mount::MountOptions;

#[derive(Clone, Debug)]
pub struct Stage {
    pub id: VolumeId,
    /// Always there for a filesystem.
    pub path: Option<PathBuf>,
    /// `None` for raw block.
    pub mount: Option<Mount>,
    pub read_only: bool,

    pub partition: u32,
}

#[derive(Clone, Debug)]
pub struct Mount {
    pub filesystem: Option<Filesystem>,
    pub options: MountOptions,
    pub format: FormatOptions,
}

impl Stage {
    /// The mount options, in their one spelling.
    pub fn options(&self) -> Vec<String> {
        self.mount.as_ref().map(|mount| mount.options.canonical()).unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct Publish {
    pub stage: Stage,
    pub target: PathBuf,
    pub read_only: bool,
    pub exclusive: bool,
    pub pod: Option<ObjectName>,
}

#[derive(Clone, Debug)]
pub struct Expand {
    pub id: VolumeId,
    pub size: SizeRange,
    pub path: Option<PathBuf>,
    pub offline_only: bool,
    pub device_only: bool,
    /// Try again a growth that has failed at this size.
    pub retry: bool,
    /// What the caller calls this node.
    pub node: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Create {
    pub name: String,
    pub size: SizeRange,
    pub purpose: Option<Purpose>,
    pub preallocate: bool,
    pub source: Option<VolumeId>,
    pub claim: Option<ObjectName>,
}

/// `required` is at most `limit`, and both are under 2^63.
#[derive(Clone, Copy, Debug, Default)]
pub struct SizeRange {
    pub required: Option<u64>,
    pub limit: Option<u64>,
}

impl SizeRange {
    /// The length of an image that holds `least` bytes: whole MiB if the limit allows, or else whole
    /// 4 KiB blocks. `None` if it allows neither.
    pub fn fit(self, least: u64) -> Option<u64> {
        let sizes = [1 << 20, 4096].map(|unit| least.next_multiple_of(unit));
        sizes.into_iter().find(|&size| size > 0 && self.allows(size))
    }

    pub fn allows(self, size: u64) -> bool {
        self.limit.is_none_or(|limit| size <= limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_rounded_up_as_far_as_its_limit_allows() {
        let fit = |least, limit| SizeRange { required: None, limit }.fit(least);
        assert_eq!(fit(1, None), Some(1 << 20));
        assert_eq!(fit(1 << 20, Some(1 << 20)), Some(1 << 20));
        assert_eq!(fit(5000, Some(9000)), Some(8192));
        assert_eq!(fit(5000, Some(5000)), None);
        assert_eq!(fit(0, None), None);
    }
}
