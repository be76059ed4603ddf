//! Loads and attaches `latency.bpf.c`.

use std::error::Error;
use std::iter;

use anyhow::Context;
use aya::programs::BtfTracePoint;
use aya::{Btf, Ebpf};
use rustix::thread::CapabilitySet;

use super::disk_table::DiskTable;
use crate::sys::heap;
use crate::sys::process::has_capability;

/// Empty if the build found no clang.
static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/latency.bpf.o"));

/// Each function and its tracepoint. They run in the order in which they are attached.
const REQUEST_PROGRAMS: [(&str, &str); 2] =
    [("count_request", "block_rq_complete"), ("count_skipped", "block_rq_complete")];
/// No start may be noted before the programs that clear it are attached.
const BIO_PROGRAMS: [(&str, &str); 3] = [
    ("count_bio", "block_bio_complete"),
    ("count_skipped_bio", "block_bio_complete"),
    ("note_bio", "block_bio_queue"),
];

#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("this agent was built without clang")]
    NotBuilt,
    #[error("the agent lacks CAP_BPF or CAP_PERFMON")]
    NoCapability,
    #[error("the kernel's BTF cannot be read ({0})")]
    NoBtf(String),
    #[error("the kernel refused the eBPF program ({0})")]
    Refused(String),
}

impl Unavailable {
    pub fn fix(&self) -> &'static str {
        match self {
            Self::NotBuilt => "Install clang, and build it again",
            Self::NoCapability => "Add both to its CapabilityBoundingSet",
            Self::NoBtf(_) => "Use a kernel built with CONFIG_DEBUG_INFO_BTF",
            Self::Refused(_) => {
                "Allow the agent the bpf system call, which a filter, a security module or \
                 lockdown may forbid"
            }
        }
    }
}

/// Attached until it is dropped, or the agent ends.
pub struct Program {
    pub disks: DiskTable,
    ebpf: Ebpf,
    /// How many of [`BIO_PROGRAMS`] are attached.
    attached_to_bios: usize,
    /// Why the kernel would not load them, which costs only the logical volumes' histograms.
    bio_refusal: Option<String>,
}

impl Program {
    pub fn load() -> Result<Self, Unavailable> {
        if OBJECT.is_empty() {
            return Err(Unavailable::NotBuilt);
        }
        let may_trace = has_capability(CapabilitySet::BPF | CapabilitySet::PERFMON);
        if !may_trace && !has_capability(CapabilitySet::SYS_ADMIN) {
            return Err(Unavailable::NoCapability);
        }
        heap::trim_after(|| {
            // The loader parses the BTF for itself. In this order, the two copies never coexist.
            let loaded = Ebpf::load(OBJECT);
            let btf = Btf::from_sys_fs().map_err(|error| Unavailable::NoBtf(summary(&error)))?;
            let attached = loaded.map_err(Box::from).and_then(|ebpf| Self::attach(ebpf, &btf));
            attached.map_err(|error| Unavailable::Refused(summary(&*error)))
        })
    }

    fn attach(mut ebpf: Ebpf, btf: &Btf) -> Result<Self, Box<dyn Error>> {
        let disks = DiskTable::take_from(&mut ebpf)?;
        for (name, tracepoint) in REQUEST_PROGRAMS {
            let program = function(&mut ebpf, name)?;
            program.load(tracepoint, btf)?;
            program.attach()?;
        }
        let load =
            |(name, tracepoint)| anyhow::Ok(function(&mut ebpf, name)?.load(tracepoint, btf)?);
        let refused = BIO_PROGRAMS.into_iter().try_for_each(load).err();
        // The loaded programs hold their static arrays, so the loader's copy can go.
        drop(ebpf.take_map(".bss"));
        Ok(Self {
            disks,
            ebpf,
            attached_to_bios: 0,
            bio_refusal: refused.map(|error| summary(&*error)),
        })
    }

    /// These run for all the node's I/O, so they are attached only once a device needs them.
    pub fn attach_to_bios(&mut self) -> anyhow::Result<()> {
        if let Some(why) = &self.bio_refusal {
            return Err(Unavailable::Refused(why.clone()).into());
        }
        for (name, _) in &BIO_PROGRAMS[self.attached_to_bios..] {
            function(&mut self.ebpf, name)?.attach()?;
            self.attached_to_bios += 1;
        }
        Ok(())
    }
}

fn function<'a>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut BtfTracePoint> {
    Ok(ebpf.program_mut(name).context("it lacks a function")?.try_into()?)
}

/// The error and its root cause on one line. Of a verifier's long log, the end says what is wrong.
fn summary(error: &(dyn Error + 'static)) -> String {
    let text = error.to_string();
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let end = lines[lines.len().saturating_sub(4)..].join("; ");
    match iter::successors(error.source(), |&cause| cause.source()).last() {
        Some(cause) => format!("{end}: {cause}"),
        None => end,
    }
}
