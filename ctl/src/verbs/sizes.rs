//! Says how a size was read, and how the volume differs from it. The notes go to standard error,
//! so that a script's log has them too.

use blockagent_proto::size::{self, ExactSize};
use blockagent_proto::v1;

use crate::cli::TypedSize;
use crate::output;

/// Call it before the agent, as the hint may be what explains a refusal.
pub fn request(asked: Option<&TypedSize>) -> Option<v1::SizeRange> {
    let asked = asked?;
    if let Some(hint) = size::hint(&asked.text) {
        output::note(&format!("note: {hint}."));
    }
    Some(v1::SizeRange { required_bytes: asked.bytes, limit_bytes: 0 })
}

/// `was_resized` is whether this command gave the volume its `size`.
pub fn note_difference(name: &str, asked: Option<&TypedSize>, size: u64, was_resized: bool) {
    let Some(asked) = asked.filter(|asked| asked.bytes < size) else { return };
    let (asked, size) = (ExactSize(asked.bytes), ExactSize(size));
    output::note(&match was_resized {
        true => format!("note: the {asked} asked for was rounded up, so {name} is {size}."),
        false => format!("note: at {size}, {name} is already larger than the {asked} asked for."),
    });
}
