//! NodeExpandVolume as kubelet calls it: with paths that have gone, and ahead of a pod's start.

use std::fs::{self, File};

use blockagent_tests::process::command;
use blockagent_tests::*;
use rustix::mount::mount_bind;

const LOWER: &str = "lower the claim's request";

fn in_use(volume: Volume) -> Volume {
    volume.bring_up();
    volume.write(b"data");
    volume
}

/// Kubelet starts a pod once its volume is published, and has grown or given this one code.
#[track_caller]
fn assert_pods_start_at_the_old_size(volume: &Volume, asked: u64, cause: &str) {
    let old_size = volume.size_in_pod();
    for _ in 0..2 {
        volume.expand(asked).refused(Code::FailedPrecondition, &[cause, LOWER]);
        volume.tear_down();
        volume.bring_up();
        volume.assert_holds(b"data");
        assert_eq!(volume.size_in_pod(), old_size);
    }
}

cases!(a_claim_raised_beyond_the_pool_keeps_its_size_and_grows_once_it_is_lowered:
    sparse = ("online", Source::Empty, Access::XFS),
    preallocated = ("online", Source::Preallocated, Access::XFS),
    raw = ("online", Source::Empty, Access::Block),
    offline = ("offline", Source::Empty, Access::XFS));
fn a_claim_raised_beyond_the_pool_keeps_its_size_and_grows_once_it_is_lowered(
    (expansion, source, access): (&str, Source, Access),
) {
    let node = Node::builder().pool(Pool::Ext4, GIB).start();
    let shim = node.shim(&format!("--backend local --node-expand-only --expansion {expansion}"));
    let volume = in_use(shim.create_from(source, "data", 400 * MIB, access).unwrap());
    assert_pods_start_at_the_old_size(&volume, 500 * GIB, "the pool has room for");

    if expansion == "offline" {
        volume.expand(600 * MIB).refused(Code::FailedPrecondition, &["stopping the workload"]);
        volume.tear_down();
        volume.bring_up();
    }
    assert_eq!(volume.expand(600 * MIB).unwrap(), 600 * MIB);
    assert!(volume.size_in_pod() > 500 * MIB);
}

#[test]
fn the_controller_and_the_agent_keep_their_codes_for_a_size_that_cannot_be_had() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).start();
    let volume = in_use(node.local().create("data", 32 * MIB, Access::Block).unwrap());
    for (size, code) in [(500 * GIB, Code::ResourceExhausted), (5 << 60, Code::OutOfRange)] {
        volume.controller_expand(size).refused(code, &["ask for less"]);
        let request = api::ExpandVolumeRequest {
            volume: Some(api::VolumeRef { id: volume.id.clone(), ..Default::default() }),
            size: Some(api::SizeRange { required_bytes: size, limit_bytes: 0 }),
            path: volume.target.to_str().unwrap().into(),
            ..Default::default()
        };
        node.api.agent(request, AgentClient::expand_volume).refused(code, &["ask for less"]);
    }
}

cases!(a_size_beyond_any_file_lets_pods_start: online = "online", offline = "offline");
fn a_size_beyond_any_file_lets_pods_start(expansion: &str) {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).set("pool.overcommit", 1e6).start();
    let shim = node.shim(&format!("--backend local --expansion {expansion}"));
    let volume = in_use(shim.create("data", 32 * MIB, Access::Block).unwrap());
    assert_pods_start_at_the_old_size(&volume, 20 << 40, "cannot hold a file of 20 TiB");
    assert_pods_start_at_the_old_size(&volume, i64::MAX as u64, "over 4 EiB");
    assert_eq!(node.inspect(&volume.id).pool.unwrap().pending_size_bytes, 0);
}

#[test]
fn a_pending_size_that_the_pool_has_since_lost_the_room_for_lets_pods_start() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).set("pool.reserve", "32M").start();
    let shim = node.shim("--backend local --node-expand-only --expansion offline");
    let volume = in_use(shim.create("data", 32 * MIB, Access::Block).unwrap());
    volume.expand(64 * MIB).refused(Code::FailedPrecondition, &["stopping the workload"]);
    node.fill_pool(16 * MIB);
    assert_pods_start_at_the_old_size(&volume, 64 * MIB, "down to its reserve");
}

#[test]
fn an_image_does_not_grow_to_a_size_whose_metadata_the_pool_has_no_room_for() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).set("pool.overcommit", 10_000).start();
    let volume = in_use(node.local().create("data", 320 * MIB, Access::XFS).unwrap());
    node.fill_pool(16 * MIB);
    assert_pods_start_at_the_old_size(&volume, 100 * GIB, "the pool has room for");
    assert_eq!(data::size(&node.image(&volume.id)), 320 * MIB);
    assert_eq!(volume.expand(GIB).unwrap(), GIB);
}

#[test]
fn a_system_call_that_keeps_failing_lets_pods_start() {
    let node = Node::start();
    let volume = in_use(node.local().create("data", 32 * MIB, Access::Block).unwrap());
    let image = node.image(&volume.id);
    let _fault = node
        .trace_agent(&format!("-P {} -e ftruncate -e inject=ftruncate:error=EIO", image.display()));
    volume.controller_expand(64 * MIB).refused(Code::Internal, &["input/output"]);
    assert_pods_start_at_the_old_size(&volume, 64 * MIB, "input/output");
}

#[test]
fn a_request_lowered_to_the_filesystems_limit_is_ok() {
    let node = Node::start();
    let disk = node.disk("data", 64 * MIB);
    disk.format("ext4");
    // With a feature that the agent does not know, its limit is its present size.
    Output::of(command("debugfs").args(["-w", "-R", "feature FEATURE_C20"]).arg(&disk.device))
        .success();
    let volume = in_use(node.disks().volume("data", Access::EXT4));
    disk.grow(GIB);
    assert_pods_start_at_the_old_size(&volume, GIB, "cannot grow beyond 64 MiB");
    volume.expand(64 * MIB).unwrap();
}

cases!(the_staging_path_stands_in_for_a_target_that_has_gone: raw = Access::Block, xfs = Access::XFS);
fn the_staging_path_stands_in_for_a_target_that_has_gone(access: Access) {
    let node = Node::start();
    let gone = in_use(node.local().create("data", 320 * MIB, access).unwrap());
    let running = gone.for_pod("second");
    running.publish().unwrap();
    gone.unpublish().unwrap();
    assert_eq!(gone.expand(GIB).unwrap(), GIB);
    assert!(running.size_in_pod() > 900 * MIB);

    let only_staging = Volume { target: gone.staging.clone(), staging: "".into(), ..gone.clone() };
    assert_eq!(only_staging.expand(GIB + MIB).unwrap(), GIB + MIB);
    let no_staging = Volume { staging: "".into(), ..gone.clone() };
    no_staging.expand(2 * GIB).refused(Code::NotFound, &["first"]);
    let relative = Volume { target: "some/path".into(), ..gone };
    relative.expand(2 * GIB).refused(Code::NotFound, &["some/path"]);
}

#[test]
fn an_ebs_alias_is_resolved_by_its_staging_path_when_its_target_has_gone() {
    let node = Node::start();
    let disk = node.disk("vol-0abc", 32 * MIB);
    let shim = node.shim("--backend ebs");
    let mut volume = shim.volume("local-ebs://dev/xvdbf", Access::Block);
    volume.publish_context.insert("volumeID".into(), "vol-0abc".into());
    volume.bring_up();
    disk.grow(64 * MIB);
    assert_eq!(volume.for_pod("gone").expand(64 * MIB).unwrap(), 64 * MIB);
}

#[test]
fn a_raw_volume_that_another_driver_published_is_found_by_its_staging_path() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::Block);
    let gone = volume.for_pod("gone");
    fs::create_dir_all(&volume.staging).unwrap();
    gone.expand(32 * MIB).refused(Code::NotFound, &["gone"]);

    fs::create_dir_all(volume.target.parent().unwrap()).unwrap();
    File::create(&volume.target).unwrap();
    mount_bind(&disk.device, &volume.target).unwrap();
    // The first call adopts it, and the second finds the record.
    for size in [64 * MIB, 96 * MIB] {
        disk.grow(size);
        assert_eq!(gone.expand(size).unwrap(), size);
    }
    volume.tear_down();
    node.assert_released();
}
