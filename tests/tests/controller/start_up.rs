//! A controller that is set up wrongly.

use blockagent_tests::process::{built_program, command};
use blockagent_tests::{Metrics, Output, http_get};

use crate::support::*;

#[test]
fn a_bad_command_line_is_refused_with_the_fix() {
    let cases: [(&[&str], &[&str]); 5] = [
        (&[], &["service account", "--kubeconfig"]),
        (&["--kubeconfig=/no/such/file"], &["/no/such/file"]),
        (&["--node-loss-grace-period=60"], &["60", "unit", "30m"]),
        (&["--node-loss-grace-period", "0s"], &["1s or more"]),
        (&["--http-endpoint=9810"], &["address and a port"]),
    ];
    for (arguments, words) in cases {
        Output::of(command(built_program(CONTROLLER)).args(arguments)).failure(words);
    }
}

#[test]
fn a_controller_that_cannot_see_the_nodes_does_not_take_them_for_lost() {
    let cluster = NodelessCluster::start();
    let kubectl = &cluster.kubectl;
    kubectl.create_all(
        &[[disposable_class(), node("a")], volume_and_claim("data", DISPOSABLE, "a")].concat(),
    );
    let role = format!("clusterrole/{CONTROLLER}");
    let rules = kubectl.get(&role)["rules"].take();
    let others =
        rules.as_array().unwrap().iter().filter(|rule| rule["resources"] != json!(["nodes"]));
    kubectl.patch(&role, json!({"rules": Vec::from_iter(others)}));
    wait_until_bound(kubectl);

    let mut controller = Controller::start(&mut cluster.controller_command("1s"));
    let is_for_nodes = |request: &Value| request["objectRef"]["resource"] == "nodes";
    let tries =
        || cluster.control_plane.controller_requests().into_iter().filter(is_for_nodes).count();
    // The third comes three seconds after the first.
    wait_until("the controller to try again", || tries() >= 3);
    let (status, why) = http_get(controller.address, "/healthz");
    assert_eq!((status, controller.problems(&[])), (503, 0));
    let address = controller.address;
    let ready = || Metrics::scrape(address).value("blockagent_controller_ready", &[]);
    assert_eq!(ready(), Some(0.0));
    assert_mentions(&why, &["cannot watch nodes", "ClusterRole blockagent-controller"]);

    kubectl.patch(&role, json!({"rules": rules}));
    controller.wait_until_ready();
    assert_eq!(ready(), Some(1.0));
    assert!(kubectl.get("pvc/data")["metadata"]["deletionTimestamp"].is_null());
}
