//! The built programs, driven over their sockets, on loop devices that each test makes.
//!
//! `make test-host` runs them, and `make test-host ONLY=expansion` some of them. They are one
//! binary, with a module for each topic, so that they are linked once.

#![allow(clippy::unwrap_used, reason = "a panic is how a test's helper fails it")]

mod absent_pool;
mod backup;
mod bad_input;
mod blockctl;
mod boundary;
mod btrfs;
mod crash_walk;
mod crowded_node;
mod debris;
mod doctor;
mod encryption;
mod existing_data;
mod expansion;
mod failed_growth;
mod formatting;
mod full_pool;
mod health;
mod http2;
mod interrupted_copies;
mod io_limits;
mod latency;
mod life_cycle;
mod limits;
mod live_copies;
mod model;
mod monitoring;
mod mount_options;
mod named_pools;
mod names;
mod orphans;
mod other_drivers;
mod outside_changes;
mod persistent_mounts;
mod pool;
mod promises;
mod publishing;
mod random_calls;
mod records;
mod repairs;
mod repeated_failures;
mod shared_images;
mod shim;
mod snapshots;
mod teardown;
mod top;
mod trim;
mod units;
mod without_kubernetes;
