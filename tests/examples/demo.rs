//! `make demo`: a pool volume's life over CSI, with both programs running in a scratch folder.

use std::time::Instant;

use blockagent_proto::size::Size;
use blockagent_tests::{Access, GIB, MIB, Node, SHIM_UID, Status, Volume, data};

fn main() -> Result<(), Status> {
    let node = Node::start();
    let csi = node.local();
    println!("In {}:", node.scratch.display());
    println!("  blockagent      pid {}, root", node.agent_pid());
    println!("  blockagent-csi  pid {}, uid {SHIM_UID}, no capabilities", csi.process.pid());

    println!("\nA claim for 1 GiB of XFS, and a pod that uses it");
    let volume = call("CreateVolume", || csi.create("demo", GIB, Access::XFS))?;
    call("NodeStageVolume (formats)", || volume.stage())?;
    call("NodePublishVolume", || volume.publish())?;
    let written = data::noise(1, 16 * MIB);
    volume.write(&written);
    println!("  The pod wrote 16 MiB, sha256 {:.16}", data::hash(&written));
    show_size(&volume);

    println!("\nThe claim grows to 2 GiB while the pod runs");
    call("ControllerExpandVolume", || volume.controller_expand(2 * GIB))?;
    call("NodeExpandVolume", || volume.expand(2 * GIB))?;
    show_size(&volume);
    assert!(volume.size_in_pod() > GIB, "the filesystem did not grow");

    println!("\n$ blockctl volumes");
    print!("{}", node.blockctl(&["volumes"]).success());
    show_metrics(&node, &volume);

    println!("\nThe pod is replaced");
    tear_down(&volume)?;
    let volume = volume.for_pod("second");
    call("NodeStageVolume", || volume.stage())?;
    call("NodePublishVolume", || volume.publish())?;
    let read = data::read_at(&volume.data_path(), 0, 16 * MIB);
    println!("  The new pod read 16 MiB, sha256 {:.16}", data::hash(&read));
    assert!(read == written, "the data changed");

    println!("\nThe pod and the claim are deleted");
    tear_down(&volume)?;
    call("DeleteVolume", || volume.delete())?;
    node.assert_clean();
    drop(node);
    println!("\nNo mount, loop device or file is left.");
    Ok(())
}

fn call<T>(name: &str, call: impl FnOnce() -> Result<T, Status>) -> Result<T, Status> {
    let start = Instant::now();
    let reply = call()?;
    println!("  {name:<26} OK {:>5} ms", start.elapsed().as_millis());
    Ok(reply)
}

fn tear_down(volume: &Volume) -> Result<(), Status> {
    call("NodeUnpublishVolume", || volume.unpublish())?;
    call("NodeUnstageVolume", || volume.unstage())
}

fn show_size(volume: &Volume) {
    println!("  The pod sees a filesystem of {}", Size(volume.size_in_pod()));
}

fn show_metrics(node: &Node, volume: &Volume) {
    println!("\nFrom http://{}/metrics", node.metrics_address());
    let metrics = node.metrics();
    for name in ["blockagent_device_operations_total", "blockagent_device_bytes_total"] {
        let lines = metrics.lines(name, &[("volume_id", &volume.id)]);
        assert!(!lines.is_empty(), "{name} is missing");
        lines.iter().for_each(|line| println!("  {line}"));
    }
}
