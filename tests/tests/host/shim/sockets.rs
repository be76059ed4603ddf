//! The shim's sockets, and kubelet's registration through one of them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use blockagent_csi::registration::registration_client::RegistrationClient;
use blockagent_csi::registration::{InfoRequest, PluginInfo};
use blockagent_tests::*;
use rustix::process::Signal;

use super::Pod;
use crate::http2::Connection;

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
        let mut connection = Connection::open(&socket.path);
        connection.start_call(method);
        assert_mentions(&connection.read_reply(), &[expected]);
    }
}
