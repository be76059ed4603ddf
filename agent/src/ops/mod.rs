//! The operations on volumes, and the queue that runs them.

mod create;
mod expand;
mod inspect;
mod maintenance;
mod publish;
pub mod queue;
pub mod request;
pub mod stage;
mod trim;
mod unstage;
mod wipe;

pub use inspect::HealthCache;
pub use trim::Trimmer;
