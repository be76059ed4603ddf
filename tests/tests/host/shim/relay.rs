//! What passes through the shim: calls, deadlines, health and metrics.

use std::net::{SocketAddr, TcpStream};
use std::thread;

use blockagent_tests::process::Daemon;
use blockagent_tests::*;

use super::registration::notify;
use super::sockets::{REGISTERING, plugin_info};
use super::{Pod, wait_for_log};

pub const HTTP: &str = "--http-endpoint=127.0.0.1:0";

pub fn http_address(shim: &Daemon) -> SocketAddr {
    wait_for_log(shim, "serving HTTP address=");
    let log = shim.log();
    let (_, rest) = log.rsplit_once("serving HTTP address=").unwrap();
    rest.lines().next().unwrap().parse().unwrap()
}

#[test]
fn a_call_is_unavailable_before_the_agent_starts_and_when_it_dies_midway() {
    let node = Node::builder().stopped();
    let socket = node.api.path.to_str().unwrap();
    let early = node.local().create("data", 32 * MIB, Access::EXT4);
    early.map(drop).refused(Code::Unavailable, &[socket, "systemctl start"]);

    node.start_agent();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    node.tools.hold("mkfs.ext4");
    thread::scope(|scope| {
        let stage = scope.spawn(|| volume.stage());
        node.tools.wait_for_run("mkfs.ext4");
        node.kill_agent();
        stage.join().unwrap().refused(Code::Unavailable, &[socket]);
    });
    volume.unstage().refused(Code::Unavailable, &["nothing is listening"]);

    node.tools.release("mkfs.ext4");
    node.start_agent();
    retry(|| volume.stage()).unwrap();
    volume.unstage().unwrap();
}

#[test]
fn the_callers_deadline_reaches_the_agent_which_answers_before_it() {
    let node = Node::start();
    let absent = node.disks().volume("absent", Access::EXT4);
    // Without the deadline, the agent would wait for a minute and the call would time out.
    absent.with_deadline(SHORT_DEADLINE).stage().refused(Code::NotFound, &["absent"]);
}

#[test]
fn an_ebs_alias_stands_for_the_controllers_volume_in_every_call() {
    let node = Node::start();
    let _disk = node.disk("vol-0abc", 32 * MIB);
    let shim = node.shim("--backend ebs");
    let mut volume = shim.volume("local-ebs://dev/xvdbf", Access::EXT4);
    volume.stage().refused(Code::InvalidArgument, &["volumeID"]);
    volume.publish_context.insert("volumeID".into(), "vol-0abc".into());
    volume.bring_up();
    assert!(node.inspect("vol-0abc").staging.is_some());
    volume.stats().unwrap();
    assert_eq!(volume.expand(32 * MIB).unwrap(), 32 * MIB);
    volume.tear_down();
    volume.tear_down();
    node.assert_released();
}

#[test]
fn the_health_check_follows_the_agent_and_the_registration() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let shim = pod.start(&format!("{REGISTERING} {HTTP}"));
    let address = http_address(&shim);
    let assert_page = |path, status, word| {
        let (got, body) = http_get(address, path);
        assert_eq!(got, status, "{path}: {body}");
        assert_mentions(&body, &[word]);
    };
    assert_page("/healthz", 503, "cannot reach blockagent");
    assert_page("/metrics", 503, "cannot reach blockagent");
    assert_page("/", 404, "/metrics");
    node.start_agent();
    let _silent_client = TcpStream::connect(address).unwrap();
    assert_page("/healthz", 200, "ok");

    plugin_info(&pod);
    for (plugin_registered, status, word) in [(false, 503, "no CSINode"), (true, 200, "ok")] {
        notify(&pod, plugin_registered);
        assert_page("/healthz", status, word);
    }
    let taken = format!("--backend=disk --node-id=n1 --endpoint=b.sock --http-endpoint={address}");
    Output::of(&mut pod.command(&taken)).failure(&["in use", "--http-endpoint"]);
}

#[test]
fn a_shim_relays_the_metrics_of_its_own_backends_volumes_only() {
    let node = Node::builder().set("metrics.listen", "").start();
    let _disk = node.disk("linked", 32 * MIB);
    let pooled = node.local().create("data", 32 * MIB, Access::Block).unwrap();
    let linked = node.disks().volume("linked", Access::Block);
    pooled.bring_up();
    linked.bring_up();
    for (backend, own, other) in [("local", &pooled, &linked), ("ebs", &linked, &pooled)] {
        let shim = node.shim(&format!("--backend {backend} {HTTP}"));
        // By its first answer, it has logged its address after any earlier shim's.
        shim.probe().unwrap();
        let metrics = Metrics::scrape(http_address(&shim.process));
        let size = metrics.value("blockagent_volume_size_bytes", &[("volume_id", &own.id)]);
        assert_eq!(size, Some((32 * MIB) as f64), "{}", metrics.0);
        assert!(!metrics.0.contains(&format!("\"{}\"", other.id)), "{}", metrics.0);
    }
}

#[test]
fn only_an_ebs_alias_may_have_a_filesystem_and_read_write_many() {
    let node = Node::start();
    let _disk = node.disk("vol-0abc", 32 * MIB);
    let shim = node.shim("--backend ebs");
    let shared = |id| shim.volume(id, Access::EXT4).with_mode(Mode::MultiNodeMultiWriter);
    shared("vol-0abc").stage().refused(Code::FailedPrecondition, &["one node only"]);

    let mut first = shared("local-ebs://dev/xvdbf");
    first.publish_context.insert("volumeID".into(), "vol-0abc".into());
    first.bring_up();
    first.write(b"data");
    let second = first.for_pod("second");
    second.publish().unwrap();
    second.assert_holds(b"data");
    second.unpublish().unwrap();
    first.tear_down();
    node.assert_released();
}
