//! A limited claim beside one that is not.

use blockagent_tests::{Access, KIB, MIB};

use crate::lab::{self, Claim, Driver, each};

const IOPS: u64 = 10;
const BANDWIDTH: u64 = 128 * KIB;
/// What the pod reads, and what it writes, takes this long at the limit.
const SECONDS: u64 = 12;

/// The seconds that a pod takes for its buffered writes with their sync, and for its direct reads.
fn measure(claim: &Claim) -> [f64; 2] {
    let (bytes, reads) = (BANDWIDTH * SECONDS, IOPS * SECONDS);
    let printed = claim.run(&format!(
        "now() {{ cut -d ' ' -f 1 /proc/uptime; }}
         now; dd if=/dev/zero of=/data/file bs={bytes} count=1 conv=fsync status=none
         now; dd if=/data/file of=/dev/null bs=4k count={reads} iflag=direct status=none
         now"
    ));
    let times: Vec<f64> = printed.lines().map(|line| line.parse().unwrap()).collect();
    [times[1] - times[0], times[2] - times[1]]
}

#[test]
fn a_limited_pods_reads_and_buffered_writes_stay_under_the_limit_and_its_neighbours_do_not() {
    let cluster = lab::exclusive();
    let mut class =
        cluster.kubectl.read(&lab::manifest_path("examples/limited-class.yaml")).remove(0);
    class["parameters"]["readIops"] = IOPS.to_string().into();
    class["parameters"]["writeBandwidth"] = BANDWIDTH.to_string().into();
    cluster.kubectl.create(&class);
    let claims = ["blockagent-limited", "blockagent-local"].map(|class| {
        cluster.create_claim(Driver::Local, &cluster.claim_object(class, Access::EXT4, 32 * MIB))
    });
    // The kernel lets a little through at once.
    let at_the_limit = 0.9 * SECONDS as f64;
    let assert_only_the_first_is_limited = || {
        let times = each(&claims, measure);
        println!("seconds to write and to read, limited and not: {times:?}");
        assert!(times[0].iter().all(|seconds| *seconds > at_the_limit), "{times:?}");
        assert!(times[1].iter().all(|seconds| *seconds < at_the_limit), "{times:?}");
    };
    assert_only_the_first_is_limited();

    // This pod keeps the volume staged, so that no new stage sets the limits again.
    let holder =
        claims[0].start(claims[0].pod("trap 'exit 0' TERM; echo started; sleep 3600 & wait"));
    holder.wait_for_text("started");
    let (shim, in_kernel) = (cluster.shim(Driver::Local), "cat /sys/fs/cgroup/kubepods/io.max");
    let (registrations, before) = (shim.registrations(), cluster.guest.run(in_kernel));
    cluster.guest.run("systemctl stop blockagent.socket blockagent; systemctl daemon-reexec; systemctl restart kubelet");
    lab::wait_for("the new kubelet to register", || {
        (shim.registrations() > registrations).then_some(())
    });
    assert_eq!(cluster.guest.run(in_kernel), before);
    // 5 s after its start, the agent lifts the limits to sync the volume, which frees waiting writes.
    cluster.guest.run("systemctl start blockagent; sleep 10");
    assert_only_the_first_is_limited();

    holder.delete();
    each(claims, Claim::delete);
    assert_eq!(cluster.guest.run(in_kernel), "");
    cluster.kubectl.delete("storageclass/blockagent-limited");
}
