//! How many volumes the scheduler may put on the node.

use std::collections::HashMap;

use super::instance_types::{self, DEFAULT_SLOTS, Slots};

pub const INSTANCE_TYPE_LABEL: &str = "node.kubernetes.io/instance-type";

// SageMaker HyperPod sets the first of each pair, and the EBS plugin's metadata labeler the second.
const INTERFACE_COUNT_LABELS: [&str; 2] =
    ["sagemaker.amazonaws.com/num-eni-attachments", "ebs.csi.aws.com/enis-count"];
/// These leave out the root disk.
const OTHER_VOLUME_COUNT_LABELS: [&str; 2] = [
    "sagemaker.amazonaws.com/num-block-device-mappings",
    "ebs.csi.aws.com/non-csi-ebs-volumes-count",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachLimit {
    /// Zero is no limit.
    Fixed(u32),
    /// `reserved` replaces the count of the root disk and the other volumes.
    ByInstanceType { reserved: Option<u32> },
}

impl AttachLimit {
    /// A negative value is the same as none.
    pub fn from_flags(limit: Option<i32>, reserved: Option<i32>) -> Result<Self, &'static str> {
        let set = |count: Option<i32>| u32::try_from(count?).ok();
        match (set(limit), set(reserved)) {
            (Some(_), Some(_)) => Err("--volume-attach-limit is the final count, so nothing is \
                                       reserved from it; leave out --reserved-volume-attachments"),
            (Some(limit), None) => Ok(Self::Fixed(limit)),
            (None, reserved) => Ok(Self::ByInstanceType { reserved }),
        }
    }

    pub fn is_unlimited(self) -> bool {
        self == Self::Fixed(0)
    }

    /// The limit of a Node with these labels.
    pub fn count(self, labels: &HashMap<String, String>) -> i64 {
        let reserved = match self {
            Self::Fixed(limit) => return limit.into(),
            Self::ByInstanceType { reserved } => reserved,
        };
        let labelled = |keys: [&str; 2]| {
            keys.iter().find_map(|&key| labels.get(key)?.parse::<u32>().ok()).map(i64::from)
        };
        // HyperPod calls an m5.large `ml.m5.large`.
        let slots = labels.get(INSTANCE_TYPE_LABEL).map_or(DEFAULT_SLOTS, |name| {
            instance_types::slots(name.strip_prefix("ml.").unwrap_or(name))
        });
        let for_volumes = match slots {
            Slots::Dedicated(count) => i64::from(count),
            Slots::Shared(count) => {
                i64::from(count) - (labelled(INTERFACE_COUNT_LABELS).unwrap_or(1) - 1)
            }
        };
        let root_and_others = 1 + labelled(OTHER_VOLUME_COUNT_LABELS).unwrap_or(0);
        // Not zero, which would mean no limit.
        (for_volumes - reserved.map_or(root_and_others, i64::from)).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_given_or_is_what_the_reserve_leaves() {
        let cases = [
            (None, None, Some(26)),
            (Some(-1), Some(-1), Some(26)),
            (Some(-1), Some(5), Some(22)),
            (None, Some(0), Some(27)),
            (None, Some(99), Some(1)),
            (Some(127), None, Some(127)),
            (Some(0), Some(-1), Some(0)),
            (Some(20), Some(2), None),
        ];
        for (limit, reserved, count) in cases {
            let found = AttachLimit::from_flags(limit, reserved).ok();
            assert_eq!(found.map(|it| it.count(&HashMap::new())), count, "{limit:?} {reserved:?}");
        }
    }

    #[test]
    fn other_volumes_take_slots_and_interfaces_take_only_shared_ones() {
        let [hyperpod_interfaces, interfaces] = INTERFACE_COUNT_LABELS;
        let [hyperpod_volumes, volumes] = OTHER_VOLUME_COUNT_LABELS;
        let both = vec![(interfaces, "4"), (volumes, "2")];
        let hyperpod = vec![(hyperpod_interfaces, "2"), (hyperpod_volumes, "1")];
        let cases = [
            ("m5.large", vec![], None, 26),
            ("m5.large", both.clone(), None, 21),
            ("m5.large", both.clone(), Some(1), 23),
            ("m7i.48xlarge", both.clone(), None, 125),
            ("t2.large", both.clone(), None, 36),
            ("d3.8xlarge", vec![], None, 2),
            ("d3.8xlarge", both.clone(), None, 1),
            ("ml.g5.xlarge", [hyperpod, both].concat(), None, 22),
            ("m5.large", vec![(interfaces, "many"), (volumes, "")], None, 26),
            ("m5.large", vec![(interfaces, "4294967295"), (volumes, "4294967295")], None, 1),
        ];
        for (instance_type, counts, reserved, limit) in cases {
            let labels = counts.into_iter().chain([(INSTANCE_TYPE_LABEL, instance_type)]);
            let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            let found = AttachLimit::ByInstanceType { reserved }.count(&labels);
            assert_eq!(found, limit, "{labels:?} {reserved:?}");
        }
    }
}
