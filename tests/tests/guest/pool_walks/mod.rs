//! The tests of pools on disks that take too long for every run.

mod interruptions;
mod scale;
mod steps;
