//! Times each request to a staged volume, with an eBPF program. The counts are in the kernel's
//! memory, so reading them never waits for a device. They start from zero at each stage, and at
//! each start of the agent.

mod program;
mod queues;

use std::collections::HashMap;
use std::sync::Mutex;

use self::program::Program;
pub use self::program::{LatencyStats, OPERATIONS, Unavailable};
use crate::device::DeviceInstance;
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
    volumes: HashMap<VolumeId, TracedVolume>,
}

struct TracedVolume {
    device: DeviceInstance,
    keys: Vec<u64>,
}

impl Tracer {
    pub fn start(wanted: bool) -> Self {
        match wanted.then(Program::load) {
            None => Self::Off,
            Some(Err(why)) => Self::Unavailable(why),
            Some(Ok(program)) => {
                Self::On(Box::new(Mutex::new(TracerState { program, volumes: HashMap::new() })))
            }
        }
    }

    /// Changes nothing if the volume is already traced on this device. A failure costs only the
    /// volume's histograms, so it is logged.
    pub fn trace(&self, id: &VolumeId, device: &DeviceInstance) {
        let Self::On(state) = self else { return };
        if lock(state).volumes.get(id).is_some_and(|traced| traced.device == *device) {
            return;
        }
        self.stop_tracing(id);
        let Some(node) = device.node() else { return };
        let untraced =
            |why: String| tracing::warn!(volume_id = %id, "no latency histograms: {why}");
        let keys = queues::keys(&node.whole()).map_err(untraced).unwrap_or_default();
        let sectors = queues::sectors(&node);

        let TracerState { program, volumes } = &mut *lock(state);
        // On Linux 5.14 the key is the device number, which a volume whose disk is gone may hold.
        volumes.values_mut().for_each(|other| other.keys.retain(|key| !keys.contains(key)));
        if let Err(error) = keys.iter().try_for_each(|&key| program.start(key, &sectors)) {
            untraced(format!("{:#}", anyhow::Error::from(error)));
        }
        volumes.insert(id.clone(), TracedVolume { device: device.clone(), keys });
    }

    pub fn stop_tracing(&self, id: &VolumeId) {
        let Self::On(state) = self else { return };
        let TracerState { program, volumes } = &mut *lock(state);
        volumes.remove(id).into_iter().flat_map(|it| it.keys).for_each(|key| program.stop(key));
    }

    pub fn has_seen_writes_fail(&self, id: &VolumeId) -> bool {
        self.stats(id).is_some_and(|[_, write, flush, _]| write.errors + flush.errors > 0)
    }

    /// `None` unless the volume is traced.
    pub fn stats(&self, id: &VolumeId) -> Option<LatencyStats> {
        let Self::On(state) = self else { return None };
        let state = lock(state);
        state.program.read(&state.volumes.get(id)?.keys)
    }
}
