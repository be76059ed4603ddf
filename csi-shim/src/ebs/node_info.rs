//! NodeGetInfo for EBS: the instance id, the topology and the attach limit.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use blockagent_csi::csi;
use tokio::sync::Mutex;
use tonic::Status;

use super::attach_limit::{AttachLimit, INSTANCE_TYPE_LABEL};
use super::cluster::{Cluster, Node};
use crate::flags::Flags;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// Volumes made by older controllers have their node affinity under this key.
const EBS_ZONE_LABEL: &str = "topology.ebs.csi.aws.com/zone";
/// The parts of an Outpost's ARN. Kubelet leaves them on a Node that the EBS plugin has run on.
const OUTPOST_LABELS: [&str; 4] = [
    "topology.ebs.csi.aws.com/partition",
    "topology.ebs.csi.aws.com/region",
    "topology.ebs.csi.aws.com/account-id",
    "topology.ebs.csi.aws.com/outpost-id",
];

/// How long a call waits for the API server when there is an earlier answer to fall back on.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(3);

/// Holds the values that flags give, and a Kubernetes client to read the others from the Node.
pub struct NodeInfoSource {
    instance_id: Option<String>,
    zone: Option<String>,
    pub attach_limit: AttachLimit,
    cluster: Option<Cluster>,
    max_cache_age: Duration,
    /// Locked while the Node is read, so that concurrent calls make one request.
    cache: Mutex<Option<CachedInfo>>,
}

struct CachedInfo {
    info: csi::NodeGetInfoResponse,
    /// The last attempt to read the Node, whether or not it succeeded.
    checked_at: Instant,
}

impl NodeInfoSource {
    pub fn new(flags: &Flags) -> Result<Self, &'static str> {
        let ebs = &flags.ebs;
        let attach_limit =
            AttachLimit::from_flags(ebs.volume_attach_limit, ebs.reserved_volume_attachments)?;
        let all_given = flags.node_id.is_some()
            && ebs.zone.is_some()
            && matches!(attach_limit, AttachLimit::Fixed(_));
        Ok(Self {
            instance_id: flags.node_id.clone(),
            zone: ebs.zone.clone(),
            attach_limit,
            cluster: Cluster::new(flags).filter(|_| !all_given),
            max_cache_age: Duration::from_secs(ebs.node_cache_seconds.into()),
            cache: Mutex::default(),
        })
    }

    /// Asks Kubernetes now rather than at start-up, so that mounts and teardown never wait for it.
    /// Once a call has succeeded, no later one fails.
    pub async fn node_info(&self) -> Result<csi::NodeGetInfoResponse, Status> {
        let mut cache = self.cache.lock().await;
        let info = match &*cache {
            Some(cached) if cached.checked_at.elapsed() < self.max_cache_age => {
                return Ok(cached.info.clone());
            }
            Some(cached) => self.refresh(&cached.info).await,
            None => self.read_first().await?,
        };
        if cache.as_ref().is_none_or(|cached| cached.info != info) {
            let (node_id, limit) = (&info.node_id, info.max_volumes_per_node);
            tracing::info!(?node_id, attach_limit = limit, "described the node");
        }
        *cache = Some(CachedInfo { info: info.clone(), checked_at: Instant::now() });
        Ok(info)
    }

    async fn read_first(&self) -> Result<csi::NodeGetInfoResponse, Status> {
        let Some(cluster) = &self.cluster else {
            if self.zone.is_none() {
                tracing::warn!("the zone is unknown; give --zone, or set CSI_NODE_NAME");
            }
            return self.describe(None);
        };
        match cluster.node().await {
            Ok(node) => {
                let needs_type = matches!(self.attach_limit, AttachLimit::ByInstanceType { .. });
                if needs_type && !node.metadata.labels.contains_key(INSTANCE_TYPE_LABEL) {
                    tracing::warn!(
                        "the Node has no label {INSTANCE_TYPE_LABEL}, so the attach limit is a \
                         guess; add the label, or give --volume-attach-limit"
                    );
                }
                self.describe(Some(&node))
            }
            Err(error) if self.instance_id.is_some() && self.zone.is_some() => {
                tracing::warn!("the attach limit is a guess until the Node is read: {error}");
                self.describe(None)
            }
            Err(error) => Err(Status::unavailable(format!(
                "{error}. With --node-id and --zone it is not needed."
            ))),
        }
    }

    /// Gives `last` again if the Node cannot be read, or no longer says what is needed.
    async fn refresh(&self, last: &csi::NodeGetInfoResponse) -> csi::NodeGetInfoResponse {
        let Some(cluster) = &self.cluster else { return last.clone() };
        let fresh = match tokio::time::timeout(REFRESH_TIMEOUT, cluster.node()).await {
            Ok(Ok(node)) => self.describe(Some(&node)).map_err(|it| it.message().to_owned()),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err("the API server did not answer in time".to_owned()),
        };
        fresh.unwrap_or_else(|reason| {
            tracing::warn!("keeping the last description of the node: {reason}");
            last.clone()
        })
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
        let no_labels = HashMap::new();
        let labels = node.map_or(&no_labels, |node| &node.metadata.labels);
        let zone = self.zone.as_ref().or(labels.get(ZONE_LABEL)).map(String::as_str).or(zone_in_id);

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
            None => {}
        }
        // The controller needs all four to name the Outpost.
        let outpost = OUTPOST_LABELS.map(|key| Some((key.to_owned(), labels.get(key)?.clone())));
        segments.extend(outpost.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default());
        Ok(csi::NodeGetInfoResponse {
            node_id: node_id.to_owned(),
            max_volumes_per_node: self.attach_limit.count(labels),
            accessible_topology: Some(csi::Topology { segments }),
        })
    }
}

/// The zone, which may be empty, and the instance in `aws:///us-east-1a/i-0123`.
fn parse_provider_id(provider_id: &str) -> Option<(&str, &str)> {
    let mut parts = provider_id.strip_prefix("aws://")?.rsplit('/');
    let instance = parts.next()?;
    // The controller knows a HyperPod node by this whole name. Its path has no zone name.
    if instance.starts_with("hyperpod-") && instance.contains("-i-") {
        return Some(("", instance));
    }
    instance.starts_with("i-").then(|| (parts.next().unwrap_or(""), instance))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ec2_or_hyperpod_instances_provider_id_is_read() {
        let cases = [
            ("aws:///us-east-1a/i-01", Some(("us-east-1a", "i-01"))),
            ("aws:////i-01", Some(("", "i-01"))),
            ("aws:///use1-az2/sagemaker/cluster/hyperpod-a1-i-01", Some(("", "hyperpod-a1-i-01"))),
            ("aws:///us-east-1a/hyperpod-a1", None),
            ("aws:///us-east-1a/abc/fargate-ip-10-0-0-1", None),
            ("gce://project/zone/i-01", None),
            ("", None),
        ];
        for (provider_id, parts) in cases {
            assert_eq!(parse_provider_id(provider_id), parts, "{provider_id}");
        }
    }
}
