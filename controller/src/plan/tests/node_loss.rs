use blockagent_proto::id;

use super::*;

const PROVISIONER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
const RESTORE: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
const SNAPSHOT: &str = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection";
const CONTENT: &str = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";

fn class_that_says(text: &str) -> Value {
    class().with(&["metadata", "annotations", ON_NODE_LOSS], text)
}

fn opted_in() -> Value {
    class_that_says("delete")
}

fn released() -> Value {
    volume("data", "a")
        .with(&["status"], json!({"phase": "Released", "lastPhaseTransitionTime": NOON}))
}

#[test]
fn within_the_grace_period_everything_is_reported_and_nothing_is_changed() {
    let objects = [
        opted_in(),
        bound_claim("data"),
        volume("data", "a"),
        pod("web", &["data"]),
        volume("old", "a").with(&["status", "phase"], "Released").deleted(&[PROVISIONER]),
        claim("new").selected("a"),
        snapshot("nightly").deleted(&[SNAPSHOT]),
        content("nightly", Some("a")).deleted(&[CONTENT]),
        content("retained", Some("a")),
    ];
    let wanted = ["data", "web", "pv-old", "new", "nightly", "content-retained"];
    assert_eq!(planned(&objects), wanted.map(|name| format!("{name}: NodeGone")));
}

#[test]
fn a_claim_is_deleted_only_if_its_class_opts_in() {
    let cases = [
        (opted_in(), true),
        (class_that_says(" Delete\r\n"), true),
        (class_that_says("keep"), false),
        (class_that_says("true"), false),
        (class(), false),
        (opted_in().with(&["metadata", "name"], "other"), false),
        (opted_in().with(&["provisioner"], "ebs.csi.aws.com"), false),
    ];
    for (class, is_deleted) in cases {
        let objects =
            [class.clone(), bound_claim("data"), volume("data", "a"), pod("web", &["data"])];
        assert_eq!(
            done_after_grace(&objects),
            Vec::from_iter(is_deleted.then_some("data: Delete")),
            "{class}"
        );
    }
    assert_eq!(planned(&[class_that_says("true")]), ["local: InvalidAnnotation"]);
}

#[test]
fn a_node_that_is_there_under_any_of_its_ids_loses_nothing() {
    let long = "n".repeat(100);
    let not_ready = json!([{"type": "Ready", "status": "Unknown"}]);
    let cases = [
        (node("a").with(&["status", "conditions"], not_ready), "a".to_owned()),
        (node("a").deleted(&["karpenter.sh/termination"]), "a".into()),
        (node_with_id("a", "other"), "a".into()),
        (node_with_id("renamed", "a"), "a".into()),
        (node(&long), id::for_node(&long)),
        // It has registered again, and its shim has not yet.
        (node("selected"), "custom-id".into()),
        (node_with_id("selected", "new-id"), "custom-id".into()),
    ];
    for (node, id) in cases {
        let objects = [
            opted_in(),
            node.clone(),
            bound_claim("data").selected("selected"),
            volume("data", &id),
        ];
        assert_eq!(lines(&objects, true, true), NOTHING, "{node}");
    }
}

#[test]
fn only_the_claim_that_is_bound_to_the_lost_volume_is_terminating() {
    let several = json!([{"matchExpressions": [{"key": LOCAL_TOPOLOGY_KEY, "operator": "In", "values": ["a", "b"]}]}]);
    let cases = [
        [bound_claim("data").with(&["metadata", "uid"], "later"), volume("data", "a")],
        [bound_claim("data").with(&["spec", "volumeName"], "healthy"), volume("data", "a")],
        [
            bound_claim("data"),
            volume("data", "a").with(&["spec", "csi", "driver"], "disk.blockagent.io"),
        ],
        [
            bound_claim("data"),
            volume("data", "a")
                .with(&["spec", "nodeAffinity", "required", "nodeSelectorTerms"], several),
        ],
    ];
    for [claim, volume] in cases {
        assert_eq!(done_after_grace(&[opted_in(), claim, volume]), NOTHING);
    }
}

#[test]
fn a_deleted_claim_loses_its_stuck_pods_before_its_volume() {
    let web = || pod("web", &["data"]);
    let cases: [(&[Value], &[&str]); 7] = [
        (
            &[opted_in(), bound_claim("data").deleted(&[]), volume("data", "a"), web()],
            &["web: Delete"],
        ),
        (&[opted_in(), volume("data", "a"), web()], &[]),
        (&[opted_in(), released(), web()], &["web: Delete"]),
        (&[opted_in(), released(), web().with(&["spec", "nodeName"], "b")], &["pv-data: Delete"]),
        (
            &[
                opted_in(),
                released(),
                web().with(&["metadata", "creationTimestamp"], "2030-01-01T12:00:01Z"),
            ],
            &["pv-data: Delete"],
        ),
        (
            &[opted_in(), released(), web(), claim("data").with(&["metadata", "uid"], "later")],
            &["pv-data: Delete"],
        ),
        (&[class(), released(), web()], &["pv-data: Delete"]),
    ];
    for (index, (objects, wanted)) in cases.into_iter().enumerate() {
        assert_eq!(done_after_grace(objects), wanted, "case {index}");
    }
}

#[test]
fn what_was_deleted_loses_only_the_finalizers_that_wait_for_the_node() {
    let retained = || released().with(&["spec", "persistentVolumeReclaimPolicy"], "Retain");
    let cloning = "provisioner.storage.kubernetes.io/cloning-protection";
    let cases: [(&[Value], &[&str]); 7] = [
        (&[retained()], &[]),
        (
            &[retained().deleted(&[PROVISIONER, "theirs"])],
            &[r#"pv-data: KeepFinalizers(["theirs"])"#],
        ),
        (&[released().deleted(&["theirs"])], &[]),
        (&[bound_claim("data"), volume("data", "a").deleted(&[PROVISIONER])], &[]),
        (
            &[
                bound_claim("data").with(&["metadata", "finalizers"], [cloning]),
                volume("data", "a"),
            ],
            &[],
        ),
        (
            &[
                bound_claim("data").deleted(&[cloning, "kubernetes.io/pvc-protection"]),
                volume("data", "a"),
            ],
            &[r#"data: KeepFinalizers(["kubernetes.io/pvc-protection"])"#],
        ),
        (&[class(), claim("new").selected("a")], &["new: UnselectNode"]),
    ];
    for (index, (objects, wanted)) in cases.into_iter().enumerate() {
        assert_eq!(done_after_grace(objects), wanted, "case {index}");
    }
}

#[test]
fn a_deleted_snapshot_is_let_go_before_its_content() {
    let kept = || content("s", Some("a")).with(&["metadata", "finalizers"], [CONTENT]);
    let deleted = || kept().deleted(&[CONTENT]);
    let restore = copy("restore", Kind::Snapshot, "s").selected("a");
    let cases: [(&[Value], &[&str]); 7] = [
        (&[snapshot("s").with(&["metadata", "finalizers"], [SNAPSHOT, RESTORE]), kept()], &[]),
        (&[snapshot("s").deleted(&[SNAPSHOT, RESTORE]), deleted()], &["s: KeepFinalizers([])"]),
        (&[snapshot("s").deleted(&["theirs"]), deleted()], &["content-s: KeepFinalizers([])"]),
        (&[snapshot("s"), deleted()], &[]),
        (&[deleted()], &["content-s: KeepFinalizers([])"]),
        (&[snapshot("s").deleted(&[RESTORE]), kept()], &["s: KeepFinalizers([])"]),
        (&[snapshot("s").deleted(&[SNAPSHOT]), deleted(), class(), restore], &[]),
    ];
    for (index, (objects, wanted)) in cases.into_iter().enumerate() {
        assert_eq!(done_after_grace(objects), wanted, "case {index}");
    }
}

#[test]
fn the_source_of_a_pending_clone_is_kept() {
    let cloning = "provisioner.storage.kubernetes.io/cloning-protection";
    for source in [bound_claim("data"), bound_claim("data").deleted(&[cloning])] {
        let clone = copy("clone", Kind::Claim, "data").selected("a");
        let objects = [opted_in(), source, volume("data", "a"), clone];
        assert_eq!(lines(&objects, true, true), ["clone: SourceNodeGone", "data: NodeGone"]);
    }
}

#[test]
fn a_node_with_its_own_id_is_back_for_all_of_its_volumes_before_it_has_its_label() {
    let unclaimed = volume("old", "custom-id").with(&["status", "phase"], "Released");
    let objects =
        [node("a"), bound_claim("data").selected("a"), volume("data", "custom-id"), unclaimed];
    assert_eq!(lines(&objects, true, true), NOTHING);
}
