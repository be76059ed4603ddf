//! Follows the frames of an HTTP/2 connection, to know whether a call is under way.
//!
//! The service above cannot tell: it is done with a reply that h2 still holds for a slow reader.

use std::collections::HashSet;

use super::frame::{
    CONTINUATION, DATA, END_HEADERS, END_STREAM, HEAD_BYTES, HEADERS, Head, PREFACE_BYTES,
    RST_STREAM,
};
use crate::connections::Activity;

/// Finds the frames in the bytes of one direction.
#[derive(Default)]
struct Scanner {
    head: Vec<u8>,
    /// Bytes left of the preface, or of the payload after a whole `head`.
    skipping: usize,
}

impl Scanner {
    /// Consumes `bytes` up to the end of the next frame, and returns its head.
    fn next(&mut self, bytes: &mut &[u8]) -> Option<Head> {
        loop {
            let skipped = self.skipping.min(bytes.len());
            self.skipping -= skipped;
            *bytes = &bytes[skipped..];
            if self.skipping > 0 {
                return None;
            }
            if let Some(head) = self.head.first_chunk().map(Head::parse) {
                self.head.clear();
                return Some(head);
            }
            let (part, rest) = bytes.split_at((HEAD_BYTES - self.head.len()).min(bytes.len()));
            self.head.extend(part);
            *bytes = rest;
            self.skipping = Head::parse(self.head.first_chunk()?).length;
        }
    }
}

pub struct CallTracker {
    incoming: Scanner,
    outgoing: Scanner,
    last_stream: u32,
    /// A received HEADERS frame whose CONTINUATION frames have not all arrived.
    unfinished_headers: Option<Head>,
    /// Streams whose request is still arriving.
    receiving: HashSet<u32>,
    /// Streams whose request is whole, and whose reply has not all been sent.
    answering: HashSet<u32>,
}

impl CallTracker {
    pub fn new() -> Self {
        Self {
            incoming: Scanner { head: Vec::new(), skipping: PREFACE_BYTES },
            outgoing: Scanner::default(),
            last_stream: 0,
            unfinished_headers: None,
            receiving: HashSet::new(),
            answering: HashSet::new(),
        }
    }

    pub fn received(&mut self, mut bytes: &[u8]) {
        while let Some(head) = self.incoming.next(&mut bytes) {
            let Some(head) = self.join_continuations(head) else { continue };
            if head.kind == HEADERS && head.stream > self.last_stream {
                self.last_stream = head.stream;
                self.receiving.insert(head.stream);
            }
            if head.kind == RST_STREAM {
                self.forget(head.stream);
            } else if ends_stream(head) && self.receiving.remove(&head.stream) {
                self.answering.insert(head.stream);
            }
        }
    }

    pub fn sent(&mut self, mut bytes: &[u8]) {
        while let Some(head) = self.outgoing.next(&mut bytes) {
            if head.kind == RST_STREAM || ends_stream(head) {
                self.forget(head.stream);
            }
        }
    }

    pub fn activity(&self) -> Activity {
        match (self.answering.is_empty(), self.receiving.is_empty()) {
            (false, _) => Activity::Busy,
            (true, false) => Activity::Receiving,
            (true, true) => Activity::Idle,
        }
    }

    /// Holds a HEADERS frame back until its header block is complete, so that half a block never
    /// counts as a call. Returns any other frame at once.
    fn join_continuations(&mut self, head: Head) -> Option<Head> {
        match head.kind {
            HEADERS => self.unfinished_headers = Some(head),
            CONTINUATION => {}
            _ => return Some(head),
        }
        self.unfinished_headers.take_if(|_| head.flags & END_HEADERS != 0)
    }

    fn forget(&mut self, stream: u32) {
        self.receiving.remove(&stream);
        self.answering.remove(&stream);
    }
}

fn ends_stream(head: Head) -> bool {
    matches!(head.kind, DATA | HEADERS) && head.flags & END_STREAM != 0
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
                Head { length, kind, flags, stream }.write(&mut frame);
                frame.resize(HEAD_BYTES + length, 1);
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
            Head { length: 0, kind, flags, stream: 1 }.write(&mut frame);
            tracker.received(&frame);
            assert_eq!(tracker.activity(), after);
        }
    }
}
