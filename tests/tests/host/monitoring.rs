//! The metrics as a real Prometheus takes them, with the shipped config, alerts and dashboard.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use blockagent_tests::process::{Daemon, Output, SYSTEM_PATH, built_program, command};
use blockagent_tests::*;
use serde_json::Value;

use crate::latency::{filled, while_reading};
use crate::shim::relay::{HTTP, http_address};

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(project(path)).unwrap()
}

/// The installed program, or else the one that `make test-host` unpacked.
fn program(name: &str) -> Command {
    let installed = SYSTEM_PATH.split(':').any(|dir| Path::new(dir).join(name).is_file());
    if installed { command(name) } else { command(built_program(name)) }
}

/// Gives the node a series of every metric but those of AWS's disks. Returns a volume that a pod uses.
fn populate(node: &Node) -> Volume {
    let damaged = node.local().create("damaged", 32 * MIB, Access::Block).unwrap();
    fs::remove_file(node.image(&damaged.id)).unwrap();
    let volume = filled(node, "data", Access::EXT4);
    node.blockctl(&["limit", "data", "--read-iops", "1e6", "--read-bandwidth", "100G"]).success();
    volume
}

struct Prometheus {
    address: SocketAddr,
    _process: Daemon,
}

impl Prometheus {
    /// With the shipped config, but for its target and its pace.
    fn start(scratch: &Scratch, targets: &[SocketAddr]) -> Self {
        let (dir, shipped) = (scratch.dir("prometheus"), read("deploy/prometheus/prometheus.yml"));
        let default = r#"["127.0.0.1:9788"]"#;
        assert!(shipped.contains(default));
        let targets: Vec<_> = targets.iter().map(SocketAddr::to_string).collect();
        let config = shipped.replace(default, &format!("{targets:?}")).replace("15s", "2s");
        fs::write(dir.join("prometheus.yml"), config + "global: {evaluation_interval: 1s}")
            .unwrap();
        fs::copy(project("deploy/prometheus/alerts.yml"), dir.join("alerts.yml")).unwrap();

        let mut prometheus = program("prometheus");
        prometheus.current_dir(&dir).arg("--web.listen-address=127.0.0.1:0");
        prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        let mut process = Daemon::start(&mut prometheus, &dir.join("log"));
        let log = || fs::read_to_string(dir.join("log")).unwrap();
        process.wait_until("Prometheus to start", || log().contains("Server is ready"));
        let address = wait_for("its address", || {
            log().split_once(r#""Listening on" address="#)?.1.lines().next()?.parse().ok()
        });
        Self { address, _process: process }
    }

    fn get(&self, path: &str) -> Value {
        let (status, body) = http_get(self.address, &format!("/api/v1/{path}"));
        assert_eq!(status, 200, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }

    /// The series that have a number.
    fn query(&self, query: &str) -> Vec<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let series = self.get(&format!("query?query={encoded}"))["result"].take();
        list(&series).iter().filter(|series| series["value"][1] != "NaN").cloned().collect()
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Each panel's title and queries, and the series that each variable takes its values from.
fn dashboard_queries() -> Vec<(String, String)> {
    let dashboard: Value = serde_json::from_str(&read("deploy/grafana/blockagent.json")).unwrap();
    assert!(list(&dashboard["panels"]).iter().any(|panel| panel["type"] == "heatmap"));
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut queries = Vec::new();
    for panel in list(&dashboard["panels"]) {
        let targets = list(&panel["targets"]).iter();
        queries.extend(targets.map(|target| (text(&panel["title"]), text(&target["expr"]))));
    }
    for variable in list(&dashboard["templating"]["list"]).iter().filter(|it| it["type"] == "query")
    {
        let call = text(&variable["query"]);
        let arguments = call.strip_prefix("label_values(").unwrap().strip_suffix(')').unwrap();
        let (series, label) = arguments.rsplit_once(", ").unwrap();
        let query = format!(r#"count by ({label}) ({series}) unless on ({label}) vector(1)"#);
        queries.push((text(&variable["name"]), query));
    }
    queries
}

#[test]
fn prometheus_scrapes_the_agent_and_the_shim_and_every_dashboard_query_has_data() {
    let node = Node::start();
    let shim = node.shim(&format!("--backend local {HTTP}"));
    let targets = [node.metrics_address(), http_address(&shim.process)];
    let prometheus = Prometheus::start(&node.scratch, &targets);
    let volume = populate(&node);

    let queries = dashboard_queries();
    assert!(queries.len() > 20, "{queries:?}");
    let pairs = targets.iter().flat_map(|target| queries.iter().map(move |query| (target, query)));
    while_reading(&volume, || {
        for (target, (title, query)) in pairs {
            let query = query.replace("$instance", &target.to_string());
            let query = query.replace("$volume", ".+").replace("$op", ".+");
            let query = query.replace("$__rate_interval", "5m");
            if title.starts_with("EBS") {
                // No EBS volume is here, but the query must still be a valid one.
                assert_eq!(prometheus.query(&query), [] as [Value; 0]);
                continue;
            }
            wait_until(&format!("data for {title}: {query}"), || {
                // Something for the panels of the agent's own operations to show.
                volume.stage().unwrap();
                !prometheus.query(&query).is_empty()
            });
        }
    });
    wait_until("both targets to be up", || prometheus.query("up == 1").len() == 2);

    let unhealthy = r#"ALERTS{alertname="BlockVolumeUnhealthy", reason="image_missing"}"#;
    wait_until("the alert from each target", || prometheus.query(unhealthy).len() == 2);
    for rule in list(&prometheus.get("rules")["groups"][0]["rules"]) {
        assert_ne!(rule["health"], "err", "{rule}");
    }
}

#[test]
fn the_alerts_pass_their_rule_tests() {
    // Without descriptors of its own, a test that starts meanwhile could keep promtool's pipes open.
    let _scratch = Scratch::create();
    let tests = project("deploy/prometheus/alerts_test.yml");
    Output::of(program("promtool").args(["test", "rules"]).arg(tests)).success();
}

#[test]
fn promtool_accepts_a_scrape_in_which_the_owners_names_stay_text() {
    let node = Node::start();
    populate(&node);
    let (name, escaped) = ("a\"} 1\nforged 1\\", r#"a\"} 1\nforged 1\\"#);
    let csi = node.local();
    let mut request = Csi::create_request(Source::Empty, "owned", 32 * MIB, Access::Block);
    request.parameters.insert("csi.storage.k8s.io/pvc/name".into(), name.into());
    request.parameters.insert("csi.storage.k8s.io/pvc/namespace".into(), "shop".into());
    let volume = csi.volume(&csi.create_with(request).unwrap().volume_id, Access::Block);
    let volume = volume.with_context("csi.storage.k8s.io/pod.name", name);
    volume.with_context("csi.storage.k8s.io/pod.namespace", "shop").bring_up();

    let metrics = node.metrics();
    let device = node.inspect(&volume.id).staging.unwrap().device;
    let labels = [
        ("volume_id", &*volume.id),
        ("kind", "pool"),
        ("device", &device),
        ("filesystem", "block"),
        ("claim_namespace", "shop"),
        ("claim_name", escaped),
        ("pod_namespace", "shop"),
        ("pod_name", escaped),
    ];
    assert_eq!(metrics.value("blockagent_volume_info", &labels), Some(1.0), "{}", metrics.0);
    let scrape = node.scratch.join("scrape");
    fs::write(&scrape, &metrics.0).unwrap();
    let mut promtool = program("promtool");
    Output::of(promtool.args(["check", "metrics"]).stdin(File::open(scrape).unwrap())).success();
}

#[test]
fn the_ebs_collector_counts_its_scrapes_in_the_drivers_buckets_and_the_local_shim_omits_it() {
    let node = Node::start();
    let local = node.shim(&format!("--backend local {HTTP}"));
    for scrapes in [1.0, 2.0] {
        let of_pool = Metrics::scrape(http_address(&local.process)).0;
        assert!(of_pool.contains("blockagent_pool_up 1") && !of_pool.contains("aws_ebs_csi_"));

        let metrics = node.metrics();
        let value = |name| metrics.value(&format!("aws_ebs_csi_nvme_collector_{name}"), &[]);
        let counts = ["scrapes_total", "errors_total", "duration_seconds_count"].map(value);
        assert_eq!(counts, [scrapes, 0.0, scrapes].map(Some));
        let buckets = metrics.lines("aws_ebs_csi_nvme_collector_duration_seconds_bucket", &[]);
        let bounds: Vec<_> = buckets.iter().map(|it| it.split('"').nth(3).unwrap()).collect();
        let expected = "0.001 0.0025 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10 +Inf";
        assert_eq!(bounds.join(" "), expected);
    }
}

/// The words in `text` that look like our metrics, and follow one of `after`.
fn names(text: &str, after: &[&str]) -> BTreeSet<String> {
    let is_ours = |name: &&str| name.starts_with("blockagent_") || name.starts_with("aws_");
    let rests = after.iter().flat_map(|after| text.split(after).skip(1));
    let words = rests.filter_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_').next());
    words.filter(is_ours).map(str::to_owned).collect()
}

#[test]
fn the_manual_lists_exactly_the_metrics_that_there_are() {
    let node = Node::start();
    populate(&node);
    let mut real = names(&node.metrics().0, &["# TYPE "]);
    // Those of AWS's disks cannot be scraped here. And a new metric may need more than this node has.
    for file in fs::read_dir(project("agent/src/metrics")).unwrap() {
        let path = file.unwrap().path();
        if !path.to_str().unwrap().ends_with("_tests.rs") {
            real.extend(names(&fs::read_to_string(path).unwrap(), &["\""]));
        }
    }
    real.extend(names(&read("controller/src/metrics.rs"), &["\""]));
    assert_eq!(names(&read("docs/metrics.md"), &["\n| `"]), real);

    let queries = read("deploy/grafana/blockagent.json") + &read("deploy/prometheus/alerts.yml");
    for name in names(&queries, &[" ", "(", "\""]) {
        let histogram = ["_bucket", "_count", "_sum"].iter().find_map(|it| name.strip_suffix(it));
        assert!(real.contains(histogram.unwrap_or(&name)), "{name} is used, but is no metric");
    }
}
