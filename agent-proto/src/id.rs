//! The ids that follow from names.

use sha2::{Digest, Sha256};

const DIGEST_DIGITS: usize = 20;

/// The most bytes that the value of a Kubernetes label can hold.
pub const MAX_LABEL_VALUE: usize = 63;

/// The id of the pool volume with this name.
pub fn for_pool_volume(name: &str) -> String {
    format!("pool-{}", digest(name))
}

/// The id of the snapshot with this name.
pub fn for_snapshot(name: &str) -> String {
    format!("snap-{}", digest(name))
}

/// Whether some pool volume could have this id.
pub fn is_pool_volume(id: &str) -> bool {
    id.strip_prefix("pool-").is_some_and(is_digest)
}

/// Whether some snapshot could have this id.
pub fn is_snapshot(id: &str) -> bool {
    id.strip_prefix("snap-").is_some_and(is_digest)
}

/// The `local` driver's id for the Kubernetes node with this name. It becomes a label's value, so
/// a name that is too long for one is cut and given its digest. PersistentVolumes hold the result,
/// which therefore must never change.
pub fn for_node(name: &str) -> String {
    if name.len() <= MAX_LABEL_VALUE {
        return name.to_owned();
    }
    format!("{name:.kept$}-{}", digest(name), kept = MAX_LABEL_VALUE - 1 - DIGEST_DIGITS)
}

/// 80 bits of SHA-256, in hex.
pub fn digest(text: impl AsRef<[u8]>) -> String {
    Sha256::digest(text)[..DIGEST_DIGITS / 2].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_digest(text: &str) -> bool {
    text.len() == DIGEST_DIGITS && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_id_is_its_name_unless_a_label_cannot_hold_that() {
        let name = |length| "n".repeat(length);
        assert_eq!(for_node(&name(63)), name(63));
        assert_eq!(for_node(&name(64)), format!("{}-ce068a195ab380a813c7", name(42)));
        assert_eq!(for_node(&name(253)).len(), 63);
        assert_ne!(for_node(&name(253)), for_node(&name(252)));
    }
}
