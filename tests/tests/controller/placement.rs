//! Restores and clones.

use blockagent_proto::id;

use crate::support::*;

const NODES: usize = 50;
const COPIES: usize = 100;

/// Pods and claims, of which each two have their sources on the next node.
struct Copies {
    prefix: &'static str,
}

impl Copies {
    fn name(&self, index: usize) -> String {
        format!("{}-{index}", self.prefix)
    }

    fn claims(&self) -> Vec<Value> {
        let copy = |index: usize| [clone, restore][index % 2](&self.name(index), &node_of(index));
        (0..COPIES).map(copy).collect()
    }

    fn pods(&self) -> Vec<Value> {
        (0..COPIES).map(|index| pod(&self.name(index), &[&self.name(index)])).collect()
    }

    /// Plays each node's provisioner until every pod is scheduled. It never releases a claim that
    /// is on the wrong node, so no claim can get to the right one by luck.
    fn assert_all_arrive(&self, kubectl: &Kubectl) {
        let mut waiting = Vec::from_iter(0..COPIES);
        wait_until("every claim to select its source's node", || {
            let claims = all(kubectl, "pvc");
            let has_arrived = |index: &mut usize| {
                selected_node(&claims[&self.name(*index)]) == Some(&node_of(*index))
            };
            let arrived = waiting.extract_if(.., has_arrived);
            let volumes = Vec::from_iter(
                arrived.map(|index| volume(&self.name(index), CLASS, &node_of(index))),
            );
            kubectl.create_all(&volumes);
            waiting.is_empty()
        });
        let nodes = wait_for("every pod to be scheduled", || {
            let pods = all(kubectl, "pods");
            let node =
                |index| Some(pods[&self.name(index)]["spec"]["nodeName"].as_str()?.to_owned());
            (0..COPIES).map(node).collect::<Option<Vec<_>>>()
        });
        assert_eq!(nodes, Vec::from_iter((0..COPIES).map(node_of)), "{}", self.prefix);
    }
}

/// Also the name of the claim and of the snapshot that are on it.
fn node_of(copy: usize) -> String {
    format!("node-{}", copy / 2 % NODES)
}

#[test]
fn on_fifty_nodes_every_restore_and_clone_reaches_its_sources_node() {
    let cluster = NodelessCluster::start();
    let kubectl = &cluster.kubectl;
    kubectl.install_snapshot_types();
    let with_sources = |index| {
        let name = node_of(2 * index);
        let room = [node(&name), capacity(&name, CLASS, "1Ti")];
        [room, volume_and_claim(&name, CLASS, &name), snapshot_and_content(&name, &name)].concat()
    };
    kubectl.create_all(&Vec::from_iter((0..NODES).flat_map(with_sources)));
    wait_until_bound(kubectl);

    // The scheduler chooses for these while the controller is down.
    let stuck = Copies { prefix: "stuck" };
    kubectl.create_all(&[stuck.claims(), stuck.pods()].concat());
    let chosen = wait_for("the scheduler to choose", || {
        let claims = all(kubectl, "pvc");
        let is_right = |index| Some(selected_node(&claims[&stuck.name(index)])? == node_of(index));
        (0..COPIES).map(is_right).collect::<Option<Vec<_>>>()
    });
    assert!(chosen.contains(&false), "the scheduler needed no help");
    let controller = cluster.controller("1h");
    stuck.assert_all_arrive(kubectl);

    let claims_first = Copies { prefix: "claim-first" };
    kubectl.create_all(&[claims_first.claims(), claims_first.pods()].concat());
    claims_first.assert_all_arrive(kubectl);

    let pods_first = Copies { prefix: "pod-first" };
    kubectl.create_all(&[pods_first.pods(), pods_first.claims()].concat());
    pods_first.assert_all_arrive(kubectl);
    assert_eq!(controller.problems(&[]), 0);
}

#[test]
fn what_keeps_a_claim_pending_is_explained_in_events() {
    let cluster = NodelessCluster::start();
    let kubectl = &cluster.kubectl;
    let mut controller = cluster.controller("1h");
    let long = format!("{}.{}.example", "a".repeat(40), "b".repeat(40));
    let mistyped = disposable_class().with(&["parameters", "pool"], "fsat");
    let mut objects = vec![node("cordoned"), node("full"), node(&long), mistyped];
    objects.extend([capacity("full", CLASS, "100Mi"), capacity("full", DISPOSABLE, "0")]);
    for (name, node) in
        [("cordoned", "cordoned"), ("full", "full"), ("gone", "gone"), ("long", &long)]
    {
        objects.extend(volume_and_claim(name, CLASS, node));
        objects.push(clone(&format!("from-{name}"), name));
    }
    objects.extend([pod("torn", &["from-cordoned", "from-full"]), claim("mistyped", DISPOSABLE)]);
    kubectl.create_all(&objects);
    kubectl.run("cordon cordoned");

    expect_event(kubectl, "pvc/from-long", "NodeSelected", &[&long]);
    assert_eq!(selected_node(&kubectl.get("pvc/from-long")), Some(&*long));
    expect_event(kubectl, "pvc/from-gone", "SourceNodeGone", &["node gone", "another source"]);
    expect_event(
        kubectl,
        "pvc/from-cordoned",
        "SourceNodeCordoned",
        &["kubectl uncordon cordoned"],
    );
    expect_event(kubectl, "pvc/from-full", "SourceNodeFull", &["node full", "1 GiB"]);
    expect_event(kubectl, "pod/torn", "VolumesOnDifferentNodes", &["from-cordoned", "node full"]);
    expect_event(kubectl, "pvc/mistyped", "NoMatchingPool", &[r#"pool: "fsat""#]);

    kubectl.create(&volume("from-cordoned", CLASS, "cordoned"));
    kubectl.watch("pvc", "from-cordoned", |claim| claim["status"]["phase"] == "Bound");
    kubectl.create(&pod("waiting", &["from-cordoned"]));
    expect_event(kubectl, "pod/waiting", "SourceNodeCordoned", &["from-cordoned", "uncordon"]);

    // As a full node's provisioner does.
    kubectl.run(&format!("annotate pvc/from-full {SELECTED_NODE}-"));
    kubectl.watch("pvc", "from-full", |claim| selected_node(claim) == Some("full"));

    let cordoned = [("reason", "SourceNodeCordoned"), ("kind", "Pod"), ("node", "cordoned")];
    assert_eq!(controller.problems(&cordoned), 2);
    kubectl.run("uncordon cordoned");
    wait_until("the problem to end", || controller.problems(&cordoned) == 0);

    // The snapshot types arrive after the controller has started.
    kubectl.install_snapshot_types();
    let unlabelled = |name, source: Value| {
        let [snapshot, content] = snapshot_and_content(name, "");
        [
            snapshot,
            content.with(&["metadata", "labels"], json!({})).with(&["spec", "source"], source),
        ]
    };
    kubectl
        .create_all(&unlabelled("taken", json!({"volumeHandle": id::for_pool_volume("cordoned")})));
    kubectl.create_all(&unlabelled(
        "imported",
        json!({"snapshotHandle": id::for_snapshot("elsewhere")}),
    ));
    kubectl.create(&restore("from-taken", "taken"));
    expect_event(
        kubectl,
        "volumesnapshotcontent/content-taken",
        "NodeLabelAdded",
        &["managed-by=cordoned"],
    );
    kubectl.watch("pvc", "from-taken", |claim| selected_node(claim) == Some("cordoned"));
    expect_event(kubectl, "volumesnapshot/imported", "SnapshotNodeUnknown", &["kubectl label"]);

    controller.process.signal(rustix::process::Signal::TERM);
    assert!(controller.process.wait().success());
}
