//! Sizes and parameters as people write them in claims and StorageClasses.

use std::fs;

use blockagent_tests::csi::controller_client::ControllerClient;
use blockagent_tests::*;

const MB: u64 = 1_000_000;
const GB: u64 = 1000 * MB;

/// Snapshots the volume, and restores that into a claim of the same size as the provisioner would.
#[track_caller]
fn restore_into_the_same_claim(volume: &Volume, claim: u64) -> Volume {
    let snapshot = volume.snapshot(&format!("{} at {claim}", volume.id)).unwrap();
    assert_eq!(snapshot.size_bytes as u64, claim);
    assert!(volume.csi.snapshots().unwrap().contains(&snapshot));
    let id = &snapshot.snapshot_id;
    let restore = || volume.csi.create_from(Source::Snapshot(id), id, claim, volume.access);
    assert_eq!(restore().unwrap().id, restore().unwrap().id);
    restore().unwrap()
}

fn remove_requests_from_record(node: &Node, id: &str) {
    let path = node.image(id).with_file_name("record.json");
    let mut record: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record.as_object_mut().unwrap().remove("requested_bytes").unwrap();
    assert_eq!(record["version"], 1);
    fs::write(path, record.to_string()).unwrap();
}

cases!(a_claim_below_the_minimum_is_rounded_up_unless_its_limit_forbids_that:
    xfs = (Access::XFS, 300), ext4 = (Access::EXT4, 16), default = (Access::Filesystem(""), 16));
fn a_claim_below_the_minimum_is_rounded_up_unless_its_limit_forbids_that(
    (access, mebibytes): (Access, u64),
) {
    let (node, minimum) = (Node::start(), mebibytes * MIB);
    let create = |required, limit: u64| {
        let mut request = Csi::create_request(Source::Empty, "data", required, access);
        request.capacity_range.as_mut().unwrap().limit_bytes = limit as i64;
        node.local().create_with(request)
    };
    for required in [0, MIB] {
        let words = [&format!("{mebibytes} MiB"), "raise the limit"];
        create(required, minimum - 1).refused(Code::OutOfRange, &words);
    }
    let created = create(MIB, minimum).unwrap();
    assert_eq!(created.capacity_bytes as u64, minimum);
    assert_eq!(node.assert_unchanged_by(|| create(MIB, 0)).unwrap(), created);
    create(MIB, 2 * MIB).refused(Code::AlreadyExists, &["size"]);
    create(minimum + 1, 0).refused(Code::AlreadyExists, &["size"]);

    let volume = node.local().volume(&created.volume_id, access);
    volume.bring_up();
    assert_eq!(node.assert_unchanged_by(|| volume.expand(2 * MIB)).unwrap(), minimum);
    volume.controller_expand(2 * minimum).unwrap();
    assert_eq!(create(MIB, 0).unwrap().volume_id, volume.id);
}

cases!(a_snapshot_or_clone_fits_a_claim_of_its_sources_size:
    one_g = (GB, Access::EXT4), hundred_m = (100 * MB, Access::Block),
    odd = (33 * MB + 1, Access::Block), below_the_minimum = (100 * MIB, Access::XFS),
    not_rounded = (96 * MIB, Access::EXT4));
fn a_snapshot_or_clone_fits_a_claim_of_its_sources_size((claim, access): (u64, Access)) {
    let node = Node::builder().pool(Pool::Xfs, 4 * GIB).set("pool.overcommit", 10).start();
    let origin = node.local().create("origin", claim, access).unwrap();
    origin.bring_up();
    origin.write(b"data");
    node.restart_agent();

    let restored = restore_into_the_same_claim(&origin, claim);
    let clone =
        |name, size| node.local().create_from(Source::Volume(&origin.id), name, size, access);
    clone("smaller", claim - 2 * MIB).refused(Code::OutOfRange, &["smaller than its source"]);
    for copy in [restored, clone("clone", claim).unwrap()] {
        let last = restore_into_the_same_claim(&copy, claim);
        assert_eq!(node.inspect(&last.id).size_bytes, node.inspect(&origin.id).size_bytes);
        last.bring_up();
        last.assert_holds(b"data");
    }
}

#[test]
fn a_snapshot_of_a_grown_volume_fits_a_claim_of_the_new_size() {
    let node = Node::builder().pool(Pool::Xfs, GIB).set("pool.overcommit", 100).start();
    let volume = node.local().create("data", GB, Access::Block).unwrap();
    volume.bring_up();
    volume.expand(2 * GB).unwrap();
    restore_into_the_same_claim(&volume, 2 * GB);

    // After the controller's part, kubelet asks for the size in that reply.
    let rounded = volume.controller_expand(3001 * MB).unwrap().capacity_bytes;
    volume.expand(rounded as u64).unwrap();
    restore_into_the_same_claim(&volume, 3001 * MB);
}

#[test]
fn a_pending_size_counts_for_a_snapshot_only_once_it_is_taken() {
    let node = Node::start();
    let shim = node.shim("--backend local --node-expand-only --expansion offline");
    let volume = shim.create("data", 33 * MB, Access::Block).unwrap();
    volume.bring_up();
    volume.expand(77 * MB).refused(Code::FailedPrecondition, &["stopping the workload"]);
    restore_into_the_same_claim(&volume, 33 * MB);
    volume.unpublish().unwrap();
    volume.publish().unwrap();
    restore_into_the_same_claim(&volume, 77 * MB);
}

cases!(records_that_lack_the_request_still_give_the_usual_claim_sizes:
    one_g = GB, hundred_m = 100 * MB, not_rounded = 400 * MIB);
fn records_that_lack_the_request_still_give_the_usual_claim_sizes(claim: u64) {
    let node = Node::builder().pool(Pool::Xfs, GIB).set("pool.overcommit", 100).start();
    let volume = node.local().create("data", claim, Access::Block).unwrap();
    let snapshot = volume.snapshot("earlier").unwrap();
    node.stop_agent();
    remove_requests_from_record(&node, &volume.id);
    remove_requests_from_record(&node, &snapshot.snapshot_id);
    node.start_agent();

    assert_eq!(retry(|| node.local().snapshots()).unwrap(), [snapshot]);
    node.local().create("data", claim, Access::Block).unwrap();
    restore_into_the_same_claim(&volume, claim);
}

cases!(the_old_fs_type_parameter_works: camel_case = "fsType", lower_case = "fstype", mixed = "FSType");
fn the_old_fs_type_parameter_works(key: &str) {
    let node = Node::start();
    let csi = node.local();
    let request = |name, access, filesystem: &str| csi::CreateVolumeRequest {
        parameters: [(key.to_owned(), filesystem.to_owned())].into(),
        ..Csi::create_request(Source::Empty, name, 320 * MIB, access)
    };
    let unnamed = Access::Filesystem("");
    // The provisioner repeats it in a filesystem's capability, and passes it on for raw block too.
    csi.create_with(request("repeated", Access::XFS, "xfs")).unwrap();
    csi.create_with(request("raw", Access::Block, "xfs")).unwrap();
    let volume =
        csi.volume(&csi.create_with(request("alone", unnamed, "xfs")).unwrap().volume_id, unnamed);
    volume.stage().unwrap();
    assert_eq!(node.tools.count("mkfs.xfs"), 1);

    for (filesystem, is_confirmed) in [("xfs", true), ("ext4", false)] {
        let validate = csi::ValidateVolumeCapabilitiesRequest {
            volume_id: volume.id.clone(),
            volume_capabilities: vec![volume.capability()],
            parameters: request("", unnamed, filesystem).parameters,
            ..Default::default()
        };
        let reply = csi.socket.controller(validate, ControllerClient::validate_volume_capabilities);
        assert_eq!(reply.unwrap().confirmed.is_some(), is_confirmed, "{filesystem}");
    }
    let parameters = request("", unnamed, "xfs").parameters;
    let capacity = csi::GetCapacityRequest { parameters, ..Default::default() };
    let reply = csi.socket.controller(capacity, ControllerClient::get_capacity);
    assert!(reply.unwrap().available_capacity > 0);
}

#[test]
fn a_source_that_may_be_on_another_node_releases_the_claim_from_this_one() {
    let node = Node::start();
    let segments = [("local.blockagent.io/node".to_owned(), Node::ID.to_owned())].into();
    let here = vec![csi::Topology { segments }];
    let strict = csi::TopologyRequirement { requisite: here.clone(), preferred: here };
    let create = |source, requirements: Option<&csi::TopologyRequirement>| {
        node.local().create_with(csi::CreateVolumeRequest {
            accessibility_requirements: requirements.cloned(),
            ..Csi::create_request(source, "copy", 32 * MIB, Access::Block)
        })
    };
    let (snapshot, volume) = ("snap-0123456789abcdef0123", "pool-0123456789abcdef0123");
    for (source, id) in [(Source::Snapshot(snapshot), snapshot), (Source::Volume(volume), volume)] {
        create(source, Some(&strict)).refused(Code::ResourceExhausted, &[id, Node::ID]);
        create(source, None).refused(Code::NotFound, &[id]);
        create(source, Some(&Default::default())).refused(Code::NotFound, &[id]);
    }
    // No node can have these.
    for source in [Source::Snapshot("snap-1"), Source::Snapshot(volume), Source::Volume(snapshot)] {
        create(source, Some(&strict)).refused(Code::NotFound, &[]);
    }
    assert_eq!(node.local().volumes().unwrap(), []);

    let origin = node.local().create("origin", 32 * MIB, Access::Block).unwrap();
    let mut request = Csi::create_request(Source::Volume(&origin.id), "copy", MIB, Access::Block);
    request.accessibility_requirements = Some(strict.clone());
    node.local().create_with(request).refused(Code::OutOfRange, &["smaller than its source"]);
}

cases!(a_class_with_a_mistyped_parameter_has_room_so_that_its_claims_hear_of_the_mistake:
    key = ("prealocate", "true"), boolean = ("preallocate", "maybe"), size = ("sectorSize", "4097"));
fn a_class_with_a_mistyped_parameter_has_room_so_that_its_claims_hear_of_the_mistake(
    (key, value): (&str, &str),
) {
    let node = Node::start();
    let class = node.local().with_parameter(key, value);
    assert_eq!(class.capacity(Source::Empty).unwrap(), i64::MAX as u64);
    class.create("data", 32 * MIB, Access::Block).refused(Code::InvalidArgument, &[key]);
}
