//! The one cluster that the tests share, and what they put in it.

mod claim;
mod node;
mod pod;
mod shim;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError, RwLock};
use std::thread;

use blockagent_tests::cluster::{ControlPlane, WAIT_TIMEOUT, program};
pub use blockagent_tests::cluster::{Kubectl, NODE, condition, wait_for};
use blockagent_tests::guest::Guest;

pub use self::claim::Claim;
pub use self::pod::{Pod, Writer};
pub use self::shim::Driver;

pub const ZONE: &str = "us-east-1a";
pub const INSTANCE: &str = "i-0123456789abcdef0";

pub struct Cluster {
    pub kubectl: Kubectl,
    pub guest: Guest,
    /// The Node before any shim ran on it.
    pub new_node: serde_json::Value,
    /// The lab sets up its NVMe target at the first attach, which two must not do at once.
    attaching: Mutex<()>,
    _control_plane: ControlPlane,
}

static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    let (control_plane, guest) = thread::scope(|scope| {
        let guest = scope.spawn(node::boot);
        (ControlPlane::start(), guest.join().unwrap())
    });
    let kubectl = control_plane.admin();
    let new_node = node::join(&guest, &control_plane);
    let attaching = Mutex::default();
    let cluster = Cluster { kubectl, guest, new_node, attaching, _control_plane: control_plane };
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
