//! The one cluster that the tests share, and what they put in it.

mod claim;
mod node;
mod pod;
mod shim;
mod sidecars;
mod snapshot;
mod stand_ins;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError, RwLock};
use std::thread;

use blockagent_tests::cluster::{CONTROLLER, ControlPlane, WAIT_TIMEOUT, program};
pub use blockagent_tests::cluster::{Kubectl, NODE, condition, wait_for};
use blockagent_tests::guest::Guest;
use blockagent_tests::process::built_program;

pub use self::claim::Claim;
pub use self::pod::{Pod, Writer, restarts};
pub use self::shim::Driver;
use self::shim::XFS_CLASS;
pub use self::sidecars::Sidecars;

pub const ZONE: &str = "us-east-1a";
pub const INSTANCE: &str = "i-0123456789abcdef0";

pub struct Cluster {
    pub kubectl: Kubectl,
    pub guest: Guest,
    pub sidecars: Sidecars,
    /// The Node before any shim ran on it.
    pub new_node: serde_json::Value,
    /// The lab sets up its NVMe target at the first attach, which two must not do at once.
    attaching: Mutex<()>,
    _control_plane: ControlPlane,
}

static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    let cluster = Cluster::start();
    cluster.deploy();
    cluster
});
static CLUSTER_LOCK: RwLock<()> = RwLock::new(());

/// The cluster, while other tests use it too.
pub fn shared() -> ClusterGuard<impl Sized> {
    // Taken while the cluster still boots, so that all such tests get one turn together.
    let _guard = CLUSTER_LOCK.read().unwrap_or_else(PoisonError::into_inner);
    ClusterGuard { cluster: &CLUSTER, _guard }
}

/// The cluster, while no other test uses it. The caller leaves it as it was.
pub fn exclusive() -> ClusterGuard<impl Sized> {
    ClusterGuard {
        cluster: &CLUSTER,
        _guard: CLUSTER_LOCK.write().unwrap_or_else(PoisonError::into_inner),
    }
}

/// A second cluster, with no driver installed. It is for one test.
pub fn without_drivers() -> ClusterGuard<()> {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);
    ClusterGuard { cluster: &CLUSTER, _guard: () }
}

pub struct ClusterGuard<G> {
    cluster: &'static Cluster,
    _guard: G,
}

impl<G> Deref for ClusterGuard<G> {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster
    }
}

impl<G> Drop for ClusterGuard<G> {
    fn drop(&mut self) {
        if thread::panicking() {
            // On a thread of its own, since a second panic on this one would abort every test.
            let cluster = self.cluster;
            eprintln!("{}", thread::spawn(|| cluster.diagnostics()).join().unwrap_or_default());
        }
    }
}

impl Cluster {
    fn start() -> Self {
        let sidecars = Sidecars::detect();
        let (control_plane, guest) = thread::scope(|scope| {
            let guest = scope.spawn(|| node::boot(sidecars));
            let mut control_plane = ControlPlane::start();
            control_plane.admin().install_snapshot_types();
            if sidecars == Sidecars::Real {
                let flags = "--kubeconfig=admin --enable-distributed-snapshotting";
                control_plane.keep(sidecars::SNAPSHOT_CONTROLLER, flags);
            }
            (control_plane, guest.join().unwrap())
        });
        let kubectl = control_plane.admin();
        let new_node = node::join(&guest, &control_plane);
        let attaching = Mutex::default();
        Self { kubectl, guest, sidecars, new_node, attaching, _control_plane: control_plane }
    }

    /// Returns once the drivers' shims run again.
    pub fn reboot_node(&self) {
        let before = Driver::BOTH.map(|driver| self.shim(driver).container());
        node::reboot(&self.guest);
        for (driver, before) in Driver::BOTH.into_iter().zip(before) {
            let is_new = |pod: &serde_json::Value| {
                let status = &pod::main_status(pod)["containerID"];
                status.as_str().is_some_and(|id| !id.ends_with(&before))
            };
            self.shim_where(driver, is_new);
        }
    }

    #[track_caller]
    pub fn wait_until_gone(&self, what: &str) {
        self.kubectl
            .run(&format!("wait --for=delete --timeout={}s {what}", WAIT_TIMEOUT.as_secs()));
    }

    /// Waits until the controller is ready, and checks that the API server has refused nothing to
    /// it or to the sidecars.
    #[track_caller]
    pub fn assert_nothing_was_forbidden(&self) {
        let is_ready = |it: &serde_json::Value| it["status"]["readyReplicas"] == 1;
        self.kubectl.system().watch("deployment", CONTROLLER, is_ready);
        let logs = "/var/log/pods/kube-system_blockagent-controller-*/*/*.log \
                    /var/log/pods/kube-system_blockagent-local-*/*/*.log";
        // grep's status is 1 if it finds nothing, and 2 if there are no such logs.
        assert_eq!(self.guest.run(format!("grep -i forbidden {logs} || [ $? = 1 ]")), "");
    }

    fn diagnostics(&self) -> String {
        let events = self.kubectl.run("get events -A --field-selector type=Warning");
        let pods = self.kubectl.run("get pods -A");
        // Kubelet complains every few seconds that it cannot measure the guest's root disk.
        let logs = self.guest.run(
            "journalctl --no-hostname -o short-monotonic -u kubelet | grep -vF /dev/vda | tail -n 40
             journalctl --no-hostname -o short-monotonic -n 40 -u blockagent
             tail -n 20 /var/log/pods/*/*/*.log || true",
        );
        format!("{events}\n{pods}\n{logs}")
    }
}

/// A path beneath deploy/kubernetes.
pub fn manifest_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/kubernetes").join(path)
}

/// A path beneath cargo's target folder, which make has built.
pub fn built_path(path: &str) -> PathBuf {
    let path = built_program("blockagent").ancestors().nth(2).unwrap().join(path);
    assert!(path.exists(), "{} is missing; run these tests with make", path.display());
    path
}

/// Does the same to each item, all at once.
pub fn each<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
