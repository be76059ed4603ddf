//! What passes over the guest's serial port: the input and output of many scripts at once.

use std::io::{self, Read, Write};
use std::sync::Mutex;

/// What a frame's bytes are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A script to run.
    Start,
    /// A socket's path, or a TCP address, to stand in for a script's input and output.
    Connect,
    /// No bytes means the end of the input.
    Stdin,
    Stdout,
    Stderr,
    /// One byte: the script's status. Also the relay's greeting.
    Exit,
}

const KINDS: [Kind; 6] =
    [Kind::Start, Kind::Connect, Kind::Stdin, Kind::Stdout, Kind::Stderr, Kind::Exit];

pub struct Frame {
    pub job: u32,
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

pub fn send(port: &Mutex<impl Write>, job: u32, kind: Kind, bytes: &[u8]) -> io::Result<()> {
    let length = bytes.len() as u32;
    let frame = [&job.to_le_bytes()[..], &length.to_le_bytes(), &[kind as u8], bytes].concat();
    port.lock().expect("no sender panics").write_all(&frame)
}

pub fn receive(port: &mut impl Read) -> io::Result<Frame> {
    let (mut job, mut length, mut kind) = ([0; 4], [0; 4], [0]);
    port.read_exact(&mut job)?;
    port.read_exact(&mut length)?;
    port.read_exact(&mut kind)?;
    let kind = *KINDS.get(usize::from(kind[0])).ok_or(io::ErrorKind::InvalidData)?;
    let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
    port.read_exact(&mut bytes)?;
    Ok(Frame { job: u32::from_le_bytes(job), kind, bytes })
}

/// Sends all that `source` gives, as it comes.
pub fn pump(mut source: impl Read, port: &Mutex<impl Write>, job: u32, kind: Kind) {
    let mut buffer = vec![0; 32 << 10];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        if send(port, job, kind, &buffer[..length]).is_err() {
            return;
        }
    }
}
