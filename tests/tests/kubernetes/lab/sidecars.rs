//! The stock sidecars if this machine has them, and otherwise the tests' stand-ins.

use std::collections::BTreeMap;
use std::env;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::Cluster;

/// They run in the manifests' pods, each from an image that is named after it.
pub const IN_PODS: [&str; 3] = ["csi-provisioner", "csi-resizer", "csi-snapshotter"];
/// It is a part of the cluster, so it runs with the control plane.
pub const SNAPSHOT_CONTROLLER: &str = "snapshot-controller";
const CONTAINERS: &str = "/spec/template/spec/containers";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sidecars {
    Real,
    StandIns,
}

impl Sidecars {
    /// Looks at `PATH`, and says what it found.
    pub(super) fn detect() -> Self {
        let path = env::var_os("PATH").unwrap_or_default();
        let found = Self::choose(|name| env::split_paths(&path).any(|it| it.join(name).is_file()));
        let line = match &found {
            Ok(Self::Real) => "the real ones, from PATH",
            Ok(Self::StandIns) => "stand-ins, since the real ones are not on PATH",
            Err(error) => error,
        };
        // The test runner would hide what `eprintln!` prints.
        io::stderr().write_all(format!("Sidecars: {line}\n").as_bytes()).unwrap();
        found.unwrap()
    }

    fn choose(is_on_path: impl Fn(&str) -> bool) -> Result<Self, String> {
        let all = IN_PODS.into_iter().chain([SNAPSHOT_CONTROLLER]);
        let (found, missing): (Vec<_>, Vec<_>) = all.partition(|name| is_on_path(name));
        match (found.join(", "), missing.join(", ")) {
            (_, missing) if missing.is_empty() => Ok(Self::Real),
            (found, _) if found.is_empty() => Ok(Self::StandIns),
            (found, missing) => Err(format!(
                "PATH has {found} but not {missing}. Put all four on it to test with the real \
                 sidecars, or none to test with stand-ins."
            )),
        }
    }
}

/// The sidecar that a container runs, if it runs one.
fn run_by(container: &Value) -> Option<&'static str> {
    let image = container["image"].as_str().unwrap();
    IN_PODS.into_iter().find(|name| image.contains(&format!("/{name}:")))
}

/// Removes the sidecars' containers, and any workload that has no other.
pub fn remove(objects: &mut Vec<Value>) {
    objects.retain_mut(|object| {
        let Some(Value::Array(containers)) = object.pointer_mut(CONTAINERS) else { return true };
        containers.retain(|container| run_by(container).is_none());
        !containers.is_empty()
    });
}

impl Cluster {
    /// Gives the node each sidecar's image that `objects` name. A stand-in's image only sleeps.
    pub fn import_sidecars(&self, objects: &[Value]) {
        let lists = objects.iter().filter_map(|it| it.pointer(CONTAINERS));
        let images: BTreeMap<_, _> = lists
            .flat_map(|list| list.as_array().unwrap())
            .filter_map(|container| Some((container["image"].as_str()?, run_by(container)?)))
            .collect();
        for (image, name) in images {
            let (program, entrypoint) = match self.sidecars {
                Sidecars::Real => (format!("/extra/{name}"), json!([format!("/bin/{name}")])),
                Sidecars::StandIns => {
                    ("/bin/busybox".into(), json!(["sh", "-c", "trap exit TERM; sleep 1d & wait"]))
                }
            };
            let config = json!({"Entrypoint": entrypoint, "Env": ["PATH=/bin"]});
            self.guest.run(format!("/extra/import.sh {image} {program} '{config}'"));
        }
    }
}

#[test]
fn the_real_sidecars_are_used_all_together_or_not_at_all() {
    assert_eq!(Sidecars::choose(|_| true), Ok(Sidecars::Real));
    assert_eq!(Sidecars::choose(|_| false), Ok(Sidecars::StandIns));
    let error = Sidecars::choose(|name| name != "csi-resizer").unwrap_err();
    assert!(error.contains("snapshot-controller but not csi-resizer."), "{error}");
}
