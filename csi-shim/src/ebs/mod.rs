//! What the EBS node plugin does besides mounting: it describes the node, lifts the start-up taint,
//! and holds up its own end while the node drains. Nothing here asks the instance metadata service.

mod cluster;
mod drain;
mod facts;
mod taint;

pub use cluster::Cluster;
pub use drain::wait_for_detach;
pub use facts::NodeFacts;
pub use taint::remove_startup_taint;

const DRIVER: &str = crate::settings::Backend::Ebs.driver_name();
