use compcol::hpack::{HeaderField, huffman};
use loona_hpack::encoder::encode_integer;
use loona_hpack::{Decoder, Encoder};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::AsyncReadExt;

use super::*;
use crate::transport::AuthorityRewriter;
use crate::transport::frame::DATA;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    FrameHeader { length: payload.len(), kind, flags, stream }.write(&mut bytes);
    [&bytes, payload].concat()
}

fn rewrite(frames: &[u8], read_size: usize) -> io::Result<Vec<u8>> {
    let (mut rewriter, mut out) = (Rewriter::new(), Vec::new());
    for mut chunk in [PREFACE, frames].concat().chunks(read_size) {
        while !chunk.is_empty() {
            let used = rewriter.step(chunk, &mut out)?;
            assert!(used > 0 && rewriter.frame.len() <= FRAME_HEADER_BYTES + MAX_FRAME_BYTES);
            chunk = &chunk[used..];
        }
    }
    Ok(out.strip_prefix(PREFACE).unwrap().to_vec())
}

fn next_frame<'a>(bytes: &mut &'a [u8]) -> (FrameHeader, &'a [u8]) {
    let head = FrameHeader::parse(bytes.first_chunk().unwrap());
    let payload = &bytes[FRAME_HEADER_BYTES..][..head.length];
    *bytes = &bytes[FRAME_HEADER_BYTES + head.length..];
    (head, payload)
}

/// Reads a block with a decoder that knows no earlier one. Returns its first head and priority too.
fn next_block(bytes: &mut &[u8]) -> (FrameHeader, Vec<u8>, Fields) {
    let (first, payload) = next_frame(bytes);
    assert_eq!((first.kind, first.flags & PADDED), (HEADERS, 0));
    let (mut last, mut priority) = (first, payload.to_vec());
    let mut encoded = priority.split_off(if first.flags & PRIORITY != 0 { 5 } else { 0 });
    while last.flags & END_HEADERS == 0 {
        assert!(last.length <= MAX_FRAME_BYTES);
        let (head, payload) = next_frame(bytes);
        assert_eq!((head.kind, head.stream), (CONTINUATION, first.stream));
        encoded.extend(payload);
        last = head;
    }
    (first, priority, Decoder::new().decode(&encoded).unwrap())
}

#[derive(Clone, Debug)]
struct Call {
    fields: Fields,
    table_size: Option<usize>,
    padding: Option<u8>,
    priority: Option<[u8; 5]>,
    end_stream: bool,
    fragment_size: usize,
    data: Vec<u8>,
}

prop_compose! {
    fn calls()(
        authority in prop_oneof!["%2Frun%2F[a-b]\\.sock", "/tmp/[a-z ]{0,20}", ""],
        others in vec(("[a-c]{1,2}", prop_oneof!["[a-b]", "[ -~]{0,300}"]), 0..6),
        table_size in proptest::option::of(0..=MAX_TABLE_BYTES),
        padding: Option<u8>,
        priority: Option<[u8; 5]>,
        end_stream: bool,
        fragment_size in 1..400usize,
        data: Vec<u8>,
    ) -> Call {
        let fields = [(":authority".to_owned(), authority)].into_iter().chain(others);
        let fields = fields.map(|(name, value)| (name.into(), value.into())).collect();
        Call { fields, table_size, padding, priority, end_stream, fragment_size, data }
    }
}

fn send(call: &Call, stream: u32, encoder: &mut Encoder, out: &mut Vec<u8>) {
    let mut block = Vec::new();
    if let Some(size) = call.table_size {
        encoder.set_max_table_size(size);
        block = encode_integer(size, 5);
        block[0] |= 0x20;
    }
    block.extend(encoder.encode(call.fields.iter().map(|(name, value)| (&**name, &**value))));
    let parts = block.chunks(call.fragment_size);
    let last = parts.len() - 1;
    for (index, part) in parts.enumerate() {
        let mut flags = if index == last { END_HEADERS } else { 0 };
        if index > 0 {
            out.extend(frame(CONTINUATION, flags, stream, part));
            continue;
        }
        flags |= call.padding.map_or(0, |_| PADDED) | call.priority.map_or(0, |_| PRIORITY);
        let padding = vec![0; call.padding.unwrap_or(0).into()];
        let priority = call.priority.as_slice().as_flattened();
        let payload = [call.padding.as_slice(), priority, part, &padding].concat();
        out.extend(frame(HEADERS, flags | u8::from(call.end_stream), stream, &payload));
    }
    out.extend(frame(DATA, 0, stream, &call.data));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(19788),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_the_authority_changes(calls in vec(calls(), 1..8), read_size in 1..2000usize) {
        let (mut encoder, mut sent) = (Encoder::new(), Vec::new());
        for (call, stream) in calls.iter().zip((1..).step_by(2)) {
            send(call, stream, &mut encoder, &mut sent);
        }
        let rewritten = rewrite(&sent, read_size).unwrap();
        let mut rest = &rewritten[..];
        for (mut call, stream) in calls.into_iter().zip((1..).step_by(2)) {
            call.fields[0].1 = b"localhost".to_vec();
            let (head, priority, fields) = next_block(&mut rest);
            prop_assert_eq!((head.stream, head.flags & END_STREAM != 0), (stream, call.end_stream));
            prop_assert_eq!(priority, call.priority.as_slice().as_flattened());
            prop_assert_eq!(fields, call.fields);
            let data = FrameHeader { length: call.data.len(), kind: DATA, flags: 0, stream };
            prop_assert_eq!(next_frame(&mut rest), (data, &call.data[..]));
        }
        prop_assert!(rest.is_empty());
    }

    #[test]
    fn any_bytes_get_the_same_result_however_they_are_split(
        frames in vec((prop_oneof![Just(HEADERS), 0..10u8], any::<u8>(), vec(any::<u8>(), 0..24)), 0..6),
        read_size in 1..40usize,
    ) {
        let frames = frames.iter().flat_map(|(kind, flags, bytes)| frame(*kind, *flags, 1, bytes));
        let sent: Vec<u8> = frames.collect();
        prop_assert_eq!(rewrite(&sent, read_size).ok(), rewrite(&sent, usize::MAX).ok());
    }

    #[test]
    fn a_block_means_the_same_without_its_huffman_coding(
        fields in vec((any::<u8>(), vec((any::<bool>(), vec(any::<u8>(), 0..200)), 2)), 0..5),
        damage in proptest::option::of(any::<(prop::sample::Index, u8)>()),
    ) {
        let mut block = Vec::new();
        for (choice, strings) in fields {
            // Each kind of literal, with a new name and with an indexed one, and then an index.
            let first = [0x00, 0x01, 0x10, 0x14, 0x40, 0x41, 0x82][usize::from(choice % 7)];
            block.push(first);
            let count = if first == 0x82 { 0 } else { 1 + usize::from(first & 0xf == 0) };
            for (is_coded, text) in &strings[..count] {
                let coded = huffman::encode(text);
                let text = if *is_coded { &coded } else { text };
                let mut length = encode_integer(text.len(), 7);
                length[0] |= u8::from(*is_coded) << 7;
                block.extend(length.iter().chain(text));
            }
        }
        // Leaves out the one field that the rewriter changes.
        let decode = |block: &[u8]| {
            let mut decoder = Decoder::new();
            decoder.set_max_allowed_table_size(MAX_TABLE_BYTES);
            let mut fields = decoder.decode(block).ok()?;
            fields.retain(|(name, _)| name != b":authority");
            Some(fields)
        };
        prop_assert!(decode(&block).is_some());
        if let Some((at, byte)) = damage.filter(|_| !block.is_empty()) {
            *at.get_mut(&mut block) = byte;
        }
        let expanded = Rewriter::new().reencode_as_literals(&block).ok().and_then(|plain| decode(&plain));
        prop_assert!(decode(&block).is_none_or(|fields| expanded == Some(fields)));
    }

    #[test]
    fn arbitrary_blocks_never_panic(
        // Runs of 0xff make integers that overflow, and the Huffman code's EOS symbol.
        blocks in vec(vec(prop_oneof![any::<u8>(), 0..4u8, Just(0xff)], 0..40), 1..20),
    ) {
        for block in blocks {
            reencode_every_prefix(&[], &block);
        }
    }

    #[test]
    fn mutated_blocks_never_panic(
        fields in vec(("[a-c]{1,2}", "[a-b]|[ -~]{0,30}"), 1..8),
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        let field = |(name, value): &(String, String)| HeaderField::new(name.as_ref(), value.as_ref());
        let fields: Vec<_> = fields.iter().map(field).collect();
        // The second block refers to the table entries that the first one makes.
        let mut encoder = HpackEncoder::new();
        let earlier = encoder.encode(&fields[..fields.len() / 2]);
        let mut block = encoder.encode(&fields);
        for (at, byte) in damage {
            *at.get_mut(&mut block) = byte;
        }
        reencode_every_prefix(&earlier, &block);
    }
}

/// Cuts `block` short at every length. Each is either refused or sent on as a valid block.
fn reencode_every_prefix(earlier: &[u8], block: &[u8]) {
    for length in 0..=block.len() {
        let mut rewriter = Rewriter::new();
        rewriter.reencode_as_literals(earlier).unwrap();
        if let Ok(literals) = rewriter.reencode_as_literals(&block[..length]) {
            Decoder::new().decode(&literals).unwrap();
        }
    }
}

/// A block that puts a 4,000-byte field in the table, and then names it `repeats` more times.
fn amplifying_block(repeats: usize) -> Vec<u8> {
    let field = [&[0x40, 1, b'x'], &encode_integer(4000, 7)[..], &[b'y'; 4000]].concat();
    frame(HEADERS, END_HEADERS, 1, &[field, vec![0x80 | 62; repeats]].concat())
}

#[tokio::test]
async fn a_block_that_outgrows_a_frame_is_continued() {
    let (sent, mut read) = ([PREFACE, &amplifying_block(5)].concat(), Vec::new());
    AuthorityRewriter::new(&sent[..]).read_to_end(&mut read).await.unwrap();
    let (first, _, fields) = next_block(&mut &read[PREFACE_BYTES..]);
    assert_eq!(first.length, MAX_FRAME_BYTES);
    assert_eq!(fields, vec![(b"x".to_vec(), vec![b'y'; 4000]); 6]);
}

#[test]
fn broken_or_oversized_blocks_end_the_connection() {
    let then = |next: Vec<u8>| [frame(HEADERS, 0, 1, &[]), next].concat();
    let cases = [
        (amplifying_block(10_000), "over 32 KiB"),
        (amplifying_block(8), "over 32 KiB"),
        // Fields whose name and value are empty Huffman strings count 32 bytes each.
        (frame(HEADERS, END_HEADERS, 1, &[0, 0x80, 0x80].repeat(1025)), "over 32 KiB"),
        (then(frame(CONTINUATION, 0, 1, &[]).repeat(4000)), "over 32 KiB"),
        (frame(HEADERS, 0, 1, &[0; MAX_FRAME_BYTES + 1]), "larger than"),
        (then(frame(DATA, 0, 1, &[])), "out of order"),
        (then(frame(CONTINUATION, END_HEADERS, 3, &[])), "out of order"),
        (frame(CONTINUATION, END_HEADERS, 1, &[]), "out of order"),
        (frame(HEADERS, PADDED, 1, &[2, 0]), "too short"),
        (frame(HEADERS, PRIORITY, 1, &[0; 4]), "too short"),
        (frame(HEADERS, END_HEADERS, 1, &[0x80 | 70]), "cannot be decoded"),
        // Asks for a table of 4,097 bytes.
        (frame(HEADERS, END_HEADERS, 1, &[0x3f, 0xe2, 0x1f, 0x82]), "cannot be decoded"),
    ];
    for (sent, reason) in cases {
        let error = rewrite(&sent, 1000).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}, not {reason}");
    }
}
