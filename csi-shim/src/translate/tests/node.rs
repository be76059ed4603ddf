use blockagent_proto::v1::{self, Severity, VolumeKind};

use super::*;
use crate::translate::{ebs, reply, stage};

fn request(kind: &str, context: &[(&str, &str)]) -> csi::NodePublishVolumeRequest {
    csi::NodePublishVolumeRequest {
        volume_id: "vol-1".to_owned(),
        staging_target_path: "/stage".repeat(40),
        target_path: "/target".repeat(40),
        volume_capability: Some(writer(kind)),
        volume_context: map(context),
        ..Default::default()
    }
}

fn staged(backend: Backend, request: &csi::NodePublishVolumeRequest) -> v1::StageVolumeRequest {
    stage::publish(&settings(backend), request).unwrap().stage.unwrap()
}

#[test]
fn a_bad_field_is_refused_by_name() {
    let cases: [Spoiler<csi::NodePublishVolumeRequest>; 9] = [
        (|r| r.volume_id.clear(), "volume_id"),
        (|r| r.volume_id = "v".repeat(129), "volume_id is 129 bytes"),
        (|r| r.volume_id = "local-ebs://dev/xvdf".into(), "volumeID"),
        (|r| r.target_path.clear(), "target_path"),
        (|r| r.volume_capability = None, "volume_capability"),
        (|r| r.volume_capability = Some(Default::default()), "access_type"),
        (|r| r.volume_capability = Some(capability("", Mode::Unknown)), "access_mode"),
        (|r| r.volume_capability = Some(writer("btrfs")), "fs_type"),
        (|r| r.secrets = map(&[("key", &"hunter2".repeat(600))]), "secrets"),
    ];
    for (spoil, word) in cases {
        let mut request = request("ext4", &[]);
        spoil(&mut request);
        let result = stage::publish(&settings(Backend::Ebs), &request);
        assert_refused(result, Code::InvalidArgument, word);
    }
}

#[test]
fn a_missing_staging_path_is_a_precondition_only_for_an_otherwise_good_publish() {
    let (local, mut request) = (settings(Backend::Local), request("", &[]));
    request.staging_target_path.clear();
    assert_refused(stage::publish(&local, &request), Code::FailedPrecondition, "staging_target");
    request.volume_capability = None;
    assert_refused(stage::publish(&local, &request), Code::InvalidArgument, "volume_capability");
}

#[test]
fn the_access_mode_decides_who_may_write() {
    // Stage read-only, publish read-only, exclusive, multi-node.
    let cases = [
        (Mode::SingleNodeWriter, false, [false, false, false, false]),
        (Mode::SingleNodeMultiWriter, true, [false, true, false, false]),
        (Mode::SingleNodeSingleWriter, false, [false, false, true, false]),
        (Mode::SingleNodeReaderOnly, false, [true, true, false, false]),
        (Mode::MultiNodeReaderOnly, false, [true, true, false, true]),
        (Mode::MultiNodeMultiWriter, false, [false, false, false, true]),
    ];
    for (mode, readonly, expected) in cases {
        let mut request = request("block", &[]);
        (request.volume_capability, request.readonly) = (Some(capability("block", mode)), readonly);
        let publish = stage::publish(&settings(Backend::Disk), &request).unwrap();
        let stage = publish.stage.unwrap();
        let got = [stage.read_only, publish.read_only, publish.exclusive, stage.multi_node];
        assert_eq!(got, expected, "{mode:?}");
    }
}

#[test]
fn only_a_raw_disk_is_shared_between_nodes() {
    for (backend, kind) in [(Backend::Local, "block"), (Backend::Ebs, "xfs")] {
        let mut request = request(kind, &[]);
        request.volume_capability = Some(capability(kind, Mode::MultiNodeMultiWriter));
        let result = stage::publish(&settings(backend), &request);
        assert_refused(result, Code::FailedPrecondition, "MULTI_NODE_MULTI_WRITER");
    }
}

#[test]
fn the_ebs_context_becomes_typed_options() {
    let context = [
        ("partition", "2"),
        ("blocksize", "4k"),
        ("inodesize", "512"),
        ("bytesperinode", "8192"),
        ("numberofinodes", "1000"),
        ("ext4bigalloc", "true"),
        ("ext4clustersize", "16K"),
        ("ext4encryptionsupport", "true"),
        ("storage.kubernetes.io/csiProvisionerIdentity", "1-ebs"),
    ];
    let expected = v1::FormatOptions {
        block_size: 4096,
        inode_size: 512,
        bytes_per_inode: 8192,
        inode_count: 1000,
        bigalloc: true,
        cluster_size: 16384,
        encryption: true,
        legacy_xfs: false,
    };
    let cases = [
        (Backend::Ebs, "EXT4", 2, Some(expected)),
        (Backend::Ebs, "block", 2, None),
        (Backend::Disk, "", 2, Some(Default::default())),
        (Backend::Local, "", 0, Some(Default::default())),
    ];
    for (backend, kind, partition, format) in cases {
        let stage = staged(backend, &request(kind, &context));
        assert_eq!((stage.partition, stage.format), (partition, format), "{backend:?} {kind}");
    }
}

#[test]
fn an_ebs_key_that_is_malformed_or_for_another_filesystem_is_refused() {
    let cases = [
        ("xfs", "bytesperinode", "8192"),
        ("xfs", "numberofinodes", "10"),
        ("ext3", "ext4bigalloc", "true"),
        ("ext4", "ext4bigalloc", "true,"),
        ("ext4", "blocksize", "4096 -F"),
        ("ext4", "blocksize", "0.5k"),
        ("block", "partition", "-1"),
    ];
    for (kind, key, value) in cases {
        let result = stage::publish(&settings(Backend::Ebs), &request(kind, &[(key, value)]));
        assert_refused(result, Code::InvalidArgument, key);
    }
}

#[test]
fn an_unreadable_format_attribute_is_left_for_the_agent_to_refuse() {
    for (key, value) in [("ext4bigalloc", "yes"), ("inodesize", "8G"), ("blocksize", "")] {
        let stage = staged(Backend::Ebs, &request("ext4", &[(key, value)]));
        assert!(stage.format_error.contains(key), "{key}: {:?}", stage.format_error);
        assert_eq!(stage.format.unwrap().block_size, 1, "an older agent would format");
    }
}

#[test]
fn an_alias_is_resolved_by_context_then_by_path_then_by_attach_name() {
    let alias = "local-ebs://dev/xvdf";
    let mut request = request("", &[]);
    request.publish_context = map(&[("volumeID", "vol-2")]);
    assert_eq!(staged(Backend::Ebs, &request).volume.unwrap().id, "vol-1");
    request.volume_id = alias.to_owned();
    assert_eq!(staged(Backend::Ebs, &request).volume.unwrap().id, "vol-2");

    let publications = vec![v1::Publication { path: "/t".into(), ..Default::default() }];
    let staging = Some(v1::Staging { path: "/s".into(), publications, ..Default::default() });
    let volumes = [v1::Volume { id: "vol-2".into(), staging, ..Default::default() }];
    for (path, id) in [("/s", Some("vol-2")), ("/t/", Some("vol-2")), ("/u", None)] {
        assert_eq!(ebs::volume_mounted_at(&volumes, path), id, "{path}");
    }
    for (name, id) in [("xvdf", Some("vol-2")), ("/dev/xvdf", Some("vol-2")), ("", None)] {
        let disk =
            v1::Device { id: "vol-2".into(), attach_name: name.into(), ..Default::default() };
        assert_eq!(ebs::volume_by_attach_name(&[disk], alias), id, "{name}");
    }
}

#[test]
fn a_sick_filesystem_reports_its_size_and_its_problem() {
    let problem =
        v1::Problem { reason: "disk_gone".into(), message: "pulled".into(), ..Default::default() };
    let volume = v1::Volume { size_bytes: 7, problems: vec![problem], ..Default::default() };
    let stats = reply::stats(&settings(Backend::Disk), &volume);
    assert_eq!(stats.usage.iter().map(|usage| usage.total).collect::<Vec<_>>(), [7]);
    let sick = csi::VolumeCondition { abnormal: true, message: "disk_gone: pulled".into() };
    assert_eq!(stats.volume_condition, Some(sick));
}

#[test]
fn probe_fails_only_for_fatal_errors_that_affect_its_volumes() {
    let cases = [
        (true, VolumeKind::Disk, false),
        (true, VolumeKind::Unspecified, false),
        (true, VolumeKind::Pool, true),
        (false, VolumeKind::Disk, true),
    ];
    for (fatal, affects, ready) in cases {
        let severity = Severity::Error.into();
        let check = v1::Check { severity, fatal, affects: affects.into(), ..Default::default() };
        assert_eq!(reply::probe(&[check], VolumeKind::Disk).is_ok(), ready, "{affects:?}");
    }
}
