//! Idle connections keep no caller out, and busy ones are never closed to make room.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use blockagent_tests::*;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use super::{MAX_CALLS, list};
use crate::boundary::{OTHER_UID, as_uid};
use crate::http2::Connection;
use crate::shim::relay::{HTTP, http_address};

const POOL_STATUS: &str = "/blockagent.v1.Agent/GetPoolStatus";
const WATCH: &str = "/blockagent.v1.Agent/WatchDevices";
const PLUGIN_INFO: &str = "/csi.v1.Identity/GetPluginInfo";
/// How many connections a server keeps beyond its limit of busy ones.
const SPARE: usize = 32;

/// How far a connection gets before it goes quiet.
#[derive(Clone, Copy)]
enum Idle {
    Silent,
    AmidHeaders,
    BeforeMessage,
    AfterCall,
}

fn idle_connections(path: &Path, method: &str, idle: Idle, count: usize) -> Vec<UnixStream> {
    // The tests that run at once hold more than the usual 1,024 descriptors.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let after = |steps: &dyn Fn(&mut Connection)| {
        let mut connection = Connection::open(path);
        connection.ping();
        steps(&mut connection);
        connection.socket
    };
    let connect = |_| match idle {
        Idle::Silent => UnixStream::connect(path).unwrap(),
        Idle::AmidHeaders => after(&|it| it.begin_headers(method)),
        Idle::BeforeMessage => after(&|it| it.begin_request(method)),
        Idle::AfterCall => after(&|it| {
            it.start_call(method);
            it.read_reply();
        }),
    };
    (0..count).map(connect).collect()
}

fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

#[track_caller]
fn await_at_most_descriptors(pid: u32, max: usize) {
    wait_until("the server to close what is over its limit", || descriptors(pid) <= max);
}

cases!(idle_connections_keep_no_caller_from_the_agent:
    silent = Idle::Silent,
    amid_headers = Idle::AmidHeaders,
    before_message = Idle::BeforeMessage,
    after_call = Idle::AfterCall,
);
fn idle_connections_keep_no_caller_from_the_agent(idle: Idle) {
    let node = Node::start();
    node.local().probe().unwrap();
    let before = descriptors(node.agent_pid());
    let flood = || idle_connections(&node.api.path, POOL_STATUS, idle, 300);
    let _held = [0, SHIM_UID].map(|uid| as_uid(uid, flood));

    node.blockctl(&["volumes"]).success();
    list(&node, SHIM_UID).unwrap();
    // The shim's own connection is the oldest of all.
    node.local().probe().unwrap();
    await_at_most_descriptors(node.agent_pid(), before + 2 * (128 + SPARE));
}

#[test]
fn idle_connections_of_a_uid_that_may_not_call_are_limited_and_it_still_learns_why() {
    let node = Node::start();
    let mut roots = Connection::open(&node.api.path);
    roots.ping();
    let before = descriptors(node.agent_pid());
    let _held = as_uid(OTHER_UID, || idle_connections(&node.api.path, "", Idle::Silent, 300));
    list(&node, OTHER_UID).refused(Code::PermissionDenied, &["allowed_uids"]);
    await_at_most_descriptors(node.agent_pid(), before + 16 + SPARE);
    roots.ping();
}

#[test]
fn half_sent_headers_of_a_uid_that_may_not_call_do_not_count_as_calls() {
    let node = Node::start();
    let flood = || idle_connections(&node.api.path, POOL_STATUS, Idle::AmidHeaders, 100);
    let _held = as_uid(OTHER_UID, flood);
    list(&node, OTHER_UID).refused(Code::PermissionDenied, &["allowed_uids"]);
}

#[test]
fn half_sent_requests_do_not_use_up_the_limit_of_calls() {
    let node = Node::start();
    let mut stalled = Connection::open(&node.api.path);
    (0..MAX_CALLS).for_each(|_| stalled.begin_request(POOL_STATUS));
    stalled.ping();
    node.blockctl(&["volumes"]).success();
    stalled.socket.read_to_end(&mut Vec::new()).expect("the agent should close it");
}

#[test]
fn a_long_call_a_watch_and_an_unread_reply_outlast_any_number_of_idle_connections() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let [mut watch, mut unread] = [WATCH, POOL_STATUS].map(|method| {
        let mut connection = as_uid(SHIM_UID, || Connection::open(&node.api.path));
        connection.start_call(method);
        connection
    });
    node.tools.hold("mkfs.ext4");
    thread::scope(|scope| {
        let stage = scope.spawn(|| volume.stage());
        node.tools.wait_for_run("mkfs.ext4");
        for idle in [Idle::AfterCall, Idle::BeforeMessage] {
            let _held = (
                as_uid(SHIM_UID, || idle_connections(&node.api.path, POOL_STATUS, idle, 300)),
                idle_connections(&volume.csi.socket.path, PLUGIN_INFO, idle, 600),
            );
        }
        node.tools.release("mkfs.ext4");
        stage.join().unwrap().unwrap();
    });
    watch.ping();
    assert_mentions(&unread.read_reply(), &[node.pool_dir.to_str().unwrap()]);
}

#[test]
fn a_connection_over_the_limit_is_closed_at_once() {
    let node = Node::start();
    let watch = |_| {
        let mut connection = Connection::open(&node.api.path);
        connection.start_call(WATCH);
        connection
    };
    let mut watches: Vec<_> = as_uid(SHIM_UID, || (0..128).map(watch).collect());
    let mut over = as_uid(SHIM_UID, || UnixStream::connect(&node.api.path).unwrap());
    over.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    assert_eq!(over.read(&mut [0]).unwrap(), 0);
    list(&node, 0).unwrap();
    watches.iter_mut().for_each(Connection::ping);
    watches.pop();
    wait_until("the shim to be served", || list(&node, SHIM_UID).is_ok());
}

cases!(idle_connections_keep_no_caller_from_the_shim:
    csi = ("csi.sock", PLUGIN_INFO, 512),
    registration = ("disk.blockagent.io-reg.sock", "/pluginregistration.Registration/GetInfo", 16),
);
fn idle_connections_keep_no_caller_from_the_shim((name, method, limit): (&str, &str, usize)) {
    let node = Node::builder().stopped();
    let dir = node.scratch.dir("registry");
    chown(&dir, Some(SHIM_UID), None).unwrap();
    let shim = node.shim(&format!("--backend disk --registration-dir {}", dir.display()));
    let path = if name == "csi.sock" { shim.socket.path.clone() } else { dir.join(name) };
    wait_until("the socket", || UnixStream::connect(&path).is_ok());
    let call = |connection: &mut Connection| {
        connection.start_call(method);
        assert_mentions(&connection.read_reply(), &["disk.blockagent.io"]);
    };
    let mut sidecar = Connection::open(&path);
    call(&mut sidecar);
    let before = descriptors(shim.process.pid());

    let _held = [Idle::Silent, Idle::BeforeMessage]
        .map(|idle| idle_connections(&path, method, idle, limit + 100));
    call(&mut Connection::open(&path));
    call(&mut sidecar);
    await_at_most_descriptors(shim.process.pid(), before + limit + SPARE);
}

/// Half of them send nothing, and the others half a request.
fn idle_http_connections(address: SocketAddr) -> Vec<TcpStream> {
    let connect = |start: &str| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(start.as_bytes()).unwrap();
        stream
    };
    ["", "GET /metrics HTTP/1.1\r\nHo"].repeat(100).into_iter().map(connect).collect()
}

#[test]
fn idle_connections_delay_no_scrape() {
    let node = Node::start();
    let shim = node.shim(&format!("--backend local {HTTP}"));
    let servers = [
        (node.agent_pid(), node.metrics_address()),
        (shim.process.pid(), http_address(&shim.process)),
    ];
    for (pid, address) in servers {
        Metrics::scrape(address);
        let (before, started) = (descriptors(pid), Instant::now());
        let _held = idle_http_connections(address);
        Metrics::scrape(address);
        await_at_most_descriptors(pid, before + 32 + SPARE);
        let timeout = Duration::from_secs(30);
        assert!(started.elapsed() < timeout, "the idle connections had to time out first");
    }
}

#[test]
fn a_scrape_under_way_outlasts_any_number_of_idle_connections() {
    let node = Node::start();
    let shim = node.shim(&format!("--backend local {HTTP}"));
    let address = http_address(&shim.process);
    node.signal_agent(Signal::STOP);
    let mut scrape = TcpStream::connect(address).unwrap();
    scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let _held = idle_http_connections(address);
    // The shim accepts in order, so by this answer it has made room for them all.
    assert_eq!(http_get(address, "/").0, 404);
    node.signal_agent(Signal::CONT);
    let mut reply = String::new();
    scrape.read_to_string(&mut reply).unwrap();
    assert_mentions(&reply, &["200 OK", "blockagent_"]);
}
