//! A node with 500 volumes: the agent's threads while all are staged at once, and then its scrape.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use blockagent_tests::{Access, MIB, Metrics, Node, Volume, retry, scrape_with_gzip};

use crate::Scale;
use crate::footprint::process_status;
use crate::report::Report;
use crate::report::Target::{self, AtMost};
use crate::samples::Samples;
use crate::staging::at_once;

pub fn run(scale: Scale, report: &mut Report) {
    let node = crate::node().start();
    let create = |index| node.local().create(&format!("volume-{index}"), 32 * MIB, Access::EXT4);
    let volumes = (0..scale.of(500)).map(create).collect::<Result<Vec<_>, _>>();
    let volumes = volumes.expect("the pool has room");
    let count = volumes.len();

    for state in ["blank", "formatted"] {
        at_once(&volumes, Volume::tear_down);
        node.restart_agent();
        retry(|| node.local().volumes()).expect("the shim finds the new agent");
        let threads = most_threads(&node, || at_once(&volumes, Volume::bring_up));
        let what = format!("Threads while {count} {state} volumes are staged at once");
        report.figure(&what, threads, AtMost(64.0, ""));
    }

    let (address, [mut plain, mut zipped]) = (node.metrics_address(), <[Samples; 2]>::default());
    let mut bytes = [0; 2];
    for _ in 0..scale.of(50) {
        bytes[0] = plain.time(|| Metrics::scrape(address)).0.len();
        bytes[1] = zipped.time(|| scrape_with_gzip(address)).len();
    }
    let (what, megabytes) = (format!("Scrape, {count} volumes"), bytes.map(|it| it as f64 / 1e6));
    report.timings(&what, &[("plain", &plain), ("gzip", &zipped)]);
    report.estimate(&what, plain.estimate(), AtMost(100.0, " ms"));
    report.estimate(&format!("{what}, with gzip"), zipped.estimate(), AtMost(100.0, " ms"));
    report.figure(&format!("{what}: sent"), megabytes[0], Target::None(" MB"));
    report.figure(&format!("{what}, with gzip: sent"), megabytes[1], AtMost(1.0, " MB"));
    at_once(&volumes, Volume::tear_down);
}

fn most_threads(node: &Node, work: impl FnOnce()) -> f64 {
    let (pid, is_over) = (node.agent_pid(), AtomicBool::new(false));
    thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut most = 0f64;
            loop {
                let is_last = is_over.load(Relaxed);
                most = most.max(process_status(pid, "Threads:"));
                if is_last {
                    return most;
                }
                thread::sleep(Duration::from_millis(1));
            }
        });
        work();
        is_over.store(true, Relaxed);
        watcher.join().expect("no panic")
    })
}
