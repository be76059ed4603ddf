//! `make demo`: a volume's life over CSI, with the programs running in a scratch folder.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, thread};

use blockagent_proto::size::Size;
use blockagent_tests::{
    Access, GIB, Ledger, MIB, Node, SHIM_UID, Source, Status, Volume, data, retry,
};

fn main() -> Result<(), Status> {
    let node = Node::start();
    let csi = node.local();
    println!("In {}:", node.scratch.display());
    println!("  blockagent      pid {}, root", node.agent_pid());
    println!("  blockagent-csi  pid {}, uid {SHIM_UID}, no capabilities", csi.process.pid());

    println!("\nA claim for 1 GiB of XFS, and a pod that stores 256 MiB in it");
    let volume = call("CreateVolume", || csi.create("db", GIB, Access::XFS))?;
    call("NodeStageVolume (formats)", || volume.stage())?;
    call("NodePublishVolume", || volume.publish())?;
    fs::write(volume.target.join("tables"), data::noise(1, MIB).repeat(256)).expect("it has room");
    let mut ledger = Ledger::create(&volume.data_path());

    println!("\nThe claim grows to 2 GiB while the pod writes");
    while_writing(&mut ledger, || {
        call("ControllerExpandVolume", || volume.controller_expand(2 * GIB))?;
        call("NodeExpandVolume", || volume.expand(2 * GIB))
    })?;
    println!("  The pod sees a filesystem of {}", Size(volume.size_in_pod()));
    assert!(volume.size_in_pod() > GIB, "the filesystem did not grow");

    println!("\nThe agent is killed with SIGKILL and started again while the pod writes");
    while_writing(&mut ledger, || node.restart_agent());
    retry(|| volume.stats())?;

    println!("\nA snapshot while the pod writes");
    let before = ledger.written;
    let snapshot =
        while_writing(&mut ledger, || call("CreateSnapshot", || volume.snapshot("monday")))?;
    let source = Source::Snapshot(&snapshot.snapshot_id);
    let restored =
        call("CreateVolume (restores)", || csi.create_from(source, "restored", 0, Access::XFS))?;
    let last = check_ledger(&restored)?;
    assert!(last >= before, "the snapshot lacks earlier writes");

    println!("\nEach volume's latency, as Prometheus gets it too");
    while_writing(&mut ledger, || blockctl(&node, &["top", "--count", "1"]));

    println!("\nThe snapshot is backed up as qcow2, and read back");
    let file = node.scratch.join("monday.qcow2");
    blockctl(&node, &["export", "monday", text(&file)]);
    blockctl(&node, &["import", text(&file), "imported"]);
    let imported = csi.volume(&Node::id_of("pool", "imported"), Access::XFS);
    assert_eq!(check_ledger(&imported)?, last, "the backup differs");

    refuse_damaged_disk(&node);

    println!("\nThe pod and the claims are deleted");
    drop(ledger);
    call("NodeUnpublishVolume", || volume.unpublish())?;
    call("NodeUnstageVolume", || volume.unstage())?;
    call("DeleteVolume", || [volume, restored, imported].iter().try_for_each(Volume::delete))?;
    call("DeleteSnapshot", || csi.delete_snapshot(&snapshot.snapshot_id))?;
    node.assert_clean();
    drop(node);
    println!("\nNo mount, loop device or file is left.");
    Ok(())
}

fn refuse_damaged_disk(node: &Node) {
    println!("\nA disk whose first MiB has been zeroed. To blkid it looks blank");
    let disk = node.disk("damaged", 256 * MIB);
    disk.format("ext4");
    disk.zero(0, MIB);
    let before = disk.digest();
    let refusal = node.disks().volume("damaged", Access::EXT4).stage().expect_err("it is refused");
    println!("  NodeStageVolume            {:?}\n  {}", refusal.code(), refusal.message());
    assert_eq!(disk.digest(), before, "the disk changed");
    println!("  Not one byte of it has changed");
}

fn call<T>(name: &str, call: impl FnOnce() -> Result<T, Status>) -> Result<T, Status> {
    let start = Instant::now();
    let reply = call()?;
    println!("  {name:<26} OK {:>5} ms", start.elapsed().as_millis());
    Ok(reply)
}

fn while_writing<T>(ledger: &mut Ledger, work: impl FnOnce() -> T) -> T {
    let (before, is_over) = (ledger.written, AtomicBool::new(false));
    let (result, longest) = thread::scope(|scope| {
        let pod = scope.spawn(|| {
            let mut longest = Duration::ZERO;
            while !is_over.load(Relaxed) {
                let start = Instant::now();
                ledger.write_next();
                longest = longest.max(start.elapsed());
                thread::sleep(Duration::from_millis(1));
            }
            longest
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Relaxed);
        (result.expect("the step works"), pod.join().expect("the pod's writes succeed"))
    });
    let count = ledger.written - before;
    println!(
        "  The pod made {count} writes meanwhile, and the slowest took {} ms",
        longest.as_millis()
    );
    result
}

/// Returns the number of the last write that the copy has.
fn check_ledger(copy: &Volume) -> Result<u64, Status> {
    copy.stage().and_then(|()| copy.publish())?;
    let last = Ledger::verify(&copy.data_path());
    println!("  The copy has the pod's first {last} writes, each intact, and none after");
    copy.unpublish().and_then(|()| copy.unstage()).map(|()| last)
}

fn blockctl(node: &Node, arguments: &[&str]) {
    println!("  $ blockctl {}", arguments.join(" "));
    node.blockctl(arguments).success().lines().for_each(|line| println!("  {line}"));
}

fn text(path: &Path) -> &str {
    path.to_str().expect("the scratch folder's path is text")
}
