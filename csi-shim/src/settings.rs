//! Which of the three CSI drivers the shim is, and the settings that its translations depend on.

use std::collections::HashMap;

use blockagent_csi::csi;
use blockagent_proto::id::MAX_LABEL_VALUE;
use blockagent_proto::v1::{VolumeKind, VolumeRef};
use blockagent_proto::{LOCAL_DRIVER, LOCAL_TOPOLOGY_KEY};
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    /// local.blockagent.io: volumes in this node's pool
    Local,
    /// disk.blockagent.io: attached disks, by the ids that `blockctl devices` shows
    Disk,
    /// ebs.csi.aws.com: in place of the EBS node plugin
    Ebs,
}

impl Backend {
    pub const fn driver_name(self) -> &'static str {
        match self {
            Self::Local => LOCAL_DRIVER,
            Self::Disk => "disk.blockagent.io",
            Self::Ebs => "ebs.csi.aws.com",
        }
    }

    pub fn kind(self) -> VolumeKind {
        match self {
            Self::Local => VolumeKind::Pool,
            Self::Disk | Self::Ebs => VolumeKind::Disk,
        }
    }

    pub fn volume(self, id: &str) -> VolumeRef {
        VolumeRef { id: id.to_owned(), kind: self.kind().into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Expansion {
    /// At any time
    Online,
    /// Only while no workload uses it
    Offline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum CsiVersion {
    /// Health is a volume's condition, in its stats
    #[value(name = "1.12")]
    V1_12,
    /// Health has calls of its own, and a snapshot states its topology
    #[value(name = "1.13")]
    V1_13,
}

/// All that a translation depends on, besides its request.
#[derive(Clone, Debug)]
pub struct Settings {
    pub backend: Backend,
    /// `--node-id`, or else from the node's name. For `ebs`, kubelet is told the instance id instead.
    pub node_id: String,
    pub expansion: Expansion,
    pub node_expand_only: bool,
    pub legacy_xfs: bool,
    pub csi_version: CsiVersion,
}

impl Settings {
    /// Returns the CSI topology of this node's pool. Only the `local` backend has one.
    pub fn topology(&self) -> Option<csi::Topology> {
        let segments = HashMap::from([(LOCAL_TOPOLOGY_KEY.to_owned(), self.node_id.clone())]);
        (self.backend == Backend::Local).then_some(csi::Topology { segments })
    }

    /// Where a snapshot can be restored, if this version of CSI lets it say.
    pub fn snapshot_topology(&self) -> Option<csi::Topology> {
        self.topology().filter(|_| self.csi_version >= CsiVersion::V1_13)
    }

    /// If not, a volume's health is its `VolumeCondition`.
    pub fn has_health_calls(&self) -> bool {
        self.csi_version >= CsiVersion::V1_13
    }
}

/// Whether Kubernetes takes it as a label's value, which is what a topology value becomes.
pub fn is_label_value(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= MAX_LABEL_VALUE
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

pub fn check_node_id(backend: Backend, id: &str) -> Result<(), String> {
    if !(1..=256).contains(&id.len()) {
        return Err("--node-id must be 1 to 256 bytes; give this node's name".to_owned());
    }
    if backend == Backend::Local && !is_label_value(id) {
        return Err(format!(
            "--node-id {id:?} cannot be the value of the label {LOCAL_TOPOLOGY_KEY}; use at most \
             63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_node_id_must_be_a_label_value() {
        let long = "n".repeat(64);
        let cases = [
            (Backend::Local, "ip-10-0-0-1.ec2.internal", true),
            (Backend::Local, "$(NODE_NAME)", false),
            (Backend::Local, "node-", false),
            (Backend::Local, &long, false),
            (Backend::Disk, &long, true),
            (Backend::Disk, "", false),
        ];
        for (backend, id, valid) in cases {
            assert_eq!(check_node_id(backend, id).is_ok(), valid, "{id}");
        }
    }
}
