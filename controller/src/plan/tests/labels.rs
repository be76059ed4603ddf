use blockagent_proto::id;

use super::*;

fn taken_from_data() -> Value {
    content("new", None).with(&["spec", "source", "volumeHandle"], "pool-data")
}

#[test]
fn a_content_is_labelled_with_the_node_of_its_volume_or_of_its_twin() {
    let from_volume = planned(&[node_with_id("a", "x"), volume("data", "x"), taken_from_data()]);
    assert_eq!(from_volume, [r#"content-new: AddNodeLabel("a")"#]);

    let original = content("nightly", Some("a")).with(&["status", "snapshotHandle"], "snap-1");
    let twin = content("backup", None).with(&["spec", "source", "snapshotHandle"], "snap-1");
    assert_eq!(planned(&[node("a"), original, twin]), [r#"content-backup: AddNodeLabel("a")"#]);
}

#[test]
fn a_content_that_cannot_be_labelled_is_reported_on_its_snapshot() {
    assert_eq!(planned(&[taken_from_data()]), ["content-new: SnapshotNodeUnknown"]);
    assert_eq!(planned(&[taken_from_data(), snapshot("new")]), ["new: SnapshotNodeUnknown"]);

    let long = "n".repeat(64);
    let objects =
        [node(&long), volume("data", &id::for_node(&long)), taken_from_data(), snapshot("new")];
    assert_eq!(planned(&objects), ["new: NodeNameTooLong"]);
}

#[test]
fn another_drivers_content_is_left_alone() {
    let foreign = taken_from_data().with(&["spec", "driver"], "ebs.csi.aws.com");
    assert_eq!(planned(&[node("a"), volume("data", "a"), foreign]), NOTHING);
}
