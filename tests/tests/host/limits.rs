//! How much of the agent a caller with the shim's uid can take up. At each limit the next request is
//! refused while the others still wait, and root is still served.

mod connections;

use std::fs;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use blockagent_tests::*;
use rustix::mount::mount_bind;

use crate::boundary::{as_uid, stage, stage_request, unpublish};

const MAX_CALLS: usize = 1024;

fn list(node: &Node, uid: u32) -> Result<api::ListDevicesResponse, Status> {
    as_uid(uid, || node.api.agent(api::ListDevicesRequest {}, AgentClient::list_devices))
}

/// Leaves a stage running, with no call waiting for it, until mkfs is released.
fn start_a_long_stage(node: &Node, id: &str) {
    let request = stage_request(id, &node.kubelet_dir.join("pods").join(id), &[]);
    wait_until("the stage to start", || {
        stage(&node.api.with_deadline(Duration::from_millis(100)), request.clone()).unwrap_err();
        node.status().operations.iter().any(|operation| operation.id == id)
    });
}

fn node_with_mkfs_held(volumes: usize) -> (Node, Vec<String>) {
    let node = Node::start();
    node.tools.hold("mkfs.ext4");
    let create = |index| {
        let request = api::CreateVolumeRequest { name: format!("{index}"), ..Default::default() };
        node.api.agent(request, AgentClient::create_volume).unwrap().volume.unwrap().id
    };
    let ids: Vec<_> = (0..volumes).map(create).collect();
    ids.iter().for_each(|id| start_a_long_stage(&node, id));
    (node, ids)
}

#[test]
fn a_request_of_over_64_kib_is_refused() {
    let node = Node::start();
    let send = |kib: usize| unpublish(&node.api, "disk", "/a".repeat(kib << 9).as_ref());
    send(63).refused(Code::InvalidArgument, &["too long"]);
    send(64).refused(Code::OutOfRange, &["65536"]);
}

#[test]
fn calls_under_way_are_limited_and_work_that_outlives_its_call_counts() {
    let (node, _) = node_with_mkfs_held(1);
    let fill = async |client: &mut AgentClient, _| {
        let mut watches = Vec::new();
        let refusal = loop {
            match client.watch_devices(api::WatchDevicesRequest {}).await {
                Ok(watch) if watches.len() < MAX_CALLS => watches.push(watch),
                other => break other,
            }
        };
        assert_eq!(watches.len(), MAX_CALLS - 1);
        refusal
    };
    as_uid(SHIM_UID, || node.api.agent((), fill)).refused(Code::Unavailable, &["1024 calls"]);
    node.tools.release("mkfs.ext4");
    wait_until("the stage to end", || node.status().operations.is_empty());
    wait_until("the shim to be served", || list(&node, SHIM_UID).is_ok());
}

#[test]
fn calls_that_wait_for_disks_are_limited_and_leave_root_served() {
    let node = Node::start();
    let place = node.kubelet_dir.join("pods/place");
    let ((refused, refusal), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let fill = async move |client: &mut AgentClient, _| {
        let mut calls = tokio::task::JoinSet::new();
        for index in 0..=MAX_CALLS {
            let request = stage_request(&format!("absent-{index}"), &place, &[]);
            let mut client = client.clone();
            calls.spawn(async move { client.stage_volume(request).await });
        }
        refused.send(calls.join_next().await.unwrap().unwrap()).unwrap();
        released.recv().ok();
        Ok(tonic::Response::new(()))
    };
    thread::scope(|scope| {
        let (node, _release) = (&node, release);
        scope.spawn(move || as_uid(SHIM_UID, || node.api.agent((), fill)));
        refusal.recv().unwrap().refused(Code::Unavailable, &["1024 calls"]);
        list(node, SHIM_UID).refused(Code::Unavailable, &["1024 calls"]);
        wait_until("no work to be running", || node.status().operations.is_empty());
        node.blockctl(&["create", "roots", "--size", "32M"]).success();
    });
    wait_until("the shim to be served", || list(&node, SHIM_UID).is_ok());
}

#[test]
fn the_ninth_call_to_wait_for_a_volume_is_aborted() {
    let (node, ids) = node_with_mkfs_held(1);
    let (answer, answers) = mpsc::channel();
    thread::scope(|scope| {
        for index in 0..9 {
            let (node, id, answer) = (&node, &ids[0], answer.clone());
            let target = node.kubelet_dir.join(format!("pods/{index}"));
            scope.spawn(move || answer.send(unpublish(&node.api, id, &target)));
        }
        let first = answers.recv().unwrap();
        node.tools.release("mkfs.ext4");
        first.refused(Code::Aborted, &["pending", "stage"]);
    });
    assert_eq!(answers.try_iter().filter(Result::is_ok).count(), 8);
}

#[test]
fn at_most_16_tools_run_at_once() {
    let (node, _) = node_with_mkfs_held(18);
    wait_until("the tools to start", || node.tools.count("mkfs") >= 16);
    assert_eq!((node.status().operations.len(), node.tools.count("mkfs")), (18, 16));
    node.tools.release("mkfs.ext4");
    wait_until("the stages to end", || node.status().operations.is_empty());
    assert_eq!(node.mounts().len(), 18);
}

#[test]
fn a_volume_has_at_most_1024_targets() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    volume.stage().unwrap();
    // Binding them here, for the next agent to adopt, is much quicker than publishing each.
    node.stop_agent();
    fs::remove_dir_all(&node.runtime_dir).unwrap();
    for index in 1..1024 {
        mount_bind(&volume.staging, node.scratch.dir(&format!("kubelet/pods/{index}"))).unwrap();
    }
    node.start_agent();
    retry(|| volume.publish()).unwrap();
    let extra = volume.for_pod("extra");
    extra.publish().refused(Code::ResourceExhausted, &["1024 targets"]);
    volume.unpublish().unwrap();
    extra.publish().unwrap();
}

#[test]
fn the_pool_has_at_most_10000_volumes_and_snapshots() {
    let node = Node::builder().pool(Pool::Ext4, 2 * GIB).start();
    let create = |name| retry(|| node.local().create(name, MIB, Access::Block));
    let first = create("first").unwrap();
    node.stop_agent();
    for index in 2..10_000 {
        let folder = node.pool_dir.join(format!("pool-{index:020}"));
        fs::create_dir(&folder).unwrap();
        for name in ["image", "record.json"] {
            fs::hard_link(node.pool_dir.join(&first.id).join(name), folder.join(name)).unwrap();
        }
    }
    node.start_agent();
    let last = create("last").unwrap();
    create("extra").refused(Code::ResourceExhausted, &["10000"]);
    last.snapshot("extra").refused(Code::ResourceExhausted, &["10000"]);
    last.delete().unwrap();
    create("extra").unwrap();
}
