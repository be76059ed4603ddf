//! Pods, and what they print.

use serde_json::{Value, json};

use super::{Claim, Cluster, Kubectl, wait_for};

pub struct Pod<'a> {
    cluster: &'a Cluster,
    kubectl: Kubectl,
    pub name: String,
    pub uid: String,
    /// The name of its first container, which the methods here are about.
    main: String,
}

impl<'a> Pod<'a> {
    pub(super) fn of(cluster: &'a Cluster, object: &Value) -> Self {
        let field = |name: &str| object["metadata"][name].as_str().unwrap().to_owned();
        let kubectl = &cluster.kubectl;
        let kubectl =
            if field("namespace") == "default" { kubectl.clone() } else { kubectl.system() };
        let main = object["spec"]["containers"][0]["name"].as_str().unwrap().into();
        Self { cluster, kubectl, name: field("name"), uid: field("uid"), main }
    }

    /// Creates the pod, on the host's network, which is quicker to start.
    pub fn create(cluster: &'a Cluster, mut object: Value) -> Self {
        object["spec"]["hostNetwork"] = true.into();
        Self::of(cluster, &cluster.kubectl.run_with_input("create -o json", &[object]).json())
    }

    pub fn object(&self) -> Value {
        self.kubectl.get(&format!("pod {}", self.name))
    }

    /// Waits until the pod is in none of the `earlier` phases, and returns the one it is in.
    #[track_caller]
    fn phase_after(&self, earlier: &[&str]) -> Value {
        let is_past = |pod: &Value| earlier.iter().all(|phase| pod["status"]["phase"] != *phase);
        self.kubectl.watch("pod", &self.name, is_past)["status"]["phase"].take()
    }

    /// What its container has printed since it last started. The API server has no route to kubelet.
    pub fn log(&self) -> String {
        let files = format!("/var/log/pods/*_{}/{}/*.log", self.uid, self.main);
        let script = format!("for file in {files}; do :; done; [ ! -e $file ] || cat $file");
        let lines = self.cluster.guest.run(script);
        let printed = lines.lines().map(|line| line.splitn(4, ' ').nth(3).unwrap_or(""));
        printed.collect::<Vec<_>>().join("\n")
    }

    /// Waits until the running pod has printed `text`, and returns its log.
    #[track_caller]
    pub fn wait_for_text(&self, text: &str) -> String {
        assert_eq!(self.phase_after(&["Pending"]), "Running", "{}", self.log());
        wait_for(text, || Some(self.log()).filter(|log| log.contains(text)))
    }

    /// Waits for the pod to succeed, deletes it, and returns what it printed.
    #[track_caller]
    pub fn finish(self) -> String {
        let (phase, log) = (self.phase_after(&["Pending", "Running"]), self.log());
        assert_eq!(phase, "Succeeded", "{}: {log}", self.name);
        self.delete();
        log
    }

    pub fn delete(self) {
        self.kubectl.delete(&format!("pod {}", self.name));
    }

    /// The id by which containerd knows its container.
    pub fn container(&self) -> String {
        let id = main_status(&self.object())["containerID"].clone();
        id.as_str().unwrap().trim_start_matches("containerd://").into()
    }
}

/// The status of a pod's first container, or null. Kubelet sorts the statuses by name.
pub(super) fn main_status(pod: &Value) -> &Value {
    let mut all = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
    all.find(|it| it["name"] == pod["spec"]["containers"][0]["name"]).unwrap_or(&Value::Null)
}

/// How often a pod's first container has been restarted.
pub fn restarts(pod: &Value) -> Option<u64> {
    main_status(pod)["restartCount"].as_u64()
}

impl<'a> Claim<'a> {
    /// A pod that runs `script` once, with the claim at /data: a folder, or a device.
    pub fn pod(&self, script: &str) -> Value {
        let mut container =
            json!({"name": "main", "image": "busybox:1.37", "command": ["sh", "-ec", script]});
        match self.is_block {
            true => container["volumeDevices"] = json!([{"name": "data", "devicePath": "/data"}]),
            false => container["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]),
        }
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"generateName": format!("{}-", self.name)},
            "spec": {
                "restartPolicy": "Never", "automountServiceAccountToken": false,
                "containers": [container],
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": self.name}}],
            },
        })
    }

    /// Runs a pod to its end, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.start(self.pod(script)).finish()
    }

    /// Starts a pod that writes, syncs and reads back over and over, and fails at the first error.
    pub fn start_writer(&self) -> Writer<'a> {
        let (data, size) = match self.is_block {
            true => ("/data", "blockdev --getsize64 /data"),
            false => ("/data/file", "echo $(($(stat -f -c '%b * %S' /data)))"),
        };
        let pod = self.start(self.pod(&format!(
            "trap 'exit 0' TERM
             n=$(head -c 4096 {data} 2>/dev/null | tr -dc 0-9); echo \"found ${{n:=0}}\"
             while :; do
                 n=$((n + 1))
                 printf %-4096s $n | dd of={data} bs=4k iflag=fullblock conv=notrunc,fsync status=none
                 [ $(dd if={data} bs=4k count=1 iflag=direct status=none) = $n ]
                 echo $n $({size}) wrote; sleep 2
             done"
        )));
        pod.wait_for_text("wrote");
        Writer(pod)
    }
}

pub struct Writer<'a>(Pod<'a>);

impl Writer<'_> {
    pub fn pod(&self) -> &Pod<'_> {
        &self.0
    }

    /// The last number that it wrote, and the size of its volume then.
    fn latest(&self) -> (u64, u64) {
        let log = self.0.log();
        let line = log.lines().rfind(|line| line.ends_with("wrote")).unwrap();
        let mut numbers = line.split(' ').map(|word| word.parse().unwrap());
        (numbers.next().unwrap(), numbers.next().unwrap())
    }

    /// Checks that it has never failed and writes again now. Returns the size that it then sees.
    #[track_caller]
    pub fn assert_writing(&self) -> u64 {
        // The round after `before` may have begun already.
        let (before, _) = self.latest();
        wait_for("the pod to write", || {
            assert_eq!(self.0.object()["status"]["phase"], "Running", "{}", self.0.log());
            Some(self.latest()).filter(|(count, _)| *count > before + 1).map(|(_, size)| size)
        })
    }

    /// The number that an earlier writer left on the volume, or 0.
    pub fn found(&self) -> u64 {
        self.0.log().lines().next().unwrap().trim_start_matches("found ").parse().unwrap()
    }

    /// Deletes the pod, and returns a number that it had written.
    #[track_caller]
    pub fn stop(self) -> u64 {
        self.assert_writing();
        let (count, _) = self.latest();
        self.0.delete();
        count
    }
}
