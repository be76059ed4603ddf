//! Loads and attaches an eBPF program for a tracepoint.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn, bpf_prog_type};

const LOG_BYTES: usize = 64 << 10;

pub struct Code<'a> {
    pub name: &'a str,
    pub instructions: &'a [bpf_insn],
    pub license: &'a CStr,
    /// The id of the tracepoint's type in the kernel's BTF.
    pub tracepoint: u32,
}

/// A failure has the end of the verifier's log, which says what is wrong.
pub fn load(code: &Code<'_>) -> io::Result<OwnedFd> {
    load_with_log(code, &mut []).map_err(|error| {
        let mut log = vec![0; LOG_BYTES];
        drop(load_with_log(code, &mut log));
        let log = String::from_utf8_lossy(&log);
        let lines = Vec::from_iter(log.trim_end_matches('\0').lines());
        let end = lines[lines.len().saturating_sub(4)..].join("; ");
        io::Error::new(error.kind(), format!("{}: {error} {end}", code.name).trim_end())
    })
}

fn load_with_log(code: &Code<'_>, log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut attributes = no_attributes();
    // SAFETY: all of the union is initialized, and this member has only numbers.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    load.prog_type = bpf_prog_type::BPF_PROG_TYPE_TRACING as u32;
    load.expected_attach_type = bpf_attach_type::BPF_TRACE_RAW_TP as u32;
    load.attach_btf_id = code.tracepoint;
    load.insns = code.instructions.as_ptr() as u64;
    load.insn_cnt = code.instructions.len() as u32;
    load.license = code.license.as_ptr() as u64;
    // The last byte stays zero.
    for (to, from) in load.prog_name[..15].iter_mut().zip(code.name.bytes()) {
        *to = from as _;
    }
    if !log.is_empty() {
        (load.log_level, load.log_size, load.log_buf) =
            (1, log.len() as u32, log.as_mut_ptr() as u64);
    }
    // SAFETY: each pointer is to a live value of the stated length, and the log is writable.
    unsafe { open(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
}

/// The program runs until the result is dropped.
pub fn attach(program: &OwnedFd) -> io::Result<OwnedFd> {
    let mut attributes = no_attributes();
    attributes.raw_tracepoint.prog_fd = program.as_raw_fd().cast_unsigned();
    // SAFETY: the attributes hold no pointer.
    let mut attach = || unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes) };
    // An earlier attachment lives on for a moment in a child that has yet to run its program.
    super::retry_while_busy(|| match attach() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(ErrorKind::ResourceBusy.into())
        }
        attached => attached,
    })
}

fn no_attributes() -> bpf_attr {
    // SAFETY: it is a union of plain numbers.
    unsafe { mem::zeroed() }
}

/// # Safety
///
/// The command must return a new descriptor, and the attributes' pointers must be valid for it.
unsafe fn open(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the kernel uses no more of the attributes than their size, and the caller vouches for
    // the rest.
    unsafe {
        match libc::syscall(
            libc::SYS_bpf,
            command as u32,
            &raw mut *attributes,
            size_of::<bpf_attr>(),
        ) {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}
