use blockagent_proto::id;

use super::*;

fn with_sources(more: &[Value]) -> Vec<String> {
    let sources = [
        class(),
        node("a"),
        node("b"),
        bound_claim("data"),
        volume("data", "a"),
        snapshot("nightly"),
        content("nightly", Some("b")),
    ];
    planned(&[&sources, more].concat())
}

fn clone() -> Value {
    copy("clone", Kind::Claim, "data")
}

fn restore() -> Value {
    copy("restore", Kind::Snapshot, "nightly")
}

fn room(node: &str, size: &str) -> Value {
    object(Kind::Capacity, &format!("{node}-{size}"))
        .with(&["storageClassName"], "local")
        .with(&["nodeTopology", "matchLabels", LOCAL_TOPOLOGY_KEY], node)
        .with(&["capacity"], size)
}

#[test]
fn a_pending_claim_of_ours_is_sent_to_its_sources_node() {
    let elsewhere = json!({"kind": "VolumeSnapshot", "name": "nightly", "namespace": "shop"});
    let cases = [
        (clone(), r#"clone: SelectNode("a")"#),
        (clone().selected("b"), r#"clone: SelectNode("a")"#),
        (restore(), r#"restore: SelectNode("b")"#),
        (
            claim("far")
                .with(&["metadata", "namespace"], "lab")
                .with(&["spec", "dataSourceRef"], elsewhere),
            r#"far: SelectNode("b")"#,
        ),
    ];
    for (claim, wanted) in cases {
        assert_eq!(with_sources(&[claim]), [wanted]);
    }
}

#[test]
fn every_other_claim_is_left_alone() {
    let claims = [
        claim("empty"),
        clone().selected("a"),
        clone().deleted(&[]),
        clone().with(&["spec", "volumeName"], "pv"),
        clone().with(&["spec", "storageClassName"], "gp3"),
        clone().with(&["metadata", "namespace"], "lab"),
        copy("early", Kind::Snapshot, "not-yet"),
        copy("populated", Kind::Pod, "data"),
    ];
    for claim in claims {
        let foreign = object(Kind::Class, "gp3").with(&["provisioner"], "ebs.csi.aws.com");
        assert_eq!(with_sources(&[claim.clone(), foreign]), NOTHING, "{claim}");
    }
}

#[test]
fn the_selected_node_is_the_name_and_not_the_id() {
    let long = "n".repeat(100);
    for (node, id, name) in
        [(node_with_id("c", "X_1"), "X_1".into(), "c"), (node(&long), id::for_node(&long), &long)]
    {
        let plan = with_sources(&[node, volume("data", &id), clone()]);
        assert_eq!(plan, [format!("clone: SelectNode({name:?})")]);
    }
}

#[test]
fn a_sources_node_that_cannot_serve_the_claim_is_reported() {
    let cases: [(&[Value], &[&str]); 5] = [
        (&[node("a").with(&["spec", "unschedulable"], true)], &["clone: SourceNodeCordoned"]),
        (&[room("a", "1023Mi"), room("b", "1Ti")], &["clone: SourceNodeFull"]),
        (&[room("a", "1Ti").with(&["maximumVolumeSize"], "1G")], &["clone: SourceNodeFull"]),
        (&[room("a", "1Gi"), room("a", "0"), room("b", "0")], &[]),
        (&[room("b", "0")], &[]),
    ];
    for (objects, wanted) in cases {
        assert_eq!(with_sources(&[objects, &[clone().selected("a")]].concat()), wanted);
    }
    let plan = with_sources(&[volume("data", "c"), clone()]);
    assert_eq!(plan, [r#"clone: SelectNode("c")"#, "clone: SourceNodeGone", "data: NodeGone"]);
}

#[test]
fn a_pod_whose_claims_are_on_different_nodes_is_reported() {
    let cases: [(&[&str], bool); 4] = [
        (&["clone", "restore"], true),
        (&["empty", "data", "restore"], true),
        (&["data", "clone"], false),
        (&["restore", "empty", "missing"], false),
    ];
    for (claims, is_reported) in cases {
        let plan = with_sources(&[
            clone().selected("a"),
            restore().selected("b"),
            claim("empty"),
            pod("web", claims),
        ]);
        assert_eq!(
            plan,
            Vec::from_iter(is_reported.then_some("web: VolumesOnDifferentNodes")),
            "{claims:?}"
        );
    }
}

#[test]
fn a_pool_that_no_node_has_is_reported() {
    let named = class().with(&["parameters", "pool"], "fsat");
    assert_eq!(planned(&[named.clone(), claim("new"), room("a", "0")]), ["new: NoMatchingPool"]);
    assert_eq!(planned(&[named.clone(), claim("new"), room("a", "0"), room("b", "1")]), NOTHING);
    assert_eq!(planned(&[named, claim("new")]), NOTHING);
    assert_eq!(planned(&[class(), claim("new"), room("a", "0")]), NOTHING);
}

#[test]
fn a_cordon_is_reported_on_the_pod_once_the_copy_is_made() {
    let cordoned = node("a").with(&["spec", "unschedulable"], true);
    let made = clone().with(&["spec", "volumeName"], "pv-clone");
    let pods = [pod("web", &["clone"]), pod("drained", &["data"])];
    let plan = with_sources(&[&[cordoned, made, volume("clone", "a")], &pods[..]].concat());
    assert_eq!(plan, ["web: SourceNodeCordoned"]);
}

#[test]
fn a_copy_left_on_a_lost_node_is_still_reported_once_its_source_is_deleted() {
    assert_eq!(planned(&[class(), clone().selected("a")]), ["clone: SourceNodeGone"]);
    assert_eq!(planned(&[class(), clone().selected("a"), node("a")]), NOTHING);
}
