//! The manual page and the completion scripts, made from the command line's own description.

use std::io::{self, Write};

use clap::{Command, CommandFactory};
use clap_mangen::Man;

use crate::cli::Cli;

pub fn completions(shell: clap_complete::Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "blockctl", &mut script);
    script
}

/// One page for all verbs, where clap_mangen alone would make a page for each.
pub fn page() -> io::Result<Vec<u8>> {
    let (command, mut page) = (Cli::command(), Vec::new());
    let man = Man::new(command.clone()).source(concat!("blockagent ", env!("CARGO_PKG_VERSION")));
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    examples(&command, &mut page)?;

    writeln!(page, ".SH VERBS")?;
    for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set()) {
        let name = format!("blockctl {}", verb.get_name());
        let man = Man::new(verb.clone().bin_name(name).disable_help_flag(true));
        let mut sections = Vec::new();
        man.render_synopsis_section(&mut sections)?;
        man.render_description_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        writeln!(page, ".SS {}", verb.get_name())?;
        for line in String::from_utf8_lossy(&sections).lines() {
            writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
        examples(verb, &mut page)?;
    }
    writeln!(page, ".SH EXIT STATUS\n0 on success, 1 on failure, and 2 for a bad command line.")?;
    writeln!(page, ".SH SEE ALSO\n.BR blockagent (8),\n.BR blockagent\\-csi (8)")?;
    Ok(page)
}

fn examples(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    writeln!(page, ".PP\n.EX\n{}\n.EE", text.replace('-', "\\-"))
}
