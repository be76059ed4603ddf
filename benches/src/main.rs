//! Benchmarks of the built programs, on loop devices. `make bench` runs them on a release build.
//!
//! Each contender takes its turn within every round, on the same devices, so that a busy moment of
//! the machine falls on all alike.

mod backup;
mod baselines;
mod controller;
mod copies;
mod crowd;
mod footprint;
mod growth;
mod io;
mod life_cycle;
mod live_snapshots;
mod pools;
mod report;
mod samples;
mod staging;
mod tracing_cost;

use std::path::PathBuf;

use blockagent_tests::{Node, NodeBuilder};
use clap::{Parser, ValueEnum};

use self::report::Report;

const EXAMPLES: &str = "\
Examples:
  blockagent-bench
  blockagent-bench --only life-cycle --scale 5
  blockagent-bench --socket /csi/csi.sock --kubelet-dir /var/lib/kubelet";

/// Measures the programs that lie beside this one, against the usual way and the floor. Needs root.
#[derive(Parser)]
#[command(after_help = EXAMPLES)]
struct Flags {
    /// Run only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Bench>,
    /// Multiplies the rounds, and the counts of volumes and mounts. The targets are for 1
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    scale: f64,
    /// Measure the life cycle through this CSI socket instead, whichever driver serves it
    #[arg(long, requires = "kubelet_dir", conflicts_with = "only")]
    socket: Option<PathBuf>,
    /// A folder beneath which that driver may mount, laid out as kubelet's is
    #[arg(long, requires = "socket")]
    kubelet_dir: Option<PathBuf>,
    /// A spare ext4 or blank volume of that driver's [default: create one, and delete it]
    #[arg(long, requires = "socket")]
    volume_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Bench {
    LifeCycle,
    FirstStage,
    AllAtOnce,
    Arrival,
    Copies,
    /// Needs 25 GiB in /var/tmp
    LiveSnapshots,
    /// Needs 45 GiB in /var/tmp
    Backup,
    Io,
    TracingCost,
    Footprint,
    Crowd,
    Growth,
    /// Runs in QEMU, and only if it is named
    Pools,
    /// Needs the Kubernetes programs, and runs only if it is named
    Controller,
}

/// How much work to do.
#[derive(Clone, Copy)]
pub struct Scale(f64);

impl Scale {
    pub fn of(self, count: usize) -> usize {
        (count as f64 * self.0).ceil() as usize
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it| (0.001..=100.0).contains(it)).ok_or("give 0.001 to 100")
}

/// A node as it is in production: it traces latency, runs the tools themselves, and has its /run.
pub fn node() -> NodeBuilder {
    Node::builder()
        .runtime_dir_in_memory()
        .set("metrics.trace_latency", true)
        .env("PATH", blockagent_tests::process::SYSTEM_PATH)
}

fn main() {
    let flags = Flags::parse();
    let (scale, mut report) = (Scale(flags.scale), Report::default());
    if let Some((socket, kubelet_dir)) = flags.socket.zip(flags.kubelet_dir) {
        life_cycle::of_another_driver(&socket, &kubelet_dir, flags.volume_id, scale, &mut report);
        return report.print();
    }
    for bench in Bench::value_variants() {
        let run = match bench {
            _ if !flags.only.is_empty() && !flags.only.contains(bench) => continue,
            Bench::Pools | Bench::Controller if flags.only.is_empty() => continue,
            Bench::Pools => pools::run,
            Bench::Controller => controller::run,
            Bench::LifeCycle => life_cycle::run,
            Bench::FirstStage => staging::first_stage,
            Bench::AllAtOnce => staging::all_at_once,
            Bench::Arrival => staging::arrival,
            Bench::Copies => copies::run,
            Bench::LiveSnapshots => live_snapshots::run,
            Bench::Crowd => crowd::run,
            Bench::Backup => backup::run,
            Bench::Io => io::run,
            Bench::TracingCost => tracing_cost::run,
            Bench::Footprint => footprint::run,
            Bench::Growth => growth::run,
        };
        eprintln!("measuring {}", bench.to_possible_value().expect("none is hidden").get_name());
        run(scale, &mut report);
    }
    report.print();
}
