//! One test body, run as a test of its own for each of several arguments.

/// `cases!(body: xfs = Access::XFS, raw = Access::Block)` makes the tests `body::xfs` and
/// `body::raw`.
#[macro_export]
macro_rules! cases {
    ($body:ident: $($case:ident = $argument:expr),+ $(,)?) => {
        mod $body {
            use super::*;
            $(
                #[test]
                fn $case() {
                    $body($argument);
                }
            )+
        }
    };
}

/// Runs `body(Access)` for each filesystem, and for raw block.
#[macro_export]
macro_rules! for_each_access {
    ($body:ident) => {
        $crate::cases!($body:
            ext4 = Access::EXT4, ext3 = Access::EXT3, xfs = Access::XFS, raw = Access::Block);
    };
}

/// Runs `body(Pool)` on a pool that copies, and on one that shares blocks.
#[macro_export]
macro_rules! for_each_pool {
    ($body:ident) => {
        $crate::cases!($body: ext4_pool = Pool::Ext4, xfs_pool = Pool::Xfs);
    };
}
