//! What the EBS node plugin does besides mounting: it answers NodeGetInfo, removes the start-up
//! taint, and delays its own shutdown while the node drains. Nothing here asks the instance
//! metadata service.

mod attach_limit;
mod cluster;
mod drain;
mod ignored_flags;
mod instance_types;
mod node_info;
mod taint;

pub use cluster::Cluster;
pub use drain::wait_for_detach;
pub use ignored_flags::{IgnoredFlags, log_ignored_variables};
pub use node_info::NodeInfoSource;
pub use taint::remove_startup_taint;

const DRIVER: &str = crate::settings::Backend::Ebs.driver_name();
