//! The shim's sockets, and kubelet's registration through one of them.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use blockagent_csi::registration::registration_client::RegistrationClient;
use blockagent_csi::registration::{InfoRequest, PluginInfo};
use blockagent_tests::*;
use rustix::process::Signal;

use super::Pod;

pub const REGISTERING: &str = "--backend=disk --node-id=n1 --registration-dir=.";

pub fn registration(pod: &Pod) -> Socket {
    Socket::new(pod.dir.join("disk.blockagent.io-reg.sock"))
}

pub fn plugin_info(pod: &Pod) -> PluginInfo {
    let call = || {
        registration(pod).call(
            RegistrationClient::new,
            InfoRequest {},
            RegistrationClient::get_info,
        )
    };
    wait_for("the registration socket", || call().ok())
}

#[test]
fn kubelet_is_told_the_drivers_name_and_the_sockets_path_on_the_host() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let own = pod.csi.socket.path.to_str().unwrap();
    for (flag, endpoint) in
        [("", own), ("--kubelet-registration-path=/host/a.sock", "/host/a.sock")]
    {
        let _shim = pod.start(&format!("{REGISTERING} {flag}"));
        let expected = PluginInfo {
            r#type: "CSIPlugin".into(),
            name: "disk.blockagent.io".into(),
            endpoint: endpoint.into(),
            supported_versions: vec!["1.0.0".into()],
        };
        // A restarted kubelet asks again.
        assert_eq!([plugin_info(&pod), plugin_info(&pod)], [expected.clone(), expected]);
    }
}

#[test]
fn a_killed_shims_sockets_are_replaced_a_live_ones_kept_and_a_stopped_ones_removed() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let killed = pod.start(REGISTERING);
    plugin_info(&pod);
    drop(killed);
    // Kubelet notices only a new file. The link keeps the old one's number from being used again.
    let (socket, old) = (registration(&pod).path, node.scratch.join("old.sock"));
    fs::hard_link(&socket, &old).unwrap();

    let mut shim = pod.start(REGISTERING);
    plugin_info(&pod);
    assert_ne!(socket.metadata().unwrap().ino(), old.metadata().unwrap().ino());
    Output::of(&mut pod.command(REGISTERING)).failure(&["another process is listening"]);
    plugin_info(&pod);

    shim.signal(Signal::TERM);
    assert!(shim.wait().success());
    assert_eq!(fs::read_dir(&pod.dir).unwrap().count(), 0);
}

#[test]
fn a_registration_folder_that_cannot_be_used_is_named_and_no_socket_is_left() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    node.scratch.dir("roots");
    for (dir, fix) in [("../missing", "make its folder"), ("../roots", "let this user write")] {
        let line = format!("--backend=disk --node-id=n1 --registration-dir={dir}");
        Output::of(&mut pod.command(&line)).failure(&[dir, fix]);
        assert_eq!(fs::read_dir(&pod.dir).unwrap().count(), 0);
    }
}

/// Calls a method with an empty request, written by hand because no Rust client will send this
/// `:authority`. Returns the bytes of the reply.
fn call_with_the_path_as_authority(socket: &Path, method: &str) -> String {
    const DATA: u8 = 0;
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        let [high, low] = u16::try_from(payload.len()).unwrap().to_be_bytes();
        [&[0, high, low, kind, flags, 0, 0, 0, stream], payload].concat()
    };
    let authority = socket.to_str().unwrap().replace('/', "%2F");
    let fields = [
        [":method", "POST"],
        [":scheme", "http"],
        [":path", method],
        [":authority", &authority],
        ["content-type", "application/grpc"],
        ["te", "trailers"],
    ];
    let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let headers = fields.map(|[name, value]| [vec![0], text(name), text(value)].concat()).concat();
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    let call = [preface, frame(4, 0, 0, &[]), frame(1, 4, 1, &headers), frame(DATA, 1, 1, &[0; 5])];
    stream.write_all(&call.concat()).unwrap();
    loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
        stream.read_exact(&mut payload).unwrap();
        assert!(!matches!(head[3], 3 | 7), "{socket:?} reset the stream or the connection");
        if head[3] == DATA {
            return String::from_utf8_lossy(&payload).into();
        }
    }
}

#[test]
fn every_socket_takes_its_own_path_as_the_authority() {
    let node = Node::start();
    let pod = Pod::new(&node);
    let _shim = pod.start(REGISTERING);
    plugin_info(&pod);
    let cases = [
        (&registration(&pod), "/pluginregistration.Registration/GetInfo", "CSIPlugin"),
        (&pod.csi.socket, "/csi.v1.Identity/GetPluginInfo", "disk.blockagent.io"),
        (&node.api, "/blockagent.v1.Agent/GetPoolStatus", node.pool_dir.to_str().unwrap()),
    ];
    for (socket, method, expected) in cases {
        assert_mentions(&call_with_the_path_as_authority(&socket.path, method), &[expected]);
    }
}
