//! Times each request to a staged volume or a pool's disk, with an eBPF program. The counts are in the kernel's
//! memory, so reading them never waits for a device. They start from zero at each stage, and at
//! each start of the agent.
//!
//! A second program tells a live copy which blocks of its source are written.

mod dirty_map;
mod disk_table;
mod kernel_types;
mod object;
mod program;
mod queues;
mod reported;
mod writes;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{anyhow, bail};

pub use self::dirty_map::DirtyMap;
use self::disk_table::Timed;
pub use self::disk_table::{LatencyStats, OPERATIONS};
use self::program::Program;
pub use self::program::Unavailable;
use self::writes::WriteTracer;
pub use self::writes::WriteWatch;
use crate::device::{DeviceInstance, DeviceNode, DeviceNumber};
use crate::id::VolumeId;
use crate::lock;

pub enum Tracer {
    On(Box<Mutex<TracerState>>),
    /// Turned off in the config.
    Off,
    Unavailable(Unavailable),
}

pub struct TracerState {
    program: Program,
    writes: Result<Arc<WriteTracer>, String>,
    traced: HashMap<Subject, Traced>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Subject {
    Volume(VolumeId),
    PoolDisk(DeviceNumber),
}

struct Traced {
    device: DeviceInstance,
    keys: Vec<u64>,
}

impl Tracer {
    pub fn start(wanted: bool) -> Self {
        match wanted.then(program::load) {
            None => Self::Off,
            Some(Err(why)) => Self::Unavailable(why),
            Some(Ok((program, writes))) => {
                let writes = writes.map(Arc::new).map_err(|why| format!("{why:#}"));
                Self::On(Box::new(Mutex::new(TracerState {
                    program,
                    writes,
                    traced: HashMap::new(),
                })))
            }
        }
    }

    pub fn can_watch_writes(&self, device: &DeviceNode) -> bool {
        matches!(self, Self::On(state) if lock(state).writes.is_ok()) && device.counts_io()
    }

    /// The caller must keep the device open, and be the only one to watch it.
    pub fn watch_writes(&self, device: &DeviceNode, size: u64) -> anyhow::Result<WriteWatch> {
        let writes = match self {
            Self::On(state) => lock(state).writes.clone(),
            Self::Off => bail!("metrics.trace_latency is off"),
            Self::Unavailable(why) => bail!("{why}"),
        };
        WriteWatch::start(writes.map_err(|why| anyhow!(Unavailable::Refused(why)))?, device, size)
    }

    /// Changes nothing if the volume is already traced on this device. A failure costs only the
    /// volume's histograms, so it is logged.
    pub fn trace(&self, id: &VolumeId, device: &DeviceInstance) {
        if let Err(why) = self.start_tracing(Subject::Volume(id.clone()), device) {
            tracing::warn!(volume_id = %id, "no latency histograms: {why}");
        }
    }

    pub fn stop_tracing(&self, id: &VolumeId) {
        self.stop(&Subject::Volume(id.clone()));
    }

    /// Traces these whole disks, and no other disk of a pool.
    pub fn trace_pool_disks(&self, disks: &[DeviceInstance]) {
        let Self::On(state) = self else { return };
        let has_left = |(subject, traced): (&Subject, &Traced)| {
            (matches!(subject, Subject::PoolDisk(_)) && !disks.contains(&traced.device))
                .then(|| subject.clone())
        };
        let left: Vec<_> = lock(state).traced.iter().filter_map(has_left).collect();
        left.iter().for_each(|subject| self.stop(subject));
        for disk in disks {
            if let Err(why) = self.start_tracing(Subject::PoolDisk(disk.number), disk) {
                tracing::warn!("no latency histograms for {}: {why}", disk.last_seen());
            }
        }
    }

    pub fn has_seen_writes_fail(&self, id: &VolumeId) -> bool {
        self.stats(id).is_some_and(|[_, write, flush, _]| write.errors + flush.errors > 0)
    }

    /// `None` unless the volume is traced.
    pub fn stats(&self, id: &VolumeId) -> Option<LatencyStats> {
        self.read(&Subject::Volume(id.clone()))
    }

    pub fn pool_disk_stats(&self, disk: &DeviceInstance) -> Option<LatencyStats> {
        self.read(&Subject::PoolDisk(disk.number))
    }

    /// Fails only the first time for each device.
    fn start_tracing(&self, subject: Subject, device: &DeviceInstance) -> Result<(), String> {
        let Self::On(state) = self else { return Ok(()) };
        if lock(state).traced.get(&subject).is_some_and(|traced| traced.device == *device) {
            return Ok(());
        }
        self.stop(&subject);
        let Some(node) = device.node() else { return Ok(()) };
        let (found, sectors) = (queues::keys(&node.whole()), queues::sectors(&node));
        let keys = found.clone().unwrap_or_default();

        let TracerState { program, traced, .. } = &mut *lock(state);
        // On Linux 5.14 the key is the device number, which a volume whose disk is gone may hold.
        traced.values_mut().for_each(|other| other.keys.retain(|key| !keys.contains(key)));
        let needs_bios =
            found.is_ok() && !queues::has_request_queue(&node.whole()) && node.is_mapped();
        let timed = if needs_bios { Timed::Bios } else { Timed::Requests(sectors) };
        let started = (if needs_bios { program.attach_to_bios() } else { Ok(()) }).and_then(|()| {
            keys.iter().try_for_each(|&key| Ok(program.disks.start(key, &timed)?))
        });
        traced.insert(subject, Traced { device: device.clone(), keys });
        found.and(started.map_err(|error| format!("{error:#}")))
    }

    fn stop(&self, subject: &Subject) {
        let Self::On(state) = self else { return };
        let TracerState { program, traced, .. } = &mut *lock(state);
        for key in traced.remove(subject).into_iter().flat_map(|it| it.keys) {
            drop(program.disks.stop(key));
        }
    }

    fn read(&self, subject: &Subject) -> Option<LatencyStats> {
        let Self::On(state) = self else { return None };
        let state = lock(state);
        state.program.disks.read(&state.traced.get(subject)?.keys)
    }
}
