//! The process: its flags, config, logging, and life as a systemd service.

mod config;
mod folder_locks;
mod logging;
mod service;
mod startup;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Parser;

use self::config::{Config, Loaded};
use crate::tool;
use crate::volume::Freezer;

const EXAMPLES: &str = "\
Examples:
  blockagent                               serve, in the foreground
  blockagent --config test.toml --check    check a config, and print its settings";

/// Owns this node's block-device operations, and serves them on a Unix socket.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Flags {
    /// The config file [default: /etc/blockagent/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the config, print the settings that it gives and the disks that pools would take, and exit
    #[arg(long, conflicts_with = "thaw")]
    check: bool,
    /// Thaw the filesystems that a stopped agent left frozen, and exit
    #[arg(long)]
    thaw: bool,
}

/// Runs the agent as its command line asks.
pub fn main() -> ExitCode {
    tool::launch_if_asked();
    match run(&Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("blockagent: {}", format!("{error:#}").trim_end());
            ExitCode::FAILURE
        }
    }
}

fn run(flags: &Flags) -> anyhow::Result<()> {
    let loaded = match Config::load(flags.config.as_deref()) {
        // A half-finished edit must not leave writers blocked.
        Err(error) if flags.thaw && flags.config.is_none() => {
            eprintln!("blockagent: using the default folders: {error:#}");
            Loaded::default()
        }
        loaded => loaded?,
    };
    if flags.check {
        let report = loaded.report()? + &startup::preview_disks(&loaded.config)?;
        io::stdout().write_all(report.as_bytes()).context("cannot print the settings")?;
        loaded.hints.iter().for_each(|hint| eprintln!("blockagent: note: {hint}."));
        return Ok(());
    }
    ensure!(
        rustix::process::geteuid().is_root(),
        "the agent needs root. Use sudo, or systemctl start blockagent"
    );
    logging::start();
    let Loaded { config, hints, .. } = loaded;
    if flags.thaw {
        return Ok(Freezer::new(&config.private_dir()).thaw_left_frozen()?);
    }
    hints.iter().for_each(|hint| tracing::warn!("in the config, {hint}"));
    service::run(config)
}
