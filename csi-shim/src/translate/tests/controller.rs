use blockagent_proto::{LOCAL_TOPOLOGY_KEY, v1};

use super::*;
use crate::translate::parameters::Parameters;
use crate::translate::pool;

fn request() -> csi::CreateVolumeRequest {
    let volume_capabilities = vec![writer(""), writer("xfs")];
    csi::CreateVolumeRequest { name: "pvc-1".into(), volume_capabilities, ..Default::default() }
}

fn range(required_bytes: i64, limit_bytes: i64) -> Option<csi::CapacityRange> {
    Some(csi::CapacityRange { required_bytes, limit_bytes })
}

fn node(name: &str) -> csi::Topology {
    csi::Topology { segments: map(&[(LOCAL_TOPOLOGY_KEY, name)]) }
}

#[test]
fn a_bad_create_is_refused_by_field() {
    let cases: [Spoiler<csi::CreateVolumeRequest>; 14] = [
        (|r| r.name.clear(), "name"),
        (|r| r.name = "a\x1b[2J".into(), "control character"),
        (|r| r.volume_capabilities.clear(), "volume_capabilities"),
        (|r| r.volume_capabilities.push(writer("ext4")), "choose one"),
        (|r| r.volume_capabilities.push(writer("block")), "choose one"),
        (|r| r.volume_capabilities.push(capability("", Mode::MultiNodeReaderOnly)), "one node"),
        (|r| r.capacity_range = range(-1, 0), "required_bytes"),
        (|r| r.capacity_range = range(2, 1), "limit_bytes"),
        (|r| r.parameters = map(&[("prealocate", "true")]), "prealocate"),
        (|r| r.parameters = map(&[("preallocate", "1")]), "preallocate"),
        (|r| r.parameters = map(&[("fsType", "ext4")]), "parameters.fsType"),
        (|r| r.parameters = map(&[("fstype", "zfs")]), "use ext4, ext3 or xfs"),
        (|r| r.mutable_parameters = map(&[("iops", "1")]), "mutable_parameters"),
        (|r| r.volume_content_source = Some(Default::default()), "volume_content_source"),
    ];
    for (spoil, word) in cases {
        let mut request = request();
        spoil(&mut request);
        let result = pool::create(&settings(Backend::Local), &request);
        assert_refused(result, Code::InvalidArgument, word);
    }
}

#[test]
fn a_volume_is_made_only_where_the_topology_allows() {
    let create = |requisite| {
        let needs = csi::TopologyRequirement { requisite, preferred: vec![node("n2")] };
        let request =
            csi::CreateVolumeRequest { accessibility_requirements: Some(needs), ..request() };
        pool::create(&settings(Backend::Local), &request)
    };
    assert!(create(vec![]).is_ok());
    assert!(create(vec![node("n2"), node("n1")]).is_ok());
    assert_refused(create(vec![node("n2")]), Code::ResourceExhausted, "n1");
}

#[test]
fn only_the_use_that_a_volume_was_made_for_is_confirmed() {
    let access = pool::create(&settings(Backend::Local), &request()).unwrap().access;
    let volume = v1::Volume { access, ..Default::default() };
    let cases = [
        (writer("xfs"), true),
        (writer(""), true),
        (writer("ext4"), false),
        (writer("btrfs"), false),
        (writer("block"), false),
        (capability("xfs", Mode::MultiNodeMultiWriter), false),
    ];
    for (asked, confirmed) in cases {
        let request = csi::ValidateVolumeCapabilitiesRequest {
            volume_capabilities: vec![asked.clone()],
            ..Default::default()
        };
        let reply = pool::validate(&volume, request);
        let got = (reply.confirmed.is_some(), reply.message.is_empty());
        assert_eq!(got, (confirmed, confirmed), "{asked:?}");
    }
}

#[test]
fn capacity_depends_on_the_node_the_mode_and_preallocation() {
    let pool = v1::GetPoolStatusResponse {
        available_bytes: 100,
        available_preallocated_bytes: 10,
        ..Default::default()
    };
    let cases = [
        ("n1", Mode::Unknown, "false", 100),
        ("n1", Mode::SingleNodeWriter, "True", 10),
        ("n1", Mode::MultiNodeMultiWriter, "false", 0),
        ("n2", Mode::SingleNodeWriter, "false", 0),
    ];
    for (name, mode, preallocate, bytes) in cases {
        let request = csi::GetCapacityRequest {
            volume_capabilities: vec![capability("", mode)],
            parameters: map(&[("preallocate", preallocate), ("csi.storage.k8s.io/fstype", "xfs")]),
            accessible_topology: Some(node(name)),
        };
        let asked = Parameters::parse(&request.parameters).unwrap();
        assert_eq!(pool::capacity(&settings(Backend::Local), &request, &asked, &pool), bytes);
    }
}

#[test]
fn controller_expansion_follows_the_flags() {
    let mut settings = Settings { expansion: Expansion::Offline, ..settings(Backend::Local) };
    let mut request =
        csi::ControllerExpandVolumeRequest { volume_id: "pool-1".into(), ..Default::default() };
    assert_refused(pool::expand(&settings, &request), Code::InvalidArgument, "capacity_range");
    request.capacity_range = range(8192, 0);
    let expand = pool::expand(&settings, &request).unwrap();
    assert!(expand.offline_only && expand.device_only);
    settings.node_expand_only = true;
    assert_refused(pool::expand(&settings, &request), Code::Unimplemented, "NodeExpandVolume");
}
