//! The operations, a file for each. They are blocking functions, which the [`Runner`] calls on a
//! thread while it holds the volume's lock.
//!
//! ```text
//!            create             stage               publish
//! (nothing) ────────▶ present ─────────▶ staged ─────────────▶ published
//!           ◀────────         ◀─────────        ◀─────────────
//!            delete            unstage             unpublish
//! ```
//!
//! Nothing here knows what storage or filesystem a volume has.

mod create;
mod delete;
mod expand;
mod inspect;
mod limit;
mod maintenance;
mod publish;
pub mod queue;
pub mod request;
mod runner;
mod stage;
mod trim;
mod unpublish;
mod unstage;
mod wipe;

pub use create::{create, snapshot};
pub use delete::delete;
pub use expand::expand;
pub use limit::{keep_limits, limit};
pub use maintenance::maintain;
pub use publish::publish;
pub use runner::{CallError, Runner};
pub use stage::stage;
pub use trim::trim;
pub use unpublish::unpublish;
pub use unstage::unstage;
pub use wipe::{clear_used_flag, wipe};
