//! Claims that grow.

use blockagent_tests::{Access, GIB, MIB, assert_mentions, cases};

use crate::lab::{self, Driver, NODE, condition, each};

/// Enough for XFS.
const SMALL: u64 = 320 * MIB;
const LARGE: u64 = 640 * MIB;

/// A filesystem keeps some of its device for itself.
#[track_caller]
fn assert_grown(seen: u64, access: Access) {
    let least = if access == Access::Block { LARGE } else { LARGE / 5 * 4 };
    assert!((least..=LARGE).contains(&seen), "the pod sees {seen} bytes");
}

cases!(a_claim_grows_while_its_pod_keeps_writing:
    ebs_ext4 = (Driver::Ebs, Access::EXT4), ebs_raw = (Driver::Ebs, Access::Block),
    pool_xfs = (Driver::Local, Access::XFS), pool_raw = (Driver::Local, Access::Block));
fn a_claim_grows_while_its_pod_keeps_writing((driver, access): (Driver, Access)) {
    let cluster = lab::shared();
    let claim = cluster.claim(driver, access, SMALL);
    let writer = claim.start_writer();
    assert!(writer.assert_writing() <= SMALL);
    claim.resize(LARGE);
    claim.wait_for_size(LARGE);
    assert_grown(writer.assert_writing(), access);
    writer.stop();
    claim.delete();
}

#[test]
fn an_offline_resize_says_why_it_waits_and_finishes_when_the_pod_starts_again() {
    let cluster = lab::exclusive();
    cluster.redeploy(&["--expansion=offline"]);
    let kinds = [
        (Driver::Ebs, Access::EXT4),
        (Driver::Local, Access::EXT4),
        (Driver::Local, Access::Block),
    ];
    each(kinds, |(driver, access)| {
        let claim = cluster.claim(driver, access, SMALL);
        let writer = claim.start_writer();
        claim.resize(LARGE);
        let refused = claim.watch(|claim| !condition(claim, "NodeResizeError").is_null());
        assert_mentions(
            condition(&refused, "NodeResizeError")["message"].as_str().unwrap(),
            &["grows only offline", &format!("node {NODE}"), "stopping the workload"],
        );
        assert!(writer.assert_writing() <= SMALL);
        let written = writer.stop();
        claim.release();

        let writer = claim.start_writer();
        claim.wait_for_size(LARGE);
        assert_grown(writer.assert_writing(), access);
        assert!(writer.found() >= written);
        writer.stop();
        claim.delete();
    });
    cluster.redeploy(&[]);
}

cases!(a_claim_raised_beyond_the_pool_says_to_lower_it_and_its_pod_starts_at_the_old_size:
    xfs = Access::XFS, raw = Access::Block);
fn a_claim_raised_beyond_the_pool_says_to_lower_it_and_its_pod_starts_at_the_old_size(
    access: Access,
) {
    let cluster = lab::shared();
    let claim = cluster.claim(Driver::Local, access, 400 * MIB);
    let writer = claim.start_writer();
    claim.resize(500 * GIB);
    let refused = claim.watch(|claim| !condition(claim, "NodeResizeError").is_null());
    let message = condition(&refused, "NodeResizeError")["message"].as_str().unwrap();
    assert_mentions(message, &["lower the claim's request"]);
    let written = writer.stop();
    claim.release();

    let writer = claim.start_writer();
    assert!(writer.assert_writing() <= 400 * MIB && writer.found() >= written);
    writer.stop();
    claim.delete();
}

/// Kubelet gives NodeExpandVolume the publish path of one of the volume's pods, even after that ends.
#[test]
fn a_raw_claim_grows_after_the_pods_before_and_after_its_writer_have_gone() {
    let cluster = lab::shared();
    let claim = cluster.claim(Driver::Local, Access::Block, SMALL);
    let first = claim.start(claim.pod("trap 'exit 0' TERM; echo started; sleep 3600 & wait"));
    first.wait_for_text("started");
    let writer = claim.start_writer();
    claim.run("[ -b /data ]");
    first.delete();
    let published = "/var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/publish";
    let targets = format!("ls {published}/{}", claim.volume);
    lab::wait_for("the two unpublishes", || {
        (cluster.guest.run(&targets).lines().count() == 1).then_some(())
    });

    claim.resize(LARGE);
    claim.wait_for_size(LARGE);
    assert_grown(writer.assert_writing(), Access::Block);
    writer.stop();
    claim.delete();
}
