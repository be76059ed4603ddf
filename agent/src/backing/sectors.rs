//! The choice of a new volume's sector size.

use super::{Features, Purpose, Record};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SectorSizeError {
    #[error(
        "its source has sectors of {of_source} bytes, which its contents depend on, so it cannot \
         have sectors of {asked}. Ask for {of_source}, or for none"
    )]
    UnlikeSource { of_source: u32, asked: u32 },
    #[error(
        "it needs sectors of {needed} bytes, and logical volumes have those of the pool's disks, \
         {of_pool}. Use an images pool, which can have either"
    )]
    UnlikePool { needed: u32, of_pool: u32 },
}

/// `source` is what the volume is a copy of.
pub fn choose_sector_size(
    asked: Option<u32>,
    purpose: Purpose,
    source: Option<&Record>,
    pool: Features,
) -> Result<u32, SectorSizeError> {
    // A filesystem works on smaller sectors than it was made for. A partition table does not.
    let suits_source = |size: u32| {
        source.is_none_or(|source| {
            let is_filesystem = ![purpose, source.purpose].contains(&Purpose::Block);
            size == source.sector_size || is_filesystem && size < source.sector_size
        })
    };
    let (of_pool, of_source) = (pool.sector_size, source.map(|it| it.sector_size));
    let size = match (asked, of_source) {
        (Some(asked), Some(of_source)) if !suits_source(asked) => {
            return Err(SectorSizeError::UnlikeSource { of_source, asked });
        }
        (Some(asked), _) => asked,
        _ if pool.has_fixed_sector_size && suits_source(of_pool) => of_pool,
        (None, Some(of_source)) => of_source,
        // What is put on a raw volume, such as a VM's image, nearly always assumes this.
        (None, None) if purpose == Purpose::Block => 512,
        (None, None) => of_pool,
    };
    match pool.sector_sizes().contains(&size) {
        true => Ok(size),
        false => Err(SectorSizeError::UnlikePool { needed: size, of_pool }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_is_what_was_asked_for_or_what_the_contents_need() {
        let (raw, filesystem) = (Purpose::Block, Purpose::Filesystem(None));
        let pool = |sector_size, has_fixed_sector_size| Features {
            reflink: false,
            direct_io: true,
            sector_size,
            has_fixed_sector_size,
        };
        let (xfs, lvm, lvm_4k) = (pool(4096, false), pool(512, true), pool(4096, true));
        // The pool, the use, what is asked for and the source's size; then the result.
        let cases = [
            (xfs, raw, None, None, Some(512)),
            (xfs, filesystem, None, None, Some(4096)),
            (xfs, filesystem, Some(512), None, Some(512)),
            (xfs, raw, Some(4096), None, Some(4096)),
            (xfs, raw, None, Some(4096), Some(4096)),
            (xfs, filesystem, None, Some(512), Some(512)),
            (xfs, raw, Some(512), Some(4096), None),
            (xfs, filesystem, Some(4096), Some(512), None),
            (xfs, filesystem, Some(512), Some(4096), Some(512)),
            (lvm, raw, Some(4096), None, None),
            (lvm, raw, None, Some(4096), None),
            (lvm, filesystem, None, Some(4096), Some(512)),
            (lvm_4k, raw, None, None, Some(4096)),
            (lvm_4k, raw, Some(512), None, None),
            (lvm_4k, filesystem, None, Some(512), None),
        ];
        for (pool, purpose, asked, source, expected) in cases {
            let source =
                source.map(|sector_size| Record { sector_size, purpose, ..Record::example() });
            let chosen = choose_sector_size(asked, purpose, source.as_ref(), pool).ok();
            assert_eq!(chosen, expected, "{pool:?} {purpose:?} {asked:?} {source:?}");
        }
    }
}
