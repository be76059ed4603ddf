//! Pure functions between CSI's messages and the agent's.

pub mod ebs;
pub mod expand;
pub mod field;
pub mod health;
pub mod parameters;
pub mod pool;
pub mod reply;
pub mod service_capabilities;
pub mod stage;
mod volume_capability;

#[cfg(test)]
mod tests;
