//! The size that a caller asks for, and how a volume compares with it.

use crate::device::DeviceNode;

/// CSI's capacity range. `required` is at most `limit`, and both are under 2^63.
#[derive(Clone, Copy, Debug, Default)]
pub struct SizeRange {
    pub required: Option<u64>,
    pub limit: Option<u64>,
}

impl SizeRange {
    /// The size of a volume that holds `bytes` bytes: whole MiB if the limit allows, or else whole
    /// 4 KiB blocks. `None` if it allows neither.
    pub fn fit(self, bytes: u64) -> Option<u64> {
        let sizes = [1 << 20, 4096].map(|unit| bytes.next_multiple_of(unit));
        sizes.into_iter().find(|&size| size > 0 && self.allows(size))
    }

    pub fn allows(self, size: u64) -> bool {
        self.limit.is_none_or(|limit| size <= limit)
    }
}

#[derive(Clone, Debug, Default)]
pub struct SizeComparison {
    /// The size of the staged device or, if there is none, of the storage.
    pub current: u64,
    /// The size to reach, as the backing rounds it.
    pub wanted: u64,
    pub is_large_enough: bool,
    pub is_read_only: bool,
    /// A device that only its provider can grow, and that is still too small.
    pub short_device: Option<DeviceNode>,
    /// A partition that ends too far before the wanted size.
    pub short_partition: Option<DeviceNode>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_rounded_up_as_far_as_its_limit_allows() {
        let fit = |bytes, limit| SizeRange { required: None, limit }.fit(bytes);
        assert_eq!(fit(1, None), Some(1 << 20));
        assert_eq!(fit(1 << 20, Some(1 << 20)), Some(1 << 20));
        assert_eq!(fit(5000, Some(9000)), Some(8192));
        assert_eq!(fit(5000, Some(5000)), None);
        assert_eq!(fit(0, None), None);
    }
}
