//! The shim in pods from the shipped manifests, under a real kubelet.
//!
//! ```text
//! this machine                            the guest
//! etcd, the API server,      ◀─ tunnel ─  kubelet, containerd, the packaged agent,
//! the controllers, the scheduler          the shims' pods, the workloads' pods
//! ```
//!
//! No package has the stock sidecars or AWS's controller, so `lab::Claim` plays their part.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod chart;
mod claims;
mod expansion;
mod lab;
mod manifests;
mod pools;
mod registration;
mod restarts;
mod teardown;
