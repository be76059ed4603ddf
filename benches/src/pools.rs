//! 4 KiB I/O on each type of pool that has disks, by fio in the guest, which has device-mapper.

use std::fs;
use std::path::Path;

use blockagent_tests::guest::{Guest, Machine, PoolLab};
use blockagent_tests::{Access, MIB, Scratch, Source, run as run_on_host, wait_for};

use crate::Scale;
use crate::report::Report;
use crate::report::Target::{self, AtLeast};
use crate::samples::Samples;

const WORKLOADS: [(&str, &str); 3] = [
    ("4 KiB random reads, depth 32", "--rw=randread --iodepth=32"),
    ("4 KiB random writes, depth 32", "--rw=randwrite --iodepth=32"),
    ("4 KiB random reads, depth 1", "--rw=randread --iodepth=1"),
];
const SIZE: u64 = 64 * MIB;
/// The two that are compared most closely take this many turns in each round. Short turns keep a
/// change in the host's speed from falling on only one of them.
const CLOSE_TURNS: usize = 12;

pub fn run(scale: Scale, report: &mut Report) {
    let scratch = Scratch::create();
    let guest =
        Guest::boot(Machine { extra: Some(fio_and_its_libraries(&scratch)), ..Machine::default() });
    guest.install();
    let lab = PoolLab::new(&guest);
    let [lvm, images, bare] = [(); 3].map(|()| lab.add(lab.nvme(512 * MIB)));
    lab.configure(
        &(PoolLab::table("lvm", "lvm", &[&lvm]) + &PoolLab::table("images", "images", &[&images])),
    );
    let volumes = ["lvm", "images"].map(|pool| {
        lab.ready(pool, 1);
        let volume =
            lab.create_in(pool, Source::Empty, pool, SIZE, Access::Block).expect("there is room");
        volume.bring_up();
        volume
    });
    let group = lab.status("lvm").volume_group;
    lab.run(format!("lvcreate -L {SIZE}b -n by_hand {group}"));
    let [ours, image] = volumes.each_ref().map(|it| it.target.display().to_string());
    let (by_hand, bare) = (format!("/dev/{group}/by_hand"), lab.device(&bare));
    for path in [&ours, &image, &by_hand, &bare] {
        lab.run(format!(
            "dd if=/dev/urandom of={path} bs=1M count=64 iflag=fullblock oflag=direct"
        ));
    }
    // With two, the emulator's threads outnumber a small host's cores, and a loop device's worker
    // has a processor that the others leave idle.
    lab.run("echo 0 >/sys/devices/system/cpu/cpu1/online");
    let traced = || {
        let count = |op| {
            let labels = [("volume_id", volumes[0].id.as_str()), ("op", op)];
            lab.metrics().value("blockagent_device_io_latency_seconds_count", &labels)
        };
        Some(count("read")? + count("write")?)
    };

    for (name, load) in WORKLOADS {
        let [mut close_ours, mut close_by_hand] = [(); 2].map(|()| Samples::default());
        let [mut of_ours, mut of_image, mut untraced, mut of_bare] =
            [(); 4].map(|()| Samples::default());
        for round in 0..scale.of(16) {
            let measure = |paths: &[&String]| fio(&lab, load, paths, round % 2 == 1);
            // The agent's start must be over, or it slows whichever comes first.
            lab.run("systemctl start blockagent");
            lab.ready("lvm", 1);
            lab.ready("images", 1);
            let traced_before = wait_for("the volume to be traced", traced);
            let rates = measure(&[&[&image][..], &[&by_hand, &ours].repeat(CLOSE_TURNS)].concat());
            assert!(traced() > Some(traced_before));
            of_image.add(rates[0]);
            for pair in rates[1..].chunks(2) {
                close_by_hand.add(pair[0]);
                close_ours.add(pair[1]);
            }
            of_ours.add(rates[rates.len() - 1]);
            // The tracing programs run for all the node's I/O while the agent does.
            lab.stop_agent();
            let rates = measure(&[&by_hand, &bare]);
            untraced.add(rates[0]);
            of_bare.add(rates[1]);
        }
        report.figure(&format!("{name}: the bare disk"), of_bare.median(), Target::None(" IOPS"));
        let rows = [
            (
                "a logical volume against one made by hand",
                &close_ours,
                &close_by_hand,
                AtLeast(0.95, "×"),
            ),
            (
                "the same, with the agent stopped for that one",
                &of_ours,
                &untraced,
                Target::None("×"),
            ),
            ("a logical volume against the bare disk", &of_ours, &of_bare, Target::None("×")),
            ("an image against the bare disk", &of_image, &of_bare, Target::None("×")),
        ];
        for (what, a, b, target) in rows {
            report.ratio(&format!("{name}: {what}"), a, b, target);
        }
    }
    lab.restart_agent();
    volumes.iter().for_each(|volume| volume.tear_down());
}

/// The guest is of this machine's Debian release, so it can run this machine's fio.
fn fio_and_its_libraries(scratch: &Scratch) -> std::path::PathBuf {
    let (dir, fio) = (scratch.dir("fio"), Path::new("/usr/bin/fio"));
    let libraries = run_on_host("ldd", fio);
    let libraries =
        libraries.split_whitespace().filter(|word| word.starts_with('/')).map(Path::new);
    for file in libraries.chain([fio]) {
        fs::copy(file, dir.join(file.file_name().expect("it is a file")))
            .expect("it can be copied");
    }
    dir
}

/// Returns the IOPS on each path. They are measured in order, or the last first.
fn fio(guest: &Guest, load: &str, paths: &[&String], is_backwards: bool) -> Vec<f64> {
    let mut jobs: Vec<_> =
        paths.iter().map(|path| format!("--name=job --stonewall --filename={path}")).collect();
    if is_backwards {
        jobs.reverse();
    }
    let lines = guest.run(format!(
        "LD_LIBRARY_PATH=/extra /extra/fio --minimal --thread --direct=1 --ioengine=libaio --bs=4k \
         --gtod_reduce=1 --time_based --ramp_time=50ms --runtime=150ms --size={SIZE} {load} {}",
        jobs.join(" ")
    ));
    let iops = |line: &str| {
        let fields: Vec<_> = line.split(';').collect();
        // Of reads, and of writes.
        [7, 48].iter().map(|&at| fields[at].parse::<f64>().expect("fio gives IOPS")).sum()
    };
    if is_backwards {
        lines.lines().rev().map(iops).collect()
    } else {
        lines.lines().map(iops).collect()
    }
}
