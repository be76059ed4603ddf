//! How calls slow down as the pool grows tenfold.

use blockagent_tests::{Access, MIB, Node, retry};

use crate::Scale;
use crate::life_cycle::cycle;
use crate::report::Report;
use crate::report::Target::AtMost;
use crate::samples::Samples;

/// What is timed, and how much slower it may get. A fifth is allowed for noise.
const CALLS: [(&str, f64); 4] =
    [("start-up", 10.0), ("listing", 10.0), ("life cycle", 1.2), ("create and delete", 1.2)];

pub fn run(scale: Scale, report: &mut Report) {
    let counts = [scale.of(100), 10 * scale.of(100)];
    let nodes = counts.map(node_with_volumes);
    let volumes = [0, 1].map(|at| {
        nodes[at].local().create("used", 32 * MIB, Access::EXT4).expect("the pool has room")
    });
    volumes.iter().for_each(cycle);

    let mut samples = [(); 2].map(|()| CALLS.map(|_| Samples::default()));
    for _ in 0..scale.of(30) {
        for ((node, volume), [start_up, listing, life_cycle, creation]) in
            nodes.iter().zip(&volumes).zip(&mut samples)
        {
            node.kill_agent();
            start_up.time(|| node.start_agent());
            retry(|| node.local().probe()).expect("the shim reaches the new agent");
            listing
                .time(|| node.local().volumes().and(node.local().snapshots()))
                .expect("both are listed");
            life_cycle.time(|| cycle(volume));
            creation
                .time(|| node.local().create("brief", MIB, Access::Block)?.delete())
                .expect("it comes and goes");
        }
    }

    let [few, many] = counts.map(|count| format!("{count} volumes and snapshots"));
    for (at, (call, most)) in CALLS.into_iter().enumerate() {
        report.timings(
            &format!("Pool, {call}"),
            &[(&few, &samples[0][at]), (&many, &samples[1][at])],
        );
        report.ratio(
            &format!("Pool of {} against {}: {call}", counts[1], counts[0]),
            &samples[1][at],
            &samples[0][at],
            AtMost(most, "×"),
        );
    }
}

/// A node with `count` volumes, and a snapshot of each.
fn node_with_volumes(count: usize) -> Node {
    let node = crate::node().start();
    for name in (0..count).map(|index| format!("filler-{index}")) {
        let volume = node.local().create(&name, MIB, Access::Block);
        volume.and_then(|volume| volume.snapshot(&name)).expect("the pool has room");
    }
    node
}
