//! The decision to mount, to format or to refuse. It reads nothing and writes nothing.

use super::evidence::{Contents, Evidence, Superblock};
use super::ext::Journal;
use super::refusal::{FormatBan, Refusal};
use super::scan::{Backup, Scan};
use super::signature::Signature;
use super::{Filesystem, History, Intent};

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

/// The licence to format. Only [`verdict`] makes one.
#[derive(Debug, PartialEq, Eq)]
pub struct ProvenEmpty {
    debris: Vec<u64>,
    zeroed: bool,
}

impl ProvenEmpty {
    /// The sampled blocks that an interrupted format of ours left. In this order, erasing any first
    /// few of them leaves the rest recognisable as that format's.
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
            .map(|filesystem| Verdict::Use(filesystem, superblock.clone())),
        Contents::Holes => allow(ProvenEmpty { debris: Vec::new(), zeroed: true }, policy),
        Contents::Other { unfinished_xfs, scan } => {
            let intent = policy.history.formatting.or(evidence.marker);
            let is_unfinished = |intent: Intent| match intent.filesystem {
                Filesystem::Xfs if unfinished_xfs.is_some() => {
                    *unfinished_xfs == Some(intent.uuid)
                        && signatures.iter().all(|s| s.name == "xfs")
                }
                // After a power cut, any of mkfs's writes may be missing. Unlike a disk, an image
                // is read whole, so a filesystem that has been used shows by its log and its files.
                Filesystem::Xfs => signatures.is_empty() && policy.history.formatting.is_some(),
                _ => signatures.is_empty() && is_unfinished_ext(scan, intent, policy),
            };
            let checked = match !policy.history.used && intent.is_some_and(is_unfinished) {
                true => check_unwritten(scan.foreign, scan, policy),
                false => check_blank(&signatures, scan, policy),
            };
            checked
                .and_then(|()| allow(ProvenEmpty { debris: debris(scan), zeroed: false }, policy))
        }
    };
    judged.unwrap_or_else(Verdict::Refuse)
}

fn identify(
    signatures: &[&Signature],
    superblock: &Superblock,
    wanted: Option<Filesystem>,
) -> Result<Filesystem, Refusal> {
    let is_ext = matches!(superblock, Superblock::Ext(_));
    let found = match signatures {
        [only] if !only.bad_checksum => Filesystem::named(&only.name),
        _ => None,
    };
    match (found.filter(|found| found.is_ext() == is_ext), wanted) {
        (Some(found), Some(wanted)) if found != wanted => {
            Err(Refusal::OtherFilesystem { found, wanted })
        }
        (Some(found), _) => Ok(found),
        (None, _) => {
            check_unsigned(signatures)?;
            Err(Refusal::Damaged(if is_ext { "ext" } else { "xfs" }.into()))
        }
    }
}

fn check_unsigned(signatures: &[&Signature]) -> Result<(), Refusal> {
    Err(match signatures {
        [] => return Ok(()),
        [only] if only.is_partition_table => Refusal::Partitioned((*only).clone()),
        [only] if Filesystem::named(&only.name).is_some() => Refusal::Damaged(only.name.clone()),
        [only] => Refusal::Foreign((*only).clone()),
        [first, second, ..] => Refusal::Ambiguous((*first).clone(), (*second).clone()),
    })
}

fn check_blank(signatures: &[&Signature], scan: &Scan, policy: Policy) -> Result<(), Refusal> {
    check_unsigned(signatures)?;
    match scan.backups.first() {
        Some((at, backup)) => Err(Refusal::Backup(*at, backup.clone())),
        None => check_unwritten(scan.data.first().copied(), scan, policy),
    }
}

/// `data` is the first block that nothing excuses.
fn check_unwritten(data: Option<u64>, scan: &Scan, policy: Policy) -> Result<(), Refusal> {
    let noise = scan.noise.filter(|_| !policy.noise_is_blank).map(Refusal::Noise);
    data.map(Refusal::Data).or(noise).map_or(Ok(()), Err)
}

/// mke2fs writes the primary superblock last. A marker may be stale, so a filesystem that has another
/// UUID, or a journal that has been used, belongs to someone else.
fn is_unfinished_ext(scan: &Scan, intent: Intent, policy: Policy) -> bool {
    let is_ours =
        |(_, backup): &(u64, Backup)| matches!(backup, Backup::Ext(it) if it.uuid == intent.uuid);
    let journal_is_unused = match scan.journal {
        Journal::Fresh => true,
        Journal::Missing => scan.backups.is_empty() || policy.history.formatting.is_some(),
        Journal::Used => false,
    };
    journal_is_unused && scan.backups.iter().all(is_ours)
}

/// ext's backups vouch for nothing once the journal has gone, so they go first. XFS's primary
/// vouches for all the rest, so it goes last.
fn debris(scan: &Scan) -> Vec<u64> {
    let backups = scan.backups.iter().map(|(offset, _)| super::direct_file::block_of(*offset));
    backups.filter(|&block| block != 0).chain(scan.data.iter().rev().copied()).collect()
}

fn allow(proof: ProvenEmpty, policy: Policy) -> Result<Verdict, Refusal> {
    match policy.ban {
        _ if policy.history.used => Err(Refusal::Used),
        Some(ban) => Err(Refusal::Banned(ban)),
        None => Ok(Verdict::Format(proof)),
    }
}

#[cfg(test)]
#[path = "verdict_tests.rs"]
mod tests;
