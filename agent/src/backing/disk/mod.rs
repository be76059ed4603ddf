//! Disks that someone else attaches.

pub mod history;
