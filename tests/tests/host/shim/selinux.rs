//! The mount option that kubelet adds for a CSIDriver with `seLinuxMount`.

use blockagent_tests::*;

const CONTEXT: &str = r#"context="system_u:object_r:container_file_t:s0:c15,c25""#;
const OTHER_CONTEXT: &str = r#"context="system_u:object_r:container_file_t:s0:c15,c26""#;

#[test]
fn kubelets_context_is_taken_at_stage_and_publish_and_another_needs_a_new_stage() {
    let node = Node::start();
    let _disk = node.disk("data", 32 * MIB);
    let volume = node.disks().volume("data", Access::EXT4).with_flags(&["noatime", CONTEXT]);
    volume.bring_up();
    assert!(kernel::mount_at(&volume.target).has("noatime"));

    let relabelled = volume.with_flags(&["noatime", OTHER_CONTEXT]);
    relabelled.stage().refused(Code::AlreadyExists, &["data"]);
    volume.tear_down();
    relabelled.bring_up();
    relabelled.tear_down();
}
