//! Restarts beneath running pods, and a node that drains.

use blockagent_tests::Access;

use crate::lab::{self, Cluster, Driver, NODE, Writer, each, restarts, wait_for};

#[test]
fn restarts_disturb_no_pod_and_deleting_the_pods_leaves_nothing() {
    let cluster = lab::exclusive();
    let guest = &cluster.guest;
    let kinds = Driver::BOTH.map(|driver| [(driver, Access::EXT4), (driver, Access::Block)]);
    let claims =
        each(kinds.concat(), |(driver, access)| cluster.claim(driver, access, access.small_size()));
    let writers = each(&claims, |claim| claim.start_writer());
    let held = volumes_held(&cluster);
    let assert_undisturbed = || {
        each(&writers, Writer::assert_writing);
        assert_eq!(volumes_held(&cluster), held);
    };

    // A shim that is killed leaves its sockets behind.
    each(Driver::BOTH, |driver| {
        let shim = cluster.shim(driver);
        let (container, before) = (shim.container(), restarts(&shim.object()).unwrap());
        guest.run(format!("ctr --namespace k8s.io task kill --signal KILL {container}"));
        cluster.shim_where(driver, |pod| restarts(pod) == Some(before + 1));
    });
    assert_undisturbed();

    each(Driver::BOTH, |driver| {
        cluster.shim(driver).delete();
        cluster.shim(driver);
    });
    assert_undisturbed();

    guest.run("systemctl restart blockagent");
    assert_undisturbed();
    // This makes a new socket file too, which the shims' pods must see.
    guest.run("systemctl stop blockagent.socket blockagent; systemctl start blockagent");
    assert_undisturbed();

    let shims = Driver::BOTH.map(|driver| cluster.shim(driver));
    let before = shims.each_ref().map(|shim| shim.registrations());
    guest.run("systemctl restart kubelet");
    for (shim, before) in shims.iter().zip(before) {
        wait_for("the new kubelet to register", || (shim.registrations() > before).then_some(()));
    }
    assert_undisturbed();

    each(claims.into_iter().zip(writers), |(claim, writer)| {
        assert_ne!(
            claim.run("head -c 4096 /data/file 2>/dev/null || head -c 4096 /data").trim(),
            ""
        );
        writer.stop();
        claim.delete();
    });
    assert_eq!(volumes_held(&cluster), [""; 0]);
}

/// The mounts of CSI volumes, and the loop devices other than those beneath the lab's EBS disks.
fn volumes_held(cluster: &Cluster) -> Vec<String> {
    let is_loop = |line: &str| line.starts_with('/') && !line.starts_with("/var/lib/lab/");
    let is_mount = |line: &str| line.contains("kubernetes.io/csi") || line.contains("io~csi");
    let all = cluster.mounts_and_loops();
    all.lines().filter(|line| is_loop(line) || is_mount(line)).map(String::from).collect()
}

#[test]
fn on_a_draining_node_the_ebs_shim_stays_until_its_volumes_are_detached() {
    let cluster = lab::exclusive();
    let (kubectl, guest) = (cluster.kubectl.system(), &cluster.guest);
    let claim = cluster.claim(Driver::Ebs, Access::EXT4, Access::EXT4.small_size());
    let writer = claim.start_writer();
    let shim = cluster.shim(Driver::Ebs);

    kubectl.run(&format!("cordon {NODE}"));
    // So long that only the hook's own end can let the pod go.
    kubectl.run(&format!("delete pod {} --grace-period=3600 --wait=false", shim.name));
    guest.wait_until("pgrep -f '^/blockagent-csi pre-stop-hook'");
    writer.assert_writing();
    assert!(!shim.log().contains("stopping"), "{}", shim.log());
    writer.stop();
    claim.delete();

    cluster.shim(Driver::Ebs);
    kubectl.run(&format!("uncordon {NODE}"));
}
