//! What a caller with the shim's uid can and cannot do. These tests call the agent directly, so
//! that the shim's own checks do not stand in for the agent's.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread;
use std::time::Duration;

use blockagent_tests::api::{
    DeleteVolumeRequest, FilesystemAccess, ForgetVolumeRequest, GetMetricsRequest,
    ListVolumesRequest, StageVolumeRequest, UnpublishVolumeRequest, UnstageVolumeRequest,
    VolumeRef, WatchDevicesRequest, WipeVolumeRequest, access,
};
use blockagent_tests::*;
use rustix::mount::{MountFlags, mount, mount_bind};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::http2::Connection;

pub const OTHER_UID: u32 = SHIM_UID + 1;

/// Runs `action` on a thread that has given up root for `uid`.
pub fn as_uid<T: Send>(uid: u32, action: impl FnOnce() -> T + Send) -> T {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(uid));
    let action = || {
        set_thread_groups(&[]).unwrap();
        set_thread_res_gid(gid, gid, gid).unwrap();
        set_thread_res_uid(uid, uid, uid).unwrap();
        action()
    };
    thread::scope(|scope| scope.spawn(action).join().unwrap())
}

pub fn reference(id: &str) -> Option<VolumeRef> {
    Some(VolumeRef { id: id.into(), ..Default::default() })
}

pub fn stage_request(id: &str, path: &Path, options: &[&str]) -> StageVolumeRequest {
    let mount_options = options.iter().map(|&option| option.into()).collect();
    let filesystem = FilesystemAccess { mount_options, ..Default::default() };
    StageVolumeRequest {
        volume: reference(id),
        staging_path: path.to_str().unwrap().into(),
        access: Some(api::Access { r#type: Some(access::Type::Filesystem(filesystem)) }),
        ..Default::default()
    }
}

pub fn stage(agent: &Socket, request: StageVolumeRequest) -> Result<(), Status> {
    as_uid(SHIM_UID, || agent.agent(request, AgentClient::stage_volume).map(drop))
}

pub fn unpublish(agent: &Socket, id: &str, path: &Path) -> Result<(), Status> {
    let target_path = path.to_str().unwrap().into();
    let request = UnpublishVolumeRequest { volume: reference(id), target_path };
    as_uid(SHIM_UID, || agent.agent(request, AgentClient::unpublish_volume).map(drop))
}

fn unstage(agent: &Socket, id: &str, path: &Path) -> Result<(), Status> {
    let staging_path = path.to_str().unwrap().into();
    let request = UnstageVolumeRequest { volume: reference(id), staging_path };
    as_uid(SHIM_UID, || agent.agent(request, AgentClient::unstage_volume).map(drop))
}

#[test]
fn another_uid_gets_permission_denied_and_cannot_fill_the_log() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let (agent, words) = (&node.api, [&format!("uid {OTHER_UID}"), "allowed_uids"]);
    let calls = || {
        let delete = DeleteVolumeRequest { volume_id: volume.id.clone() };
        let stage = stage_request(&volume.id, &node.kubelet_dir.join("pods/place"), &[]);
        [
            agent.agent(delete, AgentClient::delete_volume).map(drop),
            agent.agent(stage, AgentClient::stage_volume).map(drop),
            agent.agent(ListVolumesRequest::default(), AgentClient::list_volumes).map(drop),
            agent.agent(WatchDevicesRequest {}, AgentClient::watch_devices).map(drop),
            agent.agent(GetMetricsRequest::default(), AgentClient::get_metrics).map(drop),
        ]
    };
    for result in node.assert_unchanged_by(|| as_uid(OTHER_UID, calls)) {
        result.refused(Code::PermissionDenied, &words);
    }
    assert_eq!(node.agent_log().matches(&format!("uid={OTHER_UID}")).count(), 1);
}

#[test]
fn the_authority_is_rewritten_only_for_a_uid_that_may_call() {
    const POOL_STATUS: &str = "/blockagent.v1.Agent/GetPoolStatus";
    const PROTOCOL_ERROR: u32 = 1;
    let node = Node::start();
    let [mut allowed, mut other] =
        [SHIM_UID, OTHER_UID].map(|uid| as_uid(uid, || Connection::open(&node.api.path)));
    allowed.start_call(POOL_STATUS);
    assert_mentions(&allowed.read_reply(), &[node.pool_dir.to_str().unwrap()]);

    // h2 resets the stream because it sees the socket's path, which the rewriter would replace.
    other.begin_request(POOL_STATUS);
    assert_eq!(other.read_reset(), PROTOCOL_ERROR);
    other.ping();
}

#[test]
fn wipe_and_forget_are_for_root_alone() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::EXT4);
    volume.bring_up();
    volume.tear_down();
    let before = disk.digest();
    for dry_run in [true, false] {
        let wipe = WipeVolumeRequest { volume: reference("data"), partition: 0, dry_run };
        let forget = ForgetVolumeRequest { volume: reference("data"), partition: 0, dry_run };
        let calls = || {
            let wiped = node.api.agent(wipe, AgentClient::wipe_volume).map(drop);
            [wiped, node.api.agent(forget, AgentClient::forget_volume).map(drop)]
        };
        for result in node.assert_unchanged_by(|| as_uid(SHIM_UID, calls)) {
            result.refused(Code::PermissionDenied, &["root"]);
        }
    }
    assert_eq!(disk.digest(), before);
}

#[test]
fn no_id_reaches_a_disk_that_root_has_not_made_eligible() {
    let node = Node::start();
    let disk = Disk::new(&node.scratch, 32 * MIB);
    let link = node.scratch.dir("other").join("link");
    symlink(&disk.device, &link).unwrap();
    let (before, place) = (disk.digest(), node.kubelet_dir.join("pods/place"));
    let paths = [&*disk.device, disk.device.file_name().unwrap().as_ref(), &link, &disk.image];
    for id in paths.map(|path| path.to_str().unwrap()).into_iter().chain(["../other/link"]) {
        let request = stage_request(id, &place, &[]);
        let attempt =
            || stage(&node.api.with_deadline(Duration::from_millis(500)), request.clone());
        node.assert_unchanged_by(|| retry(attempt)).refused(Code::NotFound, &[]);
    }
    assert_eq!(disk.digest(), before);
}

#[test]
fn the_shims_uid_cannot_open_an_image_or_a_record() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    volume.bring_up();
    let image = node.image(&volume.id);
    for path in [&image, &node.pool_dir, &node.state_dir, &node.runtime_dir.join("private")] {
        let opened = as_uid(SHIM_UID, || fs::File::open(path).map(drop));
        assert_eq!(opened.unwrap_err().kind(), ErrorKind::PermissionDenied, "{path:?}");
    }
}

#[test]
fn nothing_is_mounted_unmounted_or_removed_outside_the_roots() {
    let node = Node::start();
    let create = |name| node.local().create(name, 32 * MIB, Access::EXT4).unwrap();
    let (mounted, idle) = (create("mounted"), create("idle"));
    mounted.stage().unwrap();
    let (outside, pods) = (node.scratch.dir("outside"), node.kubelet_dir.join("pods"));
    let (bound, empty) = (node.scratch.dir("outside/bound"), node.scratch.dir("outside/empty"));
    mount_bind(&mounted.staging, &bound).unwrap();
    symlink(&outside, pods.join("link")).unwrap();
    symlink(&bound, pods.join("last")).unwrap();

    node.assert_unchanged_by(|| {
        for folder in [outside.clone(), pods.join("link"), pods.join("../../outside")] {
            let results = [
                stage(&node.api, stage_request(&idle.id, &folder.join("empty"), &[])),
                unpublish(&node.api, &mounted.id, &folder.join("empty")),
                unpublish(&node.api, &mounted.id, &folder.join("bound")),
                unstage(&node.api, &mounted.id, &folder.join("bound")),
            ];
            results.into_iter().for_each(|it| it.refused(Code::InvalidArgument, &["_path"]));
        }
        unpublish(&node.api, &mounted.id, &pods.join("last")).unwrap();
    });
    assert_eq!(kernel::mounts_under(&outside), [kernel::mount_at(&bound)]);
    assert!(empty.is_dir());
}

#[test]
fn a_mount_never_covers_files_and_teardown_never_removes_them() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let folder = node.scratch.dir("kubelet/pods/secrets");
    let file = folder.join("token");
    fs::write(&file, "keep").unwrap();

    let covering = || stage(&node.api, stage_request(&volume.id, &folder, &[]));
    node.assert_unchanged_by(covering).refused(Code::FailedPrecondition, &["not empty"]);
    let raw = node.local().volume(&volume.id, Access::Block);
    raw.stage().unwrap();
    let covering = || Volume { target: file.clone(), ..raw }.publish();
    node.assert_unchanged_by(covering).refused(Code::FailedPrecondition, &["not empty"]);
    for path in [&folder, &file] {
        unpublish(&node.api, &volume.id, path).unwrap();
        unstage(&node.api, &volume.id, path).unwrap();
    }
    assert_eq!(fs::read(file).unwrap(), b"keep");
}

#[test]
fn teardown_leaves_every_mount_that_is_not_that_volumes() {
    let node = Node::start();
    let create = |name, access| node.local().create(name, 32 * MIB, access).unwrap();
    let [named, other] = ["named", "other"].map(|name| create(name, Access::EXT4));
    let raw = create("raw", Access::Block);
    other.bring_up();
    raw.bring_up();
    let (memory, hosts) =
        (node.scratch.dir("kubelet/pods/memory"), node.kubelet_dir.join("pods/host"));
    mount("tmpfs", &memory, "tmpfs", MountFlags::empty(), None).unwrap();
    let disk = Disk::new(&node.scratch, 32 * MIB);
    disk.format("ext4");
    disk.mount("ext4", &hosts);

    let before = node.mounts();
    for id in [&*named.id, "no-such-disk"] {
        for path in [&other.staging, &other.target, &raw.target, &memory, &hosts] {
            for result in [unpublish(&node.api, id, path), unstage(&node.api, id, path)] {
                result.refused(Code::FailedPrecondition, &["not this volume"]);
            }
        }
    }
    assert_eq!(node.mounts(), before);
}

#[test]
fn a_callers_text_reaches_no_tool_and_each_change_is_logged_on_one_line_with_its_uid() {
    let node = Node::start();
    let id = "-L mine;\nmine done";
    let _disk = node.disk(id, 32 * MIB);
    let place = node.kubelet_dir.join("pods/-L mine");
    stage(&node.api, stage_request(id, &place, &["x-mine=-L"])).unwrap();
    let secret = stage_request(id, &node.kubelet_dir.join("pods/other"), &["password=hunter2"]);
    unstage(&node.api, id, &place).unwrap();
    stage(&node.api, secret).refused(Code::InvalidArgument, &["password"]);

    let (runs, log) = (node.tools.runs(), node.agent_log());
    assert!(runs.len() == 1 && !runs[0].contains("mine"), "{runs:?}");
    assert!(!log.contains("\nmine") && !log.contains("hunter2"), "{log}");
    for operation in ["\"stage\"", "\"unstage\""] {
        let line = log.lines().find(|line| line.contains(operation)).unwrap();
        assert_mentions(line, &["mine", &format!("uid={SHIM_UID}")]);
    }
}

#[test]
fn the_shims_uid_can_use_or_delete_any_volume_and_remove_an_empty_folder_beneath_a_root() {
    let node = Node::start();
    let id = node.blockctl(&["--json", "create", "roots", "--size", "32M"]).json()["id"].clone();
    let (id, place) = (id.as_str().unwrap(), node.scratch.dir("kubelet/pods/anyones"));
    stage(&node.api, stage_request(id, &place, &[])).unwrap();
    assert_eq!(kernel::mount_at(&place).filesystem, "ext4");
    let delete = || {
        let request = DeleteVolumeRequest { volume_id: id.into() };
        as_uid(SHIM_UID, || node.api.agent(request, AgentClient::delete_volume))
    };
    delete().refused(Code::FailedPrecondition, &["in use"]);
    unstage(&node.api, id, &place).unwrap();
    delete().unwrap();
    unpublish(&node.api, id, &place).unwrap();
    assert!(!place.exists());
    node.assert_clean();
}
