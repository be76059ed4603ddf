//! Why a device is neither mounted nor formatted: what was found, where, and what to do.

use super::Filesystem;
use super::error::BEFORE_A_REPAIR;
use super::scan::Backup;
use super::signature::Signature;

pub const OR_WIPE: &str = "or, only if its data is not needed, erase it with blockctl wipe";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it holds {found}, but {wanted} was asked for. Ask for {mounts_as}, {OR_WIPE}")]
    OtherFilesystem { found: String, mounts_as: Filesystem, wanted: Filesystem },
    #[error(
        "it has {}, and only {} are mounted. Use it as a raw block volume, {OR_WIPE}",
        .0, Filesystem::list_names("and")
    )]
    Unsupported(Signature),
    #[error(
        "it is encrypted, as it has {0}, but encryption was not asked for. Give its passphrase and \
         the mount option x-blockagent.encrypted, {OR_WIPE}"
    )]
    Encrypted(Signature),
    #[error("it has {0}. Name a partition, use it as a raw block volume, {OR_WIPE}")]
    Partitioned(Signature),
    #[error(
        "it has both {0} and {1}, so what it holds is ambiguous. {BEFORE_A_REPAIR}. Then remove only \
         the stale one, with wipefs --backup --offset, {OR_WIPE}"
    )]
    Ambiguous(Signature, Signature),
    #[error(
        "its {name} superblock is damaged, or was never finished. {BEFORE_A_REPAIR}. Then check it \
         with {repair_program}, {OR_WIPE}"
    )]
    Damaged { name: &'static str, repair_program: &'static str },
    #[error(
        "there is {}, so the primary is probably damaged. {BEFORE_A_REPAIR}. Then {}, {OR_WIPE}",
        .0, .0.advice
    )]
    Backup(Backup),
    #[error(
        "it has no filesystem, but there is unknown data at byte {0}. Use it as a raw block \
         volume, {OR_WIPE}"
    )]
    Data(u64),
    #[error(
        "it has no filesystem, but there are random bytes at byte {0}, which may be encrypted \
         data. Use it as a raw block volume, {OR_WIPE}"
    )]
    Noise(u64),
    #[error(
        "it reads as empty, but it has been used on this node, so its data may be out of reach \
         rather than gone. Check the disk. If it was emptied on purpose, run blockctl forget"
    )]
    Used,
    #[error("it has no filesystem, and {0}")]
    Banned(FormatBan),
}

/// What rules out formatting even an empty device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatBan {
    #[error("the stage is read-only. Stage it writable once")]
    ReadOnly,
    #[error(
        "the agent's config has filesystem.format = \"never\". Only if it is known to be new, format \
         it by hand or change that"
    )]
    Config,
    #[error(
        "it has the mount option x-blockagent.format=never. Only if it is known to be new, format \
         it by hand or remove that"
    )]
    MountOption,
    #[error("a publish never formats. Stage the volume first")]
    Publish,
    #[error(
        "its LUKS header is not new, so its data may be damaged rather than absent. \
         {BEFORE_A_REPAIR}. Then open it with cryptsetup and check it, or make a filesystem there \
         if it never had one"
    )]
    OldHeader,
    #[error(
        "other nodes may be giving it a LUKS header too. Stage it once with a single-node access mode"
    )]
    MultiNode,
}

impl Refusal {
    /// What the agent is not doing.
    pub fn action(&self) -> &'static str {
        match self {
            Self::OtherFilesystem { .. }
            | Self::Ambiguous(..)
            | Self::Damaged { .. }
            | Self::Encrypted(_) => "mounting",
            _ => "formatting",
        }
    }
}
