//! The latency histograms count each request to a volume once, and nothing else.

use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{array, thread};

use blockagent_tests::process::{Output, command};
use blockagent_tests::*;

const COUNT: &str = "blockagent_device_io_latency_seconds_count";
const SUM: &str = "blockagent_device_io_latency_seconds_sum";
const ERRORS: &str = "blockagent_device_io_errors_total";
const ACTIVE: &str = "blockagent_latency_tracing_active";

#[track_caller]
fn value(node: &Node, name: &str, volume: &Volume, op: &str) -> f64 {
    kernel::settle();
    let metrics = node.metrics();
    let found = metrics.value(name, &[("volume_id", &volume.id), ("op", op)]);
    found.unwrap_or_else(|| panic!("no {name} for {}:\n{}", volume.id, metrics.0))
}

/// Some sandboxes' kernels run no eBPF program for a completion that interrupts a thread of init. So
/// `work` is repeated while a count rises by less than it should. All must be right in one try, and
/// none may ever be too high. The guest's tests, on a stock kernel, have no second try.
#[track_caller]
fn assert_rises<const N: usize>(
    counts: impl Fn() -> [f64; N],
    by: [RangeInclusive<u32>; N],
    work: impl Fn(),
) {
    let mut rises = Vec::new();
    for _ in 0..20 {
        let before = counts();
        work();
        let after = counts();
        let rise: [f64; N] = array::from_fn(|index| after[index] - before[index]);
        rises.push(rise);
        let each = || rise.iter().zip(&by);
        let is_possible = each().all(|(rise, by)| (0.0..=f64::from(*by.end())).contains(rise));
        assert!(is_possible, "the counts rose by {rise:?}, and not by {by:?}");
        if each().all(|(&rise, by)| rise >= f64::from(*by.start())) {
            return;
        }
    }
    panic!("the counts rose by {rises:?}, and never by {by:?}");
}

fn exactly<const N: usize>(counts: [u32; N]) -> [RangeInclusive<u32>; N] {
    counts.map(|count| count..=count)
}

fn dd(path: &Path, side: &str, options: &str) -> Output {
    let mut dd = command("dd");
    Output::of(dd.arg(format!("{side}={}", path.display())).args(options.split(' ')))
}

/// Reads that many blocks, each with a request of its own.
#[track_caller]
pub fn read_directly(path: &Path, blocks: u32) {
    dd(path, "if", &format!("of=/dev/null iflag=direct bs=4k count={blocks}")).success();
}

/// A published pool volume with 4 MiB of data.
pub fn filled(node: &Node, name: &str, access: Access) -> Volume {
    let volume = node.local().create(name, access.small_size(), access).unwrap();
    volume.bring_up();
    volume.write(&data::noise(1, 4 * MIB));
    volume
}

/// Runs `watch` while a pod keeps reading the volume.
pub fn while_reading<T>(volume: &Volume, watch: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        // However `watch` ends, dropping the sender stops the pod.
        let (_running, stop) = mpsc::channel::<()>();
        scope.spawn(move || {
            while stop.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                read_directly(&volume.data_path(), 100);
            }
        });
        watch()
    })
}

fn raw_disk(node: &Node, id: &str, disk: &Disk) -> Volume {
    kernel::settle();
    node.link(id, disk);
    let volume = node.disks().volume(id, Access::Block);
    volume.bring_up();
    volume
}

cases!(n_direct_reads_raise_the_read_count_by_n_and_no_other_volumes:
    raw = Access::Block,
    ext4 = Access::EXT4,
    xfs = Access::XFS,
);
fn n_direct_reads_raise_the_read_count_by_n_and_no_other_volumes(access: Access) {
    let node = Node::start();
    let (busy, quiet) = (filled(&node, "busy", access), filled(&node, "quiet", Access::Block));
    let stranger = Disk::new(&node.scratch, 8 * MIB);
    let reads = || [&busy, &quiet].map(|volume| value(&node, COUNT, volume, "read"));
    let sum_before = value(&node, SUM, &busy, "read");

    assert_rises(reads, exactly([1000, 0]), || {
        read_directly(&busy.data_path(), 1000);
        read_directly(&stranger.device, 100);
    });

    assert!(value(&node, SUM, &busy, "read") > sum_before);
    assert_eq!(value(&node, ERRORS, &busy, "read"), 0.0);
    assert_eq!(node.metrics().value(ACTIVE, &[]), Some(1.0));
}

#[test]
fn the_sum_is_true_to_the_buckets_and_to_the_kernels_own_time() {
    let node = Node::start();
    let volume = raw_disk(&node, "data", &Disk::new(&node.scratch, 64 * MIB));
    read_directly(&volume.target, 16_000);

    let (metrics, labels) = (node.metrics(), [("volume_id", "data"), ("op", "read")]);
    let (mut least, mut most, mut below, mut counted) = (0.0, 0.0, 0.0, 0.0);
    let mut bounds = Vec::new();
    for line in metrics.lines("blockagent_device_io_latency_seconds_bucket", &labels) {
        let (bound, total) = line.split_once("le=\"").unwrap().1.split_once("\"} ").unwrap();
        let (bound, total): (f64, f64) = (bound.parse().unwrap(), total.parse().unwrap());
        least += (total - counted) * below;
        most += (total - counted) * bound.min(1e6);
        (below, counted) = (bound, total);
        bounds.push(bound);
    }
    assert_eq!(bounds[0], 16e-6);
    assert!(bounds.ends_with(&[33.554432, f64::INFINITY]), "{bounds:?}");
    let sum = metrics.value(SUM, &labels).unwrap();
    assert!(least < sum && sum <= most, "{least} < {sum} <= {most}");
    // The kernel times the same span, but reads the clock a moment later and rounds.
    let kernels = metrics.value("blockagent_device_time_seconds_total", &labels).unwrap();
    assert!(kernels / 2.0 < sum && sum < kernels * 2.0, "{sum} against {kernels}");
}

#[test]
fn writes_flushes_and_discards_each_count_once() {
    let node = Node::start();
    let volume = raw_disk(&node, "data", &Disk::new(&node.scratch, 8 * MIB));
    let counts = || ["write", "flush", "discard"].map(|op| value(&node, COUNT, &volume, op));
    let write = |options| {
        dd(&volume.target, "of", &format!("if=/dev/zero bs=4k {options}")).success();
    };

    assert_eq!(counts(), [0.0; 3]);
    assert_rises(counts, exactly([30, 0, 0]), || write("count=30 oflag=direct"));
    assert_rises(counts, exactly([0, 1, 0]), || write("count=0 conv=fsync"));
    // A loop device has no FUA, so the kernel follows each of these with a flush and ends it again.
    assert_rises(counts, [5..=5, 5..=10, 0..=0], || write("count=5 oflag=direct,dsync"));
    let discards = || [value(&node, COUNT, &volume, "discard")];
    assert_rises(discards, exactly([1]), || drop(run("blkdiscard --length 1M", &volume.target)));
}

#[test]
fn a_request_that_ends_in_parts_and_is_requeued_counts_once_and_so_does_its_error() {
    let node = Node::start();
    let disk = Disk::with_options(&node.scratch, 8 * MIB, "--direct-io=on");
    assert_eq!(kernel::attribute(&disk.device, "loop/dio").unwrap(), "1");
    let volume = raw_disk(&node, "data", &disk);

    // The loop driver completes the part that the file has and requeues the rest, which then fails.
    File::options().write(true).open(&disk.image).unwrap().set_len(32 * KIB).unwrap();
    let counts = || [COUNT, ERRORS].map(|name| value(&node, name, &volume, "read"));
    assert_rises(counts, exactly([1, 1]), || {
        dd(&volume.target, "if", "of=/dev/null iflag=direct bs=64k count=1").failure(&["error"]);
    });
}

#[test]
fn a_partition_counts_its_own_requests_and_not_its_neighbours() {
    let node = Node::start();
    let disk = Disk::with_options(&node.scratch, 32 * MIB, "--partscan");
    for number in 1..=3 {
        let place = [number, number * 8192, 8192].map(|it: u32| it.to_string());
        Output::of(command("addpart").arg(&disk.device).args(place)).success();
    }
    kernel::settle();
    node.link("data", &disk);
    let shim = node.shim("--backend ebs");
    let volume = shim.volume("data", Access::Block).with_context("partition", "2");
    volume.bring_up();

    // The whole of each, so that the first and last sectors are among them.
    for neighbour in ["p1", "p3"] {
        read_directly(Path::new(&format!("{}{neighbour}", disk.device.display())), 1024);
    }
    let reads = || [value(&node, COUNT, &volume, "read")];
    assert_eq!(reads(), [0.0]);
    assert_rises(reads, exactly([1024]), || read_directly(&volume.target, 1024));
}

#[test]
fn a_volumes_series_end_when_it_leaves_and_the_next_on_its_device_starts_from_zero() {
    let node = Node::start();
    let disk = Disk::new(&node.scratch, 8 * MIB);
    let first = raw_disk(&node, "first", &disk);
    read_directly(&first.target, 50);
    first.tear_down();
    node.unlink("first");
    assert!(!node.metrics().0.contains("volume_id="), "{}", node.metrics().0);

    read_directly(&disk.device, 50);
    let second = raw_disk(&node, "second", &disk);
    let counts = || {
        [COUNT, "blockagent_device_operations_total"].map(|it| value(&node, it, &second, "read"))
    };
    let [traced, of_the_stage] = counts();
    assert_eq!(traced, 0.0);
    assert!(of_the_stage < 50.0, "{of_the_stage} reads were inherited");
    assert_rises(counts, exactly([7, 7]), || read_directly(&second.target, 7));
    // A further publish saves the volume's record again, which must not start the count again.
    let before = counts();
    second.for_pod("other").publish().unwrap();
    assert_eq!(counts(), before);
}

#[test]
fn tracing_resumes_after_a_restart_and_can_be_turned_off() {
    let node = Node::start();
    let volume = filled(&node, "data", Access::Block);
    node.restart_agent();
    let reads = || [value(&node, COUNT, &volume, "read")];
    assert_eq!(reads(), [0.0]);
    assert_rises(reads, exactly([20]), || read_directly(&volume.target, 20));

    node.set("metrics.trace_latency", false);
    node.restart_agent();
    assert_untraced(&node, &volume, &["turned off"]);
}

#[test]
fn where_bpf_is_refused_the_agent_says_why_once_and_serves_the_rest() {
    let node = Node::builder().stopped();
    let agent = node.agent_command();
    let mut strace = command("strace");
    strace.args("-D -f -o /dev/null --seccomp-bpf -e trace=bpf".split(' '));
    strace.args(["-e", "inject=bpf:error=EPERM"]).arg(agent.get_program()).args(agent.get_args());
    let mut agent = process::Daemon::start(&mut strace, &node.scratch.join("agent.log"));
    agent.wait_until("the agent to be ready", || node.agent_log().contains(" ready "));

    let volume = filled(&node, "data", Access::Block);
    assert_untraced(&node, &volume, &["refused", "not permitted", "bpf system call"]);
    assert_eq!(node.agent_log().matches("no latency histograms").count(), 1);
}

#[test]
fn a_disk_whose_statistics_are_off_has_no_histogram_rather_than_a_false_one() {
    let node = Node::start();
    let disk = Disk::new(&node.scratch, 8 * MIB);
    let switch = kernel::sysfs(&disk.device).join("queue/iostats");
    node.link("data", &disk);
    fs::write(&switch, "0").unwrap();
    let staged = node.disks().volume("data", Access::Block).stage();
    // The setting would outlive the disk.
    fs::write(&switch, "1").unwrap();
    staged.unwrap();
    assert_eq!(node.metrics().value(COUNT, &[]), None);
    assert_mentions(&node.agent_log(), &["no latency histograms", "iostats"]);
}

#[track_caller]
fn assert_untraced(node: &Node, volume: &Volume, doctors_words: &[&str]) {
    let metrics = node.metrics();
    assert_eq!([ACTIVE, COUNT].map(|name| metrics.value(name, &[])), [Some(0.0), None]);
    assert!(value(node, "blockagent_device_operations_total", volume, "write") > 0.0);
    assert_mentions(&node.blockctl(&["doctor"]).success(), doctors_words);
}
