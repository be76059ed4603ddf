//! Gets a passphrase from a file or from the terminal.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;

use blockagent_proto::{MAX_PASSPHRASE_BYTES, v1};
use console::Term;

use crate::error::{Error, Result};

/// Every byte counts, as with cryptsetup's own `--key-file`.
pub fn read(path: &Path) -> Result<v1::Passphrase> {
    let refused = |why: &dyn std::fmt::Display| {
        Error::Refused(format!("cannot use the key file {path:?}: {why}"))
    };
    // Standard input's own buffer is never freed, and so never wiped.
    let file = match path == "-" {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    };
    let mut value = Vec::with_capacity(MAX_PASSPHRASE_BYTES + 1);
    file.and_then(|it| it.take(MAX_PASSPHRASE_BYTES as u64 + 1).read_to_end(&mut value))
        .map_err(|error| refused(&error))?;
    match value.len() {
        0 => Err(refused(&"it is empty")),
        1..=MAX_PASSPHRASE_BYTES => Ok(v1::Passphrase { value }),
        _ => Err(refused(&format_args!("it has over {MAX_PASSPHRASE_BYTES} bytes"))),
    }
}

/// If it `may_be_new` this asks twice, since a typing mistake would lock the data away.
pub fn ask(volume: &str, may_be_new: bool) -> Result<v1::Passphrase> {
    let terminal = Term::stderr();
    if !io::stdin().is_terminal() || !terminal.is_term() {
        return Err(Error::Refused(format!(
            "{volume} needs a passphrase, and there is no terminal to ask on; give --key-file"
        )));
    }
    let ask = |prompt: &str| terminal.write_str(prompt).and_then(|()| terminal.read_secure_line());
    let passphrase = ask(&crate::output::escape(&format!("Passphrase for {volume}: ")))?;
    if passphrase.is_empty() {
        return Err(Error::Refused("the passphrase is empty; nothing was changed".into()));
    }
    if may_be_new && ask("The same again: ")? != passphrase {
        return Err(Error::Refused("the two passphrases differ; nothing was changed".into()));
    }
    Ok(v1::Passphrase { value: passphrase.into() })
}
