//! A volume's whole life over CSI, through the unprivileged shim.

use std::fmt::Debug;
use std::fs;

use blockagent_tests::csi::volume_usage::Unit;
use blockagent_tests::*;

/// Makes a call twice. The second must give the same answer and change nothing.
#[track_caller]
fn twice<T: Debug + PartialEq>(node: &Node, call: impl Fn() -> Result<T, Status>) -> T {
    let first = call().unwrap();
    assert_eq!(node.assert_unchanged_by(&call).unwrap(), first);
    first
}

/// ext3 and ext4 grow online only with CAP_SYS_RESOURCE, which not every machine's root has.
fn node_that_cannot_grow_ext_online() -> Node {
    Node::builder().without_capability("sys_resource").start()
}

fn run_life_cycle(node: &Node, volume: &Volume, grow_device: impl FnOnce(u64)) {
    let (small, large) = (volume.access.small_size(), 2 * volume.access.small_size());
    let written = data::noise(1, 2 * MIB);
    let bring_up = || {
        twice(node, || volume.stage());
        twice(node, || volume.publish());
    };
    let tear_down = || {
        twice(node, || volume.unpublish());
        twice(node, || volume.unstage());
        node.assert_released();
    };

    bring_up();
    volume.write(&written);
    check_stats(node, volume, written.len() as u64);
    assert!(volume.size_in_pod() <= small);

    grow_device(large);
    if matches!(volume.access, Access::XFS | Access::Block) {
        assert_eq!(twice(node, || volume.expand(large)), large);
        assert!(volume.size_in_pod() > small);
    } else {
        let refuse = || volume.expand(large).refused(Code::FailedPrecondition, &["SYS_RESOURCE"]);
        refuse();
        node.assert_unchanged_by(refuse);
    }
    tear_down();

    bring_up();
    volume.assert_holds(&written);
    assert!(volume.size_in_pod() > small);
    assert_eq!(node.assert_unchanged_by(|| volume.expand(large)).unwrap(), large);
    tear_down();
    assert_eq!(node.tools.count("mkfs"), usize::from(volume.access != Access::Block));
}

fn check_stats(node: &Node, volume: &Volume, written: u64) {
    volume.stats().unwrap();
    let stats = node.assert_unchanged_by(|| volume.stats()).unwrap();
    assert!(!stats.volume_condition.as_ref().unwrap().abnormal, "{stats:?}");
    let usage = |unit| stats.usage.iter().find(|usage| usage.unit() == unit);
    let bytes = usage(Unit::Bytes).unwrap();
    assert_eq!(bytes.total as u64, volume.size_in_pod());
    if let Access::Filesystem(name) = volume.access {
        assert_eq!(kernel::mount_at(&volume.target).filesystem, name);
        assert!(bytes.used as u64 >= written && bytes.used + bytes.available <= bytes.total);
        assert!(usage(Unit::Inodes).unwrap().used > 0);
    } else {
        assert_eq!((bytes.used, usage(Unit::Inodes)), (0, None));
    }
}

for_each_access!(a_pool_volume_lives_its_whole_life_with_every_call_made_twice);
fn a_pool_volume_lives_its_whole_life_with_every_call_made_twice(access: Access) {
    let node = node_that_cannot_grow_ext_online();
    let request = Csi::create_request(Source::Empty, "data", access.small_size(), access);
    let created = twice(&node, || node.local().create_with(request.clone()));
    assert_eq!(created.capacity_bytes as u64, access.small_size());
    let volume = node.local().volume(&created.volume_id, access);

    run_life_cycle(&node, &volume, |size| {
        let grown = twice(&node, || volume.controller_expand(size));
        assert_eq!(grown.capacity_bytes as u64, size);
        assert_eq!(grown.node_expansion_required, access != Access::Block);
    });
    twice(&node, || volume.delete());
    node.assert_clean();
}

for_each_access!(a_linked_disk_lives_its_whole_life_with_every_call_made_twice);
fn a_linked_disk_lives_its_whole_life_with_every_call_made_twice(access: Access) {
    let node = node_that_cannot_grow_ext_online();
    let disk = node.disk("data", access.small_size());
    run_life_cycle(&node, &node.disks().volume("data", access), |size| disk.grow(size));
    node.assert_clean();
}

#[test]
fn the_shim_runs_with_no_root_and_no_capabilities() {
    let node = Node::start();
    assert_eq!(node.local().probe().unwrap().ready, Some(true));
    let status = fs::read_to_string(format!("/proc/{}/status", node.local().process.pid()));
    let facts = [&format!("Uid:\t{SHIM_UID}\t{SHIM_UID}"), "CapEff:\t0000000000000000"];
    assert_mentions(&status.unwrap(), &facts);
}

for_each_access!(a_clean_volume_is_staged_published_and_torn_down_with_no_process);
fn a_clean_volume_is_staged_published_and_torn_down_with_no_process(access: Access) {
    let node = Node::start();
    node.disk("disk", access.small_size());
    let pooled = node.local().create("pooled", access.small_size(), access).unwrap();
    let volumes = [pooled, node.disks().volume("disk", access)];
    let cycle = || {
        for volume in &volumes {
            volume.bring_up();
            volume.stats().unwrap();
            volume.tear_down();
        }
    };
    cycle();

    let trace = node.trace_agent("-e trace=%process,umount2");
    cycle();
    let calls = trace.finish();
    assert!(calls.contains("umount2("), "strace missed the work:\n{calls}");
    let starts_a_process = |call: &&str| {
        let is = |names: &[&str]| names.iter().any(|name| call.contains(name));
        is(&["exec", "fork"]) || (is(&["clone(", "clone3("]) && !is(&["CLONE_THREAD"]))
    };
    assert_eq!(calls.lines().find(starts_a_process), None);
}

for_each_access!(a_restart_of_the_agent_or_the_shim_disturbs_no_volume);
fn a_restart_of_the_agent_or_the_shim_disturbs_no_volume(access: Access) {
    let node = Node::start();
    let shim = node.shim("--backend local");
    let volume = shim.create("data", access.small_size(), access).unwrap();
    volume.bring_up();
    let before = (node.mounts(), node.loops());

    assert!(node.stop_agent().success());
    volume.write(b"written with no agent");
    volume.stats().refused(Code::Unavailable, &["agent.sock"]);
    node.start_agent();
    node.restart_agent();
    drop(shim);

    let volume = node.local().volume(&volume.id, access);
    node.assert_unchanged_by(|| volume.bring_up());
    assert_eq!((node.mounts(), node.loops()), before);
    volume.assert_holds(b"written with no agent");
    volume.tear_down();
    node.assert_released();
}

#[test]
fn metrics_count_a_volumes_io_and_each_operations_result() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::Block).unwrap();
    volume.bring_up();
    volume.write(&data::noise(1, 4 * MIB));
    volume.delete().refused(Code::FailedPrecondition, &[]);

    let metrics = node.metrics();
    let writes = [("volume_id", volume.id.as_str()), ("op", "write")];
    assert_eq!(metrics.value("blockagent_device_bytes_total", &writes), Some((4 * MIB) as f64));
    assert!(metrics.value("blockagent_device_operations_total", &writes).unwrap() >= 1.0);
    let stage = [("operation", "stage")];
    assert_eq!(metrics.value("blockagent_operation_duration_seconds_count", &stage), Some(1.0));
    let count = |result| metrics.value("blockagent_operations_total", &[("result", result)]);
    assert_eq!((count("ok"), count("failed_precondition")), (Some(3.0), Some(1.0)), "{metrics:?}");

    volume.tear_down();
    assert_eq!(node.metrics().value("blockagent_device_bytes_total", &writes), None);
}
