//! I/O limits, which the kernel enforces through `io.max` in cgroup v2.

mod cgroups;

use serde::{Deserialize, Serialize};

pub use cgroups::Cgroups;

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub read_iops: Option<u64>,
    pub write_iops: Option<u64>,
    pub read_bytes_per_second: Option<u64>,
    pub write_bytes_per_second: Option<u64>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// As `io.max` shows them after a device's number, and takes them.
    fn to_line(self) -> String {
        let fields = [
            ("rbps", self.read_bytes_per_second),
            ("wbps", self.write_bytes_per_second),
            ("riops", self.read_iops),
            ("wiops", self.write_iops),
        ];
        let field = |(key, limit): (&str, Option<u64>)| {
            limit.map_or(format!("{key}=max"), |limit| format!("{key}={limit}"))
        };
        fields.map(field).join(" ")
    }
}
