//! Follows the frames of an HTTP/2 connection, to know whether a call is under way.
//!
//! The gRPC service cannot know this: after it returns, h2 may still buffer the reply for a slow
//! reader.

use std::collections::HashSet;

use super::frame::{
    CONTINUATION, DATA, END_HEADERS, END_STREAM, FRAME_HEADER_BYTES, FrameHeader, HEADERS,
    PREFACE_BYTES, RST_STREAM,
};
use crate::connections::Activity;

/// Finds the frames in the bytes of one direction.
#[derive(Default)]
struct FrameScanner {
    header: Vec<u8>,
    /// Bytes left of the preface, or of the payload after a whole `header`.
    bytes_to_skip: usize,
}

impl FrameScanner {
    /// Consumes `bytes` up to the end of the next frame, and returns its header.
    fn next(&mut self, bytes: &mut &[u8]) -> Option<FrameHeader> {
        loop {
            let skipped = self.bytes_to_skip.min(bytes.len());
            self.bytes_to_skip -= skipped;
            *bytes = &bytes[skipped..];
            if self.bytes_to_skip > 0 {
                return None;
            }
            if let Some(header) = self.header.first_chunk().map(FrameHeader::parse) {
                self.header.clear();
                return Some(header);
            }
            let (part, rest) =
                bytes.split_at((FRAME_HEADER_BYTES - self.header.len()).min(bytes.len()));
            self.header.extend(part);
            *bytes = rest;
            self.bytes_to_skip = FrameHeader::parse(self.header.first_chunk()?).length;
        }
    }
}

pub struct CallTracker {
    incoming: FrameScanner,
    outgoing: FrameScanner,
    last_stream: u32,
    /// A received HEADERS frame whose CONTINUATION frames have not all arrived.
    unfinished_headers: Option<FrameHeader>,
    /// Streams whose request is still arriving.
    receiving: HashSet<u32>,
    /// Streams whose request is whole, and whose reply has not all been sent.
    responding: HashSet<u32>,
}

impl CallTracker {
    pub fn new() -> Self {
        Self {
            incoming: FrameScanner { header: Vec::new(), bytes_to_skip: PREFACE_BYTES },
            outgoing: FrameScanner::default(),
            last_stream: 0,
            unfinished_headers: None,
            receiving: HashSet::new(),
            responding: HashSet::new(),
        }
    }

    pub fn received(&mut self, mut bytes: &[u8]) {
        while let Some(header) = self.incoming.next(&mut bytes) {
            let Some(header) = self.join_continuations(header) else { continue };
            if header.kind == HEADERS && header.stream > self.last_stream {
                self.last_stream = header.stream;
                self.receiving.insert(header.stream);
            }
            if header.kind == RST_STREAM {
                self.forget(header.stream);
            } else if ends_stream(header) && self.receiving.remove(&header.stream) {
                self.responding.insert(header.stream);
            }
        }
    }

    pub fn sent(&mut self, mut bytes: &[u8]) {
        while let Some(header) = self.outgoing.next(&mut bytes) {
            if header.kind == RST_STREAM || ends_stream(header) {
                self.forget(header.stream);
            }
        }
    }

    pub fn activity(&self) -> Activity {
        match (self.responding.is_empty(), self.receiving.is_empty()) {
            (false, _) => Activity::Busy,
            (true, false) => Activity::Receiving,
            (true, true) => Activity::Idle,
        }
    }

    /// Holds a HEADERS frame back until its header block is complete, so that half a block never
    /// counts as a call. Returns any other frame at once.
    fn join_continuations(&mut self, header: FrameHeader) -> Option<FrameHeader> {
        match header.kind {
            HEADERS => self.unfinished_headers = Some(header),
            CONTINUATION => {}
            _ => return Some(header),
        }
        self.unfinished_headers.take_if(|_| header.flags & END_HEADERS != 0)
    }

    fn forget(&mut self, stream: u32) {
        self.receiving.remove(&stream);
        self.responding.remove(&stream);
    }
}

fn ends_stream(header: FrameHeader) -> bool {
    matches!(header.kind, DATA | HEADERS) && header.flags & END_STREAM != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    type Direction = fn(&mut CallTracker, &[u8]);

    #[test]
    fn a_call_is_under_way_from_its_requests_last_byte_to_its_replys_last_byte() {
        use Activity::{Busy, Idle, Receiving};
        const PING: u8 = 0x6;
        let (client, server): (Direction, Direction) = (CallTracker::received, CallTracker::sent);
        let steps = [
            // An acknowledgement has the same flag as the end of a stream.
            (client, PING, END_STREAM, 0, Idle),
            (client, HEADERS, 0, 1, Receiving),
            (client, DATA, 0, 1, Receiving),
            (client, DATA, END_STREAM, 1, Busy),
            (server, HEADERS, 0, 1, Busy),
            (server, DATA, 0, 1, Busy),
            (client, HEADERS, END_STREAM, 3, Busy),
            (server, HEADERS, END_STREAM, 1, Busy),
            (client, RST_STREAM, 0, 3, Idle),
            // Refused before the request is whole.
            (client, HEADERS, 0, 5, Receiving),
            (server, HEADERS, END_STREAM, 5, Idle),
            (client, HEADERS, END_STREAM, 5, Idle),
            (client, HEADERS, END_STREAM, 7, Busy),
            (server, RST_STREAM, 0, 7, Idle),
        ];
        for (length, chunk_bytes) in [(0, 1), (0, 100), (20, 1), (20, 7), (20, 100)] {
            let mut tracker = CallTracker::new();
            tracker.received(&[1; PREFACE_BYTES]);
            for (index, (direction, kind, flags, stream, after)) in steps.into_iter().enumerate() {
                let (mut frame, before) = (Vec::new(), tracker.activity());
                let flags = if kind == HEADERS { flags | END_HEADERS } else { flags };
                FrameHeader { length, kind, flags, stream }.write(&mut frame);
                frame.resize(FRAME_HEADER_BYTES + length, 1);
                for chunk in frame.chunks(chunk_bytes) {
                    assert_eq!(tracker.activity(), before, "amid step {index}");
                    direction(&mut tracker, chunk);
                }
                assert_eq!(tracker.activity(), after, "after step {index}");
            }
        }
    }

    #[test]
    fn a_call_starts_only_once_its_header_block_is_complete() {
        let mut tracker = CallTracker::new();
        tracker.received(&[1; PREFACE_BYTES]);
        for (kind, flags, after) in [
            (HEADERS, END_STREAM, Activity::Idle),
            (CONTINUATION, 0, Activity::Idle),
            (CONTINUATION, END_HEADERS, Activity::Busy),
        ] {
            let mut frame = Vec::new();
            FrameHeader { length: 0, kind, flags, stream: 1 }.write(&mut frame);
            tracker.received(&frame);
            assert_eq!(tracker.activity(), after);
        }
    }
}
