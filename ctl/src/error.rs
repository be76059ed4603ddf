//! Why a verb failed.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The agent's refusal, or why it gave no answer.
    #[error("{0}")]
    Agent(String),
    /// Something that blockctl itself declined, with what to do.
    #[error("{0}")]
    Refused(String),
    #[error("cannot read or write the terminal: {0}")]
    Terminal(#[from] io::Error),
}

pub type Result<T = ()> = std::result::Result<T, Error>;
