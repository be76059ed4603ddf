//! NodeGetInfo for EBS: the instance id, the zone and the attachment limit.

use std::collections::HashMap;

use blockagent_csi::csi;
use tonic::Status;

use super::cluster::{Cluster, Node};
use crate::flags::Flags;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// Volumes made by older controllers have their node affinity under this key.
const EBS_ZONE_LABEL: &str = "topology.ebs.csi.aws.com/zone";

/// Most Nitro types have this many attachments besides their first network interface.
const NITRO_ATTACHMENTS: u32 = 27;
const ROOT_DISK: u32 = 1;

/// Holds the values that flags give, and a Kubernetes client to read the others from the Node.
pub struct NodeInfoSource {
    instance_id: Option<String>,
    zone: Option<String>,
    /// Zero is no limit.
    pub volume_limit: u32,
    cluster: Option<Cluster>,
}

impl NodeInfoSource {
    pub fn new(flags: &Flags) -> Result<Self, &'static str> {
        let ebs = &flags.ebs;
        Ok(Self {
            instance_id: flags.node_id.clone(),
            zone: ebs.zone.clone(),
            volume_limit: volume_limit(ebs.volume_attach_limit, ebs.reserved_volume_attachments)?,
            cluster: Cluster::new(flags),
        })
    }

    /// Asks Kubernetes now rather than at start-up, so that mounts and teardown never wait for it.
    /// After a failure kubelet tries the registration again.
    pub async fn node_info(&self) -> Result<csi::NodeGetInfoResponse, Status> {
        let node = match &self.cluster {
            Some(cluster) if self.instance_id.is_none() || self.zone.is_none() => {
                let unreachable = |error| {
                    Status::unavailable(format!(
                        "{error}. With --node-id and --zone it is not needed."
                    ))
                };
                Some(cluster.node().await.map_err(unreachable)?)
            }
            _ => None,
        };
        self.describe(node.as_ref())
    }

    fn describe(&self, node: Option<&Node>) -> Result<csi::NodeGetInfoResponse, Status> {
        let (zone_in_id, instance) =
            node.and_then(|it| parse_provider_id(&it.spec.provider_id)).unzip();
        let node_id = self.instance_id.as_deref().or(instance).ok_or_else(|| {
            let found = node.map_or("", |node| &node.spec.provider_id);
            Status::failed_precondition(format!(
                "the Node's spec.providerID is {found:?}, not aws:///ZONE/INSTANCE; wait for the \
                 cloud controller to set it, or give the instance id with --node-id"
            ))
        })?;
        let label = node.and_then(|node| node.metadata.labels.get(ZONE_LABEL));
        let zone = self.zone.as_ref().or(label).map(String::as_str).or(zone_in_id);

        let mut segments = HashMap::from([("kubernetes.io/os".to_owned(), "linux".to_owned())]);
        match zone.filter(|zone| !zone.is_empty()) {
            Some(zone) => segments
                .extend([ZONE_LABEL, EBS_ZONE_LABEL].map(|key| (key.to_owned(), zone.to_owned()))),
            // Registered without a zone, the node would be given volumes that it cannot attach.
            None if node.is_some() => {
                return Err(Status::failed_precondition(format!(
                    "the Node has no label {ZONE_LABEL}; add it, or give --zone"
                )));
            }
            None => tracing::warn!("the zone is unknown; give --zone, or set CSI_NODE_NAME"),
        }
        Ok(csi::NodeGetInfoResponse {
            node_id: node_id.to_owned(),
            max_volumes_per_node: self.volume_limit.into(),
            accessible_topology: Some(csi::Topology { segments }),
        })
    }
}

/// The zone, which may be empty, and the instance in `aws:///us-east-1a/i-0123`.
fn parse_provider_id(provider_id: &str) -> Option<(&str, &str)> {
    let mut parts = provider_id.strip_prefix("aws://")?.rsplit('/');
    let instance = parts.next().filter(|id| id.starts_with("i-"))?;
    Some((parts.next().unwrap_or(""), instance))
}

fn volume_limit(limit: Option<i32>, reserved: Option<i32>) -> Result<u32, &'static str> {
    let set = |count: Option<i32>| u32::try_from(count?).ok();
    match (set(limit), set(reserved)) {
        (Some(_), Some(_)) => Err("--volume-attach-limit is the final count, so nothing is \
                                   reserved from it; leave out --reserved-volume-attachments"),
        (Some(limit), None) => Ok(limit),
        // Not zero, which would mean no limit.
        (None, reserved) => {
            Ok(NITRO_ATTACHMENTS.saturating_sub(reserved.unwrap_or(ROOT_DISK)).max(1))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_volume_limit_is_given_or_is_what_the_reserve_leaves() {
        let cases = [
            (None, None, Some(26)),
            (Some(-1), Some(-1), Some(26)),
            (Some(-1), Some(5), Some(22)),
            (None, Some(99), Some(1)),
            (Some(127), None, Some(127)),
            (Some(0), Some(-1), Some(0)),
            (Some(20), Some(2), None),
        ];
        for (limit, reserved, count) in cases {
            assert_eq!(volume_limit(limit, reserved).ok(), count, "{limit:?} {reserved:?}");
        }
    }

    #[test]
    fn only_an_ec2_instances_provider_id_is_read() {
        let cases = [
            ("aws:///us-east-1a/i-01", Some(("us-east-1a", "i-01"))),
            ("aws:////i-01", Some(("", "i-01"))),
            ("aws:///us-east-1a/abc/fargate-ip-10-0-0-1", None),
            ("gce://project/zone/i-01", None),
            ("", None),
        ];
        for (provider_id, parts) in cases {
            assert_eq!(parse_provider_id(provider_id), parts, "{provider_id}");
        }
    }
}
