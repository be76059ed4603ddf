//! `blockagent-controller` with a real API server, scheduler and controller manager. Nodes are
//! only objects, and the tests play the sidecars.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod node_loss;
mod placement;
mod proxy;
mod start_up;
mod support;
