//! Pods' data on EBS and pool volumes.

use blockagent_tests::{Access, MIB, cases};
use serde_json::json;

use crate::lab::{self, Driver};

cases!(a_new_pod_reads_the_files_that_another_wrote:
    ebs = (Driver::Ebs, Access::EXT4), pool = (Driver::Local, Access::XFS));
fn a_new_pod_reads_the_files_that_another_wrote((driver, access): (Driver, Access)) {
    let cluster = lab::shared();
    let claim = cluster.claim(driver, access, access.small_size());
    let written = claim.run(
        "mkdir /data/folder; head -c 4000000 /dev/urandom >/data/folder/noise; echo hi >/data/note
         md5sum /data/folder/noise /data/note",
    );
    assert_eq!(written.lines().count(), 2, "{written}");
    claim.release();
    assert_eq!(claim.run("md5sum /data/folder/noise /data/note"), written);
    claim.delete();
}

cases!(a_new_pod_reads_the_100_mib_that_dd_wrote_to_a_raw_claim:
    ebs = Driver::Ebs, pool = Driver::Local);
fn a_new_pod_reads_the_100_mib_that_dd_wrote_to_a_raw_claim(driver: Driver) {
    let cluster = lab::shared();
    let claim = cluster.claim(driver, Access::Block, 128 * MIB);
    // No fsync: kubelet holds the device open, so only the unstage can flush these writes.
    let written = claim.run(
        "[ -b /data ]; dd if=/dev/urandom of=/tmp/noise bs=1M count=100 iflag=fullblock status=none
         dd if=/tmp/noise of=/data bs=1M status=none; stat -c %s /tmp/noise; md5sum </tmp/noise",
    );
    let (size, sum) = written.split_once('\n').unwrap();
    assert_eq!(size, (100 * MIB).to_string());
    claim.release();
    assert_eq!(claim.run("dd if=/data bs=1M count=100 status=none | md5sum"), sum);
    claim.delete();
}

cases!(two_pods_share_a_claim_with_fs_group_and_sub_path: ebs = Driver::Ebs, pool = Driver::Local);
fn two_pods_share_a_claim_with_fs_group_and_sub_path(driver: Driver) {
    let cluster = lab::shared();
    let claim = cluster.claim(driver, Access::EXT4, 32 * MIB);
    let pod = |user: u32, script: String| {
        let mut pod = claim.pod(&format!("{script}; ls /data"));
        pod["spec"]["securityContext"] =
            json!({"runAsUser": user, "runAsGroup": user, "fsGroup": 2000});
        pod
    };
    let read = |file: &str| {
        format!("until [ -s {file} ]; do sleep 1; done; cat {file}; stat -c %u:%g {file}")
    };
    // One asks and waits for the answer, so both must have the claim at the same time. Only kubelet
    // makes the folder: one that a pod made would be closed to the other.
    let whole = pod(1001, read("/data/part/first") + "; echo from 1001 >/data/part/second");
    let mut part = pod(1002, format!("echo from 1002 >/data/first; {}", read("/data/second")));
    part["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "part".into();

    let (whole, part) = (claim.start(whole), claim.start(part));
    assert_eq!(part.finish(), "from 1001\n1001:2000\nfirst\nsecond");
    assert_eq!(whole.finish(), "from 1002\n1002:2000\nlost+found\npart");
    claim.delete();
}
