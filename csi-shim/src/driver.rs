//! The state that the CSI services share.

use crate::agent::Agent;
use crate::ebs::NodeInfoSource;
use crate::identity::ProbeLog;
use crate::settings::Settings;

/// Implements the CSI services, each in the module of its name.
pub struct Driver {
    pub settings: Settings,
    pub agent: Agent,
    /// Set only for the `ebs` backend.
    pub ebs: Option<NodeInfoSource>,
    pub probe_log: ProbeLog,
}
