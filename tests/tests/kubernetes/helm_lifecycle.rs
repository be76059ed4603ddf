//! From the released manifests to the Helm chart, and on through its life, beneath running pods.
//! The commands are an operator's: nothing that they install is changed for the test.

use std::path::Path;

use blockagent_tests::cluster::{WAIT_TIMEOUT, program};
use blockagent_tests::process::command;
use blockagent_tests::{Access, MIB, Output};

use crate::lab::{self, Cluster, Driver, NODE, built_path, each, manifest_path, restarts};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CHART: &str = "blockagent helm/blockagent --set local.enabled=true,ebs.enabled=true --wait";
const OURS: &str = "--selector=app.kubernetes.io/name=blockagent";

#[test]
fn adopting_upgrading_uninstalling_and_installing_again_disturb_no_pod() {
    let guard = lab::without_drivers();
    let cluster = &*guard;
    let released = built_path("released-manifests");
    let folders = [released.join("local"), manifest_path("local")];
    cluster.import_sidecars(&folders.map(|folder| cluster.kubectl.read(&folder)).concat());
    cluster.kubectl.create(&cluster.kubectl.read(&released.join("extras/ebs-driver.yaml"))[0]);
    apply(cluster, &released);
    assert_running(cluster, VERSION);

    let claims = Driver::BOTH.map(|driver| cluster.claim(driver, Access::EXT4, 32 * MIB));
    let writers = each(&claims, |claim| claim.start_writer());
    let identities = || {
        each(&writers, |writer| {
            writer.assert_writing();
            let pod = writer.pod().object();
            (pod["metadata"]["uid"].clone(), writer.pod().container(), restarts(&pod))
        })
    };
    let before = identities();

    apply(cluster, &manifest_path(""));
    assert_running(cluster, VERSION);
    assert_eq!(identities(), before, "after today's manifests");

    helm(cluster, &format!("install {CHART} --take-ownership --server-side=false"));
    assert_running(cluster, VERSION);
    assert_new_claims_work(cluster);
    assert_eq!(identities(), before, "after the adoption");

    // With another name for the image, the upgrade has to replace the pods.
    let image = "docker.io/library/blockagent-csi";
    cluster.guest.run(format!("ctr --namespace k8s.io images tag {image}:{VERSION} {image}:next"));
    helm(cluster, &format!("upgrade {CHART} --set image.tag=next"));
    assert_running(cluster, "next");
    assert_new_claims_work(cluster);
    assert_eq!(identities(), before, "after the upgrade");

    helm(cluster, "uninstall blockagent --wait");
    let kinds = "daemonsets,deployments,pods,serviceaccounts,roles,rolebindings,clusterroles,\
                 clusterrolebindings,storageclasses";
    let left = || cluster.kubectl.system().run(&format!("get -o name {kinds} {OURS}"));
    lab::wait_for("the drivers' objects to go", || left().is_empty().then_some(()));
    // Without it, Kubernetes would try to attach the writer's volume.
    cluster.kubectl.get(&format!("csidriver {}", Driver::Local.name()));
    cluster.kubectl.watch("csinode", NODE, |node| node["spec"]["drivers"].is_null());
    assert_eq!(identities(), before, "with no driver");

    helm(cluster, &format!("install {CHART}"));
    assert_running(cluster, VERSION);
    assert_new_claims_work(cluster);
    assert_eq!(identities(), before, "after the new install");

    // The new install takes down what the first one set up.
    each(claims.into_iter().zip(writers), |(claim, writer)| {
        let written = writer.stop();
        claim.release();
        assert!(claim.run("cat /data/file").trim().parse::<u64>().unwrap() >= written);
        claim.delete();
    });
    cluster.assert_nothing_was_forbidden();
}

fn apply(cluster: &Cluster, manifests: &Path) {
    for driver in Driver::BOTH {
        let mut kubectl = cluster.kubectl.command("apply -k");
        Output::of(kubectl.arg(manifests.join(driver.backend()))).success();
    }
}

#[track_caller]
fn helm(cluster: &Cluster, line: &str) {
    let kubectl = cluster.kubectl.command("");
    let mut helm = command(program("helm"));
    helm.envs(kubectl.get_envs().map(|(key, value)| (key, value.unwrap())));
    helm.current_dir(manifest_path("..")).args(line.split_whitespace());
    helm.args(["--namespace=kube-system", &format!("--timeout={}s", WAIT_TIMEOUT.as_secs())]);
    Output::of(&mut helm).success();
}

/// Waits for every rollout, and for kubelet to register shims from the image with this tag.
fn assert_running(cluster: &Cluster, tag: &str) {
    let (kubectl, timeout) = (cluster.kubectl.system(), WAIT_TIMEOUT.as_secs());
    kubectl.run(&format!("rollout status daemonsets,deployments {OURS} --timeout={timeout}s"));
    for driver in Driver::BOTH {
        let image = cluster.shim(driver).object()["spec"]["containers"][0]["image"].take();
        assert_eq!(image, format!("blockagent-csi:{tag}"));
    }
}

fn assert_new_claims_work(cluster: &Cluster) {
    each(Driver::BOTH, |driver| {
        let claim = cluster.claim(driver, Access::EXT4, 32 * MIB);
        assert_eq!(claim.run("echo new >/data/note; sync /data/note; cat /data/note"), "new");
        claim.delete();
    });
}
