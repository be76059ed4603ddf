//! The decision to mount, to format or to refuse. It reads nothing and writes nothing.

use super::direct_file::block_of;
use super::driver::UnfinishedFormatEvidence;
use super::evidence::{Contents, Evidence};
use super::refusal::{FormatBan, Refusal};
use super::scan::Scan;
use super::signature::Signature;
use super::{Filesystem, History, Intent, Superblock};

#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// `None` accepts whichever supported filesystem is there.
    pub wanted: Option<Filesystem>,
    pub history: History,
    pub ban: Option<FormatBan>,
    /// A new EBS volume may read as pseudorandom.
    pub noise_is_blank: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Use(Filesystem, Superblock),
    Format(ProvenEmpty),
    Refuse(Refusal),
}

/// The proof that a format needs. Only [`verdict`] makes one.
#[derive(Debug, PartialEq, Eq)]
pub struct ProvenEmpty {
    debris: Vec<u64>,
    zeroed: bool,
}

impl ProvenEmpty {
    /// The offsets of the debris blocks, in the order to zero them. If the zeroing is interrupted,
    /// the rest is still recognised as debris.
    pub(super) fn debris(&self) -> &[u64] {
        &self.debris
    }

    /// Whether every block is known to be zeros, and not only the sampled ones.
    pub(super) fn is_zeroed(&self) -> bool {
        self.zeroed
    }
}

pub fn verdict(evidence: &Evidence, policy: Policy) -> Verdict {
    let counts = |signature: &&Signature| !(policy.noise_is_blank && signature.could_be_chance);
    let signatures: Vec<_> = evidence.signatures.iter().filter(counts).collect();
    let judged = match &evidence.contents {
        Contents::Finished(superblock) => identify(&signatures, superblock, policy.wanted)
            .map(|filesystem| Verdict::Use(filesystem, *superblock)),
        Contents::Holes => {
            format_if_allowed(ProvenEmpty { debris: Vec::new(), zeroed: true }, policy)
        }
        Contents::Other { unfinished, scan } => {
            let intent = policy.history.formatting.or(evidence.marker);
            // Only an image has its intent in its history.
            let all_data_was_read = policy.history.formatting.is_some();
            let found = UnfinishedFormatEvidence {
                signatures: &signatures,
                primary: *unfinished,
                scan,
                all_data_was_read,
            };
            let is_unfinished = |it: Intent| it.filesystem.0.is_unfinished_format(&found, it.uuid);
            let checked = match !policy.history.used && intent.is_some_and(is_unfinished) {
                true => check_no_data(scan.first_non_debris, scan, policy),
                false => check_blank(&signatures, scan, policy),
            };
            checked.and_then(|()| {
                format_if_allowed(
                    ProvenEmpty { debris: debris_in_erasing_order(scan), zeroed: false },
                    policy,
                )
            })
        }
    };
    judged.unwrap_or_else(Verdict::Refuse)
}

fn identify(
    signatures: &[&Signature],
    superblock: &Superblock,
    wanted: Option<Filesystem>,
) -> Result<Filesystem, Refusal> {
    let family = superblock.family;
    let found = match signatures {
        [only] if !only.bad_checksum => Filesystem::for_type(&only.name).zip(Some(&only.name)),
        _ => None,
    };
    match (found.filter(|(usual, _)| usual.0.family() == family), wanted) {
        (Some((usual, name)), Some(wanted)) if !wanted.can_mount(name) => {
            Err(Refusal::OtherFilesystem { found: name.clone(), mounts_as: usual, wanted })
        }
        (Some((usual, _)), _) => Ok(wanted.unwrap_or(usual)),
        (None, _) => {
            check_no_signatures(signatures)?;
            Err(Refusal::Damaged { name: family.name, repair_program: family.repair_program })
        }
    }
}

fn check_no_signatures(signatures: &[&Signature]) -> Result<(), Refusal> {
    Err(match signatures {
        [] => return Ok(()),
        [only] if only.is_partition_table => Refusal::Partitioned((*only).clone()),
        [only] if only.name == "crypto_LUKS" => Refusal::Encrypted((*only).clone()),
        [only] => match Filesystem::for_type(&only.name) {
            Some(it) => {
                Refusal::Damaged { name: it.name(), repair_program: it.0.family().repair_program }
            }
            None => Refusal::Unsupported((*only).clone()),
        },
        [first, second, ..] => Refusal::Ambiguous((*first).clone(), (*second).clone()),
    })
}

fn check_blank(signatures: &[&Signature], scan: &Scan, policy: Policy) -> Result<(), Refusal> {
    check_no_signatures(signatures)?;
    match scan.backups.first() {
        Some(backup) => Err(Refusal::Backup(backup.clone())),
        None => check_no_data(scan.data.first().copied(), scan, policy),
    }
}

/// `data` is the first block that is not known to be debris.
fn check_no_data(data: Option<u64>, scan: &Scan, policy: Policy) -> Result<(), Refusal> {
    let noise = scan.first_noise.filter(|_| !policy.noise_is_blank).map(Refusal::Noise);
    data.map(Refusal::Data).or(noise).map_or(Ok(()), Err)
}

/// Backup superblocks come first, since they no longer prove anything once the journal has gone. A
/// primary that is in progress identifies all the rest, so it comes last.
fn debris_in_erasing_order(scan: &Scan) -> Vec<u64> {
    let backups = scan.backups.iter().map(|backup| block_of(backup.offset));
    backups.filter(|&block| block != 0).chain(scan.data.iter().rev().copied()).collect()
}

fn format_if_allowed(proof: ProvenEmpty, policy: Policy) -> Result<Verdict, Refusal> {
    match policy.ban {
        // Clearing the used flag would not help with this one.
        Some(ban @ FormatBan::OldHeader) => Err(Refusal::Banned(ban)),
        _ if policy.history.used => Err(Refusal::Used),
        Some(ban) => Err(Refusal::Banned(ban)),
        None => Ok(Verdict::Format(proof)),
    }
}

#[cfg(test)]
#[path = "verdict_tests.rs"]
mod tests;
