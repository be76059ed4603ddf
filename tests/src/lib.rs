//! A blocking harness for black-box tests of the built programs.
//!
//! ```text
//! let node = Node::start();
//! let volume = node.local().create("data", 300 * MIB, Access::XFS).unwrap();
//! volume.bring_up();
//! volume.write(b"hello");
//! volume.tear_down();
//! volume.delete().unwrap();
//! node.assert_clean();
//! ```
//!
//! [`Csi`] and [`Volume`] work against any CSI socket. [`Node`] runs the programs in a [`Scratch`]
//! folder, which needs root. A call under test returns its status; anything else that fails panics.

#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, reason = "a panic is how the harness fails a test")]

pub mod cluster;
pub mod crash_points;
pub mod data;
pub mod guest;
pub mod kernel;
pub mod process;

mod cases;
mod check;
mod client;
mod disk;
mod leaks;
mod ledger;
mod metrics;
mod node;
mod rpc;
mod scratch;
mod tools;
mod trace;
mod volume;

pub use blockagent_csi::csi;
pub use blockagent_proto::v1 as api;
pub use tonic::{Code, Status};

pub use check::{
    Refusal, SHORT_DEADLINE, WAIT_TIMEOUT, assert_mentions, retry, wait_for, wait_until,
};
pub use client::{Access, Csi, Mode, Source};
pub use disk::Disk;
pub use ledger::Ledger;
pub use metrics::{Metrics, http_get, scrape_with_gzip};
pub use node::{Node, NodeBuilder, Pool, SHIM_UID, Shim};
pub use process::{Output, run};
pub use rpc::{AgentClient, Socket};
pub use scratch::Scratch;
pub use tools::Tools;
pub use trace::Trace;
pub use volume::Volume;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
