//! blockagent: the daemon that owns a node's block-device operations.
//!
//! Each of these uses only those after it: `api`, `metrics`, `volume`, `pool`, `filesystem`,
//! `mount`, `latency`, `device`, `store` and `tool`, `sys`.

mod api;
mod config;
mod crash;
mod device;
mod doctor;
mod filesystem;
mod id;
mod instance;
mod journal;
mod latency;
mod metrics;
mod mount;
mod pool;
#[cfg(test)]
mod property;
mod service;
mod store;
mod sys;
mod threads;
mod tool;
mod volume;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::ensure;
use clap::Parser;

use self::config::Config;
use self::volume::Freezer;

const EXAMPLES: &str = "\
Examples:
  blockagent                               serve, in the foreground
  blockagent --config test.toml --check    check a config";

/// Owns this node's block-device operations, and serves them on a Unix socket.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Flags {
    /// The config file [default: /etc/blockagent/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the config, and exit
    #[arg(long, conflicts_with = "thaw")]
    check: bool,
    /// Thaw the filesystems that a stopped agent left frozen, and exit
    #[arg(long)]
    thaw: bool,
}

fn main() -> ExitCode {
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
    let config = match Config::load(flags.config.as_deref()) {
        // A half-finished edit must not leave writers blocked.
        Err(error) if flags.thaw && flags.config.is_none() => {
            eprintln!("blockagent: using the default folders: {error:#}");
            Config::default()
        }
        config => config?,
    };
    if flags.check {
        println!("The config is valid.");
        return Ok(());
    }
    ensure!(
        rustix::process::geteuid().is_root(),
        "the agent needs root. Use sudo, or systemctl start blockagent"
    );
    service::start_logging();
    if flags.thaw {
        return Ok(Freezer::new(&config.private_dir(), Duration::ZERO).thaw_abandoned()?);
    }
    service::run(config)
}

/// One operation's panic must not take the tables from all the others. None is left half-changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
