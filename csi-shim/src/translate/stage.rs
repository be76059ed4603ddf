//! Stage and publish. The agent's publish request contains a stage request, so the two share
//! one translation.

use blockagent_csi::csi;
use blockagent_csi::csi::volume_capability::access_mode::Mode;
use blockagent_proto::{ENCRYPTED_OPTION, v1};
use tonic::Status;

use super::ebs;
use super::field::{self, Map};
use super::volume_capability::{self, Capability};
use crate::settings::{Backend, Settings};

const CAPABILITY: &str = "volume_capability";

/// The fields that both requests have.
struct CommonFields<'a> {
    id: &'a str,
    staging_path: &'a str,
    publish_context: &'a Map,
    volume_context: &'a Map,
    secrets: &'a Map,
}

pub fn stage(
    settings: &Settings,
    request: &csi::NodeStageVolumeRequest,
) -> Result<v1::StageVolumeRequest, Status> {
    let id = field::required("volume_id", &request.volume_id)?;
    field::path("staging_target_path", &request.staging_target_path)?;
    let capability = capability_on_this_node(settings, id, request.volume_capability.as_ref())?;
    let csi::NodeStageVolumeRequest { publish_context, volume_context, secrets, .. } = request;
    let staging_path = &request.staging_target_path;
    CommonFields { id, staging_path, publish_context, volume_context, secrets }
        .stage(settings, capability)
}

pub fn publish(
    settings: &Settings,
    request: &csi::NodePublishVolumeRequest,
) -> Result<v1::PublishVolumeRequest, Status> {
    let id = field::required("volume_id", &request.volume_id)?;
    field::path("target_path", &request.target_path)?;
    let capability = capability_on_this_node(settings, id, request.volume_capability.as_ref())?;
    let staging_path = &request.staging_target_path;
    if staging_path.is_empty() {
        return Err(Status::failed_precondition(
            "staging_target_path is missing; call NodeStageVolume first, and give the same path",
        ));
    }
    let csi::NodePublishVolumeRequest { publish_context, volume_context, secrets, .. } = request;
    let common = CommonFields { id, staging_path, publish_context, volume_context, secrets };
    Ok(v1::PublishVolumeRequest {
        target_path: request.target_path.clone(),
        read_only: request.readonly || capability.read_only(),
        exclusive: capability.mode == Mode::SingleNodeSingleWriter,
        pod: field::object(
            volume_context,
            "csi.storage.k8s.io/pod.namespace",
            "csi.storage.k8s.io/pod.name",
        ),
        stage: Some(common.stage(settings, capability)?),
    })
}

/// Each node has its own volume behind a `local-ebs://` id, so no access mode shares one.
fn capability_on_this_node(
    settings: &Settings,
    id: &str,
    capability: Option<&csi::VolumeCapability>,
) -> Result<Capability, Status> {
    let capability = Capability::parse(CAPABILITY, capability)?;
    let mode = match capability.mode {
        mode if !ebs::is_node_local_id(settings.backend, id) => mode,
        Mode::MultiNodeMultiWriter => Mode::SingleNodeMultiWriter,
        Mode::MultiNodeSingleWriter => Mode::SingleNodeWriter,
        Mode::MultiNodeReaderOnly => Mode::SingleNodeReaderOnly,
        mode => mode,
    };
    Ok(Capability { mode, ..capability })
}

impl CommonFields<'_> {
    fn stage(
        &self,
        settings: &Settings,
        capability: Capability,
    ) -> Result<v1::StageVolumeRequest, Status> {
        let backend = settings.backend;
        field::map("publish_context", self.publish_context)?;
        field::map("volume_context", self.volume_context)?;
        field::map("secrets", self.secrets)?;
        if let Some(refusal) = capability.unsupported_reason(CAPABILITY, backend) {
            return Err(Status::failed_precondition(refusal));
        }
        let partition = match backend {
            Backend::Local => 0,
            Backend::Disk | Backend::Ebs => ebs::partition(self.volume_context)?,
        };
        let asked = match (capability.filesystem(), backend) {
            (Some(filesystem), Backend::Ebs) => {
                ebs::check_format_keys(self.volume_context, filesystem)?;
                ebs::format_options(self.volume_context)
            }
            _ => Ok(v1::FormatOptions::default()),
        };
        // Only the agent knows whether the volume needs formatting, and so whether this matters.
        let (asked, format_error) = match asked {
            Ok(asked) => (asked, String::new()),
            // An older agent ignores the error, but refuses this block size.
            Err(status) => (
                v1::FormatOptions { block_size: 1, ..Default::default() },
                status.message().to_owned(),
            ),
        };
        let format = capability
            .filesystem()
            .map(|_| v1::FormatOptions { legacy_xfs: settings.legacy_xfs, ..asked });
        Ok(v1::StageVolumeRequest {
            volume: Some(backend.volume(ebs::resolve_volume_id(
                backend,
                self.id,
                self.publish_context,
            )?)),
            staging_path: self.staging_path.to_owned(),
            read_only: capability.read_only(),
            multi_node: volume_capability::is_multi_node(capability.mode),
            access: Some(v1::Access { r#type: Some(capability.access) }),
            partition,
            format,
            format_error,
            encrypted: self.asks_for_encryption()?,
            passphrase: self
                .secrets
                .get("passphrase")
                .map(|it| v1::Passphrase { value: it.clone().into() }),
        })
    }

    /// A misspelt attribute must not be ignored, which would leave the data unencrypted.
    fn asks_for_encryption(&self) -> Result<bool, Status> {
        let (field, context) = ("volume_context", self.volume_context);
        let is_misspelt = |key: &&String| {
            key.to_ascii_lowercase().starts_with("x-blockagent.enc") && *key != ENCRYPTED_OPTION
        };
        match context.keys().find(is_misspelt) {
            Some(key) => Err(field::invalid(
                field,
                format!("has {}; write {ENCRYPTED_OPTION}", field::quote(key)),
            )),
            None => field::boolean(field, context, ENCRYPTED_OPTION),
        }
    }
}
