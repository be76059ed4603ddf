//! The latency histograms' buckets and sum, and the cases in which there are none.
//!
//! Exact counts are checked in the guest, since some sandboxes' kernels run no eBPF program for a
//! completion that interrupts a thread of init.

use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use blockagent_tests::process::{Output, command};
use blockagent_tests::*;

const COUNT: &str = "blockagent_device_io_latency_seconds_count";
const SUM: &str = "blockagent_device_io_latency_seconds_sum";
const ACTIVE: &str = "blockagent_latency_tracing_active";

#[track_caller]
fn value(node: &Node, name: &str, volume: &Volume, op: &str) -> f64 {
    kernel::settle();
    let metrics = node.metrics();
    let found = metrics.value(name, &[("volume_id", &volume.id), ("op", op)]);
    found.unwrap_or_else(|| panic!("no {name} for {}:\n{}", volume.id, metrics.0))
}

/// Reads that many blocks, each with a request of its own.
#[track_caller]
pub fn read_directly(path: &Path, blocks: u32) {
    let mut dd = command("dd");
    dd.arg(format!("if={}", path.display())).args(["of=/dev/null", "iflag=direct", "bs=4k"]);
    Output::of(dd.arg(format!("count={blocks}"))).success();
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
fn tracing_can_be_turned_off() {
    let node = Node::start();
    let volume = filled(&node, "data", Access::Block);
    assert_eq!(node.metrics().value(ACTIVE, &[]), Some(1.0));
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
