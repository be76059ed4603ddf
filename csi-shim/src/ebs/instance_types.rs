//! How many attachments each EC2 instance type has.
//!
//! The figures are EC2's as of 2026-07-21, as aws-ebs-csi-driver 1.64.0 gives them in
//! `pkg/cloud/limits`. A newer family gets the default, as it does in that release.

/// An instance's attachment slots, the root disk's included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slots {
    /// For EBS volumes alone.
    Dedicated(u32),
    /// For EBS volumes and each network interface after the first. Instance store disks and
    /// accelerators have already been subtracted.
    Shared(u32),
}

/// Most Nitro types of the fifth and sixth generations, and any type that is not listed here.
pub const DEFAULT_SLOTS: Slots = Slots::Shared(27);

const XEN_FAMILIES: &str = "c1 c3 c4 d2 h1 i2 i3 m1 m2 m3 m4 r3 r4 t1 t2 x1 x1e";
const XEN_SLOTS: Slots = Slots::Dedicated(39);

/// Families, and the slots of their sizes. `4x` is short for `4xlarge`. The first row that has both
/// the family and the size applies.
type Table = &'static [(&'static str, &'static [(&'static str, u32)])];

const DEDICATED: Table = &[
    ("hpc7a hpc8a", &[("12x 24x 48x 96x", 27)]),
    ("p4d p4de", &[("24x", 28)]),
    ("p5 p5e p5en p6-b200 p6-b300 trn2", &[("3x 4x", 32), ("48x", 64)]),
    ("m8azn x8aedz", &[("12x metal-12xl", 64), ("24x", 128), ("metal-24xl", 79)]),
    ("c8a m8a r8a", &[("metal-24xl", 64)]),
    ("c8gb c8gn m8gb m8gn r8gb r8gn", &[("metal-48xl", 78)]),
    ("c8i c8id m8i m8id r8i r8id x8i", &[("metal-48xl", 64), ("metal-96xl", 79)]),
    (
        "c8ib c8in m8ib m8idb m8idn m8in r8ib r8idb r8idn r8in",
        &[("metal-48xl", 64), ("metal-96xl", 78)],
    ),
    ("c9g c9gd m9g m9gd", &[("medium large x 2x 4x 8x 12x", 32), ("16x", 48), ("24x", 64)]),
    ("c9g c9gd m9g m9gd", &[("48x", 128), ("metal-48xl", 79)]),
    // The usual scale, to which the rows above are the exceptions.
    (
        "c7a c7i c7i-flex c8a c8g c8gb c8gd c8gn c8i c8i-flex c8ib c8id c8in c8ine \
         m7a m7i m7i-flex m8a m8azn m8g m8gb m8gd m8gn m8i m8i-flex m8ib m8id m8idb m8idn m8in \
         m8ine \
         r7a r7i r7iz r8a r8g r8gb r8gd r8gn r8i r8i-flex r8ib r8id r8idb r8idn r8in \
         f2 g6 g6e g6f g7 g7e gr6 gr6f i7i i7ie i8g i8ge x8aedz x8g x8i \
         u7i-6tb u7i-8tb u7i-12tb u7in-16tb u7in-24tb u7in-32tb",
        &[
            ("medium large x 2x 3x 4x 6x 8x 12x", 32),
            ("16x 18x", 48),
            ("24x", 64),
            ("32x", 88),
            ("48x 64x 96x 112x 224x", 128),
            ("metal-16xl metal-24xl", 39),
            ("metal-32xl metal-48xl", 79),
        ],
    ),
];

const SHARED: Table = &[
    // Bare metal.
    (
        "a1 c5 c5d c5n c6a c6g c6gd c6i c6id c6in c7g c7gd c7gn g4dn g5g i3en i4i \
         m5 m5d m5dn m5n m5zn m6a m6g m6gd m6i m6id m6idn m6in m7g m7gd mac-m4 mac-m4pro \
         r5 r5b r5d r5dn r5n r6a r6g r6gd r6i r6id r6idn r6in r7g r7gd \
         x2gd x2idn x2iedn x2iezn z1d",
        &[("metal", 31)],
    ),
    ("mac1", &[("metal", 16)]),
    ("mac2 mac2-m1ultra mac2-m2 mac2-m2pro mac-m3ultra mac-m4max", &[("metal", 10)]),
    // With instance store.
    (
        "c5d c6gd c6id c7gd hpc6id m6gd m6id m6idn m7gd r6gd r6id r6idn r7gd x2gd z1d",
        &[("medium large x 2x 3x 4x 6x 8x 9x", 26), ("12x 16x 18x", 25), ("24x 32x", 23)],
    ),
    ("c5ad", &[("large x 2x", 26), ("4x 8x 12x 16x 24x", 25)]),
    ("m5ad m5d m5dn r5ad r5d r5dn", &[("large x 2x", 26), ("4x 8x 12x", 25), ("16x 24x", 23)]),
    ("x2idn x2iedn", &[("x 2x 4x 8x 16x", 26), ("24x 32x", 25)]),
    ("d3", &[("x", 24), ("2x", 21), ("4x", 15), ("8x", 3)]),
    ("d3en", &[("x", 25), ("2x", 23), ("4x", 19), ("6x", 15), ("8x", 11), ("12x", 3)]),
    ("i3en", &[("large x 3x", 26), ("2x 6x", 25), ("12x", 23), ("24x", 19)]),
    (
        "i4g i4i im4gn",
        &[("large x 2x 4x", 26), ("8x", 25), ("12x", 24), ("16x", 23), ("24x", 21), ("32x", 19)],
    ),
    ("is4gen", &[("medium large x 2x", 26), ("4x", 25), ("8x", 23)]),
    // With accelerators.
    ("dl2q", &[("24x", 19)]),
    ("g4ad", &[("x 2x 4x", 25), ("8x", 24), ("16x", 21)]),
    ("g4dn g5", &[("x 2x 4x 8x 16x", 25), ("12x 24x", 22), ("48x", 9)]),
    ("g5g", &[("x 2x 4x 8x", 26), ("16x", 25)]),
    ("inf1", &[("x 2x", 26), ("6x", 23), ("24x", 11)]),
    ("inf2", &[("x 8x", 26), ("24x 48x", 28)]),
    ("p3dn", &[("24x", 17)]),
    ("trn1 trn1n", &[("2x", 25), ("32x", 28)]),
    ("vt1", &[("3x", 25), ("6x", 23)]),
];

/// The slots of a type such as `m7i.4xlarge`.
pub fn slots(instance_type: &str) -> Slots {
    let Some((family, size)) = instance_type.split_once('.') else { return DEFAULT_SLOTS };
    if is_listed(family, XEN_FAMILIES) && size != "metal" {
        return XEN_SLOTS;
    }
    let size = size.replace("xlarge", "x");
    let find = |table: Table| {
        let rows = table.iter().filter(|(families, _)| is_listed(family, families));
        let found = rows.flat_map(|(_, sizes)| *sizes).find(|(sizes, _)| is_listed(&size, sizes));
        found.map(|&(_, count)| count)
    };
    let dedicated = find(DEDICATED).map(Slots::Dedicated);
    dedicated.or_else(|| find(SHARED).map(Slots::Shared)).unwrap_or(DEFAULT_SLOTS)
}

fn is_listed(word: &str, list: &str) -> bool {
    list.split(' ').any(|entry| entry == word)
}

#[cfg(test)]
mod tests {
    use super::Slots::{Dedicated, Shared};
    use super::*;

    #[test]
    fn an_instance_type_has_its_own_slots_or_the_default() {
        let cases = [
            ("m5.large", Shared(27)),
            ("m5.metal", Shared(31)),
            ("m5d.xlarge", Shared(26)),
            ("m5d.24xlarge", Shared(23)),
            ("d3.8xlarge", Shared(3)),
            ("g5.48xlarge", Shared(9)),
            ("mac2-m2.metal", Shared(10)),
            ("vt1.24xlarge", Shared(27)),
            ("m7i.large", Dedicated(32)),
            ("m7i.48xlarge", Dedicated(128)),
            ("m8azn.6xlarge", Dedicated(32)),
            ("m8azn.24xlarge", Dedicated(128)),
            ("c8g.metal-48xl", Dedicated(79)),
            ("c8gn.metal-48xl", Dedicated(78)),
            ("p5.48xlarge", Dedicated(64)),
            ("t2.micro", Dedicated(39)),
            ("i3.16xlarge", Dedicated(39)),
            ("i3.metal", Shared(27)),
            ("m99.large", Shared(27)),
            ("m7i", Shared(27)),
            (".", Shared(27)),
        ];
        for (instance_type, expected) in cases {
            assert_eq!(slots(instance_type), expected, "{instance_type}");
        }
    }
}
