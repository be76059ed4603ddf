//! What the shim does when kubelet fails to register it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use blockagent_csi::registration::RegistrationStatus;
use blockagent_csi::registration::registration_client::RegistrationClient as Client;
use blockagent_tests::*;
use rustix::process::Signal;

use super::Pod;
use super::sockets::{REGISTERING, plugin_info, registration};

/// Tells the shim the result, as kubelet does. The socket may be in the middle of being replaced.
pub fn notify(pod: &Pod, plugin_registered: bool) {
    let status = RegistrationStatus { plugin_registered, error: "no CSINode".into() };
    wait_for("the registration socket", || {
        registration(pod).call(Client::new, status.clone(), Client::notify_registration_status).ok()
    });
}

#[test]
fn a_failed_registration_gets_a_new_socket_after_a_backoff_that_a_success_resets() {
    let node = Node::builder().stopped();
    let pod = Pod::new(&node);
    let mut shim = pod.start(REGISTERING);
    let (socket, info) = (registration(&pod).path, plugin_info(&pod));
    for (round, succeeds_first) in [false, false, false, true].into_iter().enumerate() {
        // Kubelet notices only a new file. The link keeps the old one's number from being reused.
        let old = node.scratch.join(format!("old-{round}.sock"));
        fs::hard_link(&socket, &old).unwrap();
        if succeeds_first {
            notify(&pod, true);
        }
        notify(&pod, false);
        shim.wait_until("a new socket", || {
            socket.metadata().is_ok_and(|new| new.ino() != old.metadata().unwrap().ino())
        });
        assert_eq!(plugin_info(&pod), info);
    }
    let log = shim.log();
    let backoffs: Vec<_> =
        log.lines().filter_map(|line| Some(line.split_once("retry_in=")?.1)).collect();
    assert_eq!(backoffs, ["1s", "2s", "4s", "1s"], "{log}");

    notify(&pod, false);
    shim.signal(Signal::TERM);
    assert!(shim.wait().success());
    assert_eq!(fs::read_dir(&pod.dir).unwrap().count(), 0);
}
