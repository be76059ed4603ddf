//! The files in deploy/kubernetes.

use std::fs;

use blockagent_tests::{GIB, Output, assert_mentions};
use serde_json::json;

use crate::lab::{self, Driver, manifest_path};

#[test]
fn the_api_server_accepts_every_manifest_whose_types_it_has() {
    let cluster = lab::exclusive();
    let paths = |dir| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let apply = |option, path| {
        let mut kubectl = cluster.kubectl.command("apply --dry-run=server --validate=strict");
        Output::of(kubectl.arg(option).arg(path))
    };
    let mut unknown = Vec::new();
    // The base is checked as a part of both drivers.
    for dir in paths(manifest_path("")).filter(|dir| !dir.ends_with("base")) {
        if dir.join("kustomization.yaml").exists() {
            assert_mentions(&apply("-k", dir).success(), &["daemonset.apps/"]);
            continue;
        }
        for outcome in paths(dir).map(|file| apply("-f", file)) {
            match outcome.stderr.split_once("no matches for kind \"") {
                Some((_, rest)) => unknown.push(rest.split('"').next().unwrap().to_owned()),
                None => assert_mentions(&outcome.success(), &["(server dry run)"]),
            }
        }
    }
    unknown.sort();
    unknown.dedup();
    assert_eq!(unknown, ["PodMonitor"]);
}

#[test]
fn only_the_socket_folders_keep_the_pods_from_the_restricted_standard() {
    let cluster = lab::shared();
    let kubectl = &cluster.kubectl;
    kubectl.run("create namespace strict");
    kubectl.run("label namespace strict pod-security.kubernetes.io/enforce=restricted");
    kubectl.watch("serviceaccount --namespace=strict", "default", |_| true);

    let objects =
        Driver::BOTH.map(|driver| kubectl.read(&manifest_path(driver.backend()))).concat();
    let specs = objects.iter().filter_map(|object| object.pointer("/spec/template/spec"));
    let mut folders = Vec::new();
    for mut spec in specs.cloned() {
        spec["serviceAccountName"] = "default".into();
        for volume in spec["volumes"].as_array_mut().into_iter().flatten() {
            if let Some(folder) = volume.as_object_mut().unwrap().remove("hostPath") {
                folders.push(folder["path"].as_str().unwrap().to_owned());
                volume["emptyDir"] = json!({});
            }
        }
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec});
        kubectl.run_with_input("create --dry-run=server --namespace=strict", &[pod]).success();
    }
    folders.sort();
    folders.dedup();
    let registry = "/var/lib/kubelet/plugins_registry/blockagent";
    let csi = ["/run/blockagent-csi/ebs", "/run/blockagent-csi/local"];
    assert_eq!(folders, ["/run/blockagent", csi[0], csi[1], registry]);
}

#[test]
fn the_controller_becomes_ready_with_the_rights_of_its_deployment() {
    lab::shared().assert_nothing_was_forbidden();
}

#[test]
fn the_examples_write_grow_and_restore() {
    let cluster = lab::shared();
    let example = |file: &str| cluster.kubectl.read(&manifest_path(&format!("examples/{file}")));
    let start = |file: &str| {
        let objects = example(file);
        let claim = cluster.create_claim(Driver::Local, &objects[0]);
        let pod = claim.start(objects[1].clone());
        (claim, pod)
    };
    let (raw, raw_pod) = start("raw-block.yaml");
    let (notes, notes_pod) = start("filesystem.yaml");
    let written = notes_pod.wait_for_text("hello");

    let snapshot = notes.snapshot(&example("snapshot.yaml")[0]);
    let (restored, restored_pod) = start("restore.yaml");
    cluster.kubectl.run_with_input("apply", &example("resize.yaml")).success();
    notes.hand_resize_to_kubelet();

    assert!(raw_pod.finish().lines().any(|line| line == "hello"));
    assert_eq!(restored_pod.finish(), written);
    notes.wait_for_size(2 * GIB);
    notes_pod.delete();
    for claim in [raw, notes, restored] {
        claim.delete();
    }
    snapshot.delete();
    cluster.assert_nothing_was_forbidden();
}
