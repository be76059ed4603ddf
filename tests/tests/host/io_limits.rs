//! How I/O limits are given and kept. The guest has the tests in which they are enforced.

use std::path::Path;

use blockagent_tests::*;
use serde_json::json;

/// Its agent sees no cgroup v2, whatever this machine has.
fn node_without_cgroup_v2() -> Node {
    let node = Node::builder().stopped();
    run("mount -t tmpfs none", Path::new("/sys/fs/cgroup"));
    node.start_agent();
    node
}

#[test]
fn a_limit_is_read_as_it_was_meant_or_is_refused_by_name_at_creation() {
    let node = node_without_cgroup_v2();
    let create =
        |key, value| node.local().with_parameter(key, value).create("data", MIB, Access::Block);
    for key in ["readIops", "writeIops", "readBandwidth", "writeBandwidth"] {
        let unlike = if key.ends_with("Iops") { "10 MB/s" } else { "1e3" };
        for value in ["0", "-1", "fast", "", unlike] {
            create(key, value)
                .refused(Code::InvalidArgument, &[&format!("{key} = {value:?}"), "write"]);
        }
    }
    create("readIOPS", "5").refused(Code::InvalidArgument, &["unknown key", "readIops"]);
    node.assert_clean();

    let class =
        node.local().with_parameter("readIops", "1e3").with_parameter("writeBandwidth", "10 MB/s");
    let volume = class.create("data", MIB, Access::Block).unwrap();
    let limits =
        api::IoLimits { read_iops: 1000, write_bytes_per_second: 10_000_000, ..Default::default() };
    assert_eq!(node.inspect(&volume.id).limits, Some(limits));
    class.create("data", MIB, Access::Block).unwrap();
    create("readIops", "2000").refused(Code::AlreadyExists, &["I/O limit"]);
}

#[test]
fn where_limits_cannot_be_enforced_the_volume_works_and_its_health_and_the_doctor_say_so() {
    let node = node_without_cgroup_v2();
    let check = || node.status().checks.into_iter().find(|it| it.name == "I/O limits").unwrap();
    assert_eq!(check().severity(), api::Severity::Unspecified);
    let volume = node
        .local()
        .with_parameter("writeIops", "100")
        .create("data", 32 * MIB, Access::EXT4)
        .unwrap();
    volume.bring_up();
    volume.write(b"data");
    volume.snapshot("moment").unwrap();

    let condition = volume.stats().unwrap().volume_condition.unwrap();
    assert_mentions(&condition.message, &["limits_not_enforced", "cgroup v2"]);
    assert_eq!(check().severity(), api::Severity::Warning);
    assert_mentions(&node.blockctl(&["limit", "data"]).stderr, &["not enforced"]);
    volume.for_pod("second").publish().unwrap();
    node.blockctl(&["limit", "data", "--clear"]).success();
    assert_eq!(
        (node.inspect(&volume.id).problems, check().severity()),
        (vec![], api::Severity::Unspecified)
    );
}

#[test]
fn blockctl_shows_changes_and_lifts_limits_and_they_outlast_a_reboot() {
    let node = node_without_cgroup_v2();
    let _disk = node.disk("disk", 32 * MIB);
    let pooled = node.local().create("pooled", 32 * MIB, Access::EXT4).unwrap();
    let limit = |name, flags: &str| {
        Output::of(
            node.blockctl_command().args(["--json", "limit", name]).args(flags.split_whitespace()),
        )
    };
    limit("disk", "--read-iops 5").failure(&["mount it first"]);
    limit("pooled", "--read-iops 0").failure(&["at least 2", "none"]);
    limit("pooled", "--read-bandwidth -1").failure(&["100MB/s"]);

    for (name, volume) in [("pooled", pooled), ("disk", node.disks().volume("disk", Access::EXT4))]
    {
        volume.stage().unwrap();
        for changed in [true, false] {
            assert_eq!(
                limit(name, "--read-iops 5k --write-bandwidth 1M").json()["changed"],
                changed
            );
        }
        limit(name, "--write-iops 7 --read-iops none").success();
        node.reboot();
        volume.stage().unwrap();
        let expected = json!({
            "read_iops": null, "write_iops": 7,
            "read_bytes_per_second": null, "write_bytes_per_second": MIB,
        });
        assert_eq!(limit(name, "").json()["limits"], expected);
        assert_mentions(
            &node.blockctl(&["volumes", name]).success(),
            &["Write bandwidth limit", "1 MiB/s"],
        );
        let labels = [("volume_id", &*volume.id), ("op", "write")];
        let metrics = ["iops", "bytes_per_second"]
            .map(|it| node.metrics().value(&format!("blockagent_volume_limit_{it}"), &labels));
        assert_eq!(metrics, [Some(7.0), Some(MIB as f64)]);

        limit(name, "--clear --read-iops 9").success();
        assert_eq!(
            node.inspect(&volume.id).limits,
            Some(api::IoLimits { read_iops: 9, ..Default::default() })
        );
    }
}

#[test]
fn only_root_changes_a_limit() {
    let node = node_without_cgroup_v2();
    node.blockctl(&["create", "data", "--read-iops", "50"]).success();
    let as_shim = |flags: &[&str]| {
        let mut blockctl = process::unprivileged(SHIM_UID, &node.scratch.public_copy("blockctl"));
        Output::of(
            blockctl.env("BLOCKAGENT_SOCKET", &node.api.path).args(["limit", "data"]).args(flags),
        )
    };
    as_shim(&["--clear"]).failure(&["for root alone"]);
    assert_mentions(&as_shim(&[]).success(), &["50"]);
}
