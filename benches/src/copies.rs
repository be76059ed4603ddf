//! Snapshots and restores of a 1 GiB volume.

use std::fs::{self, File};

use blockagent_tests::{Access, GIB, MIB, Node, Pool, Source, Volume, data};
use rustix::fs::{Advice, fadvise, syncfs};

use crate::report::Report;
use crate::report::Target::AtMost;
use crate::samples::Samples;
use crate::{Scale, baselines};

pub fn run(scale: Scale, report: &mut Report) {
    let rounds = scale.of(20);
    let [[snapshot, restore, cp]] = time_interleaved(&crate::node().start(), [64], rounds);
    report.timings(
        "Copy of 64 MiB",
        &[("snapshot", &snapshot), ("restore", &restore), ("cp and sync", &cp)],
    );
    report.ratio("Snapshot of 64 MiB: against cp and sync", &snapshot, &cp, AtMost(1.3, "×"));
    report.ratio("Restore of 64 MiB: against cp and sync", &restore, &cp, AtMost(1.3, "×"));

    let node = crate::node().pool(Pool::Xfs, 8 * GIB).start();
    let large = scale.of(512).clamp(65, 1024) as u64;
    let [small, big] = time_interleaved(&node, [64, large], rounds);
    for (at, call) in ["snapshot", "restore"].into_iter().enumerate() {
        let sizes = [("64 MiB", &small[at]), (&format!("{large} MiB"), &big[at])];
        report.timings(&format!("Reflink {call}"), &sizes);
        let what = format!("Reflink {call}: {large} MiB against 64 MiB");
        report.ratio(&what, &big[at], &small[at], AtMost(1.3, "×"));
    }
}

/// Returns, for a volume that holds each number of mebibytes, the times of its snapshot, of the
/// restore, and of `cp` with a sync.
fn time_interleaved<const N: usize>(
    node: &Node,
    held: [u64; N],
    rounds: usize,
) -> [[Samples; 3]; N] {
    let volumes = held.map(|held| {
        let name = format!("source-{held}");
        let volume = node.local().create(&name, GIB, Access::Block).expect("the pool has room");
        volume.bring_up();
        volume.write(&data::noise(1, held * MIB));
        volume.tear_down();
        volume
    });
    let mut samples = held.map(|_| <[Samples; 3]>::default());
    for _ in 0..rounds {
        volumes.iter().zip(&mut samples).for_each(|(volume, samples)| copy(node, volume, samples));
    }
    samples
}

fn copy(node: &Node, volume: &Volume, [snapshots, restores, copies]: &mut [Samples; 3]) {
    let snapshot = snapshots.time(|| volume.snapshot("snapshot")).expect("it is taken").snapshot_id;
    let source = Source::Snapshot(&snapshot);
    let restored =
        restores.time(|| node.local().create_from(source, "restored", GIB, Access::Block));
    let (image, copy) = (node.image(&volume.id), node.pool_dir.with_file_name("copy"));
    copies.time(|| {
        baselines::run(&format!("cp --sparse=always {}", image.display()), &copy);
        File::open(&copy).and_then(|file| file.sync_all()).expect("the copy is synced");
    });

    // A volume's own I/O is direct, so in use its image is never in the page cache.
    let image = File::open(&image).expect("the image opens");
    fadvise(&image, 0, None, Advice::DontNeed).expect("its cache is dropped");
    let deleted = restored.and_then(|restored| restored.delete());
    deleted.and_then(|()| node.local().delete_snapshot(&snapshot)).expect("both come and go");
    fs::remove_file(&copy).expect("the copy is removed");
    syncfs(&image).expect("the pool is synced");
}
