//! The packages, and the Debian one at work on a node with systemd, udevd and hot-plugged disks.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod continuity;
mod ebs;
mod encryption;
mod faults;
mod growth;
mod hot_plug;
mod identity;
mod io_limits;
mod latency;
mod loops;
mod manual;
mod packages;
mod persistent_mounts;
mod platforms;
mod pool_walks;
mod pools;
mod power_loss;
mod quotas;
mod scopes;
mod service;
mod support;
mod uninstall;
mod upgrade;
