//! The size that a caller asks for, and how a volume compares with it.

use super::Error;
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

    /// The range for storage that also holds a header of this size.
    pub fn plus(self, header_bytes: u64) -> Self {
        let add = |size: Option<u64>| size.map(|it| it.saturating_add(header_bytes));
        Self { required: add(self.required), limit: add(self.limit) }
    }

    pub fn allows(self, size: u64) -> bool {
        self.limit.is_none_or(|limit| size <= limit)
    }
}

/// Guesses what was asked for when a volume got `size`: a multiple of 10 MB if one rounds up to it,
/// as `100M` and `1G` do. A guess that is too low does no harm, since it leads to the same size.
pub(super) fn likely_request(size: u64) -> u64 {
    let decimal = size - size % 10_000_000;
    let is_likely =
        !size.is_multiple_of(1 << 30) && SizeRange::default().fit(decimal) == Some(size);
    if is_likely { decimal } else { size }
}

/// A size for a volume to grow to.
#[derive(Clone, Copy, Debug)]
pub struct NewSize {
    /// As the backing rounds it.
    pub bytes: u64,
    /// As it was asked for, if it was.
    pub requested: Option<u64>,
    /// How far the backing may round it up further.
    pub limit: Option<u64>,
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

impl SizeComparison {
    /// For a pool volume whose storage has `size` bytes. `staged` is its device, if it is staged.
    pub(super) fn in_pool(
        size: u64,
        staged: Option<&DeviceNode>,
        range: SizeRange,
    ) -> Result<Self, Error> {
        let wanted = match range.required.filter(|&required| required > size) {
            Some(required) => range.fit(required).ok_or(Error::NoSizeFits(required))?,
            None => size,
        };
        let current = staged.map_or(size, DeviceNode::size);
        Ok(Self {
            current,
            wanted,
            is_large_enough: current >= wanted,
            is_read_only: staged.is_some_and(DeviceNode::is_read_only),
            ..Self::default()
        })
    }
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

    #[test]
    fn the_usual_requests_are_guessed_from_the_sizes_that_they_led_to() {
        let decimal = [50, 100, 250, 500, 1000, 1500, 2000, 10_000, 125_000].map(|n| n * 1_000_000);
        let binary = [1, 16, 32, 64, 100, 128, 256, 400, 500, 512, 1024, 10_240].map(|n| n << 20);
        for request in decimal.into_iter().chain(binary) {
            assert_eq!(likely_request(SizeRange::default().fit(request).unwrap()), request);
        }
    }
}
