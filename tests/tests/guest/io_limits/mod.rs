//! I/O limits. Each limit is so low that even an emulated guest would far exceed it.

mod lasting;

use blockagent_tests::guest::{self, Guest, GuestVolume, PoolLab};
use blockagent_tests::*;

use crate::encryption;
use crate::pools::{POOL, discard, pool_on_two_disks, problems};

const IOPS: u64 = 10;
const SECONDS: u64 = 4;
const READS: u64 = SECONDS * IOPS;
const PODS: &str = "/sys/fs/cgroup/kubepods";

pub fn limit(guest: &Guest, volume: &GuestVolume, read_iops: u64) -> Result<(), Status> {
    let volume = Some(api::VolumeRef { id: volume.id.clone(), ..Default::default() });
    let request =
        api::LimitVolumeRequest { volume, read_iops: Some(read_iops), ..Default::default() };
    guest.api().agent(request, AgentClient::limit_volume).map(drop)
}

/// Every line of `io.max` in the cgroups at the top, after its file's name.
pub fn in_kernel(guest: &Guest) -> String {
    guest.run("cd /sys/fs/cgroup; grep -s . */io.max || :")
}

/// The longest time that a dd in `script` reports. The start of a program on a busy machine is not in it.
fn seconds(guest: &Guest, script: &str) -> f64 {
    let printed = guest.run(format!("{{ {script}\n}} 2>&1"));
    let parse = |line: &str| line.split_once("copied, ")?.1.split(' ').next()?.parse().ok();
    printed.lines().filter_map(parse).reduce(f64::max).unwrap()
}

/// Whether `script` keeps to a limit that allows it [`SECONDS`]. The kernel grants a little at once.
fn is_slow(guest: &Guest, script: &str) -> bool {
    seconds(guest, script) > 0.85 * SECONDS as f64
}

fn reads(volume: &GuestVolume, count: u64) -> String {
    format!("dd if={} of=/dev/null bs=4k count={count} iflag=direct", volume.data_path().display())
}

fn reads_are_limited(guest: &Guest, volume: &GuestVolume) -> bool {
    is_slow(guest, &reads(volume, READS))
}

/// Publishes it, with something to read.
fn fill(guest: &Guest, volume: &GuestVolume) {
    volume.bring_up();
    guest.run(format!(
        "dd if=/dev/zero of={} bs=1M count=1 conv=fsync",
        volume.data_path().display()
    ));
}

fn create_limited<'a>(guest: &'a Guest, key: &str, value: &str, access: Access) -> GuestVolume<'a> {
    let class = guest.csi("local").with_parameter(key, value);
    let name = format!("limited{}", guest.next_number());
    GuestVolume::new(guest, class.create(&name, 32 * MIB, access).unwrap())
}

#[test]
fn a_limit_binds_pods_together_or_else_services_and_goes_with_its_stage() {
    let guest = guest::shared();
    // On a real node, logind does this.
    guest.run("systemctl start user.slice");
    let volume = create_limited(&guest, "readIops", &IOPS.to_string(), Access::Block);
    fill(&guest, &volume);
    assert!(reads_are_limited(&guest, &volume));
    assert!(is_slow(
        &guest,
        &format!("systemd-run --scope --slice=user.slice {}", reads(&volume, READS))
    ));
    let reader = volume.variant(|it| it.for_pod("reader").read_only());
    reader.publish().unwrap();
    assert!(reads_are_limited(&guest, &reader));
    reader.unpublish().unwrap();
    let labels = [("volume_id", &*volume.id), ("op", "read")];
    assert_eq!(guest.metrics().value("blockagent_volume_limit_iops", &labels), Some(IOPS as f64));

    // Alone, neither of these two would need more than 5 s.
    guest.run(format!("mkdir -p {PODS}/a {PODS}/b"));
    guest.wait_until(format!(
        "grep -s riops {PODS}/io.max && ! grep . /sys/fs/cgroup/system.slice/io.max"
    ));
    let both = format!(
        "cd $(mktemp -d); for pod in a b; do
             (echo 0 >{PODS}/$pod/cgroup.procs; : >$pod; until [ -e a -a -e b ]; do :; done; exec {}) &
         done; wait",
        reads(&volume, 5 * IOPS)
    );
    assert!(seconds(&guest, &both) > 7.5);
    assert!(!reads_are_limited(&guest, &volume), "kubelet is a service");
    assert_eq!(problems(&volume), [""; 0]);
    assert_mentions(&guest.run("blockctl doctor"), &["enforced in kubepods, user.slice"]);

    discard(&volume);
    assert_eq!(in_kernel(&guest), "");
    guest.run(format!("rmdir {PODS}/a {PODS}/b {PODS}"));
}
