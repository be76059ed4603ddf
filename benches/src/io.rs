//! I/O on a raw pool volume, by fio, with and without the latency tracing.

use std::path::Path;

use blockagent_tests::process::try_run;
use blockagent_tests::{Access, Disk, MIB, data};

use crate::Scale;
use crate::report::Report;
use crate::report::Target::{self, AtLeast};
use crate::samples::{Estimate, Samples};

pub const WORKLOADS: [(&str, &str); 4] = [
    ("4 KiB random reads", "--rw=randread --bs=4k --iodepth=32"),
    ("4 KiB random writes", "--rw=randwrite --bs=4k --iodepth=32"),
    ("1 MiB sequential reads", "--rw=read --bs=1m --iodepth=4"),
    ("1 MiB sequential writes", "--rw=write --bs=1m --iodepth=4"),
];

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Traced,
    Untraced,
    Losetup,
    BackingFile,
}

const SETUPS: [Setup; 4] = [Setup::Traced, Setup::Untraced, Setup::Losetup, Setup::BackingFile];

pub fn run(scale: Scale, report: &mut Report) {
    let size = scale.of(256).max(16) as u64 * MIB;
    let node = crate::node().start();
    let volume = node.local().create("raw", size, Access::Block).expect("the pool has room");
    let image = node.image(&volume.id);
    data::write_at(&image, 0, &data::noise(1, size));
    let (rounds, milliseconds) = (scale.of(32), scale.of(250));

    // All work on the very same blocks. The tracing program runs for every device's requests, so
    // the others are measured while no agent has it loaded.
    let mut results = WORKLOADS.map(|_| SETUPS.map(|_| Samples::default()));
    for round in 0..rounds {
        // A Williams square: each setup has each place, and follows each other one, equally often.
        for setup in [0, 1, 3, 2].map(|turn| SETUPS[(round + turn) % SETUPS.len()]) {
            let mut measure = |path: &Path| {
                for ((_, load), samples) in WORKLOADS.iter().zip(&mut results) {
                    samples[setup as usize].add(fio(path, load, milliseconds));
                }
            };
            node.set("metrics.trace_latency", setup == Setup::Traced);
            node.restart_agent();
            match setup {
                Setup::Traced | Setup::Untraced => {
                    blockagent_tests::retry(|| volume.stage()).expect("it is staged");
                    volume.publish().expect("it is published");
                    measure(&volume.target);
                    volume.tear_down();
                }
                Setup::Losetup => {
                    let disk = Disk::attach(&image, "--direct-io=on");
                    measure(&disk.device);
                    disk.detach();
                }
                Setup::BackingFile => measure(&image),
            }
        }
    }

    for ((name, load), [traced, untraced, by_hand, file]) in WORKLOADS.iter().zip(&results) {
        report.figure(name, traced.median(), Target::None(" IOPS"));
        let what = format!("{name}: against losetup by hand");
        report.ratio(&what, traced, by_hand, AtLeast(1.0, "×"));
        let what = format!("{name}: against the backing file");
        report.ratio(&what, traced, file, Target::None("×"));
        if load.contains("4k") {
            let Estimate { median, low, high } = traced.paired_with(untraced);
            let [median, low, high] = [median, high, low].map(|kept| 100.0 * (1.0 - kept));
            let what = format!("{name}: IOPS lost to tracing");
            report.estimate(&what, Estimate { median, low, high }, Target::None("%"));
        }
    }
}

/// Returns the IOPS.
pub fn fio(path: &Path, load: &str, milliseconds: usize) -> f64 {
    let fixed = "fio --name=bench --direct=1 --ioengine=libaio --time_based --output-format=json";
    let results =
        try_run(&format!("{fixed} {load} --runtime={milliseconds}ms --filename"), path).json();
    let iops =
        |direction: &str| results["jobs"][0][direction]["iops"].as_f64().expect("fio gives IOPS");
    iops("read") + iops("write")
}
