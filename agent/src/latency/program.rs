//! Loads the eBPF programs, and attaches those of `latency.bpf.c`.

use std::os::fd::OwnedFd;

use rustix::thread::CapabilitySet;

use super::disk_table::DiskTable;
use super::kernel_types::KernelTypes;
use super::object::{Function, LinkedObject};
use super::writes::WriteTracer;
use crate::sys::process::has_capability;
use crate::sys::{bpf, heap};

/// Empty if the build found no clang.
static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/latency.bpf.o"));

/// They run in the order in which they are attached.
const REQUEST_PROGRAMS: [Function; 2] =
    [("count_request", "block_rq_complete"), ("count_skipped", "block_rq_complete")];
/// No start may be noted before the programs that clear it are attached.
const BIO_PROGRAMS: [Function; 3] = [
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
    /// Each attachment, and its program, whose `fdinfo` has the kernel's statistics of it.
    attached: Vec<[OwnedFd; 2]>,
    /// Those that are not attached yet. A refusal costs only the logical volumes' histograms.
    bio_programs: Result<Vec<OwnedFd>, String>,
}

/// A refusal of the [`WriteTracer`] costs only the live copies.
pub fn load() -> Result<(Program, anyhow::Result<WriteTracer>), Unavailable> {
    if OBJECT.is_empty() {
        return Err(Unavailable::NotBuilt);
    }
    let may_trace = has_capability(CapabilitySet::BPF | CapabilitySet::PERFMON);
    if !may_trace && !has_capability(CapabilitySet::SYS_ADMIN) {
        return Err(Unavailable::NoCapability);
    }
    heap::trim_after(|| {
        let kernel = KernelTypes::read().map_err(|why| Unavailable::NoBtf(format!("{why:#}")))?;
        let program =
            Program::attach(&kernel).map_err(|why| Unavailable::Refused(format!("{why:#}")))?;
        Ok((program, WriteTracer::load(&kernel)))
    })
}

impl Program {
    fn attach(kernel: &KernelTypes) -> anyhow::Result<Self> {
        let mut object = LinkedObject::new(OBJECT, kernel)?;
        let attach = |function| {
            let program = object.load(function)?;
            anyhow::Ok([bpf::attach(&program)?, program])
        };
        let attached = REQUEST_PROGRAMS.into_iter().map(attach).collect::<Result<_, _>>()?;
        let load = |function| object.load(function).map_err(|why| format!("{why:#}"));
        let bio_programs = BIO_PROGRAMS.into_iter().map(load).collect();
        Ok(Self { disks: DiskTable::take_from(&mut object)?, attached, bio_programs })
    }

    /// These run for all the node's I/O, so they are attached only once a device needs them.
    pub fn attach_to_bios(&mut self) -> anyhow::Result<()> {
        let waiting =
            self.bio_programs.as_mut().map_err(|why| Unavailable::Refused(why.clone()))?;
        while let Some(program) = waiting.first() {
            self.attached.push([bpf::attach(program)?, waiting.remove(0)]);
        }
        Ok(())
    }
}
