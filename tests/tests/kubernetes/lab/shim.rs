//! The drivers' manifests, and the shims' pods.

use blockagent_tests::Csi;
use serde_json::{Value, json};

use super::{
    Cluster, NODE, Pod, Sidecars, WAIT_TIMEOUT, condition, each, manifest_path, sidecars, wait_for,
};

pub const XFS_CLASS: &str = "blockagent-local-xfs";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Ebs,
    Local,
}

impl Driver {
    pub const BOTH: [Self; 2] = [Self::Ebs, Self::Local];

    pub fn backend(self) -> &'static str {
        if self == Self::Ebs { "ebs" } else { "local" }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Ebs { "ebs.csi.aws.com" } else { "local.blockagent.io" }
    }

    /// The name of its DaemonSet, service account and StorageClass.
    pub fn instance(self) -> String {
        format!("blockagent-{}", self.backend())
    }
}

impl Cluster {
    pub(super) fn deploy(&self) {
        if self.sidecars == Sidecars::Real {
            self.import_sidecars(&self.kubectl.read(&manifest_path("local")));
        }
        for extra in ["extras/ebs-driver.yaml", "extras/local-snapshot-class.yaml"] {
            self.kubectl.create(&self.kubectl.read(&manifest_path(extra))[0]);
        }
        self.copy_local_class(XFS_CLASS, "csi.storage.k8s.io/fstype", "xfs");
        self.redeploy(&[]);
        self.kubectl.watch("node", NODE, |node| !node["spec"].to_string().contains("not-ready"));
    }

    /// Creates a copy of the shipped StorageClass, with one parameter set.
    pub fn copy_local_class(&self, name: &str, parameter: &str, value: &str) {
        let mut class = self.kubectl.read(&manifest_path("local/storage-class.yaml")).remove(0);
        class["metadata"]["name"] = name.into();
        class["parameters"][parameter] = value.into();
        self.kubectl.create(&class);
    }

    /// Applies the shipped manifests, less any sidecars that have stand-ins, with `flags` added.
    /// Returns once kubelet has registered shims that have those flags.
    pub fn redeploy(&self, flags: &[&str]) {
        each(Driver::BOTH, |driver| {
            let mut objects = self.kubectl.read(&manifest_path(driver.backend()));
            if self.sidecars == Sidecars::StandIns {
                sidecars::remove(&mut objects);
            }
            let set = objects.iter_mut().find(|object| object["kind"] == "DaemonSet").unwrap();
            let spec = &mut set["spec"]["template"]["spec"];
            let args = &mut spec["containers"][0]["args"];
            args.as_array_mut().unwrap().extend(flags.iter().map(|flag| json!(flag)));
            let args = args.clone();
            self.kubectl.run_with_input("apply", &objects).success();
            self.shim_where(driver, |pod| pod["spec"]["containers"][0]["args"] == args);
        });
    }

    pub fn shim(&self, driver: Driver) -> Pod<'_> {
        self.shim_where(driver, |_| true)
    }

    /// Waits for a pod of the driver's that is as `wanted`, ready and registered.
    pub fn shim_where(&self, driver: Driver, wanted: impl Fn(&Value) -> bool) -> Pod<'_> {
        let instance = format!("app.kubernetes.io/instance={}", driver.instance());
        let pods = format!("pods --selector=app.kubernetes.io/component=shim,{instance}");
        let found = self.kubectl.system().watch_any(&pods, |pod| {
            let stays = pod["metadata"]["deletionTimestamp"].is_null();
            stays && condition(pod, "Ready")["status"] == "True" && wanted(pod)
        });
        let pod = Pod::of(self, &found);
        wait_for("kubelet to register the shim", || (pod.registrations() > 0).then_some(()));
        pod
    }

    /// The socket that the `local` driver's sidecars call.
    pub fn local_csi(&self) -> Csi {
        let socket = self.guest.forward("/run/blockagent-csi/local/csi.sock");
        Csi::new(socket, "/var/lib/kubelet").with_deadline(WAIT_TIMEOUT)
    }
}

impl Pod<'_> {
    /// How often kubelet has registered the shim that now runs in this pod.
    pub fn registrations(&self) -> usize {
        self.log().matches("registered with kubelet").count()
    }
}
