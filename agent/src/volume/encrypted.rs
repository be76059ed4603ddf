//! Adds the encryption layer to a stack, and first gives an empty volume its LUKS header.

use blockagent_proto::LUKS_HEADER_BYTES;

use super::prepare::{FilesystemRequest, explain_if_out_of_space};
use super::{Error, Outcome, Stack, Volume};
use crate::backing::{Encryption, Properties, host_use};
use crate::device::{self, DeviceNode, crypt};
use crate::encryption::{self, Found, Header, HeaderMarker, Passphrase, Unwritten};
use crate::filesystem::plan::{self, StageMode};
use crate::filesystem::{
    self, Evidence, FormatBan, History, Policy, ProvenEmpty, Refusal, Verdict, verdict,
};
use crate::sys::IoContext;

#[derive(Clone, Copy)]
pub struct OpenRequest<'a> {
    pub is_asked_for: bool,
    pub passphrase: Option<&'a Passphrase>,
    /// `None` for raw block.
    pub filesystem: Option<&'a FilesystemRequest>,
    pub mode: StageMode,
    pub multi_node: bool,
    /// A dm-crypt device that is there already may be used without the passphrase.
    pub may_be_open: bool,
}

/// Returns the stack as it is if the volume is not to be encrypted.
pub fn open<'a>(
    stack: Stack<'a>,
    properties: Properties,
    want: OpenRequest<'_>,
) -> Result<Outcome<Stack<'a>>, Error> {
    if !want.is_asked_for && properties.encryption != Encryption::Always {
        return Ok(check_plain_use(&stack, properties, want)?.with_value(stack));
    }
    let (id, storage) = (stack.volume.id, stack.storage().node.clone());
    let is_on_storage = |node: &_| crypt::luks_device(id, node).as_ref() == Some(&storage);
    // A cryptsetup that was killed may have left one whose table is loaded but not yet in use.
    let is_open = |node: &DeviceNode| is_on_storage(node) && node.size() > 0;
    if let Some(node) = crypt::find(id)?.filter(|it| want.may_be_open && is_open(it)) {
        let stack = stack.with_decrypted(&node)?;
        let resized = if want.mode.read_only { Ok(()) } else { stack.refresh_decrypted_size() };
        return Ok(
            Outcome::warn_on_error("the volume keeps its old size", resized).with_value(stack)
        );
    }

    let passphrase = want.passphrase.ok_or(match want.mode.mount_only {
        true => encryption::Error::NotOpen,
        false => encryption::Error::NoPassphrase,
    })?;
    // One that an interrupted stage left says nothing of this passphrase.
    crypt::remove(id)?;
    host_use::check_unused(stack.bottom())?;
    let outcome = match stack.luks().find_header()? {
        Found::Nothing => create_header(&stack, properties, want, passphrase, None)?,
        Found::Marker(marker) => create_header(&stack, properties, want, passphrase, Some(marker))?,
        Found::Header(_) | Found::Damaged(_) => Outcome::default(),
    };
    stack.luks().open(&stack.luks().header()?, passphrase)?;
    let node =
        crypt::find(id)?.filter(is_on_storage).ok_or(device::Error::Vanished(storage.clone()))?;
    Ok(outcome.with_value(stack.with_decrypted(&node)?))
}

/// What the inside of an open volume holds.
pub(super) fn gather_evidence(
    stack: &Stack<'_>,
    header: &Header,
    history: History,
) -> Result<Evidence, Error> {
    let (Volume { id, backing, .. }, inside) = (stack.volume, stack.top());
    if !header.is_new() {
        return Ok(Evidence::of_device(inside, &inside.file, history)?);
    }
    // What an interrupted mkfs has left in memory must be in the ciphertext too.
    inside.flush()?;
    let unwritten = Unwritten::new(backing.open_data(id, stack.storage())?, header.data_offset);
    let unwritten = unwritten.doing(format_args!("open {}", stack.storage().node))?;
    Ok(Evidence::of_masked(inside, &inside.file, unwritten, history)?)
}

/// For a filesystem the verdict refuses any LUKS header. On raw block one may be the pod's own, so it
/// is refused only if an agent wrote it, or if a passphrase came with the request.
fn check_plain_use(
    stack: &Stack<'_>,
    properties: Properties,
    want: OpenRequest<'_>,
) -> Result<Outcome, Error> {
    if want.filesystem.is_none() && properties.encryption == Encryption::OnRequest {
        let has_passphrase = want.passphrase.is_some();
        match stack.luks().first_header()? {
            Some(header) if header.is_ours() || has_passphrase => {
                return Err(
                    encryption::Error::NotAskedFor(stack.storage().stable_path.clone()).into()
                );
            }
            // Kubernetes drops a class's mount options for raw block, and passes its secret on.
            None if has_passphrase && is_empty(stack, properties, want)? => {
                return Err(encryption::Error::OnlyPassphrase.into());
            }
            _ => {}
        }
    }
    let unused = want.passphrase.map_or(Ok(()), |_| Err("only a passphrase was given"));
    Ok(Outcome::warn_on_error("it is not encrypted, as that was not asked for", unused))
}

/// Whether it is proven empty, whether or not this request may format it.
fn is_empty(
    stack: &Stack<'_>,
    properties: Properties,
    want: OpenRequest<'_>,
) -> Result<bool, Error> {
    use encryption::Error::{HasPlainData, HeaderMayBeLost};
    match prove_empty(stack, properties, want, None) {
        Err(Error::Filesystem(filesystem::Error::Refused { refusal, .. })) => {
            Ok(matches!(*refusal, Refusal::Banned(_)))
        }
        Err(Error::Encryption(HasPlainData { .. } | HeaderMayBeLost { .. })) => Ok(false),
        proof => proof.map(|_| true),
    }
}

/// `marker` is that of an earlier attempt.
fn create_header(
    stack: &Stack<'_>,
    properties: Properties,
    want: OpenRequest<'_>,
    passphrase: &Passphrase,
    marker: Option<HeaderMarker>,
) -> Result<Outcome, Error> {
    if properties.encryption == Encryption::NoNewHeader {
        return Err(encryption::Error::CreatedPlain.into());
    }
    let (storage, is_retry) = (stack.storage(), marker.is_some());
    let proof = prove_empty(stack, properties, want, marker)?;
    let filesystem = want.filesystem.map(|it| it.filesystem.or(properties.created_for));
    let inside = filesystem.map_or(4096, |it| it.unwrap_or_default().minimum_size());
    let (size, needed) = (storage.node.size(), LUKS_HEADER_BYTES + inside);
    if size < needed {
        let device = storage.stable_path.clone();
        return Err(encryption::Error::TooSmall { device, size, needed }.into());
    }
    let _udev = stack.bottom().lock_against_udev();
    encryption::write_header(&stack.luks(), proof, is_retry, passphrase)
        .map_err(|error| explain_if_out_of_space(stack.volume, error.into()))?;
    let newline = if passphrase.ends_in_newline() { Err("it ends in a newline") } else { Ok(()) };
    Ok(Outcome::warn_on_error("its passphrase works from a file, but not at a prompt", newline))
}

fn prove_empty(
    stack: &Stack<'_>,
    properties: Properties,
    want: OpenRequest<'_>,
    marker: Option<HeaderMarker>,
) -> Result<ProvenEmpty, Error> {
    let (Volume { id, backing, shared, .. }, storage) = (stack.volume, stack.storage());
    // A format intent in the history would be about the inside.
    let history = History { formatting: None, ..backing.history(stack.history_key())? };
    let is_retry = marker.is_some();
    let evidence = match marker {
        Some(it) => Evidence::of_masked(storage, &backing.open_data(id, storage)?, it, history)?,
        None => backing.gather_evidence(id, storage, history)?,
    };
    let ban = plan::format_ban(&plan::Request {
        mode: want.mode,
        config_forbids_format: shared.settings.never_format,
        mount_option_forbids_format: want.filesystem.is_some_and(|it| it.options.never_format),
        ..plan::Request::default()
    });
    let ban = ban.or(want.multi_node.then_some(FormatBan::MultiNode));
    // Noise after a start of zeros is what an encrypted volume shows if its header cannot be read.
    let noise_is_blank = properties.noise_is_blank
        && (is_retry || evidence.has_marker() || evidence.starts_with_noise());
    let policy = Policy { wanted: None, history, ban, noise_is_blank };
    let device = storage.stable_path.clone();
    match verdict(&evidence, policy) {
        Verdict::Format(proof) => Ok(proof),
        Verdict::Refuse(Refusal::Noise(offset @ 1..)) => {
            Err(encryption::Error::HeaderMayBeLost { device, offset }.into())
        }
        Verdict::Refuse(refusal @ (Refusal::Used | Refusal::Banned(_))) => {
            Err(filesystem::Error::Refused { device, refusal: Box::new(refusal) }.into())
        }
        Verdict::Use(..) | Verdict::Refuse(_) => {
            let found = evidence.describe().join(" and ");
            Err(encryption::Error::HasPlainData { device, found }.into())
        }
    }
}
