//! Memory, descriptors and threads of the agent and the shim together.

use std::time::Duration;
use std::{fs, thread};

use blockagent_tests::{Access, MIB, Metrics, Node};

use crate::Scale;
use crate::life_cycle::cycle;
use crate::report::Report;
use crate::report::Target::AtMost;

struct Footprint {
    mebibytes: f64,
    descriptors: f64,
    threads: f64,
}

pub fn run(scale: Scale, report: &mut Report) {
    let node = crate::node().start();
    let peak = process_status(node.agent_pid(), "VmHWM:") / 1024.0;
    report.figure("The agent's peak memory at start-up", peak, AtMost(20.0, " MiB"));
    node.local().probe().expect("the shim answers");
    report.figure("Resident memory, idle", measure(&node, scale).mebibytes, AtMost(20.0, " MiB"));

    let create = |index| {
        node.local()
            .create(&format!("volume-{index}"), 32 * MIB, Access::EXT4)
            .expect("the pool has room")
    };
    let volumes: Vec<_> = (0..scale.of(128)).map(create).collect();
    volumes.iter().for_each(|volume| volume.bring_up());
    (0..scale.of(100)).for_each(|_| drop(Metrics::scrape(node.metrics_address())));
    let count = volumes.len();
    report.figure(
        &format!("Resident memory, {count} volumes"),
        measure(&node, scale).mebibytes,
        AtMost(40.0, " MiB"),
    );
    volumes.iter().for_each(|volume| volume.tear_down());

    let [before, after] = [1000, 10_000].map(|cycles| {
        (0..scale.of(cycles)).for_each(|_| cycle(&volumes[0]));
        measure(&node, scale)
    });
    let what = format!("Growth over {} life cycles", scale.of(10_000));
    report.figure(
        &format!("{what}: memory"),
        after.mebibytes - before.mebibytes,
        AtMost(0.5, " MiB"),
    );
    report.figure(
        &format!("{what}: descriptors"),
        after.descriptors - before.descriptors,
        AtMost(0.0, ""),
    );
    report.figure(&format!("{what}: threads"), after.threads - before.threads, AtMost(0.0, ""));
}

fn measure(node: &Node, scale: Scale) -> Footprint {
    // Idle worker threads end after 10 s.
    thread::sleep(Duration::from_millis(scale.of(11_000).min(11_000) as u64));
    let pids = [node.agent_pid(), node.local().process.pid()];
    let status = |key| pids.map(|pid| process_status(pid, key)).iter().sum::<f64>();
    let descriptors = pids
        .map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).expect("it has descriptors").count());
    Footprint {
        mebibytes: status("VmRSS:") / 1024.0,
        descriptors: descriptors.iter().sum::<usize>() as f64,
        threads: status("Threads:"),
    }
}

/// The number after `key` in the process's `/proc` status. Memory is in KiB.
pub fn process_status(pid: u32, key: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process is running");
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    line.and_then(|it| it.split_whitespace().next()?.parse().ok()).expect("its status has the key")
}
