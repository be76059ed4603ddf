//! Where a volume's block device comes from.

pub mod disk;
pub mod images;
