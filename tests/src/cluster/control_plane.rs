//! The control plane. It runs outside the guest, as it would for a real worker, and so at full speed.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{CONTROLLER, Kubectl, NODE, program, wait_for};
use crate::data;
use crate::process::command;

/// The `kubernetes` service, which is where a pod looks for the API server.
pub const SERVICE_IP: &str = "10.96.0.1";

// The API server makes its own certificate, whose key then signs the service accounts' tokens too.
const API_SERVER: &str = "--etcd-servers=unix://etcd:1 --cert-dir=. --token-auth-file=tokens
    --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
    --service-cluster-ip-range=10.96.0.0/24 --authorization-mode=Node,RBAC
    --service-account-issuer=lab --service-account-key-file=apiserver.key
    --service-account-signing-key-file=apiserver.key --enable-priority-and-fairness=false
    --audit-policy-file=audit-policy --audit-log-path=audit";
const ETCD: &str = "--data-dir=etcd --unsafe-no-fsync
    --listen-client-urls=unix://etcd:1 --advertise-client-urls=unix://etcd:1
    --listen-peer-urls=unix://etcd:2";
const CLIENT: &str = "--kubeconfig=admin --leader-elect=false --secure-port=0";
const FAST: &str = "--kube-api-qps=1000 --kube-api-burst=1000";
const CONTROLLERS: &str = "--root-ca-file=apiserver.crt --flex-volume-plugin-dir=flex
    --pvclaimbinder-sync-period=2s --node-monitor-grace-period=1h --node-startup-grace-period=1h";

pub struct ControlPlane {
    dir: PathBuf,
    port: u16,
    node_token: String,
    /// Each ends its program, or removes the folder, when its input closes with the tests.
    keepers: Vec<Child>,
}

impl ControlPlane {
    pub fn start() -> Self {
        let dir = TempDir::with_prefix("blockagent-cluster-").unwrap().keep();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (admin_token, node_token) = (token(), token());
        let tokens = format!(
            "{admin_token},admin,1,system:masters\n{node_token},system:node:{NODE},2,system:nodes\n"
        );
        fs::write(dir.join("tokens"), tokens).unwrap();
        let admin = kubeconfig(&format!("127.0.0.1:{port}"), &admin_token);
        fs::write(dir.join("admin"), admin.to_string()).unwrap();
        fs::write(dir.join("audit-policy"), audit_policy().to_string()).unwrap();

        let mut plane = Self { dir, port, node_token, keepers: Vec::new() };
        plane.keep("etcd", ETCD);
        plane.keep("kube-apiserver", &format!("{API_SERVER} --secure-port={port}"));
        wait_for("the API server", || {
            let log = fs::read_to_string(plane.dir.join("kube-apiserver.log")).unwrap_or_default();
            assert!(
                !log.contains("\"command failed\"") && !log.contains("Error: unknown"),
                "{log}"
            );
            plane.admin().try_run("get --raw /readyz").status.success().then_some(())
        });
        plane.keep("kube-controller-manager", &format!("{CLIENT} {FAST} {CONTROLLERS}"));
        plane.keep("kube-scheduler", &format!("{CLIENT} {FAST}"));
        plane
    }

    /// Runs a program until the tests end, in the folder that has the kubeconfig `admin`.
    pub fn keep(&mut self, name: &str, arguments: &str) {
        let script = r#"trap '' INT TERM; "$@" >"$0.log" 2>&1 </dev/null &
                        read -r _; kill -KILL $!; wait; rm -rf "$PWD""#;
        let mut keeper = command("sh");
        keeper.args(["-c", script, name]).arg(program(name)).args(arguments.split_whitespace());
        keeper.current_dir(&self.dir).stdin(Stdio::piped()).stderr(Stdio::null());
        self.keepers.push(keeper.spawn().unwrap());
    }

    pub fn admin(&self) -> Kubectl {
        Kubectl::new(self.dir.join("admin"))
    }

    /// A kubeconfig file with the token of a service account in `kube-system`.
    pub fn kubeconfig_for(&self, account: &str) -> PathBuf {
        let token = self.admin().system().run(&format!("create token --duration=24h {account}"));
        let config = kubeconfig(&format!("127.0.0.1:{}", self.port), token.trim());
        let path = self.dir.join(account);
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// The audit event of each request that the controller has made.
    pub fn controller_requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.dir.join("audit")).unwrap();
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Kubelet's kubeconfig, and the certificate that goes beside it.
    pub fn node_credentials(&self) -> (Value, String) {
        let certificate = fs::read_to_string(self.dir.join("apiserver.crt")).unwrap();
        (kubeconfig(SERVICE_IP, &self.node_token), certificate)
    }

    /// Always keeps one connection waiting at `tunnel`, for the guest's next caller.
    pub fn serve(&self, tunnel: PathBuf) {
        let port = self.port;
        let join_next = move || -> io::Result<()> {
            let mut caller = UnixStream::connect(&tunnel)?;
            let mut first = [0];
            caller.read_exact(&mut first)?;
            let mut server = TcpStream::connect(("127.0.0.1", port))?;
            server.set_nodelay(true)?;
            server.write_all(&first)?;
            let (mut from_caller, mut to_server) = (caller.try_clone()?, server.try_clone()?);
            thread::spawn(move || {
                let _ = io::copy(&mut from_caller, &mut to_server);
                to_server.shutdown(Shutdown::Write)
            });
            thread::spawn(move || {
                let _ = io::copy(&mut server, &mut caller);
                caller.shutdown(Shutdown::Both)
            });
            Ok(())
        };
        thread::spawn(move || {
            loop {
                if join_next().is_err() {
                    thread::sleep(std::time::Duration::from_millis(200));
                }
            }
        });
    }
}

/// A request is logged before it is served, so the log is never behind the cluster.
fn audit_policy() -> Value {
    let user = format!("system:serviceaccount:kube-system:{CONTROLLER}");
    json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete"],
        "rules": [{"level": "Metadata", "users": [user]}],
    })
}

fn token() -> String {
    let mut bytes = [0; 32];
    fs::File::open("/dev/urandom").unwrap().read_exact(&mut bytes).unwrap();
    data::hash(&bytes)
}

fn kubeconfig(server: &str, token: &str) -> Value {
    let cluster =
        json!({"server": format!("https://{server}"), "certificate-authority": "apiserver.crt"});
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    })
}
