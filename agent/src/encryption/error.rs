//! Why a volume was not encrypted or opened, and what to do about it.

use std::path::PathBuf;

use blockagent_proto::size::Size;
use blockagent_proto::{ENCRYPTED_OPTION, LUKS_HEADER_BYTES};

use crate::filesystem::{BEFORE_A_REPAIR, OR_WIPE};
use crate::sys::Failure;
use crate::tool::{self, Exit};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "it needs a passphrase for its encryption, and none was given. Put one under the key \
         passphrase in its node-stage secret, or use blockctl mount --key-file"
    )]
    NoPassphrase,
    #[error(
        "it is encrypted and is not open, as after a reboot, and this publish has no passphrase. \
         Stage it again"
    )]
    NotOpen,
    #[error(
        "the passphrase does not open {device}, which was left as it is. Give the one that it was \
         encrypted with, or for a copy the one that its source had then{}",
        if *ends_in_newline { ". This one ends in a newline, which counts" } else { "" }
    )]
    WrongPassphrase { device: PathBuf, ends_in_newline: bool },
    #[error(
        "encryption was asked for, but {device} is not encrypted and has {found}. Data is not \
         encrypted in place. Copy it to a new encrypted volume, {OR_WIPE}"
    )]
    HasPlainData { device: PathBuf, found: String },
    #[error(
        "encryption was asked for, but it was created unencrypted. Create a volume with the \
         parameter encrypted or blockctl create --encrypt, and copy any data to that"
    )]
    CreatedPlain,
    #[error(
        "{0} is encrypted, but encryption was not asked for, so a pod would get its ciphertext. \
         Give its passphrase and the volume attribute {ENCRYPTED_OPTION}, {OR_WIPE}"
    )]
    NotAskedFor(PathBuf),
    #[error(
        "a passphrase was given for a new raw block volume, but encryption was not asked for, which \
         here no mount option can do. Make its PersistentVolume with the volume attribute \
         {ENCRYPTED_OPTION}, or with no passphrase"
    )]
    OnlyPassphrase,
    #[error(
        "{device} has no LUKS header, but there are random bytes at byte {offset}, which may be \
         encrypted data. Check the disk, or restore its header with cryptsetup luksHeaderRestore, \
         {OR_WIPE}"
    )]
    HeaderMayBeLost { device: PathBuf, offset: u64 },
    #[error(
        "the LUKS header of {device} is damaged: {how}. {BEFORE_A_REPAIR}. Then run cryptsetup \
         repair or luksHeaderRestore on it, {OR_WIPE}"
    )]
    DamagedHeader { device: PathBuf, how: &'static str },
    #[error(
        "{device} has {}, and encrypted it needs {}, of which the header takes {}. Use a larger disk",
        Size(*size), Size(*needed), Size(LUKS_HEADER_BYTES)
    )]
    TooSmall { device: PathBuf, size: u64, needed: u64 },
    #[error(
        "{0} has LUKS2's integrity protection, which is not supported. Open it with cryptsetup, and \
         copy its data to a new volume"
    )]
    HasIntegrity(PathBuf),
    #[error("the memory for deriving keys is all in use for other volumes; try again")]
    Busy,
    #[error("cryptsetup {action} failed on {device} with status {}: {}", exit.code, exit.output)]
    ToolFailed { action: &'static str, device: PathBuf, exit: Exit },
    #[error(transparent)]
    Tool(#[from] tool::Error),
    #[error(transparent)]
    System(#[from] Failure),
}
