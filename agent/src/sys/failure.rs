//! A failed system call, with what it was for.

use std::fmt::Display;
use std::io;

#[derive(Debug, thiserror::Error)]
#[error("cannot {doing}: {cause}")]
pub struct Failure {
    doing: String,
    pub cause: io::Error,
}

impl Failure {
    pub fn new(doing: impl Display, cause: impl Into<io::Error>) -> Self {
        Self { doing: doing.to_string(), cause: cause.into() }
    }
}

pub trait IoContext<T> {
    /// Adds what was being done, as words that complete the sentence "cannot ...".
    fn doing(self, what: impl Display) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T, Failure> {
        self.map_err(|cause| Failure::new(what, cause))
    }
}

/// Turns ENOENT, and only that, into `None`.
pub fn if_exists<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
