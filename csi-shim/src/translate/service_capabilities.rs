//! The capabilities that each service advertises.

use blockagent_csi::csi::plugin_capability::{self, service, volume_expansion};
use blockagent_csi::csi::{self, controller_service_capability, node_service_capability};

use crate::settings::{Backend, Expansion, Settings};

pub fn plugin(settings: &Settings) -> Vec<csi::PluginCapability> {
    let services: &[service::Type] = match settings.backend {
        // These describe the whole driver, and the EBS driver's controller is AWS's.
        Backend::Local | Backend::Ebs => {
            &[service::Type::ControllerService, service::Type::VolumeAccessibilityConstraints]
        }
        Backend::Disk => &[],
    };
    let expansion = match settings.expansion {
        Expansion::Online => volume_expansion::Type::Online,
        Expansion::Offline => volume_expansion::Type::Offline,
    };
    let expansion = plugin_capability::VolumeExpansion { r#type: expansion.into() };
    services
        .iter()
        .copied()
        .chain(
            settings.snapshot_topology().map(|_| service::Type::SnapshotAccessibilityConstraints),
        )
        .map(|service| plugin_capability::Service { r#type: service.into() })
        .map(plugin_capability::Type::Service)
        .chain([plugin_capability::Type::VolumeExpansion(expansion)])
        .map(|capability| csi::PluginCapability { r#type: Some(capability) })
        .collect()
}

/// Not VOLUME_MOUNT_GROUP: kubelet would stop applying fsGroup.
pub fn node(settings: &Settings) -> Vec<csi::NodeServiceCapability> {
    use node_service_capability::rpc::Type::*;
    use node_service_capability::{Rpc, Type};
    let health: &[_] = match settings.has_health_calls() {
        true => &[GetVolumeHealth, GetStorageHealth],
        false => &[VolumeCondition],
    };
    [StageUnstageVolume, GetVolumeStats, ExpandVolume, SingleNodeMultiWriter]
        .iter()
        .chain(health)
        .map(|&rpc| csi::NodeServiceCapability {
            r#type: Some(Type::Rpc(Rpc { r#type: rpc.into() })),
        })
        .collect()
}

pub fn controller(settings: &Settings) -> Vec<csi::ControllerServiceCapability> {
    use controller_service_capability::rpc::Type::*;
    use controller_service_capability::{Rpc, Type};
    let always = [
        CreateDeleteVolume,
        ListVolumes,
        GetVolume,
        GetCapacity,
        CloneVolume,
        CreateDeleteSnapshot,
        ListSnapshots,
        GetSnapshot,
        SingleNodeMultiWriter,
    ];
    let health: &[_] = match settings.has_health_calls() {
        true => &[GetVolumeHealth, ListVolumeHealth],
        false => &[VolumeCondition],
    };
    always
        .into_iter()
        .chain(health.iter().copied())
        .chain((!settings.node_expand_only).then_some(ExpandVolume))
        .map(|rpc| Type::Rpc(Rpc { r#type: rpc.into() }))
        .map(|capability| csi::ControllerServiceCapability { r#type: Some(capability) })
        .collect()
}
