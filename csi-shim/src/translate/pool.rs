//! The Controller's requests, which are all about this node's pools.

use blockagent_csi::csi;
use blockagent_csi::csi::validate_volume_capabilities_response::Confirmed;
use blockagent_csi::csi::volume_content_source::Type as Content;
use blockagent_proto::v1::{self, Filesystem, access, source};
use blockagent_proto::{LOCAL_TOPOLOGY_KEY, LUKS_HEADER_BYTES, id};
use tonic::{Code, Status};

use super::field::{self, Map, invalid, missing, quote};
use super::parameters::{self, Parameters, is_fs_type_key};
use super::volume_capability::{self, Capability};
use crate::settings::{Backend, Expansion, Settings};

const CAPABILITIES: &str = "volume_capabilities";

pub fn create(
    settings: &Settings,
    request: &csi::CreateVolumeRequest,
) -> Result<v1::CreateVolumeRequest, Status> {
    field::map("secrets", &request.secrets)?;
    reject_mutable_parameters(&request.mutable_parameters)?;
    let name = field::name(&request.name)?;
    let access = common_access(&request.volume_capabilities, &request.parameters)?;
    let size = field::range(request.capacity_range)?;
    let Parameters { preallocate, pool, sector_size, encrypted, limits } =
        Parameters::parse(&request.parameters)?;
    let create = v1::CreateVolumeRequest {
        name,
        access: Some(v1::Access { r#type: Some(access) }),
        size,
        preallocate,
        pool_name: pool,
        sector_size: sector_size.unwrap_or(0),
        encrypted: Some(encrypted),
        limits,
        source: request.volume_content_source.as_ref().map(content_source).transpose()?,
        claim: field::object(
            &request.parameters,
            "csi.storage.k8s.io/pvc/namespace",
            "csi.storage.k8s.io/pvc/name",
        ),
    };
    check_topology(settings, request.accessibility_requirements.as_ref())?;
    Ok(create)
}

/// A source that is not on this node may be on another. If the caller chooses among nodes, only
/// RESOURCE_EXHAUSTED makes it choose again.
pub fn create_failure(
    settings: &Settings,
    request: &csi::CreateVolumeRequest,
    status: Status,
) -> Status {
    let source = match request.volume_content_source.as_ref().and_then(|it| it.r#type.as_ref()) {
        Some(Content::Snapshot(it)) if id::is_snapshot(&it.snapshot_id) => &it.snapshot_id,
        Some(Content::Volume(it)) if id::is_pool_volume(&it.volume_id) => &it.volume_id,
        _ => return status,
    };
    let requirements = request.accessibility_requirements.as_ref();
    if status.code() != Code::NotFound || requirements.is_none_or(|it| *it == Default::default()) {
        return status;
    }
    Status::resource_exhausted(format!(
        "the source {source} is not on node {}, and a copy is made only on its source's node; \
         blockagent-controller sends the claim there",
        settings.node_id
    ))
}

fn check_topology(
    settings: &Settings,
    requirements: Option<&csi::TopologyRequirement>,
) -> Result<(), Status> {
    let requisite = requirements.map_or(&[][..], |r| &r.requisite);
    if requisite.is_empty() || requisite.iter().any(|it| includes_this_node(settings, it)) {
        return Ok(());
    }
    // On RESOURCE_EXHAUSTED the provisioner has the claim scheduled to another node.
    Err(Status::resource_exhausted(format!(
        "accessibility_requirements leaves out {LOCAL_TOPOLOGY_KEY}={}, the only place where this \
         driver makes volumes and snapshots; list it, or ask the driver on a node that is listed",
        settings.node_id
    )))
}

fn includes_this_node(settings: &Settings, topology: &csi::Topology) -> bool {
    topology.segments.is_empty()
        || topology.segments.get(LOCAL_TOPOLOGY_KEY) == Some(&settings.node_id)
}

/// Returns the access type that satisfies all of `capabilities`. Mount flags are left out, since
/// each NodeStageVolume brings its own.
fn common_access(
    capabilities: &[csi::VolumeCapability],
    parameters: &Map,
) -> Result<access::Type, Status> {
    let mut uses = Vec::new();
    for capability in capabilities {
        let capability = Capability::parse(CAPABILITIES, Some(capability))?;
        if let Some(refusal) = capability.unsupported_reason(CAPABILITIES, Backend::Local) {
            return Err(Status::invalid_argument(refusal));
        }
        uses.push(capability.filesystem());
    }
    // A named filesystem sorts after an unspecified one.
    let common = *uses.iter().max().ok_or_else(|| missing(CAPABILITIES))?;
    if !uses.iter().all(|&other| are_compatible(common, other)) {
        let problem = "ask for more than one of raw block, ext4, ext3 and xfs; choose one";
        return Err(invalid(CAPABILITIES, problem));
    }
    Ok(match common {
        None => access::Type::Block(v1::BlockAccess {}),
        Some(filesystem) => access::Type::Filesystem(v1::FilesystemAccess {
            filesystem: with_fs_type_parameter(filesystem, parameters)?.into(),
            mount_options: Vec::new(),
        }),
    })
}

/// The provisioner puts the parameter in the capabilities too, but another caller may not.
fn with_fs_type_parameter(mut asked: Filesystem, parameters: &Map) -> Result<Filesystem, Status> {
    for (key, value) in parameters.iter().filter(|(key, _)| is_fs_type_key(key)) {
        let field = format!("parameters.{key}");
        let named = volume_capability::parse_filesystem(&field, value)?;
        if !are_compatible(Some(asked), Some(named)) {
            let problem = format!("is {}, but another filesystem is asked for too", quote(value));
            return Err(invalid(&field, format!("{problem}; choose one")));
        }
        asked = asked.max(named);
    }
    Ok(asked)
}

/// `None` is raw block.
fn are_compatible(a: Option<Filesystem>, b: Option<Filesystem>) -> bool {
    a == b || a.zip(b).is_some_and(|(a, b)| [a, b].contains(&Filesystem::Unspecified))
}

fn reject_mutable_parameters(parameters: &Map) -> Result<(), Status> {
    if parameters.is_empty() {
        return Ok(());
    }
    Err(invalid("mutable_parameters", "are not supported; use no VolumeAttributesClass"))
}

fn content_source(content: &csi::VolumeContentSource) -> Result<v1::Source, Status> {
    let from = match &content.r#type {
        Some(Content::Snapshot(snapshot)) => source::From::SnapshotId(
            field::required("volume_content_source.snapshot.snapshot_id", &snapshot.snapshot_id)?
                .to_owned(),
        ),
        Some(Content::Volume(volume)) => source::From::VolumeId(
            field::required("volume_content_source.volume.volume_id", &volume.volume_id)?
                .to_owned(),
        ),
        None => return Err(invalid("volume_content_source", "is empty; set snapshot or volume")),
    };
    Ok(v1::Source { from: Some(from) })
}

/// Refuses a malformed request. One that is well formed but cannot be met is for [`validate`].
pub fn check_validate_request(
    request: &csi::ValidateVolumeCapabilitiesRequest,
) -> Result<(), Status> {
    field::required("volume_id", &request.volume_id)?;
    if request.volume_capabilities.is_empty() {
        return Err(missing(CAPABILITIES));
    }
    for capability in &request.volume_capabilities {
        volume_capability::required_fields(CAPABILITIES, Some(capability))?;
    }
    field::map("volume_context", &request.volume_context)?;
    field::map("parameters", &request.parameters)?;
    field::map("secrets", &request.secrets)
}

pub fn validate(
    volume: &v1::Volume,
    request: csi::ValidateVolumeCapabilitiesRequest,
) -> csi::ValidateVolumeCapabilitiesResponse {
    let (confirmed, message) = match check_compatible(volume, &request) {
        Err(refusal) => (None, refusal.message().to_owned()),
        Ok(()) => {
            let confirmed = Confirmed {
                volume_context: request.volume_context,
                volume_capabilities: request.volume_capabilities,
                parameters: request.parameters,
                mutable_parameters: request.mutable_parameters,
            };
            (Some(confirmed), String::new())
        }
    };
    csi::ValidateVolumeCapabilitiesResponse { confirmed, message }
}

fn check_compatible(
    volume: &v1::Volume,
    request: &csi::ValidateVolumeCapabilitiesRequest,
) -> Result<(), Status> {
    reject_mutable_parameters(&request.mutable_parameters)?;
    let asked = volume_capability::filesystem_of(&common_access(
        &request.volume_capabilities,
        &request.parameters,
    )?);
    let has = volume.access.as_ref().and_then(|access| access.r#type.as_ref());
    if !has.is_some_and(|has| are_compatible(volume_capability::filesystem_of(has), asked)) {
        let problem = "ask for a use that the volume was not made for; see blockctl volumes";
        return Err(invalid(CAPABILITIES, problem));
    }
    let Parameters { preallocate, pool, sector_size, encrypted, limits } =
        Parameters::parse(&request.parameters)?;
    let made = volume.pool.clone().unwrap_or_default();
    let problem = if preallocate && !made.preallocated {
        "ask for preallocate, but the volume is sparse".into()
    } else if !pool.is_empty() && !parameters::is_same_pool(&pool, &made.pool_name) {
        format!("ask for the pool {}, but the volume is in another", quote(&pool))
    } else if sector_size.is_some_and(|size| size != made.sector_size) {
        format!("ask for another sectorSize than the volume's, {}", made.sector_size)
    } else if encrypted && !volume.encrypted {
        "ask for encrypted, but the volume is not".into()
    } else if limits.is_some() && limits != volume.limits {
        "ask for other I/O limits than the volume's; see blockctl limit".into()
    } else {
        return Ok(());
    };
    Err(invalid("parameters", problem))
}

/// Fails if the agent that gave this status would ignore part of `create`.
pub fn check_understood(
    create: &v1::CreateVolumeRequest,
    status: &v1::GetPoolStatusResponse,
) -> Result<(), Status> {
    if parameters::is_same_pool(&create.pool_name, &status.name)
        && (create.sector_size == 0 || !status.name.is_empty())
    {
        return Ok(());
    }
    Err(too_old_for("the parameters pool and sectorSize"))
}

/// Each with the parameters that need it.
pub fn features_needed(create: &v1::CreateVolumeRequest) -> Vec<(v1::Feature, &'static str)> {
    let encryption =
        create.encrypted().then_some((v1::Feature::Encryption, "the parameter encrypted"));
    let limits = create.limits.map(|_| (v1::Feature::IoLimits, "I/O limits"));
    encryption.into_iter().chain(limits).collect()
}

/// On this code the provisioner has the claim scheduled to another node.
pub fn too_old_for(parameters: &str) -> Status {
    Status::resource_exhausted(format!(
        "this node's blockagent is too old for {parameters}; upgrade it"
    ))
}

/// Returns the size of the largest volume with these parameters that can be created now.
pub fn capacity(
    settings: &Settings,
    request: &csi::GetCapacityRequest,
    asked: &Parameters,
    pool: &v1::GetPoolStatusResponse,
) -> u64 {
    // The provisioner asks with an UNKNOWN access mode, so a capability need not be complete.
    let mut modes = request.volume_capabilities.iter().filter_map(|asked| asked.access_mode);
    let shared = modes.any(|access_mode| volume_capability::is_multi_node(access_mode.mode()));
    let elsewhere =
        request.accessible_topology.as_ref().is_some_and(|t| !includes_this_node(settings, t));
    let suits = parameters::is_same_pool(&asked.pool, &pool.name)
        && asked.sector_size.is_none_or(|size| pool.sector_sizes.contains(&size));
    let available = match (shared || elsewhere || !suits, asked.preallocate) {
        (true, _) => 0,
        (false, true) => pool.available_preallocated_bytes,
        (false, false) => pool.available_bytes,
    };
    available.saturating_sub(if asked.encrypted { LUKS_HEADER_BYTES } else { 0 })
}

pub fn expand(
    settings: &Settings,
    request: &csi::ControllerExpandVolumeRequest,
) -> Result<v1::ExpandVolumeRequest, Status> {
    if settings.node_expand_only {
        return Err(Status::unimplemented(
            "this driver runs with --node-expand-only; call NodeExpandVolume instead",
        ));
    }
    let id = field::required("volume_id", &request.volume_id)?;
    let size = field::range(request.capacity_range)?.filter(|size| *size != Default::default());
    field::map("secrets", &request.secrets)?;
    Ok(v1::ExpandVolumeRequest {
        volume: Some(Backend::Local.volume(id)),
        size: Some(size.ok_or_else(|| missing("capacity_range"))?),
        path: String::new(),
        offline_only: settings.expansion == Expansion::Offline,
        device_only: true,
        retry: false,
        node: settings.node_id.clone(),
    })
}

pub fn snapshot(
    settings: &Settings,
    request: &csi::CreateSnapshotRequest,
) -> Result<v1::CreateSnapshotRequest, Status> {
    field::map("secrets", &request.secrets)?;
    let fix = "remove it, as snapshots take no parameters";
    parameters::reject_unknown(&request.parameters, |_| false, fix)?;
    let create = v1::CreateSnapshotRequest {
        name: field::name(&request.name)?,
        source_volume_id: field::required("source_volume_id", &request.source_volume_id)?
            .to_owned(),
    };
    if settings.snapshot_topology().is_some() {
        check_topology(settings, request.accessibility_requirements.as_ref())?;
    }
    Ok(create)
}
