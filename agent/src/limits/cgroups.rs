//! The cgroups that a volume's limits go on. The root has no `io.max`, so they go on those beneath it.

use std::fs;
use std::path::{Path, PathBuf};

use super::Limits;
use crate::crash;
use crate::device::DeviceNumber;
use crate::sys::{Failure, IoContext, if_exists};

const ROOT: &str = "/sys/fs/cgroup";
const SERVICES: &str = "system.slice";
const LOGINS_AND_MACHINES: [&str; 2] = ["user.slice", "machine.slice"];

/// Why a node cannot enforce limits.
#[derive(Debug, thiserror::Error)]
#[error("{cause}. {fix}")]
pub struct Unenforceable {
    pub cause: &'static str,
    pub fix: &'static str,
}

pub struct Cgroups {
    /// Relative to the root. The processes beneath each share one allowance.
    bound: Vec<PathBuf>,
    /// The services of a node with pods. They include kubelet and the container runtime, which a
    /// volume's limit must not slow.
    spared: Option<PathBuf>,
}

impl Cgroups {
    pub fn find() -> Result<Self, Unenforceable> {
        let root = Path::new(ROOT);
        let controllers =
            fs::read_to_string(root.join("cgroup.controllers")).or(Err(Unenforceable {
                cause: "this node does not use cgroup v2",
                fix: "Boot it with systemd.unified_cgroup_hierarchy=1",
            }))?;
        if !controllers.split_whitespace().any(|it| it == "io") {
            return Err(Unenforceable {
                cause: "this node's cgroup v2 has no io controller",
                fix: "Take cgroup_disable=io off the kernel's command line, and mount no blkio cgroup",
            });
        }
        let exists = |path: &PathBuf| root.join(path).exists();
        let mut bound = places_for_pods(root);
        bound.retain(exists);
        let mut spared = Some(PathBuf::from(SERVICES)).filter(exists);
        bound.extend(spared.take_if(|_| bound.is_empty()));
        bound.extend(LOGINS_AND_MACHINES.map(PathBuf::from).into_iter().filter(exists));
        match bound.is_empty() {
            false => Ok(Self { bound, spared }),
            true => Err(Unenforceable {
                cause: "this node has no cgroup for pods, services or logins",
                fix: "Run kubelet with cgroupsPerQOS, or the node with systemd",
            }),
        }
    }

    pub fn bind_services(&self) -> bool {
        self.spared.is_none()
    }

    /// The names of those that limits bind.
    pub fn describe(&self) -> String {
        Vec::from_iter(self.bound.iter().map(|it| it.display().to_string())).join(", ")
    }

    /// Whether the kernel has these limits for the device, in just the cgroups that they bind.
    pub fn have(&self, device: DeviceNumber, limits: Limits) -> bool {
        let has_them = |cgroup: &PathBuf| has(cgroup, device, limits).unwrap_or(false);
        self.bound.iter().all(has_them) && !self.spared.iter().any(has_them)
    }

    /// Gives a whole device these limits. Writes only where it has others.
    pub fn set(&self, device: DeviceNumber, limits: Limits) -> Result<(), Failure> {
        // The services were bound until the pods' cgroup appeared.
        set_each(&self.bound, device, limits).and(lift_where_equal(&self.spared, device, limits))
    }

    /// Undoes [`Self::set`].
    pub fn lift(&self, device: DeviceNumber, limits: Limits) -> Result<(), Failure> {
        let lifted = set_each(&self.bound, device, Limits::default());
        lifted.and(lift_where_equal(&self.spared, device, limits))
    }

    /// Lifts the device's limits only where they are these, and so are not someone else's.
    pub fn lift_if(&self, device: DeviceNumber, limits: Limits) -> Result<(), Failure> {
        lift_where_equal(self.bound.iter().chain(&self.spared), device, limits)
    }

    /// Lifts whatever limits the device has.
    pub fn clear(&self, device: DeviceNumber) -> Result<(), Failure> {
        set_each(self.bound.iter().chain(&self.spared), device, Limits::default())
    }
}

/// One that fails does not stop the others.
fn set_each<'a>(
    cgroups: impl IntoIterator<Item = &'a PathBuf>,
    device: DeviceNumber,
    limits: Limits,
) -> Result<(), Failure> {
    let results = Vec::from_iter(cgroups.into_iter().map(|cgroup| set(cgroup, device, limits)));
    results.into_iter().collect()
}

fn lift_where_equal<'a>(
    cgroups: impl IntoIterator<Item = &'a PathBuf>,
    device: DeviceNumber,
    limits: Limits,
) -> Result<(), Failure> {
    let equal = cgroups.into_iter().filter(|it| has(it, device, limits).unwrap_or(false));
    set_each(equal, device, Limits::default())
}

/// Where kubelet's two cgroup drivers put the pods: at the top, or in a `cgroupRoot` at the top.
fn places_for_pods(root: &Path) -> Vec<PathBuf> {
    let mut places = Vec::from(["kubepods.slice", "kubepods"].map(PathBuf::from));
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    for entry in entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())) {
        let top = entry.file_name().to_string_lossy().into_owned();
        places.push(match top.strip_suffix(".slice") {
            Some(name) => format!("{top}/{name}-kubepods.slice").into(),
            None => format!("{top}/kubepods").into(),
        });
    }
    places
}

fn has(cgroup: &Path, device: DeviceNumber, limits: Limits) -> Result<bool, Failure> {
    let path = Path::new(ROOT).join(cgroup).join("io.max");
    let text =
        if_exists(fs::read_to_string(&path)).doing(format_args!("read {}", path.display()))?;
    let (text, number) = (text.unwrap_or_default(), format!("{device} "));
    let line = text.lines().find_map(|line| line.strip_prefix(&number));
    Ok(line.map_or(limits.is_empty(), |line| line == limits.to_line()))
}

fn set(cgroup: &Path, device: DeviceNumber, limits: Limits) -> Result<(), Failure> {
    if has(cgroup, device, limits)? {
        return Ok(());
    }
    let write = |cgroup: &Path, file, text: &str| {
        let path = Path::new(ROOT).join(cgroup).join(file);
        fs::write(&path, text).doing(format_args!("write {}", path.display()))
    };
    if !Path::new(ROOT).join(cgroup).join("io.max").exists() {
        for parent in Vec::from_iter(cgroup.ancestors().skip(1)).into_iter().rev() {
            write(parent, "cgroup.subtree_control", "+io")?;
        }
    }
    write(cgroup, "io.max", &format!("{device} {}", limits.to_line()))?;
    crash::point("limits.written");
    Ok(())
}
