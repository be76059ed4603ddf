//! Undoes the Huffman coding in a header block, and changes nothing else.
//!
//! loona-hpack could do it, but builds its code table anew for each string. That was the largest
//! part of the shim's time for a call.

use httlib_huffman::DecoderSpeed;
use loona_hpack::encoder::encode_integer;

const IS_CODED: u8 = 0x80;

/// `None` if the block is malformed. The result is at most twice as long.
pub fn expand(mut block: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::with_capacity(2 * block.len());
    while let Some(first) = block.first() {
        // RFC 7541, 6: an index, a literal that is indexed, a table size, or another literal.
        let (prefix_bits, is_literal) = match first.leading_zeros() {
            0 => (7, false),
            1 => (6, true),
            2 => (5, false),
            _ => (4, true),
        };
        let (index, rest) = integer(block, prefix_bits)?;
        plain.extend(&block[..block.len() - rest.len()]);
        block = rest;
        // A literal has a value, and before that a name unless its index gives one.
        let strings = if is_literal { 1 + usize::from(index == 0) } else { 0 };
        for _ in 0..strings {
            block = expand_string(block, &mut plain)?;
        }
    }
    Some(plain)
}

/// Returns what follows the string.
fn expand_string<'a>(bytes: &'a [u8], plain: &mut Vec<u8>) -> Option<&'a [u8]> {
    let (length, rest) = integer(bytes, 7)?;
    let (mut text, rest) = rest.split_at_checked(length)?;
    let mut decoded = Vec::new();
    if bytes[0] & IS_CODED != 0 {
        httlib_huffman::decode(text, &mut decoded, DecoderSpeed::FourBits).ok()?;
        text = &decoded;
    }
    plain.extend(encode_integer(text.len(), 7));
    plain.extend(text);
    Some(rest)
}

/// RFC 7541, 5.1. Returns what follows it too. No valid block needs more than five bytes for one.
fn integer(bytes: &[u8], prefix_bits: u32) -> Option<(usize, &[u8])> {
    let (first, rest) = bytes.split_first()?;
    let full = (1 << prefix_bits) - 1;
    let prefix = usize::from(*first) & full;
    if prefix < full {
        return Some((prefix, rest));
    }
    let (digits, rest) = rest.split_at(rest.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1);
    let more = digits.iter().rfold(0, |value, digit| value << 7 | usize::from(digit & 0x7f));
    Some((prefix + more, rest))
}
