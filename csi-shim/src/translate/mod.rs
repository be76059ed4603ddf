//! Pure functions between CSI's messages and the agent's.

mod capability;
pub mod ebs;
pub mod field;
pub mod offers;
pub mod pool;
pub mod reply;
pub mod stage;

#[cfg(test)]
mod tests;
