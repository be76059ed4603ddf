//! A bad config, request or path gets an error that names the field and the fix.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::thread;

use blockagent_tests::csi::node_client::NodeClient;
use blockagent_tests::process::{built_program, command};
use blockagent_tests::*;

fn check_config(text: impl AsRef<[u8]>) -> Output {
    let scratch = Scratch::create();
    fs::write(scratch.join("config.toml"), text).unwrap();
    let mut agent = command(built_program("blockagent"));
    Output::of(agent.args(["--check", "--config"]).arg(scratch.join("config.toml")))
}

#[test]
fn a_bad_config_is_refused_with_its_key_and_its_fix() {
    let cases: &[(&str, &[&str])] = &[
        ("\n\nsokcet = '/run/a.sock'", &["line 3", "sokcet", "socket"]),
        ("[pool]\ndirectory = '/srv'", &["line 2", "directory", "dir"]),
        ("socket = /run/a.sock", &["line 1", "quote"]),
        ("socket\u{a0}= '/run/a.sock'", &["line 1", "non-breaking"]),
        ("\nsocket = “/run/a.sock”", &["line 2", "curly quotes"]),
        ("```toml\n[pool]\n```", &["line 1", "Markdown"]),
        ("# old\r[pool]\r", &["line 1", "LF or CRLF"]),
        ("state_dir = 'state'", &["state_dir", "absolute"]),
        ("mount_roots = '/mnt'", &["mount_roots", "sequence"]),
        ("mount_roots = ['/']", &["mount_roots"]),
        ("allowed_uids = [-1]", &["allowed_uids"]),
        ("pool.reserve = 'lots'", &["reserve", "10G"]),
        ("pool.reserve = '150%'", &["reserve"]),
        ("pool.overcommit = 0.0", &["overcommit"]),
        ("pool.overcommit = nan", &["overcommit"]),
        ("pool.freeze_seconds = 0", &["freeze_seconds"]),
        ("filesystem.format = 'always'", &["format", "if-empty", "never"]),
        ("filesystem.extra_mount_options.ext4 = ['errors=panic']", &["errors=panic", "never"]),
        ("metrics.listen = '9788'", &["listen", "127.0.0.1:9788"]),
    ];
    for (text, words) in cases {
        check_config(text).failure(&[&["config.toml"], *words].concat());
    }
    check_config(b"\xff\x00\x01").failure(&["config.toml", "UTF-8"]);
    let absent =
        Output::of(command(built_program("blockagent")).args(["--config", "/nonexistent.toml"]));
    absent.failure(&["/nonexistent.toml"]);
}

#[test]
fn an_empty_config_and_the_shipped_one_are_accepted() {
    for text in ["", include_str!("../../../systemd/config.toml")] {
        check_config(text).success();
    }
}

#[test]
fn a_second_agent_does_not_displace_the_first() {
    let node = Node::start();
    Output::of(&mut node.agent_command()).failure(&["another"]);
    node.local().probe().unwrap();
}

#[test]
fn a_request_with_a_missing_or_bad_field_names_it() {
    let node = Node::start();
    let csi = node.local();
    let volume = csi.create("data", 32 * MIB, Access::EXT4).unwrap();
    type Change = fn(&mut csi::NodeStageVolumeRequest);
    let cases: [(Change, &str); 4] = [
        (|request| request.volume_id.clear(), "volume_id"),
        (|request| request.volume_id = "x".repeat(129), "128"),
        (|request| request.staging_target_path.clear(), "staging_target_path"),
        (|request| request.volume_capability = None, "volume_capability"),
    ];
    node.assert_unchanged_by(|| {
        for (change, field) in cases {
            let mut request = volume.stage_request();
            change(&mut request);
            let result = csi.socket.node(request, NodeClient::node_stage_volume);
            result.refused(Code::InvalidArgument, &[field]);
        }
        let btrfs = csi.create("new", GIB, Access::Filesystem("btrfs"));
        btrfs.refused(Code::InvalidArgument, &["fs_type", "ext4"]);
        let shared = volume.with_mode(Mode::MultiNodeMultiWriter);
        shared.stage().refused(Code::FailedPrecondition, &["access_mode"]);
        // Each backend sees only its own kind of volume.
        node.disks().volume(&volume.id, Access::EXT4).stats().refused(Code::NotFound, &[]);
        csi.volume("gone", Access::EXT4).stage().refused(Code::NotFound, &["gone"]);
    });
}

#[test]
fn the_agent_checks_requests_itself() {
    let node = Node::start();
    let api = &node.api;
    let invalid = Code::InvalidArgument;
    api.agent(Default::default(), AgentClient::stage_volume).refused(invalid, &["access"]);
    api.agent(Default::default(), AgentClient::publish_volume).refused(invalid, &["target_path"]);
    api.agent(Default::default(), AgentClient::unstage_volume).refused(invalid, &["volume"]);
    api.agent(Default::default(), AgentClient::unpublish_volume).refused(invalid, &["volume"]);
    api.agent(Default::default(), AgentClient::expand_volume).refused(invalid, &["volume"]);
    api.agent(Default::default(), AgentClient::create_volume).refused(invalid, &["name"]);
    api.agent(Default::default(), AgentClient::delete_volume).refused(invalid, &["volume_id"]);
    api.agent(Default::default(), AgentClient::create_snapshot).refused(invalid, &["name"]);

    let size = Some(api::SizeRange { required_bytes: u64::MAX, limit_bytes: 0 });
    let huge = api::CreateVolumeRequest { name: "huge".into(), size, ..Default::default() };
    api.agent(huge, AgentClient::create_volume).refused(Code::OutOfRange, &[]);
    node.assert_clean();
}

#[test]
fn odd_names_and_paths_stay_text() {
    let node = Node::start();
    for name in ["../up", "-rf", "a b\tc\nd", "é\\040\"$(id)"] {
        let volume = node.local().create(name, 32 * MIB, Access::EXT4).unwrap();
        let volume = volume.for_pod(&name.replace("../", ""));
        volume.bring_up();
        node.restart_agent();
        volume.stats().unwrap();
        assert_eq!(node.inspect(&volume.id).name, name);
        volume.tear_down();
        volume.delete().unwrap();
        node.assert_clean();
    }
}

#[test]
fn a_path_that_leaves_the_roots_or_enters_a_volume_is_refused() {
    let node = Node::start();
    let [mounted, volume] =
        ["mounted", "data"].map(|name| node.local().create(name, 32 * MIB, Access::EXT4).unwrap());
    mounted.bring_up();
    volume.stage().unwrap();
    let (pods, outside) = (node.kubelet_dir.join("pods"), node.scratch.dir("outside"));
    symlink(&outside, pods.join("link")).unwrap();
    fs::create_dir_all(pods.join("full/child")).unwrap();

    let (invalid, unmet) = (Code::InvalidArgument, Code::FailedPrecondition);
    let cases: [(PathBuf, Code, &[&str]); 8] = [
        ("pods/relative".into(), invalid, &["target_path", "absolute"]),
        (outside.join("mount"), invalid, &["target_path", "mount_roots"]),
        (pods.clone(), invalid, &["target_path", "mount_roots"]),
        (pods.join("../../outside/mount"), invalid, &["target_path", ".."]),
        (pods.join("link/mount"), invalid, &["target_path", "symbolic link"]),
        (mounted.target.join("inner"), invalid, &["target_path", "another mount"]),
        (pods.join("link"), unmet, &["not a directory"]),
        (pods.join("full"), unmet, &["not empty"]),
    ];
    for (target, code, words) in cases {
        let request = Volume { target, ..volume.clone() }.publish_request();
        let publish = || volume.csi.socket.node(request, NodeClient::node_publish_volume);
        node.assert_unchanged_by(publish).refused(code, words);
    }
    assert_eq!(data::tree(&outside), [] as [PathBuf; 0]);
}

#[test]
fn a_folder_swapped_for_a_link_during_a_stage_does_not_redirect_the_mount() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let (parent, outside) = (volume.staging.parent().unwrap(), node.scratch.dir("outside"));
    fs::create_dir(outside.join("globalmount")).unwrap();
    node.tools.hold("mkfs.ext4");
    thread::scope(|scope| {
        let stage = scope.spawn(|| volume.stage());
        node.tools.wait_for_run("mkfs.ext4");
        fs::rename(parent, parent.with_extension("moved")).unwrap();
        symlink(&outside, parent).unwrap();
        node.tools.release("mkfs.ext4");
        stage.join().unwrap().unwrap();
    });
    assert_eq!(kernel::mounts_under(&outside), []);
    // The mount went to the folder that was checked.
    let mounted: Vec<_> = node.mounts().into_iter().map(|mount| mount.path).collect();
    assert_eq!(mounted, [parent.with_extension("moved").join("globalmount")]);
    volume.stage().refused(Code::InvalidArgument, &["symbolic link"]);
}

#[test]
fn a_dangerous_or_unknown_mount_option_is_refused_before_anything_is_written() {
    let node = Node::builder().set("filesystem.extra_mount_options.ext4", ["nombcache"]).start();
    let disk = node.disk("data", 320 * MIB);
    let (ext4, xfs) = (Access::EXT4, Access::XFS);
    let cases = [
        (ext4, "journal_path=/dev/null", "never allowed"),
        (ext4, "errors=panic", "never allowed"),
        (xfs, "logdev=/dev/null", "never allowed"),
        (xfs, "data=ordered", "kernel"),
        (ext4, "commit=soon", "kernel"),
        (ext4, "x-blockagent.fromat=never", "x-blockagent.format=never"),
    ];
    let blank = disk.digest();
    for (access, option, why) in cases {
        let volume = node.disks().volume("data", access).with_flags(&[option]);
        volume.stage().refused(Code::InvalidArgument, &[option, why]);
    }
    assert_eq!(disk.digest(), blank);

    let volume = node.disks().volume("data", ext4).with_flags(&["nombcache"]);
    volume.stage().unwrap();
    assert!(kernel::mount_at(&volume.staging).has("nombcache"));
}
