//! The share of the processors' time that the eBPF programs take under 4 KiB I/O on a pool volume, by
//! the kernel's own accounting. fio's rates are too noisy to show a few percent.

use std::fs;

use aya::sys::{Stats, enable_stats};
use blockagent_tests::{Access, MIB, Node, data};

use crate::Scale;
use crate::io::{WORKLOADS, fio};
use crate::report::Report;
use crate::report::Target::{self, AtMost};
use crate::samples::Samples;

pub fn run(scale: Scale, report: &mut Report) {
    let (node, size) = (crate::node().start(), scale.of(256).max(16) as u64 * MIB);
    let volume = node.local().create("raw", size, Access::Block).expect("the pool has room");
    data::write_at(&node.image(&volume.id), 0, &data::noise(1, size));
    volume.bring_up();
    let _accounting = enable_stats(Stats::RunTime).expect("the kernel times eBPF programs");

    for (name, load) in &WORKLOADS[..2] {
        let (mut shares, mut per_request) = (Samples::default(), Samples::default());
        for _ in 0..scale.of(7) {
            let (before, milliseconds) = ([traced_seconds(&node), busy_seconds()], scale.of(3000));
            let requests = fio(&volume.target, load, milliseconds) * milliseconds as f64 / 1000.0;
            let (traced, busy) = (traced_seconds(&node) - before[0], busy_seconds() - before[1]);
            shares.add(100.0 * traced / busy);
            per_request.add(1e6 * traced / requests);
        }
        let what = format!("{name}: processor time in tracing");
        report.estimate(&what, shares.estimate(), AtMost(2.0, "%"));
        report.estimate(&format!("{what}, for each"), per_request.estimate(), Target::None(" µs"));
    }
    volume.tear_down();
}

/// What the agent's programs have taken so far.
fn traced_seconds(node: &Node) -> f64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", node.agent_pid()));
    let descriptors = descriptors.expect("the agent is running").flatten();
    let text: String = descriptors.flat_map(|it| fs::read_to_string(it.path())).collect();
    let times = text.lines().filter_map(|line| line.strip_prefix("run_time_ns:"));
    times.map(|it| it.trim().parse::<f64>().expect("it is a number") / 1e9).sum()
}

/// What all the processors have spent on anything so far.
fn busy_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/stat").expect("it is readable");
    let ticks =
        Vec::from_iter(stat.split_whitespace().skip(1).map_while(|it| it.parse::<f64>().ok()));
    // User, nice, system, interrupts and soft interrupts.
    [0, 1, 2, 5, 6].map(|field| ticks[field]).iter().sum::<f64>()
        / rustix::param::clock_ticks_per_second() as f64
}
