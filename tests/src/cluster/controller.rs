//! `blockagent-controller` beside a control plane, with the arguments and the role of its manifest.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::{ControlPlane, Kubectl, wait_for};
use crate::process::{Daemon, built_program, command};
use crate::{Metrics, http_get};

pub const CONTROLLER: &str = "blockagent-controller";

/// A control plane with the `local` driver's objects, but no kubelet and so none of its pods.
pub struct NodelessCluster {
    pub kubectl: Kubectl,
    pub control_plane: ControlPlane,
    arguments: Vec<String>,
    /// The controller's.
    pub kubeconfig: PathBuf,
}

pub struct Controller {
    pub process: Daemon,
    pub address: SocketAddr,
    _log: tempfile::TempPath,
}

impl NodelessCluster {
    pub fn start() -> Self {
        let control_plane = ControlPlane::start();
        let kubectl = control_plane.admin();
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/kubernetes/local");
        let has_pods = |object: &Value| object["spec"]["template"].is_object();
        let (workloads, others): (Vec<_>, Vec<_>) =
            kubectl.read(&folder).into_iter().partition(has_pods);
        kubectl.create_all(&others);
        let deployment = workloads.iter().find(|it| it["metadata"]["name"] == CONTROLLER).unwrap();
        let pod = &deployment["spec"]["template"]["spec"];
        let arguments = serde_json::from_value(pod["containers"][0]["args"].clone()).unwrap();
        let kubeconfig = control_plane.kubeconfig_for(pod["serviceAccountName"].as_str().unwrap());
        let has_account = || kubectl.try_run("get serviceaccount default").status.success();
        wait_for("the account that a pod needs", || has_account().then_some(()));
        Self { kubectl, control_plane, arguments, kubeconfig }
    }

    pub fn controller_command(&self, grace_period: &str) -> Command {
        let mut controller = command(built_program(CONTROLLER));
        controller.args(&self.arguments).arg("--kubeconfig").arg(&self.kubeconfig);
        controller.args(["--http-endpoint=127.0.0.1:0", "--node-loss-grace-period", grace_period]);
        controller
    }

    /// Returns once it has read the cluster.
    #[track_caller]
    pub fn controller(&self, grace_period: &str) -> Controller {
        let mut controller = Controller::start(&mut self.controller_command(grace_period));
        controller.wait_until_ready();
        controller
    }
}

impl Controller {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let mut process = Daemon::start(command, &log);
        let address = || -> Option<SocketAddr> {
            let text = std::fs::read_to_string(&log).unwrap();
            text.split_once("address=")?.1.split_once('\n')?.0.parse().ok()
        };
        process.wait_until("the controller's address", || address().is_some());
        Self { process, address: address().unwrap(), _log: log }
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        let address = self.address;
        self.process
            .wait_until("the controller to be ready", || http_get(address, "/healthz").0 == 200);
    }

    /// How many objects have a problem with these labels.
    pub fn problems(&self, labels: &[(&str, &str)]) -> usize {
        Metrics::scrape(self.address).value("blockagent_controller_problems", labels).unwrap_or(0.0)
            as usize
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.process.log());
        }
    }
}
