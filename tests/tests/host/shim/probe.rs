//! Probe while the agent cannot answer. A sidecar exits on an error, so there must be none.

use blockagent_tests::*;
use rustix::process::Signal;

#[test]
fn probe_says_not_ready_while_the_agent_is_down_and_logs_the_reason_once() {
    let node = Node::builder().stopped();
    let shim = node.local();
    for _ in 0..5 {
        assert!(!shim.is_ready());
    }
    let log = shim.process.log();
    assert_eq!(log.matches("Probe: not ready").count(), 1, "{log}");
    assert_mentions(&log, &[node.api.path.to_str().unwrap(), "systemctl start"]);

    node.start_agent();
    assert!(shim.is_ready());
    assert_mentions(&shim.process.log(), &["Probe: ready"]);
    node.kill_agent();
    assert!(!shim.is_ready());
}

#[test]
fn probe_says_not_ready_before_its_deadline_while_the_agent_hangs() {
    let node = Node::start();
    let connected = node.local();
    assert!(connected.is_ready());
    node.signal_agent(Signal::STOP);
    for shim in [connected, node.disks()] {
        assert!(!shim.with_deadline(SHORT_DEADLINE).is_ready());
    }
    node.signal_agent(Signal::CONT);
    assert!(connected.is_ready());
}
