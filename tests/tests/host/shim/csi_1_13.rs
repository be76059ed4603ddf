//! What `--csi-version 1.13` adds: the health calls, and a snapshot's topology.

use std::fs;

use blockagent_tests::csi::StorageHealthErrorType::{self, StorageDegraded, StorageUnreachable};
use blockagent_tests::csi::VolumeHealthErrorType::{self, DataLoss, Degraded, Inaccessible};
use blockagent_tests::csi::controller_client::ControllerClient;
use blockagent_tests::csi::identity_client::IdentityClient;
use blockagent_tests::csi::node_client::NodeClient;
use blockagent_tests::*;

const LOCAL: &str = "--backend local --csi-version 1.13";

fn node_health(volume: &Volume) -> Result<csi::VolumeHealth, Status> {
    let request = csi::NodeGetVolumeHealthRequest {
        volume_id: volume.id.clone(),
        volume_publish_path: volume.target.to_str().unwrap().into(),
        staging_target_path: volume.staging.to_str().unwrap().into(),
    };
    Ok(volume.csi.socket.node(request, NodeClient::node_get_volume_health)?.volume_health.unwrap())
}

fn controller_health(volume: &Volume) -> Result<csi::VolumeHealth, Status> {
    let request = csi::ControllerGetVolumeHealthRequest {
        volume_id: volume.id.clone(),
        ..Default::default()
    };
    let reply =
        volume.csi.socket.controller(request, ControllerClient::controller_get_volume_health);
    Ok(reply?.volume_health.unwrap())
}

fn list_health(
    csi: &Csi,
    max_entries: i32,
    token: &str,
) -> Result<csi::ControllerListVolumeHealthResponse, Status> {
    let starting_token = token.into();
    let request = csi::ControllerListVolumeHealthRequest {
        max_entries,
        starting_token,
        ..Default::default()
    };
    csi.socket.controller(request, ControllerClient::controller_list_volume_health)
}

fn storage_health(csi: &Csi) -> Result<Vec<(StorageHealthErrorType, String)>, Status> {
    let reply = csi.socket.node(Default::default(), NodeClient::node_get_storage_health)?;
    assert!(reply.backend_health.iter().all(|entry| !entry.message.is_empty()), "{reply:?}");
    Ok(reply.backend_health.into_iter().map(|entry| (entry.status(), entry.reason)).collect())
}

fn statuses(health: &csi::VolumeHealth) -> Vec<(VolumeHealthErrorType, &str)> {
    health.health_statuses.iter().map(|entry| (entry.status(), &*entry.reason)).collect()
}

/// Checks that all three calls on a pool volume's health give these statuses.
#[track_caller]
fn assert_health(volume: &Volume, expected: &[(VolumeHealthErrorType, &str)]) {
    let listed = list_health(&volume.csi, 0, "").unwrap().entries;
    let listed = listed.into_iter().find(|health| health.volume_id == volume.id);
    assert_eq!(listed.is_some(), !expected.is_empty(), "{listed:?}");
    let asked = [node_health(volume).unwrap(), controller_health(volume).unwrap()];
    for health in asked.into_iter().chain(listed) {
        assert_eq!((&health.volume_id, statuses(&health)), (&volume.id, expected.to_vec()));
    }
}

/// The advertised capabilities that differ between the versions.
fn versioned_capabilities(csi: &Csi, has_controller: bool) -> Vec<String> {
    let mut names = Vec::new();
    let plugin = csi.socket.identity(Default::default(), IdentityClient::get_plugin_capabilities);
    for capability in plugin.unwrap().capabilities {
        if let Some(csi::plugin_capability::Type::Service(service)) = capability.r#type {
            names.push(service.r#type().as_str_name().to_owned());
        }
    }
    let node = csi.socket.node(Default::default(), NodeClient::node_get_capabilities);
    for capability in node.unwrap().capabilities {
        let csi::node_service_capability::Type::Rpc(rpc) = capability.r#type.unwrap();
        names.push(format!("node {}", rpc.r#type().as_str_name()));
    }
    if has_controller {
        let reply = csi
            .socket
            .controller(Default::default(), ControllerClient::controller_get_capabilities);
        for capability in reply.unwrap().capabilities {
            let csi::controller_service_capability::Type::Rpc(rpc) = capability.r#type.unwrap();
            names.push(format!("controller {}", rpc.r#type().as_str_name()));
        }
    }
    names.retain(|name| {
        ["HEALTH", "CONDITION", "SNAPSHOT_ACCESS"].iter().any(|it| name.contains(it))
    });
    names
}

#[test]
fn by_default_nothing_of_it_is_advertised_or_served() {
    let node = Node::start();
    let csi = node.local();
    let expected = ["node VOLUME_CONDITION", "controller VOLUME_CONDITION"];
    assert_eq!(versioned_capabilities(csi, true), expected);
    let volume = csi.create("data", MIB, Access::Block).unwrap();
    let flag = ["--csi-version 1.13"];
    node_health(&volume).refused(Code::Unimplemented, &flag);
    controller_health(&volume).refused(Code::Unimplemented, &flag);
    list_health(csi, 0, "").refused(Code::Unimplemented, &flag);
    storage_health(csi).refused(Code::Unimplemented, &flag);
    assert_eq!(volume.snapshot("moment").unwrap().accessible_topology, []);
}

#[test]
fn the_health_calls_take_the_place_of_the_volume_condition() {
    let node = Node::start();
    let shim = node.shim(LOCAL);
    let expected = [
        "SNAPSHOT_ACCESSIBILITY_CONSTRAINTS",
        "node GET_VOLUME_HEALTH",
        "node GET_STORAGE_HEALTH",
        "controller GET_VOLUME_HEALTH",
        "controller LIST_VOLUME_HEALTH",
    ];
    assert_eq!(versioned_capabilities(&shim, true), expected);
    let ebs = node.shim("--backend ebs --csi-version 1.13");
    assert_eq!(versioned_capabilities(&ebs, false), expected[1..3]);

    let volume = shim.create("data", MIB, Access::Block).unwrap();
    volume.bring_up();
    assert_eq!(volume.stats().unwrap().volume_condition, None);
    let listed = shim.socket.controller(Default::default(), ControllerClient::list_volumes);
    assert_eq!(listed.unwrap().entries[0].status.as_ref().unwrap().volume_condition, None);
}

#[test]
fn a_sick_volume_is_a_status_whether_or_not_it_is_mounted() {
    let node = Node::builder().pool(Pool::Ext4, GIB).start();
    let shim = node.shim(LOCAL);
    let volume = shim.create("data", 32 * MIB, Access::EXT4).unwrap();
    assert_health(&volume, &[]);
    volume.bring_up();
    assert_health(&volume, &[]);

    // On a bare folder, this would shut the machine's own filesystem down.
    assert_eq!(node.loops(), [kernel::mount_at(&volume.staging).source]);
    run("xfs_io -x -c shutdown", &volume.staging);
    assert_health(&volume, &[(Inaccessible, "FilesystemShutDown")]);
    assert_health(&volume.for_pod("never published"), &[(Inaccessible, "FilesystemShutDown")]);
    volume.tear_down();
    fs::remove_file(node.image(&volume.id)).unwrap();
    assert_health(&volume, &[(DataLoss, "ImageMissing")]);
}

#[test]
fn a_bad_health_request_is_refused() {
    let node = Node::start();
    let shim = node.shim(LOCAL);
    for (id, code) in [("", Code::InvalidArgument), ("pool-gone", Code::NotFound)] {
        node_health(&shim.volume(id, Access::Block)).refused(code, &[id]);
        controller_health(&shim.volume(id, Access::Block)).refused(code, &[id]);
    }
    let relative = Volume { target: "some/path".into(), ..shim.volume("a", Access::Block) };
    node_health(&relative).refused(Code::InvalidArgument, &["volume_publish_path", "absolute"]);
    list_health(&shim, -1, "").refused(Code::InvalidArgument, &["max_entries"]);
    list_health(&shim, 0, "nonsense").refused(Code::Aborted, &["token"]);
}

#[test]
fn sick_volumes_are_listed_by_page() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).start();
    let shim = node.shim(LOCAL);
    let mut ids = ["a", "b", "c"].map(|name| shim.create(name, MIB, Access::Block).unwrap().id);
    ids.sort();
    ids[1..].iter().for_each(|id| fs::remove_file(node.image(id)).unwrap());
    let first = list_health(&shim, 2, "").unwrap();
    let second = list_health(&shim, 2, &first.next_token).unwrap();
    assert_eq!(second.next_token, "");
    let listed = first.entries.into_iter().chain(second.entries).map(|entry| entry.volume_id);
    assert_eq!(listed.collect::<Vec<_>>(), ids[1..]);
}

#[test]
fn a_sick_pool_is_a_status_of_its_volumes_and_of_the_storage() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).start();
    let (shim, disks) = (node.shim(LOCAL), node.shim("--backend disk --csi-version 1.13"));
    let [staged, idle] = ["a", "b"].map(|name| shim.create(name, MIB, Access::Block).unwrap());
    staged.bring_up();
    assert_eq!(storage_health(&shim).unwrap(), []);

    node.without_pool(|| {
        for volume in [&staged, &idle] {
            assert_health(volume, &[(Inaccessible, "PoolUnavailable")]);
        }
        assert_eq!(
            storage_health(&shim).unwrap(),
            [(StorageUnreachable, "PoolUnavailable".into())]
        );
        assert_eq!(storage_health(&disks).unwrap(), []);
    });
    node.fill_pool(4 * MIB);
    assert_health(&staged, &[(Degraded, "PoolNearlyFull")]);
    assert_eq!(storage_health(&shim).unwrap(), [(StorageDegraded, "PoolNearlyFull".into())]);

    node.kill_agent();
    assert_eq!(storage_health(&shim).unwrap(), [(StorageDegraded, "AgentUnreachable".into())]);
    node_health(&staged).refused(Code::Unavailable, &["blockagent"]);
}

#[test]
fn a_pool_that_was_never_seen_does_not_list_as_healthy() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).start();
    let shim = node.shim(LOCAL);
    let volume = shim.create("data", MIB, Access::Block).unwrap();
    node.stop_agent();
    node.without_pool(|| {
        node.start_agent();
        let health = retry(|| node_health(&volume)).unwrap();
        assert_eq!(statuses(&health), [(Inaccessible, "PoolUnavailable")]);
        list_health(&shim, 0, "").refused(Code::Unavailable, &["pool"]);
    });
}

#[test]
fn an_ebs_alias_has_the_health_of_the_volume_at_its_path() {
    let node = Node::start();
    let _disk = node.disk("vol-0abc", 32 * MIB);
    let shim = node.shim("--backend ebs --csi-version 1.13");
    let mut volume = shim.volume("local-ebs://dev/xvdbf", Access::EXT4);
    volume.publish_context.insert("volumeID".into(), "vol-0abc".into());
    volume.stage().unwrap();
    rustix::mount::unmount(&volume.staging, rustix::mount::UnmountFlags::empty()).unwrap();
    let health = node_health(&volume).unwrap();
    assert_eq!((&health.volume_id, statuses(&health)), (&volume.id, vec![(Degraded, "MountGone")]));
}

#[test]
fn a_snapshot_is_made_only_where_the_topology_allows_and_says_where_it_is() {
    let node = Node::start();
    let shim = node.shim(LOCAL);
    let volume = shim.create("data", MIB, Access::Block).unwrap();
    let on = |name: &str| csi::Topology {
        segments: [("local.blockagent.io/node".into(), name.into())].into(),
    };
    let snapshot = |requisite| {
        let needs = csi::TopologyRequirement { requisite, preferred: vec![on("other")] };
        let request = csi::CreateSnapshotRequest {
            name: "moment".into(),
            source_volume_id: volume.id.clone(),
            accessibility_requirements: Some(needs),
            ..Default::default()
        };
        shim.socket.controller(request, ControllerClient::create_snapshot)
    };
    node.assert_unchanged_by(|| snapshot(vec![on("other")]))
        .refused(Code::ResourceExhausted, &[Node::ID]);
    let made = snapshot(vec![on("other"), on(Node::ID)]).unwrap().snapshot.unwrap();
    assert_eq!(made.accessible_topology, [on(Node::ID)]);
    assert_eq!(shim.snapshots().unwrap(), [made]);
}
