//! What is wrong with a node is named, with its fix: at start-up, by `blockctl doctor`, by CSI's
//! Probe if it is fatal, and by the call that it stops.

use std::fs;

use blockagent_tests::*;

/// What `blockctl doctor` prints, having checked whether it exits with success.
#[track_caller]
pub fn doctor(node: &Node, healthy: bool) -> String {
    let output = node.blockctl(&["doctor"]);
    assert_eq!(output.status.code(), Some(i32::from(!healthy)), "{output:#?}");
    output.stdout
}

#[track_caller]
pub fn check(node: &Node, name: &str) -> api::Check {
    let checks = node.status().checks;
    let found = checks.iter().find(|check| check.name == name).cloned();
    found.unwrap_or_else(|| panic!("no check is called {name}: {checks:#?}"))
}

for_each_pool!(a_sound_node_passes_and_its_pools_abilities_are_shown);
fn a_sound_node_passes_and_its_pools_abilities_are_shown(pool: Pool) {
    let node = Node::builder().pool(pool, GIB).start();
    let topics = ["kernel", "capability", "loop", "socket", "mount root", "direct I/O"];
    let report = doctor(&node, true);
    assert_mentions(&report, &topics);
    assert_mentions(&report, &["mkfs.ext4", "mkfs.ext3", "mkfs.xfs", "e2fsck", "resize2fs"]);
    let passed = |name| check(&node, name).severity() == api::Severity::Unspecified;
    assert_eq!((passed("pool reflink"), passed("pool direct I/O")), (pool == Pool::Xfs, true));
    assert_eq!(node.local().probe().unwrap().ready, Some(true));
}

/// A real program, marked as being for s390.
fn foreign_program() -> Vec<u8> {
    let mut program = fs::read("/bin/true").unwrap();
    program[18..20].copy_from_slice(&22u16.to_le_bytes());
    program
}

cases!(a_broken_tool_is_named_everywhere_and_nothing_is_written:
    missing = (None, "missing"),
    not_executable = (Some(0o644), "not executable"),
    wrong_architecture = (Some(0o755), "another architecture"),
);
fn a_broken_tool_is_named_everywhere_and_nothing_is_written((mode, problem): (Option<u32>, &str)) {
    let node = Node::builder().stopped();
    match mode {
        None => node.tools.remove("mkfs.xfs"),
        Some(mode) => node.tools.replace("mkfs.xfs", &foreign_program(), mode),
    }
    node.start_agent();
    let words = ["mkfs.xfs", problem, "xfsprogs"];
    assert_mentions(&node.agent_log(), &words);
    assert_mentions(&doctor(&node, false), &words);

    let disk = node.disk("data", 320 * MIB);
    let volume = node.disks().volume("data", Access::XFS);
    crate::existing_data::assert_refused(&node, &disk, &volume, &words);

    // Other filesystems still work, so it is not fatal. The repair needs no restart.
    assert_eq!(node.disks().probe().unwrap().ready, Some(true));
    node.tools.restore("mkfs.xfs");
    volume.stage().unwrap();
    doctor(&node, true);
}

#[test]
fn an_agent_that_cannot_mount_fails_the_probe() {
    let node = Node::builder().without_capability("sys_admin").start();
    assert!(!node.disks().is_ready());
    assert_mentions(&node.disks().process.log(), &["CAP_SYS_ADMIN"]);
    assert_mentions(&doctor(&node, false), &["CAP_SYS_ADMIN", "CapabilityBoundingSet"]);
    assert_mentions(&node.agent_log(), &["CAP_SYS_ADMIN"]);
}

#[test]
fn an_agent_that_cannot_grow_ext4_online_only_warns() {
    let node = Node::builder().without_capability("sys_resource").start();
    assert_eq!(check(&node, "capability CAP_SYS_RESOURCE").severity(), api::Severity::Warning);
    assert_mentions(&doctor(&node, true), &["CAP_SYS_RESOURCE"]);
    node.local().probe().unwrap();
}

#[test]
fn a_pool_that_has_gone_fails_the_local_probe_alone() {
    let node = Node::start();
    fs::remove_dir(&node.pool_dir).unwrap();
    let words = [node.pool_dir.to_str().unwrap(), "restore"];
    assert!(!node.local().is_ready());
    assert_mentions(&node.local().process.log(), &words);
    assert_mentions(&doctor(&node, false), &words);

    node.disks().probe().unwrap();
    node.disk("data", 32 * MIB);
    node.disks().volume("data", Access::EXT4).bring_up();
}

#[test]
fn a_missing_mount_root_and_a_socket_that_the_shim_cannot_reach_are_named() {
    let node = Node::start();
    let pods = node.kubelet_dir.join("pods");
    fs::remove_dir(&pods).unwrap();
    run("chmod 700", &node.runtime_dir);
    let report = node.blockctl(&["doctor"]).stdout;
    let root = format!("mount root {}", pods.display());
    for (name, path) in [(root.as_str(), &pods), ("socket", &node.runtime_dir)] {
        let failed = check(&node, name);
        assert!(failed.severity() != api::Severity::Unspecified && !failed.fix.is_empty());
        assert_mentions(&report, &[path.to_str().unwrap(), &failed.message, &failed.fix]);
    }
}

cases!(a_folder_that_takes_no_records_is_an_error_and_stops_neither_the_agent_nor_a_teardown:
    full_state_dir = ("state_dir", false), read_only_state_dir = ("state_dir", true),
    full_runtime_dir = ("runtime_dir", false));
fn a_folder_that_takes_no_records_is_an_error_and_stops_neither_the_agent_nor_a_teardown(
    (key, read_only): (&str, bool),
) {
    let node = Node::builder().stopped();
    let dir = node.scratch.dir(if key == "state_dir" { "state" } else { "run" });
    run("mount -t tmpfs -o size=1m,mode=755 tmpfs", &dir);
    node.start_agent();
    let _disk = node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::EXT4);
    volume.bring_up();
    doctor(&node, true);

    node.kill_agent();
    if read_only {
        run("mount -o remount,ro", &dir);
    } else {
        fs::remove_file(node.runtime_dir.join("private/pids")).unwrap();
        fs::write(dir.join("filler"), vec![0; MIB as usize]).unwrap_err();
    }
    node.start_agent();
    assert_eq!(check(&node, key).severity(), api::Severity::Error);
    let cause = if read_only { "read-only" } else { "full" };
    assert_mentions(&doctor(&node, false), &[dir.to_str().unwrap(), cause]);
    volume.tear_down();
    node.assert_released();
}

#[test]
fn overcommit_on_the_filesystem_of_kubelet_is_a_warning() {
    let is_warning =
        |node: Node| check(&node, "pool overcommit").severity() == api::Severity::Warning;
    assert_mentions(&doctor(&Node::start(), true), &["kubelet", "pool.overcommit = 1"]);
    assert!(is_warning(Node::start()));
    assert!(!is_warning(Node::builder().set("pool.overcommit", 1).start()));
    assert!(!is_warning(Node::builder().pool(Pool::Ext4, 64 * MIB).start()));
}

#[test]
fn subvolumes_of_one_btrfs_count_as_one_filesystem() {
    let node = Node::builder().pool(Pool::Btrfs, 256 * MIB).stopped();
    let kubelet = node.pool_dir.with_file_name("kubelet");
    [&node.pool_dir, &kubelet].iter().for_each(|it| drop(run("btrfs subvolume create", it)));
    node.set("mount_roots", vec![kubelet.to_str().unwrap()]);
    node.start_agent();
    assert_eq!(check(&node, "pool overcommit").severity(), api::Severity::Warning);
}

#[test]
fn a_state_dir_that_would_be_unmounted_with_the_pool_is_a_warning() {
    let node = Node::builder().pool(Pool::Ext4, 64 * MIB).start();
    assert!(!doctor(&node, true).contains("pool identity"));
    node.set("state_dir", node.pool_mount().to_str().unwrap());
    node.restart_agent();
    assert_eq!(check(&node, "pool identity").severity(), api::Severity::Warning);
}

#[test]
fn a_metrics_port_that_is_taken_is_named_and_stops_no_volume() {
    let node = Node::builder().stopped();
    let squatter = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    node.set("metrics.listen", squatter.local_addr().unwrap().to_string());
    node.start_agent();
    node.local().create("data", 32 * MIB, Access::EXT4).unwrap().bring_up();
    assert_mentions(&node.agent_log(), &["cannot serve metrics", "metrics.listen"]);
    drop(squatter);
    assert_eq!(node.metrics().value("blockagent_pool_volumes", &[]), Some(1.0));
}
