//! Callers retry for ever, so a failure must be cheap to repeat, and a repeat must finish the job.

use std::fs;

use blockagent_tests::*;

use crate::interrupted_copies::{CopyPause, assert_write_passes, one_pass_node};
use crate::snapshots::volume_with_data;

/// How often `call` makes the agent freeze a filesystem.
pub fn freezes(node: &Node, call: impl FnOnce()) -> usize {
    let trace = node.trace_agent("-e ioctl");
    call();
    trace.finish().matches("FIFREEZE").count()
}

#[test]
fn a_copy_that_cannot_fit_in_the_freeze_is_refused_without_one() {
    let node = one_pass_node(Pool::Ext4).set("pool.freeze_seconds", 0.001).start();
    let origin = volume_with_data(&node, Access::XFS, &data::noise(1, MIB).repeat(128));
    let refused = || {
        let words = ["trace_latency is off", "would take about", "not begun", "freeze_seconds"];
        origin.snapshot("moment").refused(Code::FailedPrecondition, &words);
        let clone = node.local().create_from(Source::Volume(&origin.id), "clone", 0, Access::XFS);
        clone.refused(Code::FailedPrecondition, &words);
    };
    assert_eq!(freezes(&node, refused), 0);
    assert_eq!(node.pool_entries(), [origin.id.as_str()]);

    origin.tear_down();
    origin.snapshot("moment").unwrap();
}

cases!(a_copy_that_outlasted_its_freeze_gets_another_only_once_it_is_more_likely_to_fit:
    longer_limit = true, less_data = false);
fn a_copy_that_outlasted_its_freeze_gets_another_only_once_it_is_more_likely_to_fit(
    raise_limit: bool,
) {
    let node = one_pass_node(Pool::Ext4).set("pool.freeze_seconds", 5).start();
    let origin = volume_with_data(&node, Access::EXT4, &data::noise(1, 16 * MIB));
    CopyPause::at(&node, ("pwrite64", 1), "snap", "moment")
        .during(|| origin.snapshot("moment"), || assert_write_passes(&origin))
        .refused(Code::FailedPrecondition, &["outlasted"]);

    let words = ["freeze_seconds", "not frozen again"];
    let refused = || origin.snapshot("moment").refused(Code::FailedPrecondition, &words);
    assert_eq!(freezes(&node, refused), 0);
    node.restart_agent();
    origin.tear_down();
    origin.bring_up();
    assert_eq!(freezes(&node, refused), 0);

    if raise_limit {
        node.set("pool.freeze_seconds", 30);
        node.restart_agent();
    } else {
        fs::remove_file(origin.data_path()).unwrap();
        node.blockctl(&["trim"]).success();
    }
    assert_eq!(freezes(&node, || drop(origin.snapshot("moment").unwrap())), 1);
}

/// Makes the folder's sync fail, or kills the agent there, and checks that the repeat syncs it.
#[track_caller]
fn assert_repeat_syncs(node: &Node, dir: &std::path::Path, kill: bool, call: impl Fn() -> bool) {
    let on_folder = format!("-P {} -e fsync", dir.display());
    let fault = if kill { "signal=KILL" } else { "error=EIO" };
    let trace = node.trace_agent(&format!("{on_folder} -e inject=fsync:{fault}"));
    assert!(!call());
    trace.wait_for("fsync(");
    if kill {
        // strace can hang if it is told to detach from a program that is dying.
        wait_for("the agent to end", || node.agent_exit());
        node.start_agent();
    }
    drop(trace);
    let trace = node.trace_agent(&on_folder);
    assert!(call());
    assert_mentions(&trace.finish(), &["fsync(", "= 0"]);
}

cases!(a_repeat_syncs_the_folder_that_the_first_call_left_unsynced: failed = false, killed = true);
fn a_repeat_syncs_the_folder_that_the_first_call_left_unsynced(kill: bool) {
    let node = Node::start();
    let pooled = node.local().create("data", 32 * MIB, Access::Block).unwrap();
    pooled.stage().unwrap();
    assert_repeat_syncs(&node, &node.pool_dir.join(&pooled.id), kill, || pooled.publish().is_ok());
    pooled.tear_down();
    assert_repeat_syncs(&node, &node.pool_dir, kill, || pooled.delete().is_ok());

    node.disk("disk", 32 * MIB);
    let (disk, marks) = (node.disks().volume("disk", Access::EXT4), node.state_dir.join("disks"));
    assert_repeat_syncs(&node, &marks, kill, || disk.stage().is_ok());
    disk.unstage().unwrap();
    let volume = Some(api::VolumeRef { id: "disk".into(), ..Default::default() });
    let forget = api::ForgetVolumeRequest { volume, ..Default::default() };
    assert_repeat_syncs(&node, &marks, kill, || {
        node.api.agent(forget.clone(), AgentClient::forget_volume).is_ok()
    });
}
