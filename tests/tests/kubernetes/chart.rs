//! What the Helm chart renders. These tests need no cluster.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use blockagent_tests::cluster::program;
use blockagent_tests::process::command;
use blockagent_tests::{Output, assert_mentions};
use serde_json::{Deserializer, Value, json};
use tempfile::{NamedTempFile, TempDir};

/// Objects by `Kind/name`.
type Objects = BTreeMap<String, Value>;

const DRIVERS: [&str; 3] = ["local", "ebs", "disk"];
const LOCAL: &str = "DaemonSet/blockagent-local";
const EBS: &str = "DaemonSet/blockagent-ebs";
const DISK: &str = "DaemonSet/blockagent-disk";
const RESIZER: &str = "Deployment/blockagent-local-resizer";
const CONTROLLER: &str = "Deployment/blockagent-controller";

fn deploy(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(path)
}

fn chart() -> PathBuf {
    deploy("helm/blockagent")
}

/// Runs `helm LINE CHART`, with `values` as a values file.
fn helm(line: &str, chart: &Path, values: &Value) -> Output {
    let home = TempDir::new().unwrap();
    let file = home.path().join("values.json");
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = command(program("helm"));
    helm.env("HOME", home.path()).args(line.split_whitespace());
    Output::of(helm.arg(chart).arg("--values").arg(file))
}

fn template(chart: &Path, values: &Value) -> Output {
    helm("template --namespace=kube-system blockagent", chart, values)
}

/// Reads YAML as kubectl does. An empty local patch is its way to do that with no server.
#[track_caller]
fn parse(yaml: &str) -> Objects {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, yaml).unwrap();
    let mut kubectl = command(program("kubectl"));
    kubectl.args("patch --local --type=merge --patch={} -o json -f".split(' ')).arg(file.path());
    let mut objects = Objects::new();
    for object in Deserializer::from_str(&Output::of(&mut kubectl).success()).into_iter() {
        let object: Value = object.unwrap();
        let id = [&object["kind"], &object["metadata"]["name"]].map(|it| it.as_str().unwrap());
        let earlier = objects.insert(id.join("/"), object);
        assert_eq!(earlier, None, "an object appears twice");
    }
    objects
}

#[track_caller]
fn render(values: &Value) -> Objects {
    parse(&template(&chart(), values).success())
}

/// `values`, with every driver and extra turned on.
fn everything(mut values: Value) -> Value {
    for part in DRIVERS.into_iter().chain(["snapshotClass", "podMonitor", "alerts", "dashboard"]) {
        values[part]["enabled"] = true.into();
    }
    values
}

fn pod<'a>(objects: &'a Objects, id: &str) -> &'a Value {
    &objects[id]["spec"]["template"]["spec"]
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap()
}

#[track_caller]
fn assert_same(rendered: &Objects, expected: &Objects) {
    assert_eq!(Vec::from_iter(rendered.keys()), Vec::from_iter(expected.keys()));
    for (id, object) in rendered {
        let other = &expected[id];
        assert!(object == other, "{id} is\n{object}\nin the chart, but should be\n{other}");
    }
}

/// A driver's kustomize folder, with the one thing that the chart adds to it.
fn kustomize(driver: &str) -> Objects {
    let mut kubectl = command(program("kubectl"));
    kubectl.arg("kustomize").arg(deploy("kubernetes").join(driver));
    let mut objects = parse(&Output::of(&mut kubectl).success());
    for object in objects.values_mut().filter(|object| object["kind"] == "CSIDriver") {
        object["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
    }
    objects
}

#[test]
fn each_driver_is_the_same_as_its_kustomize_folder() {
    assert_same(&render(&json!({})), &kustomize("local"));
    for driver in ["ebs", "disk"] {
        let values = json!({"local": {"enabled": false}, driver: {"enabled": true}});
        assert_same(&render(&values), &kustomize(driver));
    }
}

#[test]
fn the_extras_are_the_same_as_their_files() {
    let read = |path: &str| fs::read_to_string(deploy(path)).unwrap();
    let mut expected: Objects = DRIVERS.into_iter().flat_map(kustomize).collect();
    for extra in ["local-snapshot-class", "ebs-snapshot-class", "pod-monitor"] {
        expected.extend(parse(&read(&format!("kubernetes/extras/{extra}.yaml"))));
    }
    expected.extend(parse(&format!(
        "apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\n\
         metadata: {{name: blockagent, namespace: kube-system}}\nspec:\n  {}",
        read("prometheus/alerts.yml").replace('\n', "\n  ")
    )));
    let dashboard = json!({
        "apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {
            "name": "blockagent-dashboard", "namespace": "kube-system",
            "labels": {"grafana_dashboard": "1"},
        },
        "data": {"blockagent.json": read("grafana/blockagent.json")},
    });
    expected.insert("ConfigMap/blockagent-dashboard".into(), dashboard);
    // The snapshot class restarts the provisioner, which then finds the snapshot types.
    expected.get_mut(LOCAL).unwrap()["spec"]["template"]["metadata"]["annotations"] =
        json!({"local.blockagent.io/snapshot-class": "blockagent-local"});

    assert_same(&render(&everything(json!({}))), &expected);
}

#[test]
fn the_packaged_chart_has_this_version_renders_the_same_and_passes_lint() {
    let (dir, values) = (TempDir::new().unwrap(), everything(json!({})));
    let mut package = command(program("helm"));
    package.env("HOME", dir.path()).current_dir(&dir).arg("package").arg(chart());
    Output::of(&mut package).success();
    let archive = dir.path().join(concat!("blockagent-", env!("CARGO_PKG_VERSION"), ".tgz"));

    assert_eq!(template(&archive, &values).success(), template(&chart(), &values).success());
    for (chart, values) in [(chart(), json!({})), (archive, values)] {
        assert_mentions(&helm("lint --strict", &chart, &values).success(), &["0 chart(s) failed"]);
    }
}

#[test]
fn a_checkout_without_symbolic_links_is_refused() {
    let dir = TempDir::new().unwrap();
    let copy = dir.path().join("blockagent");
    Output::of(command("cp").arg("-RL").arg(chart()).arg(&copy)).success();
    let target = fs::read_link(chart().join("files/alerts.yml")).unwrap();
    fs::write(copy.join("files/alerts.yml"), target.to_str().unwrap()).unwrap();
    template(&copy, &everything(json!({}))).failure(&["files/alerts.yml", "core.symlinks"]);
}

#[test]
fn objects_and_role_bindings_follow_the_release_to_its_namespace() {
    let values = everything(json!({}));
    let moved = helm("template --namespace=2024 other", &chart(), &values).success();
    let usual = json!(render(&values)).to_string().replace("kube-system", "2024");
    assert_same(&parse(&moved), &serde_json::from_str(&usual).unwrap());
}

#[test]
fn images_and_resources_reach_their_containers() {
    let cpu = |amount| json!({"limits": {"cpu": amount}});
    let objects = render(&everything(json!({
        "image": {"repository": "example.com:5000/csi", "tag": "1.10", "pullPolicy": "Never"},
        "imagePullSecrets": [{"name": "registry"}],
        "resources": {"limits": {"cpu": 1, "memory": null}},
        "controller": {"resources": cpu(2)},
        "sidecars": {
            "provisioner": {"image": "mirror/provisioner:1", "resources": cpu(3)},
            "snapshotter": {"image": "mirror/snapshotter:2", "resources": cpu(4)},
            "resizer": {"image": "mirror/resizer:3", "resources": cpu(5)},
        },
    })));
    let ours = "example.com:5000/csi:1.10";
    for (id, name, image, limits) in [
        (LOCAL, "shim", ours, json!({"cpu": 1})),
        (EBS, "shim", ours, json!({"cpu": 1})),
        (DISK, "shim", ours, json!({"cpu": 1})),
        (CONTROLLER, "controller", ours, json!({"cpu": 2, "memory": "256Mi"})),
        (LOCAL, "provisioner", "mirror/provisioner:1", json!({"cpu": 3})),
        (LOCAL, "snapshotter", "mirror/snapshotter:2", json!({"cpu": 4})),
        (RESIZER, "resizer", "mirror/resizer:3", json!({"cpu": 5})),
    ] {
        let container = named(&pod(&objects, id)["containers"], name);
        assert_eq!(container["image"], image, "{id}");
        assert_eq!(container["imagePullPolicy"], json!((image == ours).then_some("Never")), "{id}");
        assert_eq!(container["resources"]["limits"], limits, "{id}");
        assert_eq!(pod(&objects, id)["imagePullSecrets"], json!([{"name": "registry"}]), "{id}");
    }
}

#[test]
fn node_selectors_add_up_and_the_resizer_tolerates_what_the_shims_do() {
    let (storage, system) = (json!({"key": "storage", "value": "yes"}), json!({"key": "system"}));
    let objects = render(&everything(json!({
        "nodeSelector": {"agent": true}, "tolerations": [storage],
        "local": {"nodeSelector": {"disks": 2}},
        "ebs": {"nodeSelector": null},
        "disk": {"nodeSelector": {"agent": false}},
        "controller": {"nodeSelector": {"role": "system"}, "tolerations": [system]},
    })));
    for (id, mut selector) in [
        (LOCAL, json!({"agent": "true", "disks": "2"})),
        (EBS, json!({"agent": "true"})),
        (DISK, json!({"agent": "false"})),
        (CONTROLLER, json!({"role": "system"})),
    ] {
        selector["kubernetes.io/os"] = "linux".into();
        assert_eq!(pod(&objects, id)["nodeSelector"], selector, "{id}");
    }
    for id in [LOCAL, EBS, DISK] {
        assert_eq!(pod(&objects, id)["tolerations"], json!([storage]), "{id}");
    }
    let [not_ready, unreachable] = ["not-ready", "unreachable"].map(|state| {
        let key = format!("node.kubernetes.io/{state}");
        json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30})
    });
    assert_eq!(pod(&objects, RESIZER)["tolerations"], json!([not_ready, unreachable, storage]));
    assert_eq!(pod(&objects, CONTROLLER)["tolerations"], json!([not_ready, unreachable, system]));
}

#[test]
fn flags_labels_and_kubelets_folder_reach_their_places() {
    let objects = render(&everything(json!({
        "kubeletDir": "/var/lib/k0s/kubelet/",
        "local": {"extraArgs": ["--expansion=offline"]},
        "ebs": {"extraArgs": ["--volume-attach-limit=9"]},
        "disk": {"extraArgs": ["--node-id={{ a }}: #b"]},
        "controller": {"nodeLossGracePeriod": "1h30m"},
        "podMonitor": {"labels": {"release": "a"}},
        "alerts": {"labels": {"release": 2}},
        "dashboard": {"labels": {"team": "c"}},
    })));
    for (id, flag) in [
        (LOCAL, "--expansion=offline"),
        (EBS, "--volume-attach-limit=9"),
        (DISK, "--node-id={{ a }}: #b"),
        (CONTROLLER, "--node-loss-grace-period=1h30m"),
    ] {
        let args = pod(&objects, id)["containers"][0]["args"].as_array().unwrap();
        assert!(args.contains(&flag.into()), "{id}: {args:?}");
    }
    for id in [LOCAL, EBS, DISK] {
        let folder = &named(&pod(&objects, id)["volumes"], "registration")["hostPath"]["path"];
        assert_eq!(folder, "/var/lib/k0s/kubelet/plugins_registry/blockagent", "{id}");
    }
    for (id, labels) in [
        ("PodMonitor/blockagent", json!({"release": "a"})),
        ("PrometheusRule/blockagent", json!({"release": "2"})),
        ("ConfigMap/blockagent-dashboard", json!({"grafana_dashboard": "1", "team": "c"})),
    ] {
        assert_eq!(objects[id]["metadata"]["labels"], labels, "{id}");
    }
}

#[test]
fn storage_classes_replace_the_default_and_hold_only_text() {
    let note = "a: \"b\" #c\n---\n{{ .Values }} <no value> \\ é";
    let (opt_in, default) =
        ("local.blockagent.io/on-node-loss", "storageclass.kubernetes.io/is-default-class");
    let mut objects = render(&everything(json!({
        "local": {"storageClasses": [{"name": "123"}, {
            "name": "fast", "reclaimPolicy": "Retain", "mountOptions": ["context=\"a:b,c\""],
            "annotations": {opt_in: "delete", default: true, "note": note},
            "parameters": {"pool": "no", "sectorSize": 4096, "preallocate": false},
        }]},
        "ebs": {"storageClasses": [{"name": "io", "parameters": {"iops": 20_000_000}}]},
    })));
    objects.retain(|_, object| object["kind"] == "StorageClass");
    let ids = ["StorageClass/123", "StorageClass/fast", "StorageClass/io"];
    assert_eq!(Vec::from_iter(objects.keys()), ids);
    let [plain, fast, io] = ids.map(|id| &objects[id]);

    assert_eq!(plain["provisioner"], "local.blockagent.io");
    assert_eq!(plain["parameters"], Value::Null);
    assert_eq!(fast["reclaimPolicy"], "Retain");
    assert_eq!(fast["mountOptions"], json!(["context=\"a:b,c\""]));
    let annotations = json!({opt_in: "delete", default: "true", "note": note});
    assert_eq!(fast["metadata"]["annotations"], annotations);
    let parameters = json!({"pool": "no", "sectorSize": "4096", "preallocate": "false"});
    assert_eq!(fast["parameters"], parameters);
    assert_eq!(io["provisioner"], "ebs.csi.aws.com");
    assert_eq!(io["parameters"], json!({"iops": "20000000"}));
}

#[test]
fn a_mistyped_key_or_value_is_refused_by_name() {
    let classes = |list| json!({"local": {"storageClasses": list}});
    let annotated = |annotations| classes(json!([{"name": "a", "annotations": annotations}]));
    let only_disk = json!({
        "local": {"enabled": false}, "disk": {"enabled": true}, "snapshotClass": {"enabled": true},
    });
    for (values, name) in [
        (json!({"kubeletDirectory": "/a"}), "kubeletDirectory"),
        (json!({"kubeletDir": "var/lib/kubelet"}), "kubeletDir"),
        (json!({"image": {"repo": "a"}}), "repo"),
        (json!({"image": {"repository": "example.com/csi:1"}}), "repository"),
        (json!({"image": {"tag": 1.10}}), "tag"),
        (json!({"image": {"pullPolicy": "always"}}), "pullPolicy"),
        (json!({"imagePullSecrets": ["registry"]}), "imagePullSecrets"),
        (json!({"ebs": {"enabled": "false"}}), "enabled"),
        (json!({"disk": {"storageClasses": []}}), "storageClasses"),
        (json!({"local": {"enabled": false}}), "No driver is enabled"),
        (json!({"local": {"extraArgs": ["--http-endpoint=:1"]}}), "extraArgs has --http-endpoint"),
        (json!({"nodeSelector": {"zone": ["a"]}}), "zone"),
        (json!({"tolerations": [{"efect": "NoSchedule"}]}), "efect"),
        (json!({"tolerations": [{"effect": "noschedule"}]}), "effect"),
        (json!({"resources": {"limit": {}}}), "limit"),
        (json!({"resources": {"limits": {"memory": "1GB"}}}), "memory"),
        (json!({"controller": {"gracePeriod": "1h"}}), "gracePeriod"),
        (json!({"controller": {"nodeLossGracePeriod": 60}}), "nodeLossGracePeriod"),
        (json!({"controller": {"nodeLossGracePeriod": "0s"}}), "nodeLossGracePeriod"),
        (json!({"sidecars": {"attacher": {}}}), "attacher"),
        (json!({"sidecars": {"resizer": {"tag": "v1"}}}), "tag"),
        (json!({"alerts": {"enable": true}}), "enable"),
        (json!({"snapshotClass": {"create": true}}), "create"),
        (only_disk, "snapshotClass.enabled needs"),
        (classes(json!([{"name": "a", "params": {}}])), "params"),
        (classes(json!([{"name": "a", "reclaimPolicy": "Keep"}])), "reclaimPolicy"),
        (classes(json!([{"name": "a", "parameters": {"pool": null}}])), "pool"),
        (classes(json!([{"name": "a"}, {"name": "a"}])), "the name a is used twice"),
        (annotated(json!({"local.blockagent.io/on-node-loss": "Delete"})), "on-node-loss: Delete"),
        (annotated(json!({"local.blockagent.io/on-node-lost": "delete"})), "on-node-lost"),
    ] {
        let mut refusal = template(&chart(), &values);
        // Helm first logs each symbolic link, and a word in those lines must not count.
        refusal.stderr.drain(..refusal.stderr.find("Error:").unwrap_or(0));
        refusal.failure(&[name]);
    }
}
