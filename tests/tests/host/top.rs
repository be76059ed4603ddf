//! `blockctl top`.

use blockagent_tests::process::Output;
use blockagent_tests::*;
use serde_json::Value;

use crate::latency::{filled, while_reading};

const ONCE: [&str; 5] = ["top", "--interval", "0.3", "--count", "1"];

#[test]
fn the_busy_volume_comes_first_with_its_rates_and_percentiles() {
    let node = Node::start();
    let name = "busy \"one\"\\";
    let (busy, idle) = (filled(&node, name, Access::Block), filled(&node, "idle", Access::Block));
    node.local().create("unused", 32 * MIB, Access::Block).unwrap();

    let (loads, table) = while_reading(&busy, || {
        let loads = wait_for("an interval with reads", || {
            let loads = node.blockctl(&[&ONCE[..], &["--json"]].concat()).json();
            let read = &loads[0]["read"];
            (read["iops"].as_f64() >= Some(100.0) && !read["p99_seconds"].is_null())
                .then_some(loads)
        });
        let has_times = |table: &String| table.contains("µs") || table.contains("ms");
        (loads, wait_for("another", || Some(node.blockctl(&ONCE).success()).filter(has_times)))
    });

    let ids: Vec<_> = loads.as_array().unwrap().iter().map(|load| &load["id"]).collect();
    assert_eq!(ids, [&busy.id, &idle.id].map(|id| Value::from(id.as_str())).each_ref());
    assert_eq!(loads[0]["name"], name);
    let read = |field: &str| loads[0]["read"][field].as_f64().unwrap();
    assert_eq!((read("bytes_per_second") / read("iops") / 1024.0).round(), 4.0, "{loads}");
    assert!(0.0 < read("p50_seconds") && read("p50_seconds") < read("p99_seconds"), "{loads}");
    assert_eq!(loads[1]["read"]["iops"], 0.0);
    assert_eq!(loads[1]["read"]["p99_seconds"], Value::Null);
    assert_mentions(&table, &["R-IOPS", "R-P50", "W-P99", r#""busy \"one\"\\""#, "idle"]);
}

#[test]
fn on_a_terminal_each_table_replaces_the_last_and_in_a_pipe_they_follow_one_another() {
    let node = Node::builder().set("metrics.trace_latency", false).start();
    assert_mentions(&node.blockctl(&ONCE).success(), &["no volume is in use"]);
    filled(&node, "data", Access::Block);

    let piped = node.blockctl(&["top", "-i", "0.1", "-c", "2"]).success();
    assert_eq!((piped.matches("VOLUME").count(), piped.contains('\x1b')), (2, false), "{piped}");
    assert_mentions(&piped, &["not traced", "blockctl doctor"]);

    let shown = Output::of(&mut node.blockctl_on_terminal("top -i 0.1 -c 2"));
    assert_eq!(shown.success().matches("\x1b[2J").count(), 2);
}

#[test]
fn a_senseless_interval_or_count_and_an_absent_agent_are_errors() {
    let node = Node::builder().stopped();
    for interval in ["0", "nan", "inf", "1e99", "soon", "-1"] {
        node.blockctl(&["top", &format!("--interval={interval}")]).failure(&["0.1 to 3600"]);
    }
    node.blockctl(&["top", "--count=0"]).failure(&["--count"]);
    node.blockctl(&["top"]).failure(&[node.api.path.to_str().unwrap()]);
}
