//! What a caller may ask of mkfs. Only numbers and switches reach it, never text.

use super::{Error, Filesystem};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FormatOptions {
    pub block_size: Option<u64>,
    pub inode_size: Option<u64>,
    pub bytes_per_inode: Option<u64>,
    pub inode_count: Option<u64>,
    pub bigalloc: bool,
    pub cluster_size: Option<u64>,
    pub encryption: bool,
    pub legacy_xfs: bool,
    /// It is to be mounted with `prjquota`.
    pub project_quota: bool,
    /// Why the caller could not read the options that it was given.
    pub caller_error: Option<String>,
}

impl FormatOptions {
    pub fn check(&self, filesystem: Filesystem) -> Result<(), Error> {
        if let Some(error) = &self.caller_error {
            return Err(Error::UnreadableOptions(error.clone()));
        }
        let optional = [
            ("bytes_per_inode", self.bytes_per_inode.is_some()),
            ("inode_count", self.inode_count.is_some()),
            ("bigalloc", self.bigalloc),
            ("cluster_size", self.cluster_size.is_some()),
            ("encryption", self.encryption),
            ("prjquota", self.project_quota),
        ];
        let supported = filesystem.0.optional_format_options();
        if let Some((name, _)) =
            optional.into_iter().find(|(name, is_given)| *is_given && !supported.contains(name))
        {
            return Err(Error::BadOption(
                name,
                format!("does not apply to {filesystem}. Remove it"),
            ));
        }
        if self.cluster_size.is_some() && !self.bigalloc {
            return Err(Error::BadOption("cluster_size", "needs bigalloc. Turn that on".into()));
        }

        if self.project_quota && self.inode_size == Some(128) {
            let problem = "is too small for the mount option prjquota. Make it 256 or more";
            return Err(Error::BadOption("inode_size", problem.into()));
        }

        // Most kernels cannot mount blocks larger than a page.
        let page = rustix::param::page_size() as u64;
        let block = self.block_size.unwrap_or(4096);
        let ranges = [
            ("block_size", self.block_size, 1024..=page, true),
            ("inode_size", self.inode_size, filesystem.0.inode_sizes(block), true),
            ("cluster_size", self.cluster_size, block * 2..=256 << 20, true),
            ("bytes_per_inode", self.bytes_per_inode, 1024..=64 << 20, false),
            ("inode_count", self.inode_count, 16..=u32::MAX.into(), false),
        ];
        for (name, value, range, power_of_two) in ranges {
            let Some(value) = value else { continue };
            if !range.contains(&value) || power_of_two && !value.is_power_of_two() {
                let kind = if power_of_two { "a power of two" } else { "a number" };
                let (least, most) = range.into_inner();
                let problem = format!("is {value}. Make it {kind} from {least} to {most}");
                return Err(Error::BadOption(name, problem));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filesystem::ext::{EXT3, EXT4};
    use crate::filesystem::xfs::XFS;

    #[test]
    fn an_option_that_does_not_fit_is_named() {
        let none = FormatOptions::default;
        let cases = [
            (FormatOptions { bigalloc: true, ..none() }, EXT3, "bigalloc does not apply"),
            (FormatOptions { inode_count: Some(99), ..none() }, XFS, "inode_count does not"),
            (FormatOptions { cluster_size: Some(16384), ..none() }, EXT4, "needs bigalloc"),
            (FormatOptions { block_size: Some(3000), ..none() }, EXT4, "block_size is 3000"),
            (FormatOptions { inode_size: Some(256), ..none() }, XFS, "from 512 to 2048"),
            (FormatOptions { project_quota: true, ..none() }, EXT3, "prjquota does not apply"),
            (FormatOptions { project_quota: true, inode_size: Some(128), ..none() }, EXT4, "256"),
        ];
        for (options, filesystem, expected) in cases {
            let message = options.check(filesystem).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
        FormatOptions { inode_size: Some(256), ..none() }.check(EXT4).unwrap();
    }
}
