//! LUKS: reading and writing a volume's header, and opening its inside.
//!
//! ```text
//!                     header marker        header with its         header
//! proven empty ─────▶ and keyslot   ─────▶ format intent   ─────▶ without it
//!                     (create.rs)          (the inside may be      (the inside is
//!                                           formatted)              never formatted)
//! ```
//!
//! cryptsetup does all the cryptography.

mod create;
mod cryptsetup;
mod error;
mod header;
mod unwritten;

use std::fmt;

pub use create::{HeaderMarker, write_header};
pub use cryptsetup::{CRYPTSETUP, LuksDevice};
pub use error::Error;
pub use header::{Found, Header};
pub use unwritten::Unwritten;

/// The allocator wipes it, as it does all that is freed.
#[derive(Clone)]
pub struct Passphrase(Vec<u8>);

impl Passphrase {
    /// `None` if it is empty.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        (!bytes.is_empty()).then(|| Self(bytes.into()))
    }

    /// As `echo` leaves it in a file. It counts, and cannot be typed at a prompt.
    pub fn ends_in_newline(&self) -> bool {
        self.0.ends_with(b"\n")
    }
}

impl fmt::Debug for Passphrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Passphrase(..)")
    }
}
