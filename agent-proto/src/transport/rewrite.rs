//! Rewrites the `:authority` in the bytes that an HTTP/2 client sends.
//!
//! HPACK lets a header block refer to earlier ones, so one value cannot be patched in place. Every
//! block is decoded, and sent on as literals that refer to no earlier block. Other frames pass as
//! they are; flow control counts only DATA, so it is undisturbed.

use std::io::{self, ErrorKind};
use std::mem;

use compcol::hpack::{HpackDecoder, HpackEncoder};

use super::frame::{
    CONTINUATION, END_HEADERS, END_STREAM, FRAME_HEADER_BYTES, FrameHeader, HEADERS, PADDED,
    PREFACE_BYTES, PRIORITY,
};

const PRIORITY_BYTES: usize = 5;
/// The protocol's defaults, which our servers do not raise.
const MAX_FRAME_BYTES: usize = 16 << 10;
const MAX_TABLE_BYTES: usize = 4096;
/// For a block as it arrives, frame headers included, and again for its decoded header list, where
/// each field counts 32 bytes extra. It is above h2's own limit, so that merely large metadata
/// fails one call rather than the connection.
const MAX_BLOCK_BYTES: usize = 32 << 10;

/// A header block whose last frame has not come yet.
struct HeaderBlock {
    first: FrameHeader,
    priority: Vec<u8>,
    encoded: Vec<u8>,
    wire_bytes: usize,
}

impl HeaderBlock {
    fn open(first: FrameHeader, mut payload: &[u8]) -> io::Result<Self> {
        let too_short =
            || protocol_error("a HEADERS frame is too short for its padding or priority");
        if first.flags & PADDED != 0 {
            let (&padding, rest) = payload.split_first().ok_or_else(too_short)?;
            payload = &rest[..rest.len().checked_sub(padding.into()).ok_or_else(too_short)?];
        }
        let priority = if first.flags & PRIORITY != 0 { PRIORITY_BYTES } else { 0 };
        let (priority, encoded) = payload.split_at_checked(priority).ok_or_else(too_short)?;
        Ok(Self { first, priority: priority.to_vec(), encoded: encoded.to_vec(), wire_bytes: 0 })
    }
}

pub struct Rewriter {
    decoder: HpackDecoder,
    /// Bytes still to be passed on as they are.
    passthrough_bytes: usize,
    /// The start of a frame: its header, and for part of a header block its payload too.
    frame: Vec<u8>,
    block: Option<HeaderBlock>,
}

impl Rewriter {
    pub fn new() -> Self {
        // One byte can stand for a whole table entry, so the decoder itself must stop at the limit.
        let decoder = HpackDecoder::with_limits(MAX_TABLE_BYTES, MAX_BLOCK_BYTES);
        Self { decoder, passthrough_bytes: PREFACE_BYTES, frame: Vec::new(), block: None }
    }

    /// Consumes some of `input`, never past the end of a frame, and returns how many bytes. An
    /// error ends the connection.
    pub fn step(&mut self, input: &[u8], out: &mut Vec<u8>) -> io::Result<usize> {
        if self.passthrough_bytes > 0 {
            let used = self.passthrough_bytes.min(input.len());
            out.extend(&input[..used]);
            self.passthrough_bytes -= used;
            return Ok(used);
        }
        let wanted = FRAME_HEADER_BYTES + self.header().map_or(0, |header| header.length);
        let used = (wanted - self.frame.len()).min(input.len());
        self.frame.extend(&input[..used]);
        let Some(header) = self.header() else { return Ok(used) };

        let open_stream = self.block.as_ref().map(|block| block.first.stream);
        if open_stream != (header.kind == CONTINUATION).then_some(header.stream) {
            return Err(protocol_error("a header block's frames are out of order"));
        }
        if !matches!(header.kind, HEADERS | CONTINUATION) {
            out.append(&mut self.frame);
            self.passthrough_bytes = header.length;
        } else if header.length > MAX_FRAME_BYTES {
            return Err(protocol_error("a frame is larger than the server allows"));
        } else if self.frame.len() == FRAME_HEADER_BYTES + header.length {
            let frame = mem::take(&mut self.frame);
            self.add_fragment(header, &frame[FRAME_HEADER_BYTES..], out)?;
        }
        Ok(used)
    }

    fn header(&self) -> Option<FrameHeader> {
        self.frame.first_chunk().map(FrameHeader::parse)
    }

    fn add_fragment(
        &mut self,
        header: FrameHeader,
        payload: &[u8],
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let mut block = match self.block.take() {
            None => HeaderBlock::open(header, payload)?,
            Some(mut block) => {
                block.encoded.extend(payload);
                block
            }
        };
        // Counting frame headers also ends a flood of empty frames.
        block.wire_bytes += FRAME_HEADER_BYTES + payload.len();
        if block.wire_bytes > MAX_BLOCK_BYTES {
            return Err(too_large());
        }
        if header.flags & END_HEADERS == 0 {
            self.block = Some(block);
        } else {
            let payload = [block.priority, self.reencode_as_literals(&block.encoded)?].concat();
            write_block(block.first, &payload, out);
        }
        Ok(())
    }

    fn reencode_as_literals(&mut self, encoded: &[u8]) -> io::Result<Vec<u8>> {
        let mut fields = self.decoder.decode(encoded).map_err(|error| match error {
            compcol::Error::OutputLimitExceeded => too_large(),
            _ => protocol_error(&format!("a header block cannot be decoded: {error}")),
        })?;
        for field in &mut fields {
            if field.name == b":authority" {
                field.value = b"localhost".to_vec();
            }
            // This makes it a never-indexed literal, so the server's dynamic table stays empty.
            field.sensitive = true;
        }
        let mut encoder = HpackEncoder::new();
        encoder.set_huffman(false);
        Ok(encoder.encode(&fields))
    }
}

fn write_block(first: FrameHeader, mut payload: &[u8], out: &mut Vec<u8>) {
    let (mut kind, mut flags) = (HEADERS, first.flags & (END_STREAM | PRIORITY));
    loop {
        let (part, rest) = payload.split_at(payload.len().min(MAX_FRAME_BYTES));
        if rest.is_empty() {
            flags |= END_HEADERS;
        }
        FrameHeader { length: part.len(), kind, flags, stream: first.stream }.write(out);
        out.extend(part);
        if rest.is_empty() {
            return;
        }
        (kind, flags, payload) = (CONTINUATION, 0, rest);
    }
}

fn too_large() -> io::Error {
    protocol_error("a request's headers are over 32 KiB")
}

fn protocol_error(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

#[cfg(test)]
#[path = "rewrite_tests.rs"]
mod tests;
