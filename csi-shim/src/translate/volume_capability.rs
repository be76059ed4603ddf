//! How a volume is to be used: CSI's `VolumeCapability`.

use blockagent_csi::csi::VolumeCapability;
use blockagent_csi::csi::volume_capability::access_mode::Mode;
use blockagent_csi::csi::volume_capability::{AccessType, MountVolume};
use blockagent_proto::v1::{self, Filesystem, access};
use tonic::Status;

use super::field::{self, invalid, missing};
use crate::settings::Backend;

pub struct Capability {
    pub access: access::Type,
    pub mode: Mode,
}

/// Checks that the access type and mode are set, but not that they are supported.
pub fn required_fields<'a>(
    field: &str,
    capability: Option<&'a VolumeCapability>,
) -> Result<(&'a AccessType, Mode), Status> {
    let capability = capability.ok_or_else(|| missing(field))?;
    let Some(access) = &capability.access_type else {
        return Err(invalid(field, "has no access_type; set either block or mount"));
    };
    match capability.access_mode.map(|access_mode| access_mode.mode()) {
        None | Some(Mode::Unknown) => {
            Err(invalid(field, "has no known access_mode; set one, such as SINGLE_NODE_WRITER"))
        }
        Some(mode) => Ok((access, mode)),
    }
}

pub fn is_multi_node(mode: Mode) -> bool {
    matches!(
        mode,
        Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter
    )
}

impl Capability {
    pub fn parse(field: &str, capability: Option<&VolumeCapability>) -> Result<Self, Status> {
        let (access, mode) = required_fields(field, capability)?;
        let access = match access {
            AccessType::Block(_) => access::Type::Block(v1::BlockAccess {}),
            AccessType::Mount(mount) => access::Type::Filesystem(filesystem_access(field, mount)?),
        };
        Ok(Self { access, mode })
    }

    /// `None` for raw block.
    pub fn filesystem(&self) -> Option<Filesystem> {
        filesystem_of(&self.access)
    }

    pub fn read_only(&self) -> bool {
        matches!(self.mode, Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly)
    }

    /// Says why this backend does not support the access mode, if it does not. The caller picks the
    /// status code, which CSI sets for each RPC.
    pub fn unsupported_reason(&self, field: &str, backend: Backend) -> Option<String> {
        let why = match (backend, self.filesystem()) {
            _ if !is_multi_node(self.mode) => return None,
            (Backend::Local, _) => "a local volume is on one node; use a SINGLE_NODE mode",
            (_, Some(_)) => {
                "a filesystem is safe on one node only; use raw block or a SINGLE_NODE mode"
            }
            (_, None) => return None,
        };
        Some(format!("{field} has access_mode {}, but {why}", self.mode.as_str_name()))
    }
}

pub fn filesystem_of(access: &access::Type) -> Option<Filesystem> {
    match access {
        access::Type::Block(_) => None,
        access::Type::Filesystem(access) => Some(access.filesystem()),
    }
}

pub fn parse_filesystem(field: &str, name: &str) -> Result<Filesystem, Status> {
    match name.to_ascii_lowercase().as_str() {
        "" => Ok(Filesystem::Unspecified),
        "ext4" => Ok(Filesystem::Ext4),
        "ext3" => Ok(Filesystem::Ext3),
        "xfs" => Ok(Filesystem::Xfs),
        _ => Err(invalid(field, format!("is {}; use ext4, ext3 or xfs", field::quote(name)))),
    }
}

fn filesystem_access(field: &str, mount: &MountVolume) -> Result<v1::FilesystemAccess, Status> {
    let filesystem = parse_filesystem(&format!("{field}.mount.fs_type"), &mount.fs_type)?;
    field::list(&format!("{field}.mount.mount_flags"), &mount.mount_flags)?;
    if !mount.volume_mount_group.is_empty() {
        let problem = "is not supported; leave it empty, and kubelet applies fsGroup itself";
        return Err(invalid(&format!("{field}.mount.volume_mount_group"), problem));
    }
    Ok(v1::FilesystemAccess {
        filesystem: filesystem.into(),
        mount_options: mount.mount_flags.clone(),
    })
}
