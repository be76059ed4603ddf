//! The controller's memory in a large cluster, beside a real control plane.

use std::thread;
use std::time::{Duration, Instant};

use blockagent_tests::cluster::objects::*;
use blockagent_tests::cluster::{Controller, NodelessCluster};

use crate::Scale;
use crate::footprint::process_status;
use crate::report::Report;
use crate::report::Target::{self, AtMost};

const CLAIMS_ON_A_NODE: usize = 100;

pub fn run(scale: Scale, report: &mut Report) {
    let cluster = NodelessCluster::start();
    let kubectl = &cluster.kubectl;
    kubectl.install_snapshot_types();
    let nodes = scale.of(100);
    let claims = nodes * CLAIMS_ON_A_NODE;
    let mut peak = |when: &str, controller: &Controller| {
        let what = format!("The controller's peak memory, {claims} claims, {when}");
        let mebibytes = process_status(controller.process.pid(), "VmHWM:") / 1024.0;
        report.figure(&what, mebibytes, AtMost(64.0, " MiB"));
    };

    let controller = cluster.controller("1h");
    for index in 0..nodes {
        // Names as long as they are in a real cluster.
        let name = format!("ip-10-0-{index}-100.eu-central-1.compute.internal");
        let mut objects = vec![node(&name), capacity(&name, CLASS, "1Ti")];
        for claim in (0..CLAIMS_ON_A_NODE)
            .map(|claim| format!("data-a-tenants-database-replica-{index}-{claim}"))
        {
            objects.extend(volume_and_claim(&claim, CLASS, &name));
            if claim.ends_with('0') {
                objects.extend(snapshot_and_content(&claim, &name));
            }
        }
        kubectl.create_all(&objects);
    }
    while kubectl.run("get pvc --no-headers").contains("Pending") {
        thread::sleep(Duration::from_secs(10));
    }
    peak("while they are made", &controller);
    drop(controller);

    let start = Instant::now();
    let controller = cluster.controller("1h");
    let start_up = start.elapsed();
    peak("after a restart", &controller);

    kubectl.run("delete nodes --all --wait=false");
    let reported = || controller.problems(&[("kind", "PersistentVolumeClaim")]);
    blockagent_tests::wait_until("every claim to be reported", || reported() == claims);
    thread::sleep(Duration::from_secs(scale.of(30) as u64));
    peak("with every node lost", &controller);
    report.figure(
        &format!("The controller's start-up, {claims} claims"),
        start_up.as_secs_f64(),
        Target::None(" s"),
    );
}
